"""Decides which files of a source are trained on, and which are evaluated on."""

import logging
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardwise.data.readers.containers import Files, files_of, name_of
from shardwise.errors import ShardwiseError, printable, some_of

logger = logging.getLogger(__name__)

TRAIN = "train"
# These are the rules by which `datasets` finds a folder's splits.
_WORDS = {TRAIN: "train|training", "validation": "validation|valid|dev|val", "test": "test|testing|eval|evaluation"}
_SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*")
_IN_FOLDER_NAME = r"(^|[-._ 0-9/])({})([-._ 0-9][^/]*)?/"
_IN_FILE_NAME = r"(^|[-._ 0-9/])({})[-._ 0-9][^/]*$"
# Test.csv counts too, though a title such as Dog Training.txt does not.
_WHOLE_NAME = re.compile(rf"(?<![^/])({'|'.join(_WORDS.values())})(?=[./])", re.IGNORECASE)


def split_of(source: Any, split: str | None) -> Any:
    """Narrows a folder or a `DatasetDict` to one split. With None, that is the split to evaluate on.

    A file or a glob is taken as it stands, and so is a folder in which no file is named for a split.
    """
    if isinstance(source, Mapping) and source.keys() & _WORDS:
        chosen = _chosen(source, split, "data")
        logger.info("data: reading the %s split, of %s.", chosen, some_of(source, 8))
        return source[chosen]
    if not isinstance(source, str | os.PathLike):
        return source
    name, files, folder = name_of(source), files_of(source), Path(source).expanduser()
    splits = _splits_in(folder, files) if folder.is_dir() else {}
    if not splits:
        if split not in (None, TRAIN):
            raise ShardwiseError(f"{source} is not a folder with files named for splits. Leave out --split.")
        return Files(name, files)
    named = {file for members in splits.values() for file in members}
    if unnamed := [file for file in files if file not in named]:
        splits.setdefault(TRAIN, unnamed)
    chosen = _chosen(splits, split, str(source))
    if (left := sorted(set(files) - set(splits[chosen]))) or (chosen == TRAIN and not split):
        others = some_of([str(file.relative_to(folder)) for file in left], 8) or "no file"
        logger.warning("%s", printable(f"{source}: reading the {chosen} split, which leaves out {others}."))
    return Files(name, splits[chosen])


def _splits_in(folder: Path, files: Sequence[Path]) -> dict[str, list[Path]]:
    names = {file: _WHOLE_NAME.sub(lambda word: word[0].lower(), file.relative_to(folder).as_posix()) for file in files}
    found: dict[str, list[Path]] = {}
    for file, name in names.items():
        if shard := _SHARD.fullmatch(name):
            found.setdefault(shard[1], []).append(file)
    for pattern in (_IN_FOLDER_NAME, _IN_FILE_NAME):
        found = found or {
            split: members
            for split, words in _WORDS.items()
            if (members := [file for file, name in names.items() if re.search(pattern.format(words), name)])
        }
    return found


def _chosen(splits: Collection[str], split: str | None, source: str) -> str:
    wanted = [split] if split else ["validation", "test", TRAIN]
    if found := next((each for each in wanted if each in splits), None):
        return found
    raise ShardwiseError(
        f"{source} has no {wanted[0]} split, only {some_of(splits, 8)}.\nGive the files or the split to read instead."
    )


def without(sources: Iterable[Any], held_out: Iterable[Any]) -> list[Any | None]:
    """Takes the held-out files from each source, by whatever path it has them. A source with no others becomes None."""
    held = {_identity(path) for each in held_out if isinstance(each, Files) for path in each.paths}

    def rest_of(source: Files) -> Files | None:
        rest = [path for path in source.paths if _identity(path) not in held]
        if left := sorted(set(source.paths) - set(rest)):
            logger.warning("%s", printable(f"Held out by --eval-data, so not trained on: {some_of(left, 8)}."))
        return replace(source, paths=rest) if rest else None

    return [rest_of(each) if held and isinstance(each, Files) else each for each in sources]


def _identity(path: Path) -> tuple[int, int] | Path:
    """A broken link has only its path. Reading it gives the error."""
    if not path.exists():
        return path
    status = path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()
