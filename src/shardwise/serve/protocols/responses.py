"""OpenAI's Responses, without stored state: each request brings its whole history."""

import time
from collections.abc import Iterator, Sequence
from itertools import count, takewhile
from typing import Any

from shardwise.serve.protocols.base import SEARCH, Answer, Json, Protocol, Usage, arguments_of, new_id
from shardwise.serve.protocols.body import Body, Refusal
from shardwise.tasks.generation.completions import Delta

_UNSET = dict.fromkeys(("completed_at", "incomplete_details", "error", "usage", "instructions", "max_output_tokens"))
_UNSET |= dict.fromkeys(("previous_response_id", "max_tool_calls", "safety_identifier", "prompt_cache_key"))
_USUAL = _UNSET | {"tool_choice": "auto", "parallel_tool_calls": True, "truncation": "disabled", "metadata": {}}
_USUAL |= {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0, "top_logprobs": 0}
"""A response repeats these fields of its request, and has these values where the request has none."""


def _messages(instructions: str | None, items: list[Any]) -> list[Json]:
    """Turns items into a chat. An assistant's reasoning, text and calls are items apart, and make one message."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in (Body(each, "input[]") for each in items):
        kind, role = item.take("type", str) or "message", item.take("role", str)
        if kind == "function_call_output":
            messages.append({"role": "tool", "content": item.take("output"), "tool_call_id": item.take("call_id")})
        elif kind == "message" and role != "assistant":
            messages.append({"role": role, "content": item.take("content")})
        elif kind in ("message", "reasoning", "function_call"):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "reasoning_content": [], "tool_calls": []})
            if kind == "function_call":
                messages[-1]["tool_calls"].append({name: item.take(name) for name in ("name", "arguments", "call_id")})
            else:
                parts = messages[-1]["content" if kind == "message" else "reasoning_content"]
                parts += _joined(parts, item.take("content", str, list) or item.take("summary", list) or [])
        else:
            raise item.refusal("type", f"cannot be {kind[:40]!r}", " Send messages, reasoning and function calls.")
    # Many templates take only one system message, and only as the first.
    while len(list(takewhile(lambda each: each["role"] in ("system", "developer"), messages[:2]))) == 2:
        first = _joined([], messages.pop(0)["content"])
        messages[0] = {"role": "system", "content": first + _joined(first, messages[0]["content"])}
    return messages


def _joined(before: list[Any], content: Any) -> list[Any]:
    """Returns content as a list of parts, with a blank line first if it follows others."""
    return [*(["\n\n"] if before else []), *(content if isinstance(content, list) else [content])]


class Responses(Protocol):
    id_prefix = "resp_"

    def __init__(self, value: Any, *others: Any) -> None:
        super().__init__(value, *others)
        self._given = {name: value[name] for name in _USUAL if value.get(name) is not None}
        self._numbers, self._items = count(), list[Json]()
        self._pieces: list[str] = []
        """Holds the text so far of the last item, if that is still open."""

    def _read(self, body: Body) -> None:
        self._read_search(body)
        self._set(max_new_tokens=body.take("max_output_tokens", int))
        text, reasoning, tools = body.inner("text"), body.inner("reasoning"), self._read_tools(body)
        self._read_format(text.inner("format"))
        text.finish(verbosity="medium")
        self._reasoning = {name: reasoning.take(name, str) for name in ("effort", "summary")}
        self._tools = [{"description": None, "parameters": None, "strict": None} | tool for tool in tools]
        if "message.output_text.logprobs" in (body.take("include", list) or ()):
            raise body.refusal("include", "cannot ask for logprobs", " Use /v1/chat/completions.")
        given = body.require("input", str, list)
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        messages = _messages(body.take("instructions", str), items)
        self._ask(body, messages, tools, reasoning_effort=self._reasoning["effort"])
        for name in ("previous_response_id", "conversation"):
            if body.take(name):
                raise body.refusal(name, "is not supported, as nothing is stored", " Send the history as input.")
        body.finish(["stream_options"], SEARCH, background=False, truncation="disabled", top_logprobs=0)

    def _response(self, status: str, **fields: Any) -> Json:
        schema = self.call.options.get("json_schema")
        form = {"type": "json_schema", "name": "answer", "description": None, "schema": schema, "strict": True}
        about = {"id": self._id, "object": "response", "created_at": self._created, "model": self.call.model}
        about |= {"store": False, "background": False, "service_tier": "default", "reasoning": self._reasoning}
        about |= {"tools": self._tools, "text": {"format": {"type": "text"} if schema is None else form}}
        output = [item for item in self._items if item["status"] != "in_progress"]
        return about | _USUAL | self._given | {"status": status, "output": output} | fields

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _begin(self, kind: str, prefix: str, **fields: Any) -> Json:
        self._items.append({"type": kind, "id": new_id(prefix), "status": "in_progress", **fields})
        return self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _end(self, status: str, **fields: Any) -> Json:
        self._items[-1] = self._items[-1] | fields | {"status": status}
        return self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _part(self) -> Json:
        if self._items[-1]["type"] == "reasoning":
            return {"type": "reasoning_text", "text": "".join(self._pieces)}
        return {"type": "output_text", "text": "".join(self._pieces), "annotations": [], "logprobs": []}

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if not self._pieces or self._items[-1]["type"] != kind:
            yield from self._end_text("completed")
            is_answer = kind == "message"
            own: Json = {"role": "assistant"} if is_answer else {"summary": []}
            yield self._begin(kind, "msg_" if is_answer else "rs_", content=[], **own)
            yield self._item_event("content_part.added", content_index=0, part=self._part())
        self._pieces.append(text)
        name = "output_text" if kind == "message" else "reasoning_text"
        yield self._item_event(f"{name}.delta", content_index=0, delta=text, logprobs=[])

    def _end_text(self, status: str) -> Iterator[Json]:
        if self._pieces:
            part, self._pieces = self._part(), []
            yield self._item_event(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
            yield self._item_event("content_part.done", content_index=0, part=part)
            yield self._end(status, content=[part])

    def whole(self, answers: Sequence[Answer]) -> Json:
        completion = answers[0].completions[0]
        *_, last = *self._texts(completion.reasoning, completion.text), *self.closing(answers)
        return dict(last["response"])

    def opening(self, prompts: Sequence[Sequence[int]]) -> Iterator[Json]:
        yield self._event("created", response=self._response("in_progress"))
        yield self.heartbeat()

    def delta(self, prompt: int, delta: Delta) -> Iterator[Json]:
        return self._texts(delta.reasoning, delta.text)

    def _texts(self, reasoning: str | None, text: str) -> Iterator[Json]:
        yield from self._write("reasoning", reasoning) if reasoning else ()
        yield from self._write("message", text) if text else ()

    def closing(self, answers: Sequence[Answer]) -> Iterator[Json]:
        completion, used = answers[0].completions[0], Usage.of(answers)
        status = "completed" if completion.finish_reason == "stop" else "incomplete"
        yield from () if self._items or completion.tool_calls else self._write("message", "")
        yield from self._end_text(status)
        for call in completion.tool_calls or ():
            yield self._begin("function_call", "fc_", call_id=new_id("call_"), name=call["name"], arguments="")
            yield self._item_event("function_call_arguments.delta", delta=(arguments := arguments_of(call)))
            yield self._item_event("function_call_arguments.done", name=call["name"], arguments=arguments)
            yield self._end("completed", arguments=arguments)
        usage = {
            "input_tokens": used.prompt,
            "output_tokens": used.new,
            "total_tokens": used.prompt + used.new,
            "input_tokens_details": {"cached_tokens": used.cached},
            "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
        }
        cut = {"incomplete_details": {"reason": "max_output_tokens"}}
        ending: Json = {"completed_at": int(time.time())} if status == "completed" else cut
        yield self._event(status, response=self._response(status, usage=usage, **ending))

    def heartbeat(self) -> Json:
        return self._event("in_progress", response=self._response("in_progress"))

    def failure(self, refusal: Refusal) -> Json:
        error = {"code": "server_error" if refusal.status >= 500 else "invalid_prompt", "message": str(refusal)}
        return self._event("failed", response=self._response("failed", error=error))
