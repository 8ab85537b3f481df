"""The files beside a model's weights that other tools read: its tokenizer, processor, code and licence.

A tokenizer is saved as the files that it came from, with our changes written into them. transformers 5 saves no
`tokenizer.model`, and a config that transformers 4 and the converters built on it cannot load.
"""

import json
import logging
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardwise.compat import Tokenizer
from shardwise.formats.folder import ModelFolder
from shardwise.model.spec import ModelSpec
from shardwise.model.tokenizer import Loaded, NoTokenizer, TokenizerState, as_loaded, own_tokenizer, state_of

logger = logging.getLogger(__name__)

# They are named, because a folder may also hold other weights, an optimizer's state, data or a user's notes.
_PROCESSORS = ("processor_config.json", "*preprocessor_config.json")
_LICENCE = re.compile(
    r"((model|code)[-_])?(licen[cs]e|copying|(?-i:NOTICES?|Notice)|(use|usage)_policy)"
    r"([-_.](model|code|weights|third[-_]?party|apache|mit|bsd|llama|gemma|qwen|deepseek)[-_.v\d]*)?"
    r"(\.(txt|md|rst|pdf))?",
    re.IGNORECASE,
)
_CONFIG, _WHOLE = "tokenizer_config.json", "tokenizer.json"
_SPECIAL, _ADDED = "special_tokens_map.json", "added_tokens.json"
_VOCABULARIES = ("tokenizer.model", "spiece.model", "sentencepiece*.model", "tiktoken.model", "*.tiktoken", "*.spm")
_VOCABULARIES_AS_TEXT = ("vocab.json", "vocab.txt", "merges.txt")
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_MISTRALS = ("tekken.json", "tokenizer.model.v*")  # whole tokenizers, which cannot be given new tokens or a template
_FILES = (_CONFIG, _WHOLE, _SPECIAL, _ADDED, *_VOCABULARIES, *_VOCABULARIES_AS_TEXT, *_TEMPLATES, *_MISTRALS)
_ADDED_LIST = re.compile(r'"added_tokens"\s*:\s*(?=\[)')
_AUTO_MAP = re.compile(rb'"auto_map"\s*:\s*[\[{]([^}]*)')
_CLASS = re.compile(rb'"(\w+)\.\w+"')  # "repository--module.Class" is code that another repository holds
_RELATIVE_IMPORT = re.compile(rb"^\s*(?:from\s+\.\s+import\s+|from\s+\.|import\s+\.)(\w+)", re.MULTILINE)


class SideFiles:
    """Making one finds the files, and fetches them from the hub, so that saving needs no network.

    It may load the base's tokenizer to compare with, so it is made before memory is planned.
    """

    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer, trust_remote_code: bool) -> None:
        base = spec.origin.folder if spec.origin else None
        self._tokenizer, self._loaded = tokenizer, _loaded_form(tokenizer, base, trust_remote_code)
        self._from_base = self._loaded is not None and self._loaded.folder == base
        self._of_the_tokenizer, self._of_the_model = dict[str, Path](), dict[str, Path]()
        if self._loaded is not None:
            folder, patterns = self._loaded.folder, [*_FILES, *tokenizer.vocab_files_names.values()]
            self._of_the_tokenizer = folder.matching(patterns) | own_code(folder, [_CONFIG])
        if base is not None:
            found = base.matching([*_PROCESSORS, *filter(_LICENCE.fullmatch, base.files())])
            configs = [name for name in found if name.endswith("_config.json")]
            self._of_the_model = found | own_code(base, ["config.json", *configs])

    @property
    def new_end_token(self) -> int | None:
        """The id of the end token, if it is another than the base's tokenizer has."""
        before = self._loaded.state.special.get("eos_token") if self._loaded and self._from_base else None
        changed = self._from_base and before != self._tokenizer.eos_token
        return self._tokenizer.eos_token_id if changed else None

    def write(self, folder: Path, *, whole: bool = True) -> None:
        """The folder of a `whole` model gets them all, and an adapter's only the tokenizer."""
        _copy(self._of_the_model if whole else {}, folder)
        state, files = state_of(self._tokenizer), self._of_the_tokenizer
        before = self._loaded.state if self._loaded and self._loaded.state.probe == state.probe else None
        if before is None or not (files and all(path.is_file() for path in files.values())):
            try:
                self._tokenizer.save_pretrained(folder)
            except Exception as error:  # the tokenizers library reports a full disk as plain Exception
                raise OSError(str(error)) from error
            _restate(folder, self._tokenizer, state, None)
            return
        left_out = (_MISTRALS if state != before else ()) + (_TEMPLATES if state.template != before.template else ())
        _copy({name: path for name, path in files.items() if not any(map(Path(name).match, left_out))}, folder)
        if state != before:
            _restate(folder, self._tokenizer, state, before)
        if not (whole and self._from_base):  # the base's config.json has a say in which class is loaded
            _write(folder / _CONFIG, _read(folder / _CONFIG) | {"tokenizer_class": _class_name(self._tokenizer)})


def _copy(files: dict[str, Path], folder: Path) -> None:
    for name, path in files.items():
        if path.is_file():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
        else:
            logger.warning("%s has been moved or removed, so the saved model lacks it.", path)


def _loaded_form(tokenizer: Tokenizer, base: ModelFolder | None, trust_remote_code: bool) -> Loaded | None:
    """The files to start from. The base's come first, since an adapter's may lack some that other tools need."""
    own = as_loaded(tokenizer)
    if own is not None and own.folder == base:
        return own
    named = ModelFolder(str(tokenizer.name_or_path))
    for folder in filter(None, (base, named if own is None and named.name and named.is_local else None)):
        with suppress(NoTokenizer):
            original = own_tokenizer(folder, trust_remote_code)
            if _only_adds_to(tokenizer, original):
                return as_loaded(original)
    return own


def _only_adds_to(tokenizer: Tokenizer, original: Tokenizer) -> bool:
    if tokenizer.vocab_size != original.vocab_size or state_of(tokenizer).probe != state_of(original).probe:
        return False
    return bool(original.get_vocab().items() <= tokenizer.get_vocab().items())


def _class_name(tokenizer: Tokenizer) -> str:
    """Under a name that transformers 4 knows too."""
    return type(tokenizer).__name__.replace("TokenizersBackend", "PreTrainedTokenizerFast")


def _restate(folder: Path, tokenizer: Tokenizer, state: TokenizerState, before: TokenizerState | None) -> None:
    """Writes the state into every file that has a part of it. With no `before`, transformers has just saved them."""
    config = _read(folder / _CONFIG)
    special = state.special | {"additional_special_tokens": state.other_special}
    for key in ("extra_special_tokens", "model_specific_special_tokens", "is_local", "local_files_only"):
        config.pop(key, None)
    config |= dict.fromkeys(before.special if before else ()) | special | {"added_tokens_decoder": state.added}
    if own := {name: token for name, token in state.special.items() if name not in tokenizer.SPECIAL_TOKENS_ATTRIBUTES}:
        config["extra_special_tokens"] = own  # such as `image_token`
    config |= {name: value for name, value in state.settings.items() if not before or value != before.settings[name]}
    if before is None or config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = _class_name(tokenizer)
    if (folder / _WHOLE).is_file():  # transformers 5 goes by that file, and some classes of version 4 by these keys
        empty = tokenizer.encode("")
        starts = empty[:1] == [tokenizer.bos_token_id]
        config |= {"add_bos_token": starts, "add_eos_token": empty[starts:][-1:] == [tokenizer.eos_token_id]}
    if before is not None and state.template != before.template:
        config.pop("chat_template", None)
        tokenizer.save_chat_templates(folder, {}, None, save_jinja_files=True)  # the form that every other tool reads
    if state.template and (before is None or state.template != before.template):
        processor = _read(folder / "processor_config.json")
        if processor.pop("chat_template", None):
            _write(folder / "processor_config.json", processor)
    _write(folder / _CONFIG, config)
    if (folder / _SPECIAL).is_file():
        _write(folder / _SPECIAL, special)
    if before is not None and state.added != before.added:
        _restate_added(folder, state, tokenizer.vocab_size)


def _restate_added(folder: Path, state: TokenizerState, first_new: int) -> None:
    if (folder / _ADDED).is_file():
        new = {token["content"]: index for index, token in state.added.items() if index >= first_new}
        _write(folder / _ADDED, _read(folder / _ADDED) | new)
    if (folder / _WHOLE).is_file():
        # Only the list is parsed, as a large vocabulary would take hundreds of MiB. Latin-1 keeps every other byte.
        text = (folder / _WHOLE).read_bytes().decode("latin-1")
        added = json.dumps([{"id": index} | token for index, token in state.added.items()], indent=2)
        if found := _ADDED_LIST.search(text):
            parts = [text[: found.end()], added, text[json.JSONDecoder().raw_decode(text, found.end())[1] :]]
        else:
            parts = ['{"added_tokens": ', added, ",", text.partition("{")[2]]
        with (folder / _WHOLE).open("w", encoding="latin-1", newline="") as stream:
            stream.writelines(parts)


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _write(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def own_code(folder: ModelFolder, configs: Sequence[str]) -> dict[str, Path]:
    """Finds the modules that these JSON files name in `auto_map`, and all that those import. None of them is run."""
    texts = [path.read_bytes() for name in configs if (path := folder.find(name))]
    wanted = [module for text in texts for entry in _AUTO_MAP.findall(text) for module in _CLASS.findall(entry)]
    found: dict[str, Path] = {}
    while wanted:
        name = f"{wanted.pop().decode()}.py"
        if name not in found and (path := folder.find(name)):
            found[name] = path
            wanted += _RELATIVE_IMPORT.findall(path.read_bytes())
    return found
