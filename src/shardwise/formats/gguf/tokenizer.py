"""Builds the tokenizer that a GGUF file's vocabulary describes, and describes a tokenizer for such a file.

transformers can too, but it splits the digits of SmolLM and Granite wrongly, and guesses where it does not know.
"""

import json
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from shardwise.compat import Tokenizer
from shardwise.errors import ShardwiseError, first_line
from shardwise.formats.gguf.location import GgufModel
from shardwise.formats.gguf.metadata import Metadata

_REMEDY = "Name a folder or hub model that has its tokenizer with --tokenizer."
_SPACE = "▁"
_TEMPLATE = "tokenizer.chat_template"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_T5_SENTINELS = 100
_TABLE = tomllib.loads(Path(__file__).with_name("vocabulary.toml").read_text("utf-8"))
_ENDS = frozenset(_TABLE["ends"])
SPLITTINGS = {name: splitting for splitting in _TABLE["splittings"] for name in splitting["names"]}
_PATTERNS = {name: "|".join(alternatives) for name, alternatives in _TABLE["patterns"].items()}
Kind = IntEnum("Kind", "NORMAL UNKNOWN CONTROL USER_DEFINED UNUSED BYTE")


class Vocabulary:
    """The tokens in a file's metadata, and which of them begin and end a text."""

    def __init__(self, name: str, metadata: Mapping[str, Any], prefix: str = "tokenizer.ggml.") -> None:
        self.keys = keys = Metadata(name, metadata, prefix)
        self.tokens = keys.items("tokens", str) if "tokens" in keys else []
        self.kinds = keys.items("token_type", int) if "token_type" in keys else [Kind.NORMAL] * len(self.tokens)
        if len(self.kinds) != len(self.tokens):
            raise keys.invalid("token_type", f"has {len(self.kinds)} values for {len(self.tokens)} tokens")

    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    def id_of(self, role: str) -> int | None:
        """The id of the token for bos, eos, eot, eom, unknown or padding, if there is one."""
        usual = _TABLE["usual_ids"].get(self.keys.get("model", str, ""), {}).get(role, -1)
        ids = self.keys.get(f"{role}_token_id", int, -1), usual
        return next((index for index in ids if 0 <= index < len(self.tokens)), None)

    def suppressed_ids(self) -> list[int]:
        """The tokens that are never to be generated."""
        return [index for index in self.keys.get("suppress_tokens", list, []) if index in range(len(self.tokens))]

    def end_ids(self) -> list[int]:
        known = {token: at for at, token in enumerate(self.tokens) if token in _ENDS}
        if "<|return|>" in known:  # for gpt-oss, <|end|> ends only the reasoning before the answer
            known.pop("<|end|>", None)
        ids = (*map(self.id_of, ("eos", "eot", "eom")), *known.values())
        return list(dict.fromkeys(each for each in ids if each is not None))


def gguf_tokenizer(model: GgufModel) -> Tokenizer:
    return tokenizer_from(model.name, next(model.headers()).metadata)


def tokenizer_from(name: str, metadata: Mapping[str, Any]) -> Tokenizer:
    vocabulary = Vocabulary(name, metadata)
    kind = vocabulary.keys.get("model", str, "none")
    if kind not in _BUILDERS or not vocabulary.tokens:
        raise ShardwiseError(f"{name} has a tokenizer of the kind '{kind}', which cannot be read.\n{_REMEDY}")
    family = f"{metadata.get('general.architecture')} {metadata.get('general.name')}"  # some Phi-3 files say llama
    is_phi3 = kind == "llama" and bool(re.search("phi-?3", family, re.IGNORECASE))
    try:
        _drop_padding(vocabulary, sentinels=_T5_SENTINELS * (kind == "t5"))
        backend, adds_bos = _BUILDERS[kind](vocabulary)
        _add_whole_tokens(backend, vocabulary, strips=is_phi3)
        # Published Gemma 4 files deny the BOS that the model needs, and llama.cpp overrides them too.
        adds_bos = kind == "gemma4" or vocabulary.keys.get("add_bos_token", bool, adds_bos)
        adds_eos = vocabulary.keys.get("add_eos_token", bool, kind == "t5")
        backend.post_processor = _framing(vocabulary, adds_bos, adds_eos)
    except ShardwiseError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ShardwiseError(f"{name} has no usable tokenizer ({first_line(error)}).\n{_REMEDY}") from error
    roles = {key: vocabulary.tokens[at] for key, role in _ROLES.items() if (at := vocabulary.id_of(role)) is not None}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=_templates(metadata), clean_up_tokenization_spaces=False, **roles
    )
    tokenizer.name_or_path = name
    return tokenizer


def _drop_padding(vocabulary: Vocabulary, sentinels: int) -> None:
    """The converter makes up a token for each spare row of the embedding, and for T5's <extra_id_N> too."""
    tokens, kinds = vocabulary.tokens, vocabulary.kinds
    end = len(tokens)
    while end and kinds[end - 1] != Kind.NORMAL and re.fullmatch(r"\[PAD\d+\]", tokens[end - 1]):
        end -= 1
    named = [f"<extra_id_{number}>" for number in reversed(range(sentinels))] * (len(tokens) - end >= sentinels)
    tokens[end:], kinds[end:] = named, [Kind.CONTROL] * len(named)


def _listed_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in vocabulary.keys.get("merges", list, [])]


def _byte_level(vocabulary: Vocabulary) -> tuple[Backend, bool]:
    keys = vocabulary.keys
    way = keys.get("pre", str, "default")
    if way not in SPLITTINGS:
        raise ShardwiseError(f"{keys.name} splits text in a way that is unknown here ('{way}').\n{_REMEDY}")
    splitting, merges = SPLITTINGS[way], _listed_merges(vocabulary)
    backend = Backend(models.BPE(vocabulary.ids(), merges, ignore_merges=splitting.get("whole_words", False)))
    splits = [pre_tokenizers.Split(Regex(_PATTERNS[name]), "isolated") for name in splitting["patterns"]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, as_bytes]), decoders.ByteLevel()
    if splitting.get("composes"):
        backend.normalizer = normalizers.NFC()
    return backend, splitting.get("adds_bos", False)


def _sentencepiece(vocabulary: Vocabulary) -> tuple[Backend, bool]:
    """It has no list of merges: any two pieces join if their sum is a token, that with the best score first."""
    tokens, kinds, scores = vocabulary.tokens, vocabulary.kinds, vocabulary.keys.items("scores", float)
    tokens[:] = [
        token.replace(_SPACE, " ") if kind == Kind.USER_DEFINED else token
        for token, kind in zip(tokens, kinds, strict=True)
    ]
    ids = vocabulary.ids()
    ranked = sorted((at for at, kind in enumerate(kinds) if kind == Kind.NORMAL), key=lambda at: -scores[at])
    merges = [
        (token[:cut], token[cut:])
        for token in map(tokens.__getitem__, ranked)
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]
    return _with_byte_fallback(vocabulary, merges, prefixed=vocabulary.keys.get("add_space_prefix", bool, True)), True


def _with_byte_fallback(vocabulary: Vocabulary, merges: list[tuple[str, str]], *, prefixed: bool) -> Backend:
    unknown = vocabulary.tokens[vocabulary.kinds.index(Kind.UNKNOWN)] if Kind.UNKNOWN in vocabulary.kinds else None
    backend = Backend(models.BPE(vocabulary.ids(), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    # As in SentencePiece itself, even a text that begins with a space gets another.
    lead = [normalizers.Prepend(_SPACE)] * prefixed
    backend.normalizer = normalizers.Sequence([*lead, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefixed)
    return backend


def _unigram(vocabulary: Vocabulary) -> tuple[Backend, bool]:
    keys, scores = vocabulary.keys, vocabulary.keys.items("scores", float)
    pieces = list(zip(vocabulary.tokens, scores[: len(vocabulary.tokens)], strict=True))
    backend = Backend(models.Unigram(pieces, vocabulary.kinds.index(Kind.UNKNOWN), byte_fallback=False))
    if "precompiled_charsmap" in keys:
        backend.normalizer = normalizers.Precompiled(bytes(keys.items("precompiled_charsmap", int)))
    scheme = "always" if keys.get("add_space_prefix", bool, False) else "never"
    splits = [pre_tokenizers.WhitespaceSplit()] * keys.get("remove_extra_whitespaces", bool, False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.Metaspace(_SPACE, scheme)])
    backend.decoder = decoders.Metaspace(_SPACE, scheme)
    return backend, False


_BUILDERS: dict[str, Callable[[Vocabulary], tuple[Backend, bool]]] = {
    "gemma4": lambda vocabulary: (_with_byte_fallback(vocabulary, _listed_merges(vocabulary), prefixed=False), True),
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "t5": _unigram,
}
"""By tokenizer.ggml.model. Each also says whether a text begins with BOS if the file does not."""


def _add_whole_tokens(backend: Backend, vocabulary: Vocabulary, *, strips: bool) -> None:
    """These are found in the text before it is split. With `strips`, the white space after most is dropped."""
    ends, whole = set(vocabulary.end_ids()), []
    for index, (token, kind) in enumerate(zip(vocabulary.tokens, vocabulary.kinds, strict=True)):
        special = kind in (Kind.CONTROL, Kind.UNKNOWN) or index in ends
        if special or kind == Kind.USER_DEFINED:
            rstrip = strips and token not in ("<unk>", "<s>", "<|endoftext|>")
            whole.append(AddedToken(token, special=special, normalized=False, rstrip=rstrip))
    backend.add_tokens(whole)


def _framing(vocabulary: Vocabulary, adds_bos: bool, adds_eos: bool) -> processors.TemplateProcessing:
    wanted = {"bos": adds_bos, "eos": adds_eos}
    ids = {role: at for role, adds in wanted.items() if adds and (at := vocabulary.id_of(role)) is not None}
    before, after = (["bos"] * ("bos" in ids), ["eos"] * ("eos" in ids))
    specials = [{"id": role, "ids": [at], "tokens": [vocabulary.tokens[at]]} for role, at in ids.items()]
    single = [*before, "$A", *after]
    return processors.TemplateProcessing(single, [*single, *before, "$B", *after], specials)


def _templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    found = {
        key.removeprefix(_TEMPLATE).lstrip(".") or "default": value
        for key, value in metadata.items()
        if key.startswith(_TEMPLATE) and isinstance(value, str)
    }
    return found if found.keys() - {"default"} else found.get("default")


def vocabulary_of(tokenizer: Tokenizer, rows: int, ends: Collection[int]) -> dict[str, Any] | None:
    """Returns the metadata for an embedding of this many `rows`, or None if a file cannot describe the tokenizer."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    ways = [*({"model": "gpt2", "pre": name} for name in SPLITTINGS), *_TABLE["sentencepiece"]]
    tried = ((way, _BUILDERS[way["model"]](Vocabulary("", way, prefix=""))[0]) for way in ways)
    keys = next((dict(way) for way, empty in tried if backend and _behaviour(empty) == _behaviour(backend)), None)
    # llama.cpp knows many end tokens by their text, and a file can name two more.
    unknown = [at for at in ends if at != tokenizer.eos_token_id and tokenizer.convert_ids_to_tokens(at) not in _ENDS]
    if backend is None or keys is None or unknown[2:]:
        return None
    tokens, added = [*map(backend.id_to_token, range(rows))], backend.get_added_tokens_decoder()
    keys["tokens"] = [token or f"[PAD{at}]" for at, token in enumerate(tokens)]
    keys["token_type"] = [_kind_of(token, added.get(at)) for at, token in enumerate(tokens)]
    merges = json.loads(backend.model.__getstate__())["merges"]
    if keys["model"] == "llama":
        ranks = {"".join(pair): rank for rank, pair in enumerate(merges)}
        keys["scores"] = [-float(ranks.get(token, len(merges))) for token in tokens]
    else:
        keys["merges"] = [*map(" ".join, merges)]
    keys |= {f"{role}_token_id": getattr(tokenizer, f"{name}_id") for name, role in _ROLES.items()}
    keys |= dict(zip(("eot_token_id", "eom_token_id"), unknown, strict=False))
    first, *_, last = tokenizer.encode("a a")
    keys |= {"add_bos_token": first == tokenizer.bos_token_id, "add_eos_token": last == tokenizer.eos_token_id}
    given = tokenizer.chat_template
    templates = given if isinstance(given, dict) else {"default": given}
    named = {f"{_TEMPLATE}.{name}".removesuffix(".default"): each for name, each in templates.items()}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | named


def _behaviour(backend: Backend) -> tuple[Any, ...]:
    """Shows what a tokenizer does besides merging: how it cuts a varied text, and what it does with the pieces."""
    text = backend.normalizer.normalize_str(_TABLE["probe"]) if backend.normalizer else _TABLE["probe"]
    pieces = [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]
    added = backend.get_added_tokens_decoder().values()
    takes_spaces = any(each.lstrip or each.rstrip or (each.normalized and _SPACE in each.content) for each in added)
    return pieces, takes_spaces, *(getattr(backend.model, name, None) for name in ("byte_fallback", "ignore_merges"))


def _kind_of(token: str | None, added: AddedToken | None) -> Kind:
    if token is None:
        return Kind.UNUSED
    if added and token.strip(_SPACE):  # Gemma lists its runs of spaces as added, and merging is what makes them
        return Kind.CONTROL if added.special else Kind.USER_DEFINED
    return Kind.BYTE if re.fullmatch("<0x..>", token) else Kind.NORMAL
