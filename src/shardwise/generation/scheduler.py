"""The one decode loop. A step is: let prompts join, run the model, pick tokens, and let finished prompts leave."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from itertools import chain, islice

from shardwise.generation.drafts import AssistantDraft, Draft, LookupDraft, SelfDraft
from shardwise.generation.picking import Picker
from shardwise.generation.requests import Job
from shardwise.generation.search import Search
from shardwise.generation.settings import Settings
from shardwise.generation.speculation import Speculation
from shardwise.runtime.decode.decoding import Decoding
from shardwise.runtime.decode.pooled_decoding import PooledDecoding
from shardwise.runtime.limits import MOST_LEAD, SORTED_BATCHES
from shardwise.runtime.runner import Runner

_FREE_SHARE = 8  # prompts join once this share of the batch is free, because reading them takes a pass of its own

Admit = Callable[[Sequence[Search]], list[Job]]
"""From the running searches to the jobs that join them now."""


@dataclass
class Tally:
    tokens: int = 0
    passes: int = 0
    """That gave tokens. A draft's are not counted."""
    seconds: float = 0

    @classmethod
    def of_ranks(cls, tallies: Iterable["Tally"]) -> "Tally":
        tokens, passes, seconds = zip(*map(astuple, tallies), strict=True)
        return cls(sum(tokens), sum(passes), max(seconds))

    @property
    def rate(self) -> float:
        return self.tokens / max(self.seconds, 1e-9)

    def __str__(self) -> str:
        in_a_pass = self.tokens / max(self.passes, 1)
        return (
            f"{self.tokens:,} tokens in {self.seconds:,.2f} s: {self.rate:,.1f} tokens/s, {in_a_pass:.1f} tokens a pass"
        )


class Scheduler:
    def __init__(
        self,
        runner: Runner,
        settings: Settings,
        new_search: Callable[[Job], Search],
        tally: Tally,
        assistant: Callable[[], Runner] | None,
    ) -> None:
        """`assistant` is called only if the runner's limit asks for its drafts."""
        self._runner, self._settings, self._new_search = runner, settings, new_search
        self._tally, self._assistant = tally, assistant
        self._unfinished: dict[int, Job] = {}

    def run(self, jobs: Iterator[Job], *, repeatable: bool) -> Generator[list[Search], None, None]:
        """After each pass, the searches that it advanced. Those without rows are finished.

        If an accelerator runs out of memory, the unfinished ones begin again. They pick the same tokens only if they
        are greedy, seeded or `repeatable`.
        """
        return self._runner.retrying(partial(self._attempt, jobs, repeatable or self._settings.seed is not None))

    def _attempt(self, rest: Iterator[Job], repeatable: bool) -> Iterator[list[Search]]:
        jobs = chain(list(self._unfinished.values()), map(self._taken, rest))
        limit = self._runner.limit
        picker = Picker(self._settings, repeatable=repeatable or limit.draft is not None)
        if pooled := self._runner.pooled_decoding():
            draft = self._draft(pooled, picker)
            speculation = Speculation(pooled, picker, draft) if draft else None
            yield from self._decode(pooled, _as_others_end(jobs, limit.prompts), picker, speculation)
            return
        while window := list(islice(jobs, SORTED_BATCHES * limit.prompts)):
            sizes = [len(job.request.prompt) for job in window], [job.request.new_tokens for job in window]
            for places, decoding in self._runner.decodings(*sizes, self._settings.rows):
                yield from self._decode(decoding, _all_at_once([window[at] for at in places]), picker)
                del decoding  # its cache must be gone before the next is made

    def _taken(self, job: Job) -> Job:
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
            except GeneratorExit:  # a stream that its reader gave up is as good a prefix as any
                break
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


def _all_at_once(jobs: list[Job]) -> Admit:
    waiting = deque([jobs])
    return lambda _: waiting.popleft() if waiting else []


def _as_others_end(jobs: Iterator[Job], most: int) -> Admit:
    taken: dict[int, int] = {}
    """How many jobs came before each that is running."""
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
