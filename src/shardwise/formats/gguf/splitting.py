"""How each byte-level vocabulary splits a text before merging. A GGUF file holds only the name of the way."""

from dataclasses import dataclass

_SUFFIX = r"'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_SUFFIX}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _words(digits: int, letters: str = r"\p{L}") -> str:
    """The pattern of GPT-4, with runs of at most so many digits."""
    words = f"(?i:{_SUFFIX})|{_LEAD}[{letters}]+"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"


def _cased_words(digits: int, suffix: str = "") -> str:
    """The pattern of GPT-4o, which also splits where the case changes."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|{_SPACES}"


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]
    """Applied in turn. Each match becomes a piece of its own."""
    composes: bool = False
    """Whether the text is first normalised to NFC."""
    whole_words: bool = False
    """Whether a piece that is in the vocabulary is taken without merging."""
    adds_bos: bool = False
    """For a file that does not say."""


_NAMES = {
    ("gpt-2", "phi-2", "granite-docling"): Splitting((_GPT2,)),
    ("olmo", "mpt"): Splitting((_GPT2,), composes=True),
    ("smollm", "starcoder", "refact"): Splitting((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): Splitting((_words(3),), whole_words=True, adds_bos=True),
    ("dbrx", "smaug-bpe"): Splitting((_words(3),)),
    ("qwen2", "deepseek-r1-qwen"): Splitting((_words(1),), composes=True),
    ("qwen35",): Splitting((_words(1, r"\p{L}\p{M}"),), composes=True),
    ("tekken",): Splitting((_cased_words(1),), whole_words=True, adds_bos=True),
    ("gpt-4o",): Splitting((_cased_words(3, f"(?i:{_SUFFIX})?"),), whole_words=True),
    ("deepseek-coder",): Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"[一-龥ࠀ-一가-퟿]+", r"\p{N}")),
}
SPLITTINGS = {name: splitting for names, splitting in _NAMES.items() for name in names}
"""By the value of tokenizer.ggml.pre."""
