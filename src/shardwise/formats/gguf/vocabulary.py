"""The tokens in a GGUF file's metadata, and which of them begin and end a text."""

import tomllib
from collections.abc import Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any

from shardwise.formats.gguf.metadata import Metadata

_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
_ENDS = frozenset(_TABLE["ends"])
SPLITTINGS = {name: splitting for splitting in _TABLE["splittings"] for name in splitting["names"]}
PATTERNS = {name: "|".join(alternatives) for name, alternatives in _TABLE["patterns"].items()}


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    def __init__(self, name: str, metadata: Mapping[str, Any]) -> None:
        self.keys = keys = Metadata(name, metadata, "tokenizer.ggml.")
        self.tokens = keys.items("tokens", str) if "tokens" in keys else []
        self.kinds = keys.items("token_type", int) if "token_type" in keys else [Kind.NORMAL] * len(self.tokens)
        if len(self.kinds) != len(self.tokens):
            raise keys.invalid("token_type", f"has {len(self.kinds)} values for {len(self.tokens)} tokens")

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
