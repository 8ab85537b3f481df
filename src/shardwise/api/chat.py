"""A chat with a model, whose history is kept inside the context."""

import logging
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from shardwise.api.session import Session
from shardwise.data.tokens import TooLong
from shardwise.errors import ShardwiseError
from shardwise.model.structure import length_limit
from shardwise.options.base import parse
from shardwise.options.evaluation import WindowOptions
from shardwise.options.generation import GenerationOptions
from shardwise.tasks.generation.capacity import Capacity
from shardwise.tasks.generation.completions import Delta, assistant_message
from shardwise.tasks.generation.requests import seed_at, seed_of_call
from shardwise.tasks.generation.settings import Request

logger = logging.getLogger(__name__)

_USUAL_LENGTH = 4096
_KEPT_FOR_A_REPLY = 512  # the history leaves at least this much free


class Conversation:
    def __init__(self, session: Session, options: GenerationOptions, max_length: int | None) -> None:
        self._session, self._settings = session, session.settings(options)
        session.chat_format(self._settings)  # a model without a template is refused at once
        window = parse(WindowOptions, {"max_length": max_length})
        self._limit = limit = length_limit(session.root.structure, window.max_length, _USUAL_LENGTH)
        own = session.spec.generation_config.max_new_tokens or _KEPT_FOR_A_REPLY
        new_tokens = options.max_new_tokens or max(min(own, limit // 4), 1)
        self._room, self._replies = limit - new_tokens, 0
        if self._room < 1:
            raise ShardwiseError(f"--max-new-tokens {new_tokens} fills all {limit} tokens of the chat. Lower it.")
        if self._settings.config.num_return_sequences > 1:
            raise ShardwiseError("A chat has one reply at a time. Leave out --num-return-sequences.")
        self._system = [{"role": "system", "content": options.system}] if options.system else []
        self._turns: list[dict[str, Any]] = []
        # Plan for the longest chat, so that a budget that is too small is refused before the first message.
        session.planner.lay_out(Capacity.of(Request([0] * self._room, new_tokens, self._settings)))

    def clear(self) -> None:
        self._turns = []

    def reply(self, message: str) -> Generator[Delta, None, None]:
        """Yields the reply in pieces. If it is interrupted, the pieces so far still join the history."""
        turns, ids = self._fitting([*self._turns, {"role": "user", "content": message}])
        request = self._session.request_of(
            self._session.checked(ids), self._settings, self._session.turn(turns, ids, self._settings)
        )
        seed, deltas = seed_at(seed_of_call(self._settings), self._replies), []
        request = replace(request, new_tokens=min(request.new_tokens, self._limit - len(ids)), seed=seed)
        self._replies += 1
        try:
            for delta in self._session.stream(request):
                deltas.append(delta)
                yield delta
        finally:
            reply = assistant_message(
                "".join(each.text for each in deltas),
                "".join(each.reasoning for each in deltas),
                [call for each in deltas for call in each.tool_calls],
            )
            if reply["content"] or len(reply) > 2:  # the template decides whether later prompts show the reasoning
                self._turns = [*turns, reply]

    def _fitting(self, turns: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[int]]:
        """Returns the latest turns that fit, and their ids."""
        count = "far too many"
        for first in range(0, len(turns), 2):
            try:
                ids = self._session.encode(self._system + turns[first:], self._room, self._settings)
            except TooLong:  # the history did fit, so forgetting it would not help
                break
            if len(ids) <= self._room:
                if first:
                    logger.info("(To fit the context, the %d oldest messages are forgotten.)", first)
                return turns[first:], ids
            count = str(len(ids))
        raise ShardwiseError(
            f"With the template that message has {count} tokens, and there is room for {self._room}.\n"
            "Shorten it, or start again with a lower --max-new-tokens or a higher --max-length."
        )
