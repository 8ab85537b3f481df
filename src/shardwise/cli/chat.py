"""`shardwise chat`."""

import io
import json
import logging
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, suppress

from shardwise.api.chat import Conversation
from shardwise.cli.announce import job, open_for
from shardwise.cli.starting import Reporting
from shardwise.data.readers.prompt_files import STANDARD_INPUT
from shardwise.data.readers.text_files import bounded_lines, is_wide_text
from shardwise.errors import ShardwiseError
from shardwise.group import Group
from shardwise.options.generation import GenerationOptions
from shardwise.options.model import ModelOptions

logger = logging.getLogger(__name__)


def run(
    group: Group,
    model: str,
    system: str | None,
    max_length: int | None,
    options: GenerationOptions,
    loading: ModelOptions,
    reporting: Reporting,
) -> None:
    with job(reporting, group) as announce:
        conversation = Conversation(open_for(model, loading, announce, group, reporting), options, system, max_length)
        for message in _messages():
            if message == "/clear":
                conversation.clear()
                continue
            try:
                _show(message, conversation.reply(message), reporting.json)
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

    logger.info("Type a message. /clear forgets the chat, Ctrl-C stops a reply, and /exit or Ctrl-D leaves.")
    while True:
        yield input("\n> " * sys.stdout.isatty())


def _piped_lines() -> Iterator[str]:
    for line in bounded_lines(sys.stdin, STANDARD_INPUT):
        if is_wide_text(line[:4096]):
            raise ShardwiseError("Standard input is full of NUL characters, as UTF-16 is. Convert it to UTF-8.")
        yield line


def _show(message: str, reply: Generator[str, None, None], as_json: bool) -> None:
    pieces = []
    with suppress(*[KeyboardInterrupt] * sys.stdin.isatty()), closing(reply):
        for piece in reply:
            pieces.append(piece)
            if not as_json:
                print(piece, end="", flush=True)
    print(json.dumps({"message": message, "reply": "".join(pieces)}) if as_json else "", flush=True)
