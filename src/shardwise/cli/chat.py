"""`shardwise chat`: a chat with a model, whose history is kept inside the context."""

import io
import itertools
import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from typing import Any

from shardwise.api.session import Session
from shardwise.cli.announce import session_for
from shardwise.cli.starting import Command
from shardwise.data.prompt_files import STANDARD_INPUT
from shardwise.data.readers.text_files import bounded_lines, is_wide_text
from shardwise.data.tokens import TooLong
from shardwise.errors import ShardwiseError
from shardwise.machine.group import Group
from shardwise.model.structure import length_limit
from shardwise.options.generation import GenerationOptions
from shardwise.tasks.generation.capacity import Capacity
from shardwise.tasks.generation.completions import Delta, assistant_message
from shardwise.tasks.generation.settings import Request, seed_at

logger = logging.getLogger(__name__)

_USUAL_LENGTH = 4096
_KEPT_FOR_A_REPLY = 512  # the history leaves at least this much free
_HELP = "/clear forgets the chat, Ctrl-C stops a reply, /help shows this, and /exit or Ctrl-D leaves."


class Conversation:
    def __init__(self, session: Session, options: GenerationOptions, max_length: int | None) -> None:
        self._session, self._settings = session, session.settings(options)
        session.chat_format(self._settings)  # a model without a template is refused at once
        self._limit = limit = length_limit(session.root.structure, max_length, _USUAL_LENGTH)
        own = session.spec.generation_config.max_new_tokens or _KEPT_FOR_A_REPLY
        new_tokens = options.max_new_tokens or max(min(own, limit // 4), 1)
        self._room, self._replies = limit - new_tokens, itertools.count()
        if self._room < 1:
            raise ShardwiseError(f"--max-new-tokens {new_tokens} fills all {limit} tokens of the chat. Lower it.")
        if self._settings.config.num_return_sequences > 1:
            raise ShardwiseError("A chat has one reply at a time. Leave out --num-return-sequences.")
        self.turns: list[dict[str, Any]] = []
        # Plan for the longest chat, so that a budget that is too small is refused before the first message.
        session.planner.lay_out(Capacity.of(Request([0] * self._room, new_tokens, self._settings)))

    def answer(self, message: str, as_json: bool) -> None:
        """Prints the reply. If a person interrupts it, the pieces so far still join the history."""
        session, settings, deltas = self._session, self._settings, list[Delta]()
        turns, ids = self._fitting([*self.turns, {"role": "user", "content": message}])
        request = session.request_of(ids, settings, session.turn(turns, ids, settings))
        seed = seed_at(settings.seed_of_call(), next(self._replies))
        stream = session.stream(replace(request, new_tokens=min(request.new_tokens, self._limit - len(ids)), seed=seed))
        with suppress(KeyboardInterrupt) if sys.stdin.isatty() else nullcontext(), closing(stream):
            deltas.extend(stream if as_json else printed(stream))
        text, reasoning = "".join(each.text for each in deltas), "".join(each.reasoning for each in deltas)
        calls = [call for each in deltas for call in each.tool_calls]
        if text or reasoning or calls:  # the template decides whether later prompts show the reasoning
            self.turns = [*turns, assistant_message(text, reasoning, calls)]
        parts = {"reasoning": reasoning, "tool_calls": calls}
        line = {"message": message, "reply": text} | {name: part for name, part in parts.items() if part}
        print(json.dumps(line) if as_json else "", flush=True)
        if session.stats.cut:
            logger.info("(The reply was cut. --max-new-tokens and --max-length allow a longer one.)")

    def _fitting(self, turns: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], Sequence[int]]:
        """Returns the latest turns that fit, and their ids."""
        count = "far too many"
        for first in range(0, len(turns), 2):
            try:
                ids = self._session.prompt_ids(turns[first:], self._settings, self._room)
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


def run(group: Group, command: Command, max_length: int | None, options: GenerationOptions) -> None:
    with session_for(group, command) as session:
        conversation = Conversation(session, options, max_length)
        for message in _messages():
            try:
                if message == "/clear":
                    conversation.turns.clear()
                elif message in ("/help", "/?"):
                    logger.info(_HELP)
                elif re.fullmatch(r"/\w+", message):
                    raise ShardwiseError(f"There is no command {message:.40}. {_HELP}")
                else:
                    conversation.answer(message, command.reporting.json)
            except ShardwiseError as error:
                if not sys.stdin.isatty():
                    raise
                logger.warning("%s", error)  # a person can try again, and keeps the history


def _messages() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape", newline=None)  # so that a wrong byte is refused by name
    with suppress(EOFError, KeyboardInterrupt):
        for line in _typed_lines() if sys.stdin.isatty() else _piped_lines():
            if (message := line.lstrip("\N{BYTE ORDER MARK}").strip()) in ("/exit", "/quit"):
                return
            if message:
                yield message


def _typed_lines() -> Iterator[str]:
    import readline  # noqa: F401 (it gives `input` line editing)

    logger.info("Type a message. %s", _HELP)
    while True:
        yield input("\n> " if sys.stdout.isatty() else "")


def _piped_lines() -> Iterator[str]:
    for line in bounded_lines(sys.stdin, STANDARD_INPUT):
        if is_wide_text(line[:4096]):
            raise ShardwiseError("Standard input is full of NUL characters, as UTF-16 is. Convert it to UTF-8.")
        yield line


def printed(deltas: Iterable[Delta]) -> Iterator[Delta]:
    """Prints a reply as it comes: reasoning on standard error, and the answer, then a line of JSON for each call."""
    is_reasoning = has_line = False
    for delta in deltas:
        calls = "\n".join(json.dumps(call, ensure_ascii=False) for call in delta.tool_calls)
        if delta.reasoning:
            print(f"{'' if is_reasoning else '(Reasoning) '}{delta.reasoning}", end="", file=sys.stderr, flush=True)
            is_reasoning = True
        if is_reasoning and (delta.text or calls):
            print("\n", file=sys.stderr, flush=True)
            is_reasoning = False
        has_line = has_line or bool(delta.text)
        print(delta.text, calls, sep="\n" if calls and has_line else "", end="", flush=True)
        yield delta
