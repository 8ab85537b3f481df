"""Finds the Python files that a model's configs name in `auto_map`. They are read as text, and never run."""

import re
from collections.abc import Sequence
from pathlib import Path

from shardwise.formats.folder import ModelFolder

_AUTO_MAP = re.compile(rb'"auto_map"\s*:\s*[\[{]([^}]*)')
_CLASS = re.compile(rb'"(\w+)\.\w+"')  # "repository--module.Class" is code that another repository holds
_RELATIVE_IMPORT = re.compile(rb"^\s*(?:from\s+\.\s+import\s+|from\s+\.|import\s+\.)(\w+)", re.MULTILINE)


def own_code(folder: ModelFolder, configs: Sequence[str]) -> dict[str, Path]:
    """The modules that these JSON files name, and all that those import from their folder."""
    texts = [path.read_bytes() for name in configs if (path := folder.find(name))]
    wanted = [module for text in texts for entry in _AUTO_MAP.findall(text) for module in _CLASS.findall(entry)]
    found: dict[str, Path] = {}
    while wanted:
        name = f"{wanted.pop().decode()}.py"
        if name not in found and (path := folder.find(name)):
            found[name] = path
            wanted += _RELATIVE_IMPORT.findall(path.read_bytes())
    return found
