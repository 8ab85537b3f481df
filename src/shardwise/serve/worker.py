"""Steps the engine in one thread, for requests that arrive in the event loop of another."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue

from shardwise.serve.protocols.base import Answer, as_failure, as_refusal
from shardwise.tasks.generation.completions import Delta
from shardwise.tasks.generation.engine import Engine, Output
from shardwise.tasks.generation.settings import Request

_IDLE_SECONDS = 0.2


class Exchange:
    """Collects, in the event loop, what the engine gives for the prompts of one body."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.prompts = [each.prompt for each in requests]
        self.outputs = asyncio.Queue[tuple[int, Output | Exception]]()
        self.found: dict[int, Answer] = {}
        """As in `outputs`, each prompt is known by its place."""

    @property
    def answers(self) -> list[Answer] | None:
        """It is None until every prompt is answered."""
        return [self.found[at] for at in sorted(self.found)] if len(self.found) == len(self.prompts) else None

    async def deltas(self, until: float | None = None) -> list[tuple[int, Delta]]:
        """Waits for one output, at most `until` the loop's clock shows that, and returns its deltas."""
        try:
            async with asyncio.timeout_at(until):
                place, output = await self.outputs.get()
        except TimeoutError:
            return []
        if isinstance(output, Exception):
            raise output
        if output.completions is not None:
            self.found[place] = Answer(self.prompts[place], output.completions, output.prompt_logprobs)
        return [(place, delta) for delta in output.deltas]


class Worker:
    _loop: asyncio.AbstractEventLoop

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._orders = SimpleQueue[Callable[[], None]]()
        self._readers: dict[int, tuple[Exchange, int]] = {}
        self._ready: list[tuple[Exchange, int, Output | Exception]] = []

    @contextmanager
    def submitted(self, requests: Sequence[Request]) -> Iterator[Exchange]:
        """Runs the requests until they end or the caller leaves. Only this method is for the event loop."""
        self._loop, exchange = asyncio.get_running_loop(), Exchange(requests)
        self._orders.put(partial(self._add, requests, exchange))
        try:
            yield exchange
        finally:
            self._orders.put(partial(self._abort, exchange))

    def work(self) -> None:
        """Takes the orders that have come, and runs one step. With nothing to do, it waits a moment for an order."""
        with suppress(Empty):
            self._orders.get(timeout=0 if self._readers else _IDLE_SECONDS)()
            while True:
                self._orders.get_nowait()()
        try:
            for output in self.engine.step():
                reader = self._readers.pop(output.request) if output.ended else self._readers[output.request]
                self._ready.append((*reader, output.error or output))
        except Exception as error:  # the next step would fail alike, unless these requests are dropped
            failure = as_failure(error)
            for exchange in {exchange for exchange, _ in self._readers.values()}:
                self._abort(exchange, failure)
        if self._ready:  # the loop is woken once for all, as each waking costs this thread its turn
            ready, self._ready = self._ready, []
            self._loop.call_soon_threadsafe(_deliver, ready)

    def _add(self, requests: Sequence[Request], exchange: Exchange) -> None:
        try:
            for place, request in enumerate(requests):
                self._readers[self.engine.add(request)] = exchange, place
        except Exception as error:
            self._abort(exchange, as_refusal(error))

    def _abort(self, exchange: Exchange, cause: Exception | None = None) -> None:
        for request in [request for request, (reader, _) in self._readers.items() if reader is exchange]:
            self.engine.abort(request)
            del self._readers[request]
        if cause:
            self._ready.append((exchange, 0, cause))


def _deliver(ready: Sequence[tuple[Exchange, int, Output | Exception]]) -> None:
    for exchange, place, output in ready:
        exchange.outputs.put_nowait((place, output))
