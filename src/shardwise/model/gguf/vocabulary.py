"""The tokens in a GGUF file's metadata, and which of them begin and end a text."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from shardwise.model.gguf.metadata import Metadata

# A file names one end token. Like llama.cpp, we also stop at the control tokens that are known to end a turn.
_ENDS = frozenset(
    {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<eos>"}
    | {"<|end|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>"}
)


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
        self.kinds = self.for_each("token_type", int) if "token_type" in keys else [Kind.NORMAL] * len(self.tokens)

    def for_each(self, key: str, kind: type) -> list[Any]:
        """An array that has a value for each token."""
        values: list[Any] = self.keys.items(key, kind)
        if len(values) != len(self.tokens):
            raise self.keys.invalid(key, f"has {len(values)} values for {len(self.tokens)} tokens")
        return values

    def id_of(self, role: str) -> int | None:
        """For bos, eos, eot, eom, unknown or padding. Some converters write an id out of range to say none."""
        index = self.keys.get(f"{role}_token_id", int, -1)
        return index if 0 <= index < len(self.tokens) else None

    def end_ids(self) -> list[int]:
        added = (Kind.CONTROL, Kind.USER_DEFINED)
        known = {token: at for at, token in enumerate(self.tokens) if token in _ENDS and self.kinds[at] in added}
        if "<|return|>" in known:  # for gpt-oss, <|end|> ends only the reasoning before the answer
            known.pop("<|end|>", None)
        ids = (*map(self.id_of, ("eos", "eot", "eom")), *known.values())
        return list(dict.fromkeys(each for each in ids if each is not None))
