"""The files beside a model's weights that other tools read: its tokenizer, processor, code and licence."""

import logging
import re
import shutil
from pathlib import Path

from shardwise.compat import Tokenizer
from shardwise.model.export.own_code import own_code
from shardwise.model.export.tokenizer_files import TokenizerFiles
from shardwise.model.spec import ModelSpec

logger = logging.getLogger(__name__)

# They are named, because a folder may also hold other weights, an optimizer's state, data or a user's notes.
_PROCESSORS = ("processor_config.json", "*preprocessor_config.json")
_LICENCE = re.compile(
    r"((model|code)[-_])?(licen[cs]e|copying|(?-i:NOTICES?|Notice)|(use|usage)_policy)"
    r"([-_.](model|code|weights|third[-_]?party|apache|mit|bsd|llama|gemma|qwen|deepseek)[-_.v\d]*)?"
    r"(\.(txt|md|rst|pdf))?",
    re.IGNORECASE,
)


class SideFiles:
    """Making one finds the files, and fetches them from the hub, so that saving needs no network."""

    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer, trust_remote_code: bool) -> None:
        base = spec.origin.folder if spec.origin else None
        self.tokenizer = TokenizerFiles(tokenizer, base, trust_remote_code)
        self._copied: dict[str, Path] = {}
        if base is not None:
            licences = filter(_LICENCE.fullmatch, base.files())
            self._copied = base.matching([*_PROCESSORS, *licences])
            configs = [name for name in self._copied if name.endswith("_config.json")]
            self._copied |= own_code(base, ["config.json", *configs])

    def write(self, folder: Path) -> None:
        """All that a whole model has. An adapter has only the tokenizer."""
        for name, path in self._copied.items():
            if path.is_file():
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, folder / name)
            else:
                logger.warning("%s has been moved or removed, so the saved model lacks it.", path)
        self.tokenizer.write(folder, beside_config=True)
