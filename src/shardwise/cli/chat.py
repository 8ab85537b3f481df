"""`shardwise chat`."""

import io
import json
import logging
import re
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, nullcontext, suppress

from shardwise.api.chat import Conversation
from shardwise.cli.announce import session_for
from shardwise.cli.starting import Command
from shardwise.data.prompt_files import STANDARD_INPUT
from shardwise.data.readers.text_files import bounded_lines, is_wide_text
from shardwise.errors import ShardwiseError
from shardwise.machine.group import Group
from shardwise.options.generation import GenerationOptions
from shardwise.tasks.generation.completions import Delta, as_dict

logger = logging.getLogger(__name__)

_HELP = "/clear forgets the chat, Ctrl-C stops a reply, /help shows this, and /exit or Ctrl-D leaves."


def run(group: Group, command: Command, max_length: int | None, options: GenerationOptions) -> None:
    with session_for(group, command) as session:
        conversation = Conversation(session, options, max_length)
        for message in _messages():
            try:
                if message == "/clear":
                    conversation.clear()
                elif message in ("/help", "/?"):
                    logger.info(_HELP)
                elif re.fullmatch(r"/\w+", message):
                    raise ShardwiseError(f"There is no command {message:.40}. {_HELP}")
                else:
                    _show(message, conversation.reply(message), command.reporting.json)
                    if session.stats.cut:
                        logger.info("(The reply was cut. --max-new-tokens and --max-length allow a longer one.)")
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


def _show(message: str, reply: Generator[Delta, None, None], as_json: bool) -> None:
    deltas: list[Delta] = []
    with suppress(KeyboardInterrupt) if sys.stdin.isatty() else nullcontext(), closing(reply):
        for delta in reply if as_json else printed(reply):
            deltas.append(delta)
    parts = {
        "reasoning": "".join(each.reasoning for each in deltas),
        "tool_calls": [as_dict(call) for each in deltas for call in each.tool_calls],
    }
    line = {"message": message, "reply": "".join(each.text for each in deltas)}
    print(json.dumps(line | {name: part for name, part in parts.items() if part}) if as_json else "", flush=True)


def printed(deltas: Iterable[Delta]) -> Iterator[Delta]:
    """Prints a reply as it comes: reasoning on standard error, and the answer, then a line of JSON for each call."""
    is_reasoning = has_line = False
    for delta in deltas:
        calls = "\n".join(json.dumps(as_dict(call), ensure_ascii=False) for call in delta.tool_calls)
        if delta.reasoning:
            print(f"{'' if is_reasoning else '(Reasoning) '}{delta.reasoning}", end="", file=sys.stderr, flush=True)
            is_reasoning = True
        if is_reasoning and (delta.text or calls):
            print("\n", file=sys.stderr, flush=True)
            is_reasoning = False
        has_line = has_line or bool(delta.text)
        print(delta.text, calls, sep="\n" if calls and has_line else "", end="", flush=True)
        yield delta
