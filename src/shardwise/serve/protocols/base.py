"""Reads a request's JSON into the one kind of call that every protocol is translated to."""

import json
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

import pydantic_core

from shardwise.compat import Tokenizer
from shardwise.data.tokens import Messages, Prompt
from shardwise.errors import ShardwiseError, did_you_mean
from shardwise.tasks.generation.completions import Completion, Delta
from shardwise.tasks.generation.search import TopLogprobs
from shardwise.tasks.generation.text import token_bytes

logger = logging.getLogger(__name__)

Json = dict[str, Any]

SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed")
SEARCH = (*SAMPLING, "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "stop")
"""These have the same name in a body as among the options."""
_MOST_TOP_LOGPROBS = 20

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

    def tool_name(self) -> str:
        name: str = self.require("name", str)
        if name in ("auto", "none", "required"):
            raise self.refusal("name", f"cannot be {name}, which is also a way to choose", " Rename the tool.")
        return name

    def inner(self, name: str) -> "Body":
        return Body(self.take(name, dict) or {}, self._prefix + name)

    def finish(self, harmless: Collection[str] = (), known: Collection[str] = (), **idle: Any) -> None:
        """Refuses any field that is left, unless it is harmless or has the `idle` value at which it does nothing."""
        for name, value in self._left.items():
            if name not in (*_HARMLESS, *harmless) and value != idle.get(name):
                raise self.refusal(name[:60], "is not supported", f" Leave it out.{did_you_mean(name, known)}")

    def refusal(self, name: str, cause: str, remedy: str = "") -> Refusal:
        return Refusal(f"{self._prefix}{name} {cause}.{remedy}", param=self._prefix + name)


@dataclass
class Call:
    model: str
    prompts: Sequence[Prompt] = ()
    options: dict[str, Any] = field(default_factory=dict)
    """Holds the fields of `GenerationOptions` that the body sets. None of them names a file."""
    streamed: bool = False
    prompt_logprobs: bool = False

    @property
    def choices(self) -> int:
        return int(self.options.get("num_return_sequences", 1))


class Answer(NamedTuple):
    """Holds all that the engine found for one prompt."""

    prompt: Sequence[int]
    completions: Sequence[Completion]
    prompt_logprobs: Sequence[tuple[float, TopLogprobs]] | None = None


class Usage(NamedTuple):
    prompt: int
    cached: int
    new: int

    @classmethod
    def of(cls, answers: Collection[Answer]) -> "Usage":
        firsts = [answer.completions[0] for answer in answers]
        new = sum(len(each.token_ids) for answer in answers for each in answer.completions)
        return cls(sum(each.prompt_tokens for each in firsts), sum(each.cached_tokens for each in firsts), new)


def new_id(prefix: str) -> str:
    return prefix + uuid4().hex[:24]


def encoded(reply: Json) -> bytes:
    """JSON has no infinity, so the log-probability of an impossible token is written as null."""
    return pydantic_core.to_json(reply, inf_nan_mode="null")


def arguments_of(call: Mapping[str, Any]) -> str:
    return json.dumps(call["arguments"], ensure_ascii=False)


class Protocol(ABC):
    """Serves one request. The reply is `whole`, or else a stream of `opening`, each `delta`, and `closing`."""

    path: str
    id_prefix: str
    after_stream = b""

    def __init__(self, value: Any, tokenizer: Tokenizer) -> None:
        self._bytes_of = partial(token_bytes, tokenizer)
        self._id, self._created = new_id(self.id_prefix), int(time.time())
        body = Body(value)
        self.call = Call(body.require("model", str), streamed=bool(body.take("stream", bool)))
        self._read(body)

    @abstractmethod
    def _read(self, body: Body) -> None:
        """Fills in `call`, and refuses the fields that are left."""

    @abstractmethod
    def whole(self, answers: Sequence[Answer]) -> Json: ...

    @abstractmethod
    def opening(self, prompts: Sequence[Sequence[int]]) -> Iterator[Json]: ...

    @abstractmethod
    def delta(self, prompt: int, delta: Delta) -> Iterator[Json]:
        """Yields the events for new text. Tool calls wait for `closing`, so that they follow the text as in `whole`."""

    @abstractmethod
    def closing(self, answers: Sequence[Answer]) -> Iterator[Json]: ...

    @abstractmethod
    def heartbeat(self) -> Json:
        """Returns an event that adds nothing. Clients' timers ignore comments and pings, but not this."""

    @classmethod
    def error(cls, refusal: Refusal) -> Json:
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}

    def failure(self, refusal: Refusal) -> Json:
        """Returns the event that ends a stream which cannot go on."""
        return self.error(refusal)

    def _set(self, **options: Any) -> None:
        self.call.options |= {name: value for name, value in options.items() if value is not None}

    def _read_search(self, body: Body) -> None:
        given = {name: body.take(name) for name in SEARCH}
        if isinstance(given["logit_bias"], str):
            raise body.refusal("logit_bias", "must be an object")
        if given["temperature"] == 0:  # clients send the other settings of sampling beside it, to no effect
            given |= dict.fromkeys(SAMPLING) | {"do_sample": False}
        elif given["temperature"] is not None:
            given["do_sample"] = True
        self._set(**given | {"stop": given["stop"] or None}, min_new_tokens=body.take("min_tokens", int))

    def _read_top_logprobs(self, body: Body, name: str) -> int | None:
        count: int | None = body.take(name, int)
        if count is not None and not 0 <= count <= _MOST_TOP_LOGPROBS:
            raise body.refusal(name, f"must be from 0 to {_MOST_TOP_LOGPROBS}")
        self._set(top_logprobs=count or None, logprobs=None if count is None else True)
        return count

    def _read_format(self, form: Body) -> None:
        """Reads the format of an answer, whose schema is beside its type or, in a chat completion, one level down."""
        kind = form.one_of("type", "text", "json_object", "json_schema")
        if kind == "json_schema":
            inner = form.inner("json_schema") if "json_schema" in form.given else form
            self._set(json_schema=inner.require("schema", dict))
        elif kind == "json_object":
            self._set(json_schema={"type": "object"})
        form.finish(["name", "description", "strict"])

    def _read_tools(self, body: Body) -> list[Any]:
        """Reads OpenAI's tools and `tool_choice`. Tools that its own servers would run are skipped."""
        tools, choice = body.take("tools", list) or [], body.take("tool_choice", str, dict)
        kinds = [Body(tool, "A tool").take("type", str) or "function" for tool in tools]
        if skipped := sorted({repr(kind[:30]) for kind in kinds if kind != "function"}):
            logger.warning("Only functions are shown to the model, and not tools of the type %s.", ", ".join(skipped))
        if isinstance(choice, dict):
            choice = Body(choice.get("function", choice), "tool_choice").tool_name()
        functions = [tool for tool, kind in zip(tools, kinds, strict=True) if kind == "function"]
        self._choose_tools(functions, choice, body.take("parallel_tool_calls", bool))
        return functions

    def _choose_tools(self, tools: list[Any], choice: str | None, parallel: bool | None) -> None:
        """Clients send `auto` and the like even with no tools, where they mean nothing."""
        if tools or choice not in (None, "auto", "none"):
            self._set(tool_choice=choice, parallel_tool_calls=parallel)

    def _ask(self, body: Body, messages: list[Any], tools: list[Any], **variables: Any) -> None:
        """Makes the chat. `variables` are for its template, and the body's `chat_template_kwargs` override them."""
        if not all(isinstance(message, dict) for message in messages):
            raise Refusal("Each message must be a JSON object.", param="messages")
        if variables.get("reasoning_effort") == "none":
            variables = {"enable_thinking": False}
        variables = {name: value for name, value in variables.items() if value is not None}
        variables |= body.take("chat_template_kwargs", dict) or {}
        self.call.prompts = [Messages(messages, {"tools": tools, "chat_template_kwargs": variables})]
