"""Keeps text from data and from models from driving the terminal."""

import re
import sys

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def inert(text: str) -> str:
    """With control characters spelt out, if standard output is a terminal."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text) if sys.stdout.isatty() else text
