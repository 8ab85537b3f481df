"""The entry point: parses the command line, and turns errors into exit statuses."""

import errno
import logging
import os
import re
import shlex
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, get_origin

import pydantic
from cyclopts import App, CoercionError, CycloptsError, Parameter, Token, UnknownOptionError, ValidationError
from cyclopts.help import AsteriskRenderer, ColumnSpec, DefaultFormatter, DescriptionRenderer, HelpEntry, NameRenderer

from shardwise import __version__
from shardwise.cli.commands import chat, data, evaluate, export, generate, plan, serve, train, verify
from shardwise.errors import ReportedError, ShardwiseError, did_you_mean, first_line
from shardwise.machine.importing import require_unix
from shardwise.options.base import remedy
from shardwise.terminal import ReaderLeft, guarded_streams, open_closed_streams, showing_notes

FAILED, MENDABLE = 1, 2
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _columns(console: Any, options: Any, entries: list[HelpEntry]) -> tuple[ColumnSpec, ...]:
    """Makes the parser's usual columns wide enough for the longest flag, which would otherwise be split."""
    labels = (word for entry in entries for label in entry.display_labels_with_metavar for word in label.split())
    width = max([console.width * 35 // 100, *(len(label) + 2 for label in labels)])  # later lines are indented
    required = [ColumnSpec(renderer=AsteriskRenderer(), width=1)] * any(entry.required for entry in entries)
    names = ColumnSpec(renderer=NameRenderer(max_width=width), style="cyclopts.name", max_width=width, no_wrap=True)
    return (*required, names, ColumnSpec(renderer=DescriptionRenderer(), overflow="fold"))


def _converted(hint: Any, tokens: Sequence[Token]) -> object:
    """Reads an option's text as a recipe's is read. What cannot be read is passed on, for validation to refuse."""
    given = tuple(token.value for token in tokens) if get_origin(hint) is tuple else tokens[-1].value
    try:
        return pydantic.TypeAdapter(hint).validate_python(given)
    except pydantic.ValidationError:
        return None if str(given).lower() in ("none", "null") else given


def _shown(default: object) -> str | None:
    """The help's own words give the defaults that are not values."""
    return None if default in (None, ()) else str(default)


app = App(
    name="shardwise",
    help="Fine-tune, evaluate and generate with language models that do not fit on one device.",
    version=__version__,
    default_parameter=Parameter(
        converter=_converted,
        negative_iterable=(),
        json_list=False,
        json_dict=False,
        allow_repeating=True,
        show_default=_shown,
    ),
    help_format="plaintext",
    help_formatter=DefaultFormatter(column_specs=_columns),
    print_error=False,
    exit_on_error=False,
    suppress_keyboard_interrupt=False,
    result_action="return_value",
)
for command in (generate, chat, serve, train, data, export, plan, verify):
    app.command(command)
app.command(evaluate, name="eval")


def main() -> None:
    open_closed_streams()
    try:
        status = run(sys.argv[1:])
    except Exception:
        with guarded_streams():  # Python's own report would not spell out the control characters in a message
            traceback.print_exc()
        status = FAILED
    sys.exit(status)


def _switches_joined(arguments: Sequence[str]) -> list[str]:
    """transformers' scripts take `--do_sample false`, where the parser would see a switch and a prompt."""
    joined: list[str] = []
    for word in arguments:
        if word.lower() in ("true", "false") and joined and re.fullmatch(r"--[\w-]+", joined[-1]):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _say(message: object) -> None:
    print(message, file=sys.stderr)


@guarded_streams()
def run(arguments: Sequence[str]) -> int:
    debug = "--debug" in arguments
    if not debug:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        require_unix()
        with showing_notes(logging.DEBUG if debug else logging.INFO, logging.StreamHandler()):
            app(_switches_joined(arguments))
        sys.stdout.flush()  # here, where a failure can still be reported
        return 0
    except OSError as error:
        if error.errno not in _NO_SPACE:
            raise
        _say(traceback.format_exc() if debug else f"A file cannot be written: {first_line(error)}.\nFree some space.")
        return MENDABLE
    except CycloptsError as error:
        _say(f"{_explained(error)}\nAdd --help to see the options.")
        return MENDABLE
    except ReaderLeft:
        return 0
    except (ShardwiseError, ReportedError) as error:
        if str(error):  # it is empty if another rank has reported the failure
            _say(traceback.format_exc() if debug else error)
        for flags in getattr(error, "fixes", ())[:1]:
            # They go last, so that they override earlier ones, but before any `--`, which ends the options.
            end = [*arguments, "--"].index("--")
            _say(f"For example: shardwise {shlex.join([*arguments[:end], *flags.split(), *arguments[end:]])}")
        return MENDABLE if isinstance(error, ShardwiseError) else FAILED
    except KeyboardInterrupt as stop:
        _say(str(stop) or "Interrupted.")
        return FAILED
    finally:
        with suppress(ReaderLeft, ShardwiseError):  # after another error, which has been reported
            sys.stdout.flush()


def _explained(error: CycloptsError) -> str:
    """The parser passes on pydantic's text, and suggests names that are only a little alike."""
    if isinstance(error, UnknownOptionError):
        word = (error.token.keyword or error.token.value).partition("=")[0]
        known = [name for argument in error.argument_collection if argument.parse for name in argument.names]
        return f"There is no option {word}.{did_you_mean(word, known)}"
    tokens = error.argument.tokens if error.argument else []
    if isinstance(error, ValidationError) and isinstance(error.__cause__, pydantic.ValidationError) and tokens:
        given = " ".join(token.value for token in tokens)
        return f"{tokens[0].keyword} cannot be {given!r}. {remedy(error.__cause__.errors())}"
    if isinstance(error, CoercionError) and error.target_type is bool and error.token:
        return f"{error.token.keyword} cannot be {error.token.value!r}. Give true or false."
    return str(error)
