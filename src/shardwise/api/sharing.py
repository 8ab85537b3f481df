"""Lets calls share one engine, and threads one model. Whoever waits steps the engine for all."""

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice

from shardwise.api.planned_model import EnginePlanner
from shardwise.errors import ShardwiseError
from shardwise.machine.process import end_own_workers
from shardwise.runtime.limits import MOST_LEAD, SORTED_BATCHES
from shardwise.tasks.generation.capacity import Capacity
from shardwise.tasks.generation.engine import Engine, Output
from shardwise.tasks.generation.settings import Request
from shardwise.tasks.generation.stats import GenerationStats

_FREE_SHARE = 8  # prompts join once this share of the batch is free, because reading them takes a pass of its own
_PATIENCE = 0.1  # seconds after which a thread looks whether another still steps the engine


class Turns:
    """Gives the model to one thread at a time. One that has just had its turn cannot overtake those that wait."""

    def __init__(self) -> None:
        self._queue, self._lock = threading.Lock(), threading.Lock()
        self.closed = False
        self._holder = set[int]()

    @contextmanager
    def take(self) -> Iterator[None]:
        """The caller's own code, such as a generator of prompts, must not run in a turn: it may need one too."""
        if threading.get_ident() in self._holder:
            raise ShardwiseError("A hook or a logits processor cannot call the model that runs it. Load a second one.")
        with ExitStack() as turn:
            with self._queue:
                turn.enter_context(self._lock)
            turn.callback(self._holder.clear)
            self._holder.add(threading.get_ident())
            self.check()
            yield

    def check(self) -> None:
        if self.closed:
            raise ShardwiseError("This model has been closed. Open it again with shardwise.load.")


class _Call:
    """Its own thread takes its requests and reads its outputs. Whichever thread steps the engine does the rest."""

    def __init__(self, requests: Iterable[tuple[int, Request]], capacity: Capacity) -> None:
        self.capacity, self._rest = capacity, iter(requests)
        self.batch = 0
        """This many of its requests may run together. It is 0 until a plan has room for the call."""
        self.unfinished: dict[int, Request] = {}
        self.outputs, self.news = deque[tuple[int, Output]](), threading.Event()
        self.error: Exception | None = None
        self.is_over = self.has_taken_all = False
        self._latest = self._ended = self._deltas_given = self.deltas_seen = 0

    def take_requests(self, *, joining: bool) -> None:
        """Where a batch must drain before the next, many are taken at once and sorted by length, for less padding."""
        batch, running = self.batch or 1, list(self.unfinished)
        free = batch - len(running) if joining else 0 if running else SORTED_BATCHES * self.batch
        if free < max(batch // _FREE_SHARE, 1) or (running and self._latest - running[0] >= MOST_LEAD * batch):
            return
        taken = list(islice(self._rest, free))
        self.unfinished.update(taken if joining else sorted(taken, key=lambda each: -len(each[1].prompt)))
        self._latest, self.has_taken_all = taken[-1][0] if taken else self._latest, len(taken) < free

    def give(self, index: int, output: Output) -> None:
        """A stream that has begun again is not given its earlier tokens twice."""
        new = output.deltas[max(self._deltas_given - self.deltas_seen, 0) :]
        self.outputs.append((index, replace(output, deltas=new)))
        self._deltas_given += len(new)
        self.deltas_seen += len(output.deltas)
        if output.ended:
            del self.unfinished[index]
            self._ended += 1
            self.is_over |= self._ended == self.capacity.prompts
        self.news.set()


class SharedEngine:
    def __init__(self, planner: EnginePlanner, turns: Turns) -> None:
        self.model, self._planner, self._turns, self._stepping = planner.model, planner, turns, threading.Lock()
        self._calls: list[_Call] = []
        self._owners: dict[int, tuple[_Call, int]] = {}
        self._engine: Engine | None = None
        self._capacity, self._is_laid_out, self._is_draining = Capacity(), False, False
        self.stats = GenerationStats()
        """It counts from the start of the latest call that found the engine idle."""

    @property
    def is_busy(self) -> bool:
        return not all(call.is_over for call in self._calls)

    def suspend(self) -> None:
        """Makes way for another plan, during a turn. Unfinished requests are recomputed when they are next wanted."""
        self._is_laid_out = False
        if self._engine is not None:
            self._engine.suspend()
        self._planner.release_assistant()

    def run(self, requests: Iterable[tuple[int, Request]], capacity: Capacity) -> Generator[list[tuple[int, Output]]]:
        """Yields the outputs of these requests with their indices: once they are planned for, and after each step.

        Call it outside a turn.
        """
        call, joining = _Call(requests, capacity), self.model.root.fast.joining
        try:
            self._calls.append(call)
            call.take_requests(joining=joining)
            while not call.has_taken_all or call.unfinished or call.outputs or not call.batch:
                call.news.clear()
                if not (call.outputs or call.error):
                    self._step_or_wait(call)
                if call.error:
                    raise call.error
                outputs = [call.outputs.popleft() for _ in range(len(call.outputs))]
                if len(self._calls) > 1 and any(output.deltas or output.ended for _, output in outputs):
                    end_own_workers()  # the caller may pause here, so another thread may have to step
                    self._wake_all()
                if call.batch:
                    yield outputs
                call.take_requests(joining=joining)
            end_own_workers()
        finally:  # the garbage collector may run this in any thread, even inside a turn, so the next step tidies up
            call.is_over = True
            self._wake_all()

    def _wake_all(self) -> None:
        for call in list(self._calls):
            call.news.set()

    def _step_or_wait(self, call: _Call) -> None:
        with ExitStack() as stack:
            if not self._stepping.acquire(blocking=False):
                call.news.wait(_PATIENCE)
                return
            stack.callback(self._stepping.release)
            with self._turns.take():
                try:
                    self._step()
                except BaseException:  # Ctrl-C can leave any request half advanced, so all begin again
                    self._engine, self._is_laid_out, self._owners = None, False, {}
                    for each in self._calls:
                        each.deltas_seen = 0
                    raise

    def _step(self) -> None:
        for number in [number for number, (call, _) in self._owners.items() if call.is_over]:
            assert self._engine is not None
            self._engine.abort(number)
            del self._owners[number]
        for call in [call for call in self._calls if call.is_over]:
            self._calls.remove(call)
        if not (calls := list(self._calls)) or (not all(call.batch for call in calls) and self._plan_for_new(calls)):
            self._wake_all()  # they take their requests first
            return
        engine, added = self._laid_out(self._capacity), set(self._owners.values())
        for call in filter(lambda call: call.batch, calls):
            for index, request in [each for each in list(call.unfinished.items()) if (call, each[0]) not in added]:
                new_tokens = min(request.new_tokens, call.capacity.new_tokens)
                self._owners[engine.add(replace(request, new_tokens=new_tokens))] = call, index
        for output in engine.step():
            call, index = self._owners.pop(output.request) if output.ended else self._owners[output.request]
            call.give(index, output)

    def _plan_for_new(self, calls: list[_Call]) -> bool:
        """New calls join the running ones if a plan like the present one holds all. Otherwise they wait for those."""
        if not any(call.batch for call in calls):
            calls, self._is_draining = calls[:1], False
            self.suspend()
            self._engine, self.stats = None, GenerationStats()
            try:
                calls[0].capacity = self._planner.cut_to_fit(calls[0].capacity)
                self._laid_out(calls[0].capacity)
            except Exception as error:
                calls[0].error, calls[0].is_over = error, True
        elif self._is_draining or not self._enlarge(sum((call.capacity for call in calls), Capacity())):
            self._is_draining = True
            return False
        for call in filter(lambda call: not call.error, calls):
            most = self.model.plan.settings.limit.prompts
            call.batch = min(call.capacity.options.batch_size or most, most)
        return True

    def _enlarge(self, wanted: Capacity) -> bool:
        """Leaves room to spare if it can, so that the next few calls need no new plan."""
        self._laid_out(self._capacity)
        wanted = replace(wanted, options=replace(self._capacity.options, batch_size=None))
        if self._capacity.covers(wanted):
            return True
        for capacity in (replace(wanted + wanted, longest=wanted.longest * 3 // 2), wanted):
            if (plan := self._planner.fitting(capacity)) and plan.strategy == self.model.plan.strategy:
                self.suspend()
                self._laid_out(capacity)
                return True
        return False

    def _laid_out(self, capacity: Capacity) -> Engine:
        if self._engine is None or not self._is_laid_out:
            setup = self._planner.lay_out(capacity)
            self._engine = self._engine or Engine(self._planner.tokenizer, setup)
            self._engine.setup, self._engine.stats = setup, self.stats
            self._capacity, self._is_laid_out = capacity, True
        return self._engine
