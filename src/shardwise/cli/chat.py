"""`shardwise chat`."""

import io
import json
import logging
import re
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext, suppress

from shardwise.api.chat import Conversation
from shardwise.cli.announce import session_for
from shardwise.cli.starting import Command
from shardwise.data.prompt_files import STANDARD_INPUT
from shardwise.data.readers.text_files import bounded_lines, is_wide_text
from shardwise.errors import ShardwiseError
from shardwise.machine.group import Group
from shardwise.options.generation import GenerationOptions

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


def _show(message: str, reply: Generator[str, None, None], as_json: bool) -> None:
    pieces = []
    with suppress(KeyboardInterrupt) if sys.stdin.isatty() else nullcontext(), closing(reply):
        for piece in reply:
            pieces.append(piece)
            if not as_json:
                print(piece, end="", flush=True)
    print(json.dumps({"message": message, "reply": "".join(pieces)}) if as_json else "", flush=True)
