"""Reads the JSON of a request. Each field is honoured, known to be harmless, or refused by name."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from shardwise.errors import ShardwiseError, did_you_mean

logger = logging.getLogger(__name__)

_KINDS = {str: "a string", int: "an integer", bool: "true or false", list: "a list", dict: "an object"}
_HARMLESS = (
    *("user", "metadata", "client_metadata", "safety_identifier", "store", "service_tier", "speed", "prediction"),
    *("cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
"""These ask for bookkeeping or for speed, so the answer is the same without them."""


class Refusal(ShardwiseError):
    """Refuses a request with an HTTP status. `param` and `code` are those of OpenAI's errors."""

    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def as_failure(error: Exception) -> Refusal:
    """Logs a fault of the server's own. The client is told nothing of it, as it may hold another's text."""
    logger.error("A request failed.", exc_info=error)
    return Refusal("The server failed, and its log says why.", 500)


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, ShardwiseError):
        return error if isinstance(error, Refusal) else Refusal(str(error))
    return as_failure(error)


class Body:
    """Holds the fields of a JSON object that have not been taken yet. A field that is null counts as left out."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, Mapping):
            raise Refusal(f"{path or 'The body'} must be a JSON object.", param=path or None)
        self.given = {name: each for name, each in value.items() if each is not None}
        self._left, self._prefix = dict(self.given), path and f"{path}."

    def take(self, name: str, *kinds: type) -> Any:
        """Returns the field, or None. If `kinds` are given, it must be of one of them."""
        value = self._left.pop(name, None)
        if kinds and value is not None and type(value) not in kinds:
            raise self.refusal(name, "must be " + " or ".join(_KINDS[kind] for kind in kinds))
        return value

    def require(self, name: str, *kinds: type) -> Any:
        if self._left.get(name) in (None, []):
            raise self.refusal(name, "is missing or empty")
        return self.take(name, *kinds)

    def one_of(self, name: str, *choices: str) -> str | None:
        value: str | None = self.take(name, str)
        if value not in (None, *choices):
            raise self.refusal(name, f"must be {', '.join(choices[:-1])} or {choices[-1]}")
        return value

    def inner(self, name: str) -> "Body":
        return Body(self.take(name, dict) or {}, self._prefix + name)

    def finish(self, harmless: Collection[str] = (), known: Collection[str] = (), **idle: Any) -> None:
        """Refuses any field that is left, unless it is harmless or has the `idle` value at which it does nothing."""
        for name, value in self._left.items():
            if name not in (*_HARMLESS, *harmless) and value != idle.get(name):
                raise self.refusal(name[:60], "is not supported", f" Leave it out.{did_you_mean(name, known)}")

    def refusal(self, name: str, cause: str, remedy: str = "") -> Refusal:
        return Refusal(f"{self._prefix}{name} {cause}.{remedy}", param=self._prefix + name)
