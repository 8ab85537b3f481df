"""Stands before every route. It checks who asks, keeps the limits, stops abandoned work, and records requests."""

import asyncio
import logging
import secrets
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from fastapi import Request, Response
from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardwise.errors import printable
from shardwise.options.serving import is_loopback
from shardwise.serve.protocols.base import Answer, Protocol, Refusal, Usage, as_refusal, encoded
from shardwise.serve.protocols.messages import AnthropicMessages
from shardwise.sizes import MIB, format_size
from shardwise.tasks.generation.engine import Engine

logger = logging.getLogger(__name__)

LARGEST_BODY = 2 * MIB
ALL_BODIES = 8 * MIB
"""The bodies of all open requests may add up to this."""
MOST_COMPLETIONS = 256
"""This many may be running or waiting."""
STALL_SECONDS = 60.0
"""A client has this long to send its body, and to take each part of a reply."""
_LEFT = 499  # nginx's status for a client that has gone


@dataclass
class Visit:
    """Holds one request's state, from its first byte to its line in the log."""

    started: float = field(default_factory=time.monotonic)
    body: bytearray = field(default_factory=bytearray)
    completions: int = 0
    status: int = _LEFT
    answers: Collection[Answer] = ()
    cleanup: ExitStack = field(default_factory=ExitStack)
    """It is closed when the request ends, in any way."""


class Gate:
    def __init__(self, app: ASGIApp, key: str | None, engine: Engine) -> None:
        self._app, self._key = app, key
        self.visits: dict[int, Visit] = {}
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter("shardwise_requests", "Requests that ended.", ["path", "status"], registry=registry)
        self._tokens = Counter("shardwise_tokens", "Tokens of answered requests.", ["kind"], registry=registry)
        for name, meaning, read in (
            ("requests_running", "Prompts being read or answered.", lambda: len(engine.running)),
            ("requests_waiting", "Prompts waiting for room.", lambda: len(engine.unfinished) - len(engine.running)),
            ("cache_use_ratio", "The share of the KV cache that running prompts hold.", lambda: engine.cache_use),
        ):
            Gauge(f"shardwise_{name}", meaning, registry=registry).set_function(read)

    def admit(self, visit: Visit, completions: int) -> None:
        if completions > MOST_COMPLETIONS:
            raise Refusal(f"A request may ask for at most {MOST_COMPLETIONS} completions. Send fewer at a time.")
        visit.completions = completions
        if sum(each.completions for each in self.visits.values()) > MOST_COMPLETIONS:
            visit.completions = 0
            raise Refusal(f"The queue holds {MOST_COMPLETIONS} completions, and is full. Try again soon.", 429)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, visit, status = Request(scope, receive), Visit(), None

        async def send_in_time(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)
            if message["type"] == "http.response.body" and not message.get("more_body") and visit.status == _LEFT:
                visit.status = int(status or _LEFT)

        self.visits[id(visit)] = request.state.visit = visit
        try:
            with visit.cleanup:
                self._check_caller(request)
                await self._read_body(request, visit)
                await self._until_left(scope, receive, send_in_time)
        except Exception as error:
            if status is None:  # otherwise the route has answered and logged its failure, or the client has stalled
                await refusing(request, error)(scope, receive, send_in_time)
        finally:
            del self.visits[id(visit)]
            self._log(scope, visit)

    def _check_caller(self, request: Request) -> None:
        """A web page can reach a loopback port. It then sends its own origin, or its own site's name as the host."""
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            raise Refusal("Web pages of another origin may not use this server.", 403)
        if self._key is None:
            with suppress(ValueError):
                if is_loopback(urlsplit(f"//{host}").hostname or ""):
                    return
            raise Refusal("This server answers only to localhost. For other names, start it with --api-key.", 403)
        given = request.headers.get("x-api-key", ""), request.headers.get("authorization", "").partition(" ")[2].strip()
        has_key = any(secrets.compare_digest(each.encode("latin-1"), self._key.encode()) for each in given)
        if not has_key and request.scope["path"] != "/health":
            message = "The API key is missing or wrong. Send it as a Bearer token or as x-api-key."
            raise Refusal(message, 401, code="invalid_api_key")

    async def _read_body(self, request: Request, visit: Visit) -> None:
        too_large = Refusal(f"A body may have at most {format_size(LARGEST_BODY)}. Send less.", 413)
        if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
            raise too_large
        try:
            async with asyncio.timeout(STALL_SECONDS):
                async for chunk in request.stream():
                    visit.body += chunk
                    if len(visit.body) > LARGEST_BODY:
                        raise too_large
                    if chunk and sum(len(each.body) for each in self.visits.values()) > ALL_BODIES:
                        raise Refusal(f"The queue holds {format_size(ALL_BODIES)}, and is full. Try again soon.", 429)
        except TimeoutError:
            raise Refusal(f"The body did not arrive within {STALL_SECONDS:.0f} seconds.", 408) from None
        except ClientDisconnect:
            raise Refusal("The client left.", _LEFT) from None

    async def _until_left(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs the route, and cancels it if the client leaves. The route itself never hears from the client."""
        route = asyncio.ensure_future(self._app(scope, asyncio.Queue[Message]().get, send))
        left = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            route.cancel()
            left.cancel()
        with suppress(asyncio.CancelledError):
            await route

    def _log(self, scope: Scope, visit: Visit) -> None:
        """The path is that of the route, as an unknown one is the client's own text."""
        path = getattr(scope.get("route"), "path", "-")
        used = Usage.of(visit.answers) if visit.answers else None
        self._requests.labels(path, visit.status).inc()
        for kind, count in used._asdict().items() if used else ():
            self._tokens.labels(kind).inc(count)
        tokens = f", {used.prompt:,} tokens in ({used.cached:,} cached), {used.new:,} out" if used else ""
        seconds = time.monotonic() - visit.started
        logger.info("%s %s %d in %.2f s%s", printable(scope["method"][:10]), path, visit.status, seconds, tokens)


def refusing(request: Request, error: Exception) -> Response:
    """Returns the error in the form of the protocol that the client speaks."""
    refusal = as_refusal(error)
    is_anthropic = request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers
    body = (AnthropicMessages if is_anthropic else Protocol).error(refusal)
    headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(refusal.status)
    return Response(encoded(body), refusal.status, headers, "application/json")
