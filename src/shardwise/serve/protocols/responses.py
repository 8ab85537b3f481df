"""OpenAI's Responses, without stored state: each request brings its whole history."""

import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from shardwise.serve.protocols.base import SEARCH, Answer, Body, Json, Protocol, Refusal, Usage, arguments_of, new_id
from shardwise.tasks.generation.completions import Completion, Delta

_UNSET = dict.fromkeys(("completed_at", "incomplete_details", "error", "usage", "instructions", "max_output_tokens"))
_UNSET |= dict.fromkeys(("previous_response_id", "max_tool_calls", "safety_identifier", "prompt_cache_key"))
_USUAL = _UNSET | {"tool_choice": "auto", "parallel_tool_calls": True, "truncation": "disabled", "metadata": {}}
_USUAL |= {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0, "top_logprobs": 0}
"""A response repeats these fields of its request, and has these values where the request has none."""
_SCHEMA_FORMAT = {"name": "answer", "description": None, "strict": True}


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
                content = item.take("content", str, list) or item.take("summary", list) or []
                parts += ["\n\n"] if parts else []
                parts += [content] if isinstance(content, str) else content
        else:
            raise item.refusal("type", f"cannot be {kind[:40]!r}", " Send messages, reasoning and function calls.")
    return messages


class Responses(Protocol):
    path, id_prefix = "/v1/responses", "resp_"

    def _read(self, body: Body) -> None:
        self._numbers, self._items = count(), list[Json]()
        self._pieces: list[str] = []
        """Holds the text so far of the last item, if that is still open."""
        self._read_search(body)
        self._set(max_new_tokens=body.take("max_output_tokens", int))
        text, reasoning, tools = body.inner("text"), body.inner("reasoning"), self._read_tools(body)
        self._read_format(form := text.inner("format"))
        text.finish(verbosity="medium")
        effort = reasoning.take("effort", str)
        unsaid = _SCHEMA_FORMAT if "schema" in form.given else {"type": "text"}
        self._repeated = {name: body.given.get(name, usual) for name, usual in _USUAL.items()} | {
            "reasoning": {"effort": effort, "summary": reasoning.take("summary", str)},
            "tools": [{"description": None, "parameters": None, "strict": None} | tool for tool in tools],
            "text": {"format": unsaid | form.given},
        }
        if "message.output_text.logprobs" in (body.take("include", list) or ()):
            raise body.refusal("include", "cannot ask for logprobs", " Use /v1/chat/completions.")
        given = body.require("input", str, list)
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        messages = _messages(body.take("instructions", str), items)
        self._ask(body, messages, tools, reasoning_effort=effort)
        for name in ("previous_response_id", "conversation"):
            if body.take(name):
                raise body.refusal(name, "is not supported, as nothing is stored", " Send the history as input.")
        body.finish(["stream_options"], SEARCH, background=False, truncation="disabled", top_logprobs=0)

    def _response(self, status: str, **fields: Any) -> Json:
        about = {"id": self._id, "object": "response", "created_at": self._created, "model": self.call.model}
        about |= {"store": False, "background": False, "service_tier": "default"}
        output = [item for item in self._items if item["status"] != "in_progress"]
        return about | self._repeated | {"status": status, "output": output} | fields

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
        *_, last = *self.delta(0, answers[0].completions[0]), *self.closing(answers)
        return dict(last["response"])

    def opening(self, prompts: Sequence[Sequence[int]]) -> Iterator[Json]:
        yield self._event("created", response=self._response("in_progress"))
        yield self.heartbeat()

    def delta(self, prompt: int, delta: Delta | Completion) -> Iterator[Json]:
        yield from self._write("reasoning", delta.reasoning) if delta.reasoning else ()
        yield from self._write("message", delta.text) if delta.text else ()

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
