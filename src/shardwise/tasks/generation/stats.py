"""Counts what an engine has read and written, and how long that took."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass


@dataclass
class GenerationStats:
    tokens: int = 0
    """Counts the new tokens, and a prompt's beams as one."""
    first_tokens: int = 0
    """Counts those that the reading of a prompt gave."""
    prompt_tokens: int = 0
    """Counts the tokens that were read, and not found in the cache."""
    cached_tokens: int = 0
    passes: int = 0
    """Counts only the main model's forward passes."""
    cut: int = 0
    """Counts the completions cut at the limit on new tokens."""
    short: int = 0
    """Counts the prompts for which a beam search found fewer completions than were asked for."""
    reading_seconds: float = 0
    writing_seconds: float = 0

    @classmethod
    def of_ranks(cls, ranks: Iterable["GenerationStats"]) -> "GenerationStats":
        each = list(map(asdict, ranks))
        return cls(**{name: (max if "seconds" in name else sum)(own[name] for own in each) for name in each[0]})

    @property
    def seconds(self) -> float:
        return self.reading_seconds + self.writing_seconds

    @property
    def reading_rate(self) -> float:
        return self.prompt_tokens / max(self.reading_seconds, 1e-9)

    def __str__(self) -> str:
        rates = f"read {self.prompt_tokens:,} at {self.reading_rate:,.1f} tokens/s"
        if self.writing_seconds:
            rate = (self.tokens - self.first_tokens) / self.writing_seconds
            rates += f", wrote at {rate:,.1f} tokens/s, {self.tokens / self.passes:.1f} tokens a pass"
        some = "1 completion was" if self.cut == 1 else f"{self.cut:,} completions were"
        cut = f". {some} cut at the limit on new tokens (--max-new-tokens)" if self.cut else ""
        return f"{self.tokens:,} tokens in {self.seconds:,.2f} s: {rates}{cut}"
