"""Runs the server. This thread steps the engine, as it loaded the model and gets the signals. Another speaks HTTP."""

import asyncio
import logging
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from shardwise.api.session import Session
from shardwise.errors import ShardwiseError, explaining
from shardwise.options.generation import GenerationOptions
from shardwise.options.serving import ServerOptions
from shardwise.serve.gate import Gate, Visit, refusing
from shardwise.serve.protocols.base import Json, Protocol, Refusal, as_refusal, encoded
from shardwise.serve.protocols.completions import ChatCompletions, TextCompletions
from shardwise.serve.protocols.messages import AnthropicMessages
from shardwise.serve.protocols.responses import Responses
from shardwise.serve.served_model import ServedModel
from shardwise.serve.worker import Exchange, Worker
from shardwise.sizes import MIB
from shardwise.tasks.generation.completions import Delta

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 5.0
_PROTOCOLS = {each.path: each for each in (ChatCompletions, TextCompletions, Responses, AnthropicMessages)}
_HTTP_BYTES = 64 * MIB
"""The plan leaves this much for the open requests' bodies and tokens, and for parsing one body."""
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they never reuse one as it closes


def bound(options: ServerOptions) -> socket.socket:
    """Takes the address before the model is read, so a busy port is refused at once, and early clients wait."""
    problem = f"Port {options.port} of {options.host} cannot be used"
    with explaining(problem, "Change --port or --host.", OSError, ValueError):
        family, *_, address = socket.getaddrinfo(options.host, options.port, 0, socket.SOCK_STREAM)[0]
        is_ipv6 = family == socket.AF_INET6
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_ipv6)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, so no token is held back
    return listener


class Server:
    """Each route that generates reads its protocol's body, runs it on the engine, and writes the reply."""

    def __init__(self, session: Session, name: str, options: ServerOptions, defaults: GenerationOptions) -> None:
        if name in session.spec.adapters:
            raise ShardwiseError(f"The model and an adapter are both named {name}. Give another --served-model-name.")
        engine = session.engine(options.max_length, session.settings(defaults), held=_HTTP_BYTES)
        max_length = engine.setup.max_length
        self._model = ServedModel(session, name, defaults, max_length)
        self._worker, self._tokenizing = Worker(engine), ThreadPoolExecutor(1)
        about = {"object": "model", "created": int(time.time()), "owned_by": "shardwise"}
        self._cards = {each: {"id": each, **about, "max_model_len": max_length} for each in self._model.adapters}
        api = FastAPI(openapi_url=None, redirect_slashes=False)
        for failure in (HTTPException, ShardwiseError, Exception):
            api.add_exception_handler(failure, _refused)
        for path in _PROTOCOLS:
            api.post(path)(self._answer)
        api.post("/v1/messages/count_tokens")(self._count_tokens)
        api.get("/v1/models")(self._models)
        api.get("/v1/models/{name:path}")(self._one_model)
        api.get("/metrics")(self._measures)
        for path in ("/health", "/api/hello"):  # Claude Code probes the second as it starts
            api.api_route(path, methods=["GET", "HEAD"])(self._health)
        self._gate = Gate(api, options.key, engine)
        config = uvicorn.Config(
            self._gate, lifespan="off", ws="none", log_config=None, timeout_keep_alive=_KEEP_ALIVE_SECONDS
        )
        self._http = uvicorn.Server(config)

    def run(self, listener: socket.socket, stop: threading.Event) -> None:
        """Serves until `stop` is set, and then until the open requests are answered."""
        host, port = listener.getsockname()[:2]
        address = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        names, longest = ", ".join(self._model.adapters), f"{self._model.max_length:,}"
        logger.info("Serving %s at %s, for requests of up to %s tokens.", names, address, longest)
        logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)  # each request has its one line from the gate
        http = threading.Thread(target=self._http.run, args=[[listener]], daemon=True)
        http.start()
        threading.Thread(target=self._close_port, args=[stop], daemon=True).start()  # a step can take minutes
        while http.is_alive():
            self._worker.work()
            if self._http.should_exit and not self._gate.visits:
                http.join(1)
                self._http.force_exit = True  # a stalled client would keep its connection open for ever

    def _close_port(self, stop: threading.Event) -> None:
        stop.wait()
        logger.info("Stopping once the open requests are answered. Ctrl-C stops at once.")
        self._http.should_exit = True

    async def _apart(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._tokenizing, function, *arguments)

    async def _health(self) -> Response:
        return _as_json({"status": "ok"})

    async def _measures(self) -> Response:
        return Response(generate_latest(self._gate.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self) -> Response:
        return _as_json({"object": "list", "data": list(self._cards.values())})

    async def _one_model(self, name: str) -> Response:
        self._model.check_name(name)
        return _as_json(self._cards[name])

    async def _count_tokens(self, request: Request) -> Response:
        protocol = await self._apart(self._model.read, AnthropicMessages, request.state.visit.body)
        return _as_json({"input_tokens": await self._apart(self._model.count, protocol.call)})

    async def _answer(self, request: Request) -> Response:
        visit: Visit = request.state.visit
        self._gate.admit(visit, 1)
        protocol: Protocol = await self._apart(self._model.read, _PROTOCOLS[request.scope["route"].path], visit.body)
        self._gate.admit(visit, len(protocol.call.prompts) * protocol.call.choices)
        requests = await self._apart(self._model.requests, protocol.call)
        exchange = visit.cleanup.enter_context(self._worker.submitted(requests))
        visit.answers = exchange.found.values()
        if protocol.call.streamed:
            # The engine's first word is awaited, so that a request which it refuses gets a status and no stream.
            events = self._stream(protocol, exchange, await exchange.deltas(_next_heartbeat()), visit)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        while (answers := exchange.answers) is None:
            await exchange.deltas()
        return _as_json(await self._apart(protocol.whole, answers))

    async def _stream(
        self, protocol: Protocol, exchange: Exchange, deltas: list[tuple[int, Delta]], visit: Visit
    ) -> AsyncIterator[bytes]:
        yield _framed(*protocol.opening(exchange.prompts))
        due = _next_heartbeat()
        try:
            while True:
                events = _framed(*(event for place, delta in deltas for event in protocol.delta(place, delta)))
                if events or asyncio.get_running_loop().time() >= due:
                    yield events or _framed(protocol.heartbeat())
                    due = _next_heartbeat()
                if answers := exchange.answers:
                    break
                deltas = await exchange.deltas(due)
            yield _framed(*protocol.closing(answers)) + protocol.after_stream
        except Exception as error:
            refusal = as_refusal(error)
            visit.status = refusal.status
            yield _framed(protocol.failure(refusal))


def _next_heartbeat() -> float:
    return asyncio.get_running_loop().time() + HEARTBEAT_SECONDS


def _framed(*events: Json) -> bytes:
    """Writes server-sent events. One that has a type is named for it."""
    names = (f"event: {event['type']}\n".encode() if "type" in event else b"" for event in events)
    return b"".join(name + b"data: " + encoded(event) + b"\n\n" for name, event in zip(names, events, strict=True))


def _as_json(reply: Json) -> Response:
    return Response(encoded(reply), media_type="application/json")


async def _refused(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(f"{error.detail}. POST to {', '.join(_PROTOCOLS)}, or GET /v1/models.", error.status_code)
    return refusing(request, error)
