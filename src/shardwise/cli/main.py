"""The entry point: parses the command line, and turns errors into exit statuses."""

import logging
import os
import sys
import traceback
from collections.abc import Sequence

from cyclopts import CycloptsError

from shardwise.cli.commands import app
from shardwise.errors import ReportedError, ShardwiseError

FAILED, MENDABLE = 1, 2


def main() -> None:
    sys.exit(run(sys.argv[1:]))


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
        return int(app(list(arguments)) or 0)
    except CycloptsError as error:
        print(f"{error}\nAdd --help to see the options.", file=sys.stderr)
        return MENDABLE
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ShardwiseError, ReportedError) as error:
        if str(error):  # or else another rank has said it
            print(traceback.format_exc() if debug else error, file=sys.stderr)
        return MENDABLE if isinstance(error, ShardwiseError) else FAILED
    except KeyboardInterrupt as stop:
        print(str(stop) or "Interrupted.", file=sys.stderr)
        return FAILED
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
