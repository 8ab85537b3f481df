"""How each byte-level vocabulary splits a text before merging. A GGUF file holds only the name of the way."""

from dataclasses import dataclass

_SUFFIX = r"'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UNCASED, _ENDING = r"\p{Lm}\p{Lo}\p{M}", f"(?i:{_SUFFIX})?"
_CJK = "[一-龥ࠀ-一가-퟿]+"
_DEEPSEEK_2 = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10D0}-\x{10FF}\x{1D400}-\x{1D7FF}]]+",  # most letters that have case
    r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+",
    r"\s+\z",
)
_DEEPSEEK_3 = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+"
_GPT2 = rf"{_SUFFIX}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _words(digits: int, letters: str = r"\p{L}") -> str:
    """The pattern of GPT-4, with runs of at most so many digits."""
    words = f"(?i:{_SUFFIX})|{_LEAD}[{letters}]+"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"


def _cased_words(digits: int, suffix: str = "", among: str = "", ends: str = "/") -> str:
    """The pattern of GPT-4o, which also splits where the case changes. `among` narrows what counts as a letter."""
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}{_UNCASED}{among}]", rf"[\p{{Ll}}{_UNCASED}{among}]"
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{ends}]*|\s*[\r\n]+|{_SPACES}"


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
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"): Splitting((_words(3),), whole_words=True, adds_bos=True),
    ("dbrx", "smaug-bpe", "chatglm-bpe"): Splitting((_words(3),)),
    ("glm4",): Splitting((_words(3),), whole_words=True),
    ("qwen2", "deepseek-r1-qwen"): Splitting((_words(1),), composes=True),
    ("qwen35",): Splitting((_words(1, r"\p{L}\p{M}"),), composes=True),
    ("tekken", "pixtral"): Splitting((_cased_words(1),), whole_words=True, adds_bos=True),
    ("gpt-4o", "llama4"): Splitting((_cased_words(3, _ENDING),), whole_words=True),
    ("minimax-m2",): Splitting((_cased_words(3, _ENDING),), composes=True),
    ("kimi-k2",): Splitting((r"\p{Han}+|" + _cased_words(3, _ENDING, r"&&[^\p{Han}]", ""),), whole_words=True),
    ("deepseek-coder",): Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    ("deepseek-llm",): Splitting((*_DEEPSEEK_2, _CJK, r"\p{N}+")),
    ("deepseek-v3",): Splitting((r"\p{N}{1,3}", r"[一-龥\x{3040}-\x{30FF}]+", f"{_DEEPSEEK_3}|{_SPACES}")),
}
SPLITTINGS = {name: splitting for names, splitting in _NAMES.items() for name in names}
"""By the value of tokenizer.ggml.pre."""
