"""Steps the engine in one thread, for requests that arrive in the event loop of another."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.tasks.generation.engine import Engine, Output
from shardwise.tasks.generation.settings import Request

logger = logging.getLogger(__name__)

Outputs = asyncio.Queue[tuple[int, Output | Exception]]
"""Each output comes with the place of its prompt among those that were submitted together."""
_IDLE_SECONDS = 0.2


class Worker:
    _loop: asyncio.AbstractEventLoop

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._orders = SimpleQueue[Any]()
        self._readers: dict[int, tuple[Outputs, int]] = {}
        self._ready: list[tuple[Outputs, int, Output | Exception]] = []

    @contextmanager
    def submitted(self, requests: Sequence[Request]) -> Iterator[Outputs]:
        """Runs the requests until they end or the caller leaves. Only this method is for the event loop."""
        self._loop, outputs = asyncio.get_running_loop(), Outputs()
        self._orders.put(partial(self._add, requests, outputs))
        try:
            yield outputs
        finally:
            self._orders.put(partial(self._abort, outputs))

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
            logger.error("A step failed, and its requests are dropped.", exc_info=True)
            for outputs in {outputs for outputs, _ in self._readers.values()}:
                self._abort(outputs)
                self._ready.append((outputs, 0, RuntimeError(type(error).__name__)))
        if self._ready:  # the loop is woken once for all, as each waking costs this thread its turn
            ready, self._ready = self._ready, []
            self._loop.call_soon_threadsafe(_deliver, ready)

    def _add(self, requests: Sequence[Request], outputs: Outputs) -> None:
        try:
            for place, request in enumerate(requests):
                self._readers[self.engine.add(request)] = outputs, place
        except ShardwiseError as error:
            self._abort(outputs)
            self._ready.append((outputs, 0, error))

    def _abort(self, outputs: Outputs) -> None:
        for request in [request for request, (reader, _) in self._readers.items() if reader is outputs]:
            self.engine.abort(request)
            del self._readers[request]


def _deliver(ready: Sequence[tuple[Outputs, int, Output | Exception]]) -> None:
    for outputs, place, output in ready:
        outputs.put_nowait((place, output))
