"""OpenAI's chat completions and text completions, whose replies are lists of choices."""

import codecs
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

from shardwise.serve.protocols.base import SEARCH, Answer, Body, Json, Protocol, Usage, arguments_of, new_id
from shardwise.tasks.generation.completions import Completion, Delta
from shardwise.tasks.generation.search import TopLogprobs

_Scored = tuple[int, float | None, TopLogprobs | None]
"""Holds a token, its log-probability, and the likeliest tokens in its place."""


def _scored(part: Completion | Delta) -> Iterator[_Scored]:
    return zip(part.token_ids, part.token_logprobs or (), part.top_logprobs or repeat([]), strict=False)


class _Choices(Protocol):
    after_stream = b"data: [DONE]\n\n"
    kind: str
    chunk_kind: str

    def _read(self, body: Body) -> None:
        self._read_search(body)
        self._set(num_return_sequences=body.take("n", int))
        if self.call.choices > 1 and not self.call.options.setdefault("do_sample", True):
            raise body.refusal("n", "cannot be above 1 at temperature 0", " Raise temperature, or leave n out.")
        self._read_format(body.inner("response_format"))
        self._streams_usage = body.inner("stream_options").take("include_usage", bool)

    @abstractmethod
    def _choice(self, index: int, answer: Answer, completion: Completion, *, last_chunk: bool) -> Json: ...

    def _reply(self, kind: str, choices: list[Json], answers: Sequence[Answer] = ()) -> Json:
        reply = {"id": self._id, "object": kind, "created": self._created, "model": self.call.model, "choices": choices}
        if answers:
            used = Usage.of(answers)
            counts = {"prompt_tokens": used.prompt, "completion_tokens": used.new}
            details = {"total_tokens": used.prompt + used.new, "prompt_tokens_details": {"cached_tokens": used.cached}}
            reply["usage"] = counts | details
        return reply

    def _chunk(self, index: int, **choice: Any) -> Json:
        return self._reply(self.chunk_kind, [{"index": index, "logprobs": None, "finish_reason": None} | choice])

    def _choices(self, answers: Sequence[Answer], *, last_chunk: bool) -> Iterator[Json]:
        for at, answer in enumerate(answers):
            for index, completion in enumerate(answer.completions, at * self.call.choices):
                yield {"index": index} | self._choice(index, answer, completion, last_chunk=last_chunk)

    def whole(self, answers: Sequence[Answer]) -> Json:
        return self._reply(self.kind, list(self._choices(answers, last_chunk=False)), answers)

    def closing(self, answers: Sequence[Answer]) -> Iterator[Json]:
        yield from (self._chunk(**choice) for choice in self._choices(answers, last_chunk=True))
        if self._streams_usage:
            yield self._reply(self.chunk_kind, [], answers)


class ChatCompletions(_Choices):
    path = "/v1/chat/completions"
    id_prefix, kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _read(self, body: Body) -> None:
        super()._read(body)
        self._set(max_new_tokens=body.take("max_tokens", int), logprobs=body.take("logprobs", bool))
        self._set(max_new_tokens=body.take("max_completion_tokens", int))
        self._set(continue_final_message=body.take("continue_final_message", bool))
        self._read_top_logprobs(body, "top_logprobs")
        reasoning = body.inner("reasoning")
        effort = body.take("reasoning_effort", str) or reasoning.take("effort", str)
        reasoning.finish(["effort", "summary"], enabled=True, exclude=False)
        self._ask(body, body.require("messages", list), self._read_tools(body), reasoning_effort=effort)
        body.finish((), SEARCH, modalities=["text"], verbosity="medium")

    def _choice(self, index: int, answer: Answer, completion: Completion, *, last_chunk: bool) -> Json:
        calls = [
            {"id": new_id("call_"), "type": "function", "function": call | {"arguments": arguments_of(call)}}
            for call in completion.tool_calls or ()
        ]
        reason = "tool_calls" if calls and completion.finish_reason == "stop" else completion.finish_reason
        if last_chunk:
            numbered = [{"index": at} | call for at, call in enumerate(calls)]
            return {"delta": {"tool_calls": numbered} if calls else {}, "finish_reason": reason}
        content = completion.text or (None if calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None, "annotations": []}
        message |= _present(reasoning_content=completion.reasoning, tool_calls=calls)
        return {"message": message, "logprobs": self._logprobs(completion), "finish_reason": reason}

    def _logprobs(self, part: Completion | Delta) -> Json | None:
        def entry(token: int, logprob: float | None) -> Json:
            spelling = self._bytes_of(token)
            return {"token": spelling.decode(errors="replace"), "logprob": logprob, "bytes": list(spelling)}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(each["token_id"], each["logprob"]) for each in top or ()]}
            for token, logprob, top in _scored(part)
        ]
        return {"content": content, "refusal": None} if content and self.call.options.get("logprobs") else None

    def opening(self, prompts: Sequence[Sequence[int]]) -> Iterator[Json]:
        for index in range(self.call.choices):
            yield self._chunk(index, delta={"role": "assistant", "content": ""})

    def delta(self, prompt: int, delta: Delta) -> Iterator[Json]:
        text, logprobs = _present(reasoning_content=delta.reasoning, content=delta.text), self._logprobs(delta)
        if text or logprobs:
            yield self._chunk(delta.index, delta=text, logprobs=logprobs)

    def heartbeat(self) -> Json:
        return self._chunk(0, delta={"content": ""})


def _present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


class TextCompletions(_Choices):
    path = "/v1/completions"
    id_prefix, kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def _read(self, body: Body) -> None:
        super()._read(body)
        prompt = body.require("prompt", str, list)
        self.call.prompts = [prompt] if isinstance(prompt, str) or type(prompt[0]) is int else prompt
        for each in self.call.prompts:
            if not isinstance(each, str | list) or (isinstance(each, list) and set(map(type, each)) != {int}):
                raise body.refusal("prompt", "must be a text, token ids, or a list of those")
        self._echo, self._scores = body.take("echo", bool), self._read_top_logprobs(body, "logprobs") is not None
        self.call.prompt_logprobs = bool(self._echo and self._scores)
        self._set(max_new_tokens=body.take("max_tokens", int))
        body.finish((), SEARCH, best_of=self.call.choices, suffix="")
        self._decoders = defaultdict[int, Any](lambda: codecs.getincrementaldecoder("utf-8")("replace"))
        self._offsets = Counter[int]()

    def _prompt_text(self, prompt: int, ids: Sequence[int]) -> str:
        given = self.call.prompts[prompt]
        return given if isinstance(given, str) else b"".join(map(self._bytes_of, ids)).decode(errors="replace")

    def _choice(self, index: int, answer: Answer, completion: Completion, *, last_chunk: bool) -> Json:
        if last_chunk and not self.call.prompt_logprobs:
            return {"text": "", "finish_reason": completion.finish_reason}
        text = self._prompt_text(index // self.call.choices, answer.prompt) if self._echo else ""
        before = [(None, None), *(answer.prompt_logprobs or ())] if self.call.prompt_logprobs else []
        scored = [(token, *scores) for token, scores in zip(answer.prompt, before, strict=False)]
        logprobs = self._logprobs(index, [*scored, *_scored(completion)])
        return {"text": text + completion.text, "logprobs": logprobs, "finish_reason": completion.finish_reason}

    def _logprobs(self, index: int, scored: Sequence[_Scored]) -> Json | None:
        """Offsets count characters, and go on from this choice's earlier chunks."""
        if not self._scores:
            return None
        offsets, tops = [], list[Json | None]()
        for token, logprob, top in scored:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(self._decoders[index].decode(self._bytes_of(token)))
            others = {self._name(each["token_id"]): each["logprob"] for each in reversed(top or [])}
            tops.append(None if top is None else {self._name(token): logprob} | others)
        names, logprobs = [self._name(each[0]) for each in scored], [each[1] for each in scored]
        return {"tokens": names, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}

    def _name(self, token: int) -> str:
        return self._bytes_of(token).decode(errors="backslashreplace")

    def opening(self, prompts: Sequence[Sequence[int]]) -> Iterator[Json]:
        count = self.call.choices
        for index in range(len(prompts) * count if self._echo and not self._scores else 0):
            yield self._chunk(index, text=self._prompt_text(index // count, prompts[index // count]))

    def delta(self, prompt: int, delta: Delta) -> Iterator[Json]:
        """The prompt's log-probabilities come with the finished answer, so such a choice is sent in one chunk."""
        index = prompt * self.call.choices + delta.index
        if not self.call.prompt_logprobs and (delta.text or self._scores):
            yield self._chunk(index, text=delta.text, logprobs=self._logprobs(index, list(_scored(delta))))

    def heartbeat(self) -> Json:
        return self._chunk(0, text="")
