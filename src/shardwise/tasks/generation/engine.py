"""Answers requests as they come and go. Each step admits some, reads their prompts and writes the others' tokens."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import torch

from shardwise.compat import Tokenizer
from shardwise.errors import ShardwiseError
from shardwise.runtime.decode.decoding import Decoding
from shardwise.runtime.runner import Runner
from shardwise.tasks.generation.completions import Completion, Delta
from shardwise.tasks.generation.drafts import Draft
from shardwise.tasks.generation.job import Job
from shardwise.tasks.generation.picking import Picker
from shardwise.tasks.generation.search import TopLogprobs
from shardwise.tasks.generation.settings import Request
from shardwise.tasks.generation.stats import GenerationStats


@dataclass(frozen=True)
class Output:
    """Tells what a step did for one request. A request that is not streamed has none between reading and its end."""

    request: int
    read: int
    """Counts the prompt's tokens that have been read or were cached."""
    deltas: Sequence[Delta] = ()
    completions: list[Completion] | None = None
    error: Exception | None = None
    """The request failed with this, and the others go on."""
    prompt_logprobs: list[tuple[float, TopLogprobs]] | None = None
    """If asked for, this comes with the completions, and has an entry for each prompt token after the first."""

    @property
    def ended(self) -> bool:
        return self.completions is not None or self.error is not None


@dataclass(frozen=True)
class Setup:
    """Holds a model that is laid out for an engine, and the limits of its plan."""

    runner: Runner
    assistant: Callable[[], Runner] | None = None
    """It is called only if the runner's limit asks for its drafts."""
    chunk: int | None = None
    """While a streamed request is being written, a pass reads at most this many tokens of prompts."""
    max_length: int = 0
    """If this is set, the plan did not know the requests. Its caller keeps each within this length."""
    host_bytes: float = math.inf
    """The running requests' schemas, results and extra rows may take this much."""


class Engine:
    """It has no lock and no thread. One thread at a time adds and aborts requests, and steps it."""

    def __init__(self, tokenizer: Tokenizer, setup: Setup) -> None:
        self.setup = setup
        """It may be replaced after `suspend`."""
        self.stats = GenerationStats()
        self._tokenizer, self._ids = tokenizer, count()
        self.unfinished: dict[int, Job] = {}
        """The jobs are in their order of arrival."""
        self._decoding: Decoding | None = None
        self._draft: Draft | None = None
        self._outputs: list[Output] = []
        self._is_full = self._is_stalled = False

    @property
    def running(self) -> list[Job]:
        return [job for job in self.unfinished.values() if job.rows]

    @property
    def cache_use(self) -> float:
        """Gives the share of the cache that the running requests hold."""
        return self._decoding.used / max(self._decoding.capacity, 1) if self._decoding else 0

    def add(self, request: Request) -> int:
        """Returns the request's id. One that could never fit is refused."""
        job = Job(next(self._ids), request, self._tokenizer)
        (decoding,) = self.setup.runner.retrying(lambda: [self._opened()])
        if job.host_bytes > self.setup.host_bytes or not decoding.holds(job.prompt()):
            raise ShardwiseError(
                "The request needs more memory than the plan has for one.\n"
                "Ask for fewer completions, new tokens or top_logprobs, or give a smaller schema."
            )
        self.unfinished[job.id] = job
        return job.id

    def abort(self, request: int) -> None:
        """Drops a request, if it has not ended. What was read of it stays in the cache as a prefix."""
        if job := self.unfinished.pop(request, None):
            self._free(job)
            self._is_full = False

    def suspend(self) -> None:
        """Gives the cache back, so that another plan can be applied. The running requests are recomputed later."""
        opened = [each for each in (self._decoding, self._draft) if each]
        self._forget_cache()
        for each in opened:
            each.close()

    def step(self) -> list[Output]:
        """Runs at most one pass that reads and one that writes. If one raises, all is recomputed in later steps."""
        if self.unfinished:
            list(self.setup.runner.retrying(self._attempt))
        if not self.unfinished:
            self.suspend()
        outputs, self._outputs = self._outputs, []
        return outputs

    def _attempt(self) -> list[None]:
        try:
            decoding = self._opened()
            if not (self._is_full or self._is_stalled):
                self._admit(decoding)
            writing = [job for job in self.running if not job.is_reading]
            is_watched = any(job.request.streamed for job in writing)
            if reading := [job for job in self.running if job.is_reading]:
                self._read(decoding, reading, self.setup.chunk if is_watched else None)
            # Prompts that came together are all read first, so that they share every later pass. Where a pass costs
            # as much for one token as for many, all who are not watched wait too.
            is_under_way = self.setup.chunk is not None and any(job.search.length > 1 for job in writing)
            self._is_stalled = any(job.is_reading for job in reading) and not (is_watched or is_under_way)
            # A stream is given its first token at once.
            is_new = not writing and any(job.request.streamed for job in reading)
            if not (self._is_stalled or is_new) and (jobs := self._with_room(decoding)):
                self._write(decoding, jobs)
        except BaseException:
            self._forget_cache()
            raise
        return []

    def _opened(self) -> Decoding:
        if self._decoding is None:
            runner, assistant = self.setup.runner, self.setup.assistant
            decoding, self._picker = runner.decoding(), Picker(repeatable=runner.limit.draft is not None)
            if (limit := runner.limit.draft) is not None:
                drafting = assistant() if assistant and limit.kind == "assistant" else None
                self._draft = Draft(limit, decoding, self._picker, drafting)
            self._decoding = decoding
        return self._decoding

    def _admit(self, decoding: Decoding) -> None:
        """So that none starves, a request overtakes an older one only to fill a batch that has just begun."""
        running = self.running
        free = self.setup.host_bytes - sum(job.host_bytes for job in running)
        for job in [job for job in self.unfinished.values() if not job.rows]:
            if job.host_bytes <= free and job.admit(decoding):
                free -= job.host_bytes
            elif running:
                return

    def _read(self, decoding: Decoding, jobs: Sequence[Job], most: int | None) -> None:
        started, unread = time.perf_counter(), [job.unread for job in jobs]
        logits = decoding.read([job.rows[0] for job in jobs], most)
        for job, before in zip(jobs, unread, strict=True):
            self.stats.prompt_tokens += before - job.unread
            self.stats.cached_tokens += job.note_read(logits.get(job.rows[0]))
        done = [job for job in jobs if not job.is_reading]
        if new := sorted((job for job in done if job.search.rows and not job.search.length), key=Job.order):
            self._picker.advance([job.search for job in new], torch.stack([logits[job.rows[0]][-1] for job in new]))
            self.stats.first_tokens += self._picker.picked
        for job in done:
            self._follow(decoding, job, job.search.parents if job in new else [0] * len(job.search.rows))
        self._outputs += [Output(job.id, job.read) for job in jobs if job.rows]
        self.stats.reading_seconds += self._count_pass(started)

    def _with_room(self, decoding: Decoding) -> list[Job]:
        """Returns the jobs to write for. While pages are short, the newest is dropped, to be recomputed later."""
        while True:
            running = self.running
            jobs = sorted((job for job in running if not job.is_reading), key=Job.order)
            if not jobs or decoding.reserve([row for job in jobs for row in job.rows]):
                return jobs
            self._free(running[-1])
            self._is_full = len(running) > 1  # until a request ends, or it would be admitted only to be dropped again

    def _write(self, decoding: Decoding, jobs: Sequence[Job]) -> None:
        started, rows = time.perf_counter(), [row for job in jobs for row in job.rows]
        current = [job for job in jobs if not job.is_behind]  # these come first
        searches = [job.search for job in current]
        if not (self._draft and current == jobs and self._draft.step(searches, rows)):
            logits = decoding.step(rows, [token for job in jobs for token in job.next_tokens()])
            self._picker.advance(searches, logits)
        for job in current:
            self._follow(decoding, job, job.search.parents)
        self.stats.writing_seconds += self._count_pass(started)

    def _follow(self, decoding: Decoding, job: Job, parents: Sequence[int]) -> None:
        """Gives a job the rows that its search now has, and tells what is new."""
        search, deltas, completions = job.search, [], None
        with search.failing_alone():
            deltas = job.writer.deltas(search)
            if not search.rows:
                completions = [job.writer.completion(each, job.cached) for each in search.results()]
        if search.error is None and completions is None:
            job.rows = decoding.select(job.rows, parents)
            self._outputs += [Output(job.id, job.read, deltas)] if deltas else []
            return
        self.abort(job.id)
        if search.error is not None:
            self._outputs.append(Output(job.id, job.read, error=job.explained(self.setup.runner, decoding)))
            return
        self._outputs.append(Output(job.id, job.read, deltas, completions, prompt_logprobs=job.prompt_logprobs))
        self.stats.cut += sum(map(search.was_cut, search.results()))
        self.stats.short += len(search.results()) < search.settings.config.num_return_sequences

    def _count_pass(self, started: float) -> float:
        self.stats.tokens += self._picker.picked
        self.stats.passes += 1
        self._picker.picked = 0
        return time.perf_counter() - started

    def _free(self, job: Job) -> None:
        rows, job.rows = job.rows, []
        for at, row in enumerate(rows):
            assert self._decoding is not None
            self._decoding.free(row, keep=at == 0 and job.search.error is None)

    def _forget_cache(self) -> None:
        self._decoding = self._draft = None
        self._is_full = self._is_stalled = False
        for job in self.unfinished.values():
            job.rows = []
