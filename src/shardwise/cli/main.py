"""The entry point: parses the command line, and turns errors into exit statuses."""

import logging
import os
import re
import shlex
import sys
import traceback
from collections.abc import Sequence

from cyclopts import CycloptsError

from shardwise.cli.commands import app
from shardwise.errors import ReportedError, ShardwiseError

FAILED, MENDABLE = 1, 2


def main() -> None:
    sys.exit(run(sys.argv[1:]))


def _switches_joined(arguments: Sequence[str]) -> list[str]:
    """transformers' scripts take `--do_sample false`, where the parser would see a switch and a prompt."""
    joined: list[str] = []
    for word in arguments:
        if word.lower() in ("true", "false") and joined and re.fullmatch(r"--[\w-]+", joined[-1]):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _with(arguments: Sequence[str], flags: Sequence[str]) -> list[str]:
    """A later option overrides an earlier one, and nothing after `--` is an option."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return [*arguments[:end], *flags, *arguments[end:]]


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
        return int(app(_switches_joined(arguments)) or 0)
    except CycloptsError as error:
        print(f"{error}\nAdd --help to see the options.", file=sys.stderr)
        return MENDABLE
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ShardwiseError, ReportedError) as error:
        if str(error):  # or else another rank has said it
            print(traceback.format_exc() if debug else error, file=sys.stderr)
        for flags in getattr(error, "fixes", ())[:1]:
            print(
                f"For example: shardwise {shlex.join([arguments[0], *_with(arguments[1:], flags.split())])}",
                file=sys.stderr,
            )
        return MENDABLE if isinstance(error, ShardwiseError) else FAILED
    except KeyboardInterrupt as stop:
        print(str(stop) or "Interrupted.", file=sys.stderr)
        return FAILED
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
