"""Runs the decode loop. Each step admits prompts, runs the model, picks tokens and retires finished prompts."""

import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from shardwise.runtime.decode.decoding import Decoding
from shardwise.runtime.decode.pooled_decoding import PooledDecoding
from shardwise.runtime.limits import MOST_LEAD, SORTED_BATCHES
from shardwise.runtime.runner import Runner
from shardwise.tasks.generation.drafts import AssistantDraft, Draft, LookupDraft, SelfDraft
from shardwise.tasks.generation.picking import Picker
from shardwise.tasks.generation.requests import Job
from shardwise.tasks.generation.search import Hypothesis, Search
from shardwise.tasks.generation.settings import Settings
from shardwise.tasks.generation.speculation import Speculation

_FREE_SHARE = 8  # prompts join once this share of the batch is free, because reading them takes a pass of its own

Admit = Callable[[Sequence[Search]], list[Job]]
"""Takes the running searches, and returns the jobs to add."""


class TokenBudget(NamedTuple):
    """Says how many new tokens the plan holds, if that is fewer than the requests allow."""

    new_tokens: int
    enlarged: Callable[[], tuple[Runner, "TokenBudget | None"] | None]
    """Plans again for more new tokens, or returns None if no more fit."""


class _Outgrown(Exception):
    """A completion has filled its room without ending."""


@dataclass
class GenerationStats:
    tokens: int = 0
    passes: int = 0
    """Counts only the main model's forward passes."""
    seconds: float = 0
    cut: int = 0
    """Counts the completions cut at the limit on new tokens."""

    @classmethod
    def of_ranks(cls, tallies: Iterable["GenerationStats"]) -> "GenerationStats":
        tokens, passes, seconds, cut = zip(*map(astuple, tallies), strict=True)
        return cls(sum(tokens), sum(passes), max(seconds), sum(cut))

    @property
    def rate(self) -> float:
        return self.tokens / max(self.seconds, 1e-9)

    def __str__(self) -> str:
        in_a_pass = self.tokens / max(self.passes, 1)
        speed = f"{self.rate:,.1f} tokens/s, {in_a_pass:.1f} tokens a pass"
        some = "1 completion was" if self.cut == 1 else f"{self.cut:,} completions were"
        cut = f". {some} cut at the limit on new tokens (--max-new-tokens)" if self.cut else ""
        return f"{self.tokens:,} tokens in {self.seconds:,.2f} s: {speed}{cut}"


class Scheduler:
    def __init__(
        self,
        runner: Runner,
        settings: Settings,
        new_search: Callable[[Job], Search],
        tally: GenerationStats,
        assistant: Callable[[], Runner] | None,
        room: TokenBudget | None,
    ) -> None:
        """`assistant` is called only if the runner's limit asks for its drafts."""
        self._runner, self._settings, self._new_search = runner, settings, new_search
        self._tally, self._assistant = tally, assistant
        self._room, self._cut_at = room, sys.maxsize
        self._unfinished: dict[int, Job] = {}

    def run(self, jobs: Iterator[Job], *, repeatable: bool) -> Generator[list[Search], None, None]:
        """Yields the searches that each pass advanced. Those without rows are finished.

        If an accelerator runs out of memory or a completion outgrows its room, the unfinished ones begin again. They
        pick the same tokens only if they are greedy, seeded or `repeatable`.
        """
        # Drawing the long samples afresh would favour short ones.
        repeatable = repeatable or self._settings.seed is not None or self._room is not None
        while True:
            with suppress(_Outgrown):
                yield from self._runner.retrying(partial(self._attempt, jobs, repeatable))
                return
            assert self._room is not None
            if larger := self._room.enlarged():
                self._runner, self._room = larger
            else:
                self._cut_at, self._room = self._room.new_tokens, None

    def _attempt(self, rest: Iterator[Job], repeatable: bool) -> Iterator[list[Search]]:
        jobs = map(self._taken, chain(list(self._unfinished.values()), rest))
        room = self._room.new_tokens if self._room else sys.maxsize
        limit = self._runner.limit
        picker = Picker(self._settings, repeatable=repeatable or limit.draft is not None)
        if pooled := self._runner.pooled_decoding():
            draft = self._draft(pooled, picker)
            speculation = Speculation(pooled, picker, draft) if draft else None
            yield from self._decode(pooled, _as_others_end(jobs, limit.prompts), picker, speculation)
            return
        while window := list(islice(jobs, SORTED_BATCHES * limit.prompts)):
            sizes = [len(job.request.prompt) for job in window], [min(job.request.new_tokens, room) for job in window]
            for places, decoding in self._runner.decodings(*sizes, self._settings.rows):
                yield from self._decode(decoding, _all_at_once([window[at] for at in places]), picker)
                del decoding  # its cache must be gone before the next is made

    def _taken(self, job: Job) -> Job:
        if job.request.new_tokens > self._cut_at:
            job = replace(job, request=replace(job.request, new_tokens=self._cut_at))
        self._unfinished[job.index] = job
        return job

    def _draft(self, decoding: PooledDecoding, picker: Picker) -> Draft | None:
        limit = self._runner.limit.draft
        if limit is None:
            return None
        if limit.kind == "lookup":
            return LookupDraft(limit)
        if limit.kind == "self":
            return SelfDraft(limit, decoding, picker)
        assert self._assistant is not None
        assistant = self._assistant()
        own = assistant.pooled_decoding()
        assert own is not None
        return AssistantDraft(limit, own, picker, (assistant.structure.vocabulary, self._runner.structure.vocabulary))

    def _decode(
        self, decoding: Decoding, admit: Admit, picker: Picker, speculation: Speculation | None = None
    ) -> Iterator[list[Search]]:
        running: list[Search] = []
        parents: list[int] | None = None
        while (joining := admit(running)) or running:
            started = time.perf_counter()
            if parents is not None:
                decoding.select(parents)
            advanced = list(map(self._new_search, joining)) or running
            if joining:
                rows = sum(len(search.rows) for search in running)
                logits = decoding.start([job.request.prompt for job in joining], self._settings.decoder_start)
                parents = [*range(rows), *(rows + parent for parent in picker.advance(advanced, logits))]
                running = running + advanced
            elif (parents := speculation.step(running) if speculation else None) is None:
                parents = picker.advance(
                    running, decoding.step([row.tokens[-1] for each in running for row in each.rows])
                )
            running = [search for search in running if search.rows]
            self._count(advanced, picker, time.perf_counter() - started)
            try:
                yield advanced
            except GeneratorExit:  # an abandoned stream still leaves its prefix in the cache
                break
            if self._room and any(search.length >= self._room.new_tokens for search in running):
                raise _Outgrown
        decoding.close()
        if speculation:
            speculation.draft.close()

    def _count(self, advanced: Sequence[Search], picker: Picker, seconds: float) -> None:
        self._tally.tokens += picker.picked
        self._tally.passes += 1
        self._tally.seconds += seconds
        picker.picked = 0
        for search in advanced:
            if not search.rows:
                del self._unfinished[search.job.index]
                self._tally.cut += sum(self._was_cut(search, found) for found in search.results())

    def _was_cut(self, search: Search, found: Hypothesis) -> bool:
        """A model such as BART is forced to write its end token at the limit."""
        is_forced = self._settings.config.forced_eos_token_id is not None
        return not found.stopped or (is_forced and len(found.tokens) == search.request.new_tokens)


def _all_at_once(jobs: list[Job]) -> Admit:
    waiting = deque([jobs])
    return lambda _: waiting.popleft() if waiting else []


def _as_others_end(jobs: Iterator[Job], most: int) -> Admit:
    taken: dict[int, int] = {}
    """Maps each running job to its order of arrival."""
    count = 0

    def admit(running: Sequence[Search]) -> list[Job]:
        nonlocal taken, count
        lead = count - taken[running[0].job.index] if running else 0
        if (free := most - len(running)) < most // _FREE_SHARE or lead >= MOST_LEAD * most:
            return []
        if joining := list(islice(jobs, free)):
            taken = {search.job.index: taken[search.job.index] for search in running}
            taken |= {job.index: count + at for at, job in enumerate(joining)}
            count += len(joining)
        return joining

    return admit
