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

from cyclopts import CycloptsError

from shardwise.cli.commands import app
from shardwise.cli.usage import explained
from shardwise.errors import ReportedError, ShardwiseError, first_line
from shardwise.machine.importing import require_unix
from shardwise.terminal import ReaderLeft, guarded_streams, open_closed_streams

FAILED, MENDABLE = 1, 2
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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


def _dispatch(arguments: Sequence[str]) -> int:
    require_unix()
    try:
        status = int(app(_switches_joined(arguments)) or 0)
    except OSError as error:
        if error.errno not in _NO_SPACE:
            raise
        raise ShardwiseError(f"A file cannot be written: {first_line(error)}.\nFree some space.") from error
    sys.stdout.flush()  # here, where a failure can still be reported
    return status


@guarded_streams()
def run(arguments: Sequence[str]) -> int:
    debug = "--debug" in arguments
    logger = logging.getLogger("shardwise")
    handler, level = logging.StreamHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if debug else logging.INFO)
    if not debug:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        return _dispatch(arguments)
    except CycloptsError as error:
        _say(f"{explained(error)}\nAdd --help to see the options.")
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
        logger.removeHandler(handler)
        logger.setLevel(level)
