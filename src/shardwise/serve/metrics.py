"""The server's metrics, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from shardwise.serve.protocols.base import Usage
from shardwise.tasks.generation.engine import Engine


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter("shardwise_requests", "Requests that ended.", ["path", "status"], registry=registry)
        self._tokens = Counter("shardwise_tokens", "Tokens of answered requests.", ["kind"], registry=registry)
        for name, meaning, read in (
            ("requests_running", "Prompts being read or answered.", lambda: engine.running),
            ("requests_waiting", "Prompts waiting for room.", lambda: engine.waiting),
            ("cache_use_ratio", "The share of the KV cache that running prompts hold.", lambda: engine.cache_use),
        ):
            Gauge(f"shardwise_{name}", meaning, registry=registry).set_function(read)

    def count(self, path: str, status: int, usage: Usage | None) -> None:
        self._requests.labels(path, status).inc()
        for kind, count in usage._asdict().items() if usage else ():
            self._tokens.labels(kind).inc(count)
