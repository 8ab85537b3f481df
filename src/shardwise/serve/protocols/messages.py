"""Anthropic's Messages."""

from collections.abc import Iterator, Sequence
from typing import Any

from shardwise.serve.protocols.base import SEARCH, Answer, Body, Json, Protocol, Refusal, Usage, arguments_of, new_id
from shardwise.tasks.generation.completions import Completion, Delta

_ERRORS = {400: "invalid_request_error", 401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_ERRORS |= {413: "request_too_large", 429: "rate_limit_error", 500: "api_error", 503: "overloaded_error"}
_THINKING = {"enabled": True, "adaptive": True, "between_tools": True, "disabled": False}
_NO_USAGE = dict.fromkeys(
    ("cache_creation", "inference_geo", "output_tokens_details", "server_tool_use", "service_tier")
)
_GOING = dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container"))
_BILLING = "x-anthropic-billing-header:"
"""Claude Code's first system block is a header that differs in each request, so no prefix could be reused."""


def _block(kind: str, text: str) -> Json:
    return {"type": kind, kind: text} | ({"citations": None} if kind == "text" else {"signature": ""})


def _tool_use(call: Json) -> Json:
    named = {"id": new_id("toolu_"), "name": call["name"], "input": call["arguments"]}
    return {"type": "tool_use", **named, "caller": {"type": "direct"}}


def _usage(used: Usage) -> Json:
    """Unlike OpenAI's count of input tokens, this one leaves out those that were cached."""
    cache = {"cache_read_input_tokens": used.cached, "cache_creation_input_tokens": 0}
    return {"input_tokens": used.prompt - used.cached, "output_tokens": used.new, **cache, **_NO_USAGE}


def _ending(completion: Completion) -> Json:
    reason = "tool_use" if completion.tool_calls else "stop_sequence" if completion.stop_string else "end_turn"
    reason = "max_tokens" if completion.finish_reason == "length" else reason
    return _GOING | {"stop_reason": reason, "stop_sequence": completion.stop_string}


class AnthropicMessages(Protocol):
    path, id_prefix = "/v1/messages", "msg_"
    _open: str | None = None
    """Names the kind of block that the stream has begun and not ended."""
    _index = -1

    def _read(self, body: Body) -> None:
        self._read_search(body)
        self._set(max_new_tokens=body.take("max_tokens", int), stop=body.take("stop_sequences", list) or None)
        messages = body.require("messages", list)
        self._set(continue_final_message=Body(messages[-1], "A message").take("role") == "assistant")
        output, thinking = body.inner("output_config"), body.inner("thinking").one_of("type", *_THINKING)
        self._read_format(output.inner("format"))
        self._read_format(body.inner("output_format"))
        variables = {"reasoning_effort": output.take("effort", str), "enable_thinking": _THINKING.get(thinking or "")}
        output.finish()
        for edit in body.inner("context_management").take("edits", list) or ():
            if "clear_thinking" not in str(Body(edit, "An edit").take("type")):  # the template decides on that
                raise body.refusal("context_management", "cannot edit a history", " Send it as it should be read.")
        self._ask(body, [*self._system(body), *messages], self._read_tools(body), **variables)
        body.finish(["inference_geo"], SEARCH)

    def _system(self, body: Body) -> list[Json]:
        given = body.take("system", str, list) or []
        texts = [given] if isinstance(given, str) else [Body(each, "system[]").require("text", str) for each in given]
        text = "\n\n".join(text for text in texts if not text.startswith(_BILLING))
        return [{"role": "system", "content": text}] if text else []

    def _read_tools(self, body: Body) -> list[Any]:
        tools, choice = body.take("tools", list) or [], body.inner("tool_choice")
        if any(Body(tool, "A tool").take("type") not in (None, "custom") for tool in tools):
            raise body.refusal("tools", "cannot have a type", " Send only tools that the client runs.")
        kind = choice.one_of("type", "auto", "any", "tool", "none")
        name = choice.tool_name() if kind == "tool" else "required" if kind == "any" else kind
        self._choose_tools(tools, name, False if choice.take("disable_parallel_tool_use", bool) else None)
        return [{key: value for key, value in tool.items() if key != "cache_control"} for tool in tools]

    def _message(self, content: list[Json], used: Usage) -> Json:
        about = {"id": self._id, "type": "message", "role": "assistant", "model": self.call.model}
        return {**about, "content": content, "usage": _usage(used), **_GOING}

    def whole(self, answers: Sequence[Answer]) -> Json:
        found = answers[0].completions[0]
        texts = [_block(kind, text) for kind, text in (("thinking", found.reasoning), ("text", found.text)) if text]
        return self._message([*texts, *map(_tool_use, found.tool_calls or ())], Usage.of(answers)) | _ending(found)

    def opening(self, prompts: Sequence[Sequence[int]]) -> Iterator[Json]:
        self._unanswered = Usage(len(prompts[0]), 0, 0)
        yield {"type": "message_start", "message": self._message([], self._unanswered)}

    def _switch(self, block: Json | None) -> Iterator[Json]:
        """Ends the open block, and begins this one."""
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}
        self._open, self._index = block["type"] if block else None, self._index + 1
        if block:
            yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _more(self, kind: str, **delta: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": f"{kind}_delta", **delta}}

    def delta(self, prompt: int, delta: Delta) -> Iterator[Json]:
        for kind, text in (("thinking", delta.reasoning), ("text", delta.text)):
            if text:
                yield from self._switch(_block(kind, "")) if self._open != kind else ()
                yield self._more(kind, **{kind: text})

    def closing(self, answers: Sequence[Answer]) -> Iterator[Json]:
        found = answers[0].completions[0]
        for call in found.tool_calls or ():
            yield from self._switch(_tool_use(call) | {"input": {}})
            yield self._more("input_json", partial_json=arguments_of(call))
        yield from self._switch(None)
        yield {"type": "message_delta", "delta": _ending(found), "usage": _usage(Usage.of(answers))}
        yield {"type": "message_stop"}

    def heartbeat(self) -> Json:
        if self._open:
            return self._more(self._open, **{self._open: ""})
        return {"type": "message_delta", "delta": _GOING, "usage": _usage(self._unanswered)}

    @classmethod
    def error(cls, refusal: Refusal) -> Json:
        return {"type": "error", "error": {"type": _ERRORS.get(refusal.status, _ERRORS[400]), "message": str(refusal)}}
