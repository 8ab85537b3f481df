"""Turns what a search finds into completions, or into a stream of text."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from shardwise.compat import Tokenizer
from shardwise.data.chat.reply_form import ReplyForm
from shardwise.tasks.generation.reply import Expected, ReplyParser
from shardwise.tasks.generation.search import Hypothesis, Search, TopLogprobs
from shardwise.tasks.generation.settings import Request
from shardwise.tasks.generation.text import tidies_spaces


@dataclass(frozen=True)
class Completion:
    text: str
    """For a chat this is the answer alone, without its reasoning and tool calls."""
    token_ids: list[int]
    """Holds the new tokens, with the end token if one was produced."""
    score: float
    """A beam has transformers' `sequences_scores`, and any other completion the log-probability of the tokens."""
    finish_reason: str
    """This is `stop` for an end token or a stop string, or `length`."""
    token_logprobs: list[float] | None = None
    """With `logprobs`, this holds the model's log-probability of each token, before any processor or temperature."""
    top_logprobs: list[TopLogprobs] | None = None
    """With `top_logprobs`, this holds the tokens that the model found likeliest at each place."""
    prompt_tokens: int = 0
    cached_tokens: int = field(default=0, compare=False)
    """Counts the prompt's tokens that were not read again."""
    stop_string: str | None = None
    reasoning: str | None = None
    reasoning_tokens: int = 0
    tool_calls: list[dict[str, Any]] | None = None
    """A chat has a list, in which each call has its `name` and `arguments`."""


@dataclass(frozen=True)
class Delta:
    """Holds what one token adds to a streamed completion."""

    index: int
    """Says which of the request's completions it belongs to."""
    text: str
    token_ids: tuple[int, ...]
    token_logprobs: tuple[float, ...]
    top_logprobs: tuple[TopLogprobs, ...]
    reasoning: str = ""
    tool_calls: Sequence[dict[str, Any]] = ()
    """They come whole, with the completion's last token."""


class Piece(str):
    """Holds a part of a stream's text. In a chat it may be empty, and bring reasoning or tool calls instead."""

    reasoning: str | None
    tool_calls: list[dict[str, Any]]

    @classmethod
    def of(cls, delta: Delta) -> "Piece":
        piece = cls(delta.text)
        piece.reasoning, piece.tool_calls = delta.reasoning or None, list(delta.tool_calls)
        return piece


def assistant_message(answer: str, reasoning: str, calls: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Returns a reply as a message in transformers' form, which has no key for a part that is empty."""
    parts = {"reasoning_content": reasoning, "tool_calls": [{"type": "function", "function": call} for call in calls]}
    return {"role": "assistant", "content": answer} | {name: part for name, part in parts.items() if part}


class Writer:
    """Makes the text of one request."""

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self._tokenizer, self._request, self._settings = tokenizer, request, request.settings
        self.reaches_stop = self._parser().reaches_stop if self._settings.stop else lambda _: False
        self._streams = [self._parser() for _ in range(self._settings.rows)] if request.streamed else []
        self._given = Counter[int]()

    def _parser(self) -> ReplyParser:
        tidy = self._settings.schema is None and tidies_spaces(self._tokenizer)  # a schema's strings stay as they are
        expected = self._request.expected or Expected(self._tokenizer, ReplyForm())
        return ReplyParser(expected, self._request.start, self._settings.stop, tidy)

    def deltas(self, search: Search) -> list[Delta]:
        """Returns one for each token not yet given. Beam search gives all at its end, as any beam may yet win."""
        if not self._streams or (search.rows and self._settings.searches_beams):
            return []
        deltas = []
        for index, found in enumerate(search.results()):
            for at in range(self._given[index], len(found.tokens)):
                parser, new = self._streams[index], slice(at, at + 1)
                if found.tokens[at] not in self._settings.end_tokens:
                    parser.add(found.tokens[at])
                text = parser.take(final=at + 1 == len(found.tokens) and search.has_ended(found))
                of_token = found.tokens[new], found.logprobs[new], found.tops[new]
                deltas.append(Delta(index, text, *of_token, parser.take_reasoning(), tuple(parser.calls)))
            self._given[index] = len(found.tokens)
        return deltas

    def completion(self, found: Hypothesis, cached: int) -> Completion:
        options, parser = self._settings.options, self._parser()
        return Completion(
            parser.finish([token for token in found.tokens if token not in self._settings.end_tokens]),
            list(found.tokens),
            found.score,
            "stop" if found.stopped or parser.stop_string else "length",
            list(found.logprobs) if options.logprobs else None,
            list(found.tops) if options.top_logprobs else None,
            len(self._request.prompt),
            cached,
            stop_string=parser.stop_string,
            reasoning=parser.take_reasoning() or None,
            reasoning_tokens=parser.reasoning_tokens,
            tool_calls=parser.calls if self._request.turn else None,
        )
