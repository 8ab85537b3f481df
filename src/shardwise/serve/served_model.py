"""Turns a request's body into requests for the engine, under the server's names, defaults and limits."""

from collections.abc import Sequence
from dataclasses import replace

import pydantic_core

from shardwise.api.session import Session
from shardwise.data.tokens import MOST_TOKENS, Prompt, TooLong, is_chat
from shardwise.errors import some_of
from shardwise.options.base import names_of, parse
from shardwise.options.generation import GenerationOptions
from shardwise.serve.protocols.base import Call, Protocol, Refusal
from shardwise.tasks.generation.settings import Request, Settings, seed_at

_MOST_CONTAINERS = 100_000
"""Parsed JSON takes up to 200 bytes for each list or object, however short its text is."""


class ServedModel:
    """Its methods tokenize, so one thread calls them, apart from the event loop and the engine."""

    def __init__(self, session: Session, name: str, defaults: GenerationOptions, max_length: int) -> None:
        self._session, self.max_length = session, max_length
        self._defaults = {name: getattr(defaults, name) for name in names_of(defaults)}
        self._defaults |= {"continue_final_message": bool(defaults.continue_final_message), "num_return_sequences": 1}
        self.adapters = {name: defaults.adapter} | {each: each for each in session.spec.adapters}
        """Maps each served name to its adapter."""

    def read(self, kind: type[Protocol], body: bytes) -> Protocol:
        if body.count(b"{") + body.count(b"[") > _MOST_CONTAINERS:
            raise Refusal(f"The body has over {_MOST_CONTAINERS:,} opening brackets. Send less.", 413)
        try:
            value = pydantic_core.from_json(body, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise Refusal(f"The body is not valid JSON: {error}.") from None
        protocol = kind(value, self._session.tokenizer)
        self.check_name(protocol.call.model)
        return protocol

    def check_name(self, name: str) -> None:
        if name not in self.adapters:
            message = f"There is no model {name[:80]!r} here. Ask for {some_of(self.adapters, 10)}."
            raise Refusal(message, 404, "model", "model_not_found")

    def _settings(self, call: Call) -> Settings:
        """A limit on new tokens is left out here, as `requests` cuts it to the room that each prompt leaves."""
        options = self._defaults | call.options | {"adapter": self.adapters[call.model], "max_new_tokens": None}
        if not is_chat(call.prompts[0]):
            options |= {"system": None, "continue_final_message": None}
        return self._session.settings(parse(GenerationOptions, options))

    def count(self, call: Call) -> int:
        return len(self._session.prompt_ids(call.prompts[0], self._settings(call), MOST_TOKENS // 2))

    def requests(self, call: Call) -> Sequence[Request]:
        wanted, settings = call.options.get("max_new_tokens", self._defaults["max_new_tokens"]), self._settings(call)
        if wanted is not None and wanted < 0:
            raise Refusal("The limit on new tokens cannot be negative.", param="max_tokens")
        requests = [self._request(call, prompt, settings, wanted) for prompt in call.prompts]
        return [replace(each, seed=seed_at(each.seed, place)) for place, each in enumerate(requests)]

    def _request(self, call: Call, prompt: Prompt, settings: Settings, wanted: int | None) -> Request:
        try:
            request = self._session.request(prompt, settings)
        except TooLong:
            request = None
        if request is None or max(len(request.prompt), len(request.start) + 1) > self.max_length:
            count = f"{len(request.prompt)} tokens" if request else "more tokens than the model's context"
            message = f"The prompt is too long: it has {count}, and --max-length is {self.max_length}. Shorten it."
            raise Refusal(message, code="context_length_exceeded")
        room = self.max_length - len(request.start)
        usual = room if is_chat(prompt) else request.new_tokens
        new_tokens = min(usual if wanted is None else wanted, room)
        return replace(request, new_tokens=new_tokens, streamed=call.streamed, prompt_logprobs=call.prompt_logprobs)
