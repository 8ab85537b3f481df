"""Sums up requests for the planner, which never sees the requests themselves."""

from dataclasses import dataclass, replace

from shardwise.options.generation import GenerationOptions
from shardwise.tasks.generation.settings import USUAL_NEW_TOKENS, Request

_NOT_SIZES = ("obstacle", "options")


@dataclass(frozen=True)
class Capacity:
    """Adding two gives the capacity for the requests of both."""

    prompts: int = 0
    tokens: int = 0
    """Counts the tokens of all prompts. Each other number is the largest that any one request needs."""
    longest: int = 0
    new_tokens: int = 0
    fewest: int = 0
    """This many new tokens must fit. A limit that was given must fit whole, and a default one may be cut to this."""
    rows: int = 0
    beams: bool = False
    token_bytes: int = 0
    """A request's results take this much for each new token."""
    schema_bytes: int = 0
    schema_row_bytes: int = 0
    results_kept: bool = False
    """Says whether the caller holds all results until the last has come."""
    served_bytes: int = 0
    """A server holds this much for requests that are not known yet."""
    obstacle: str | None = None
    """Says why no draft can be used."""
    options: GenerationOptions = GenerationOptions()  # noqa: RUF009 (it is frozen)
    """These are the last request's. They give the batch size and the draft, which change no answer."""

    @classmethod
    def of(cls, request: Request) -> "Capacity":
        settings, length, new_tokens = request.settings, len(request.prompt), request.new_tokens
        usual = max(settings.options.min_new_tokens or 0, USUAL_NEW_TOKENS)
        fewest = new_tokens if settings.options.max_new_tokens else min(new_tokens, usual)
        return cls(
            *(1, length, length, new_tokens, fewest, settings.rows, settings.searches_beams),
            token_bytes=settings.token_bytes,
            schema_bytes=settings.schema.held_bytes if settings.schema else 0,
            schema_row_bytes=settings.schema.row_bytes(new_tokens) if settings.schema else 0,
            obstacle=settings.against_drafts,
            options=settings.options,
        )

    def __add__(self, other: "Capacity") -> "Capacity":
        sizes = {name: max(size, getattr(other, name)) for name, size in vars(self).items() if name not in _NOT_SIZES}
        sizes |= {"prompts": self.prompts + other.prompts, "tokens": self.tokens + other.tokens}
        return replace(other, obstacle=self.obstacle or other.obstacle, **sizes)

    def covers(self, other: "Capacity") -> bool:
        return all(size >= getattr(other, name) for name, size in vars(self).items() if name not in _NOT_SIZES)
