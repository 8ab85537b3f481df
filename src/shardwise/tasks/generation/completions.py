"""Turns what the scheduler finds into completions, or into a stream of text."""

from collections import abc
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

from shardwise.compat import Tokenizer
from shardwise.runtime.examples import Example
from shardwise.runtime.runner import Runner
from shardwise.tasks.generation.beam import BeamSearch
from shardwise.tasks.generation.picking import NonFinite
from shardwise.tasks.generation.requests import Job
from shardwise.tasks.generation.sampling import Sampling
from shardwise.tasks.generation.scheduler import GenerationStats, Scheduler, TokenBudget
from shardwise.tasks.generation.search import Hypothesis, Search
from shardwise.tasks.generation.settings import Request, Settings
from shardwise.tasks.generation.text import Transcript, tidies_spaces


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    """Holds the new tokens, with the end token if one was produced."""
    score: float
    """A beam has transformers' `sequences_scores`, and any other completion the log-probability of the tokens."""
    finish_reason: str
    """This is `stop` for an end token or a stop string, or `length`."""
    token_logprobs: list[float] | None = None
    """With `logprobs`, this holds the model's log-probability of each token, before any processor or temperature."""


class Completer:
    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        settings: Settings,
        tally: GenerationStats,
        assistant: Callable[[], Runner] | None,
        room: TokenBudget | None = None,
    ) -> None:
        self._runner, self._tokenizer, self._settings = runner, tokenizer, settings
        self._tally, self._assistant, self._room = tally, assistant, room
        self._tidy = settings.schema is None and tidies_spaces(tokenizer)  # a schema's strings must stay as they are

    def complete(self, jobs: Iterator[Job]) -> Iterator[list[tuple[int, list[Completion]]]]:
        """Yields after each pass, with the index and the completions of each job that ended in it."""
        for advanced in self._passes(jobs, repeatable=False):
            yield [
                (search.job.index, [self._completion(search.request, each) for each in search.results()])
                for search in advanced
                if not search.rows
            ]

    def stream(self, job: Job) -> abc.Generator[str, None, None]:
        """Yields pieces of the best completion. Beam search gives one piece, as any beam may yet win."""
        transcript, given = self._transcript(job.request), 0
        with closing(self._passes(iter([job]), repeatable=True)) as passes:
            for (search,) in passes:
                if isinstance(search, Sampling) or not search.rows:
                    # A search that begins again makes its earlier tokens again.
                    for token in search.results()[0].tokens[given:]:
                        given += 1
                        if token not in self._settings.end_tokens:
                            transcript.add(token)
                        yield from filter(None, [transcript.take()])
        yield from filter(None, [transcript.take(final=True)])

    def _passes(self, jobs: Iterator[Job], *, repeatable: bool) -> abc.Generator[list[Search], None, None]:
        scheduler = Scheduler(self._runner, self._settings, self._search, self._tally, self._assistant, self._room)
        try:
            yield from scheduler.run(jobs, repeatable=repeatable)
        except NonFinite as error:
            example = self._example(error.search.request, error.search.rows[0])
        else:
            return
        raise self._runner.non_finite([example])  # outside `except`, whose traceback holds the cache

    def _search(self, job: Job) -> Search:
        kind = BeamSearch if self._settings.searches_beams else Sampling
        stop = self._transcript(job.request).reaches_stop if self._settings.stop else lambda _: False
        return kind(job, self._settings, stop)

    def _transcript(self, request: Request) -> Transcript:
        return Transcript(self._tokenizer, request.start, self._settings.stop, self._tidy)

    def _completion(self, request: Request, found: Hypothesis) -> Completion:
        written = [token for token in found.tokens if token not in self._settings.end_tokens]
        reason = "stop" if found.stopped else "length"
        logprobs = list(found.logprobs) if self._settings.options.logprobs else None
        return Completion(self._transcript(request).finish(written), list(found.tokens), found.score, reason, logprobs)

    def _example(self, request: Request, row: Hypothesis) -> Example:
        """Returns the row so far, with one more token so that the position that failed is scored."""
        if self._runner.structure.is_encoder_decoder:
            return Example(request.prompt, [*row.tokens, 0])
        return Example([*request.prompt, *row.tokens, 0], [*request.prompt, *row.tokens, 0])
