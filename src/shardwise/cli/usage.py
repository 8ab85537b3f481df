"""The layout of --help, and our own words for what the command-line parser refuses."""

import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import pairwise, takewhile
from typing import Any, Literal, get_args, get_origin

import pydantic
from cyclopts import App, CoercionError, CycloptsError, UnknownCommandError, UnknownOptionError, ValidationError
from cyclopts.help import AsteriskRenderer, ColumnSpec, DefaultFormatter, DescriptionRenderer, HelpEntry, NameRenderer

from shardwise.errors import ShardwiseError, did_you_mean
from shardwise.options.refusals import KINDS, choose_from, remedy

_DECIMAL = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d{1,3})?", re.IGNORECASE)


def _columns(console: Any, options: Any, entries: list[HelpEntry]) -> tuple[ColumnSpec, ...]:
    """Makes the parser's usual columns wide enough for the longest flag, which would otherwise be split."""
    labels = (word for entry in entries for label in entry.display_labels_with_metavar for word in label.split())
    width = max([console.width * 35 // 100, *(len(label) + 2 for label in labels)])  # later lines are indented
    required = [ColumnSpec(renderer=AsteriskRenderer(), width=1)] * any(entry.required for entry in entries)
    names = ColumnSpec(renderer=NameRenderer(max_width=width), style="cyclopts.name", max_width=width, no_wrap=True)
    return (*required, names, ColumnSpec(renderer=DescriptionRenderer(), overflow="fold"))


HELP_FORMATTER = DefaultFormatter(column_specs=_columns)


def explained(error: CycloptsError, app: App) -> str:
    """The parser passes on pydantic's text, and suggests names that are only a little alike."""
    if isinstance(error, UnknownOptionError):
        word = (error.token.keyword or error.token.value).partition("=")[0]
        known = [name for argument in error.argument_collection if argument.parse for name in argument.names]
        return f"There is no option {word}.{did_you_mean(word, known)}"
    if isinstance(error, UnknownCommandError) and error.unused_tokens:
        word, commands = error.unused_tokens[0], [name for name in app if not name.startswith("-")]
        return f"There is no command {word}.{did_you_mean(word, commands)} {choose_from(commands)}."
    tokens = error.argument.tokens if error.argument else []
    if isinstance(error, ValidationError) and isinstance(error.__cause__, pydantic.ValidationError) and tokens:
        given = " ".join(token.value for token in tokens)
        return f"{tokens[0].keyword} cannot be {given!r}. {remedy(error.__cause__.errors())}"
    if isinstance(error, CoercionError) and error.argument and error.token and error.token.keyword:
        refused = f"{error.token.keyword} cannot be {error.token.value!r}."
        if get_origin(error.target_type) is Literal:
            choices = [*["true", "false"] * (bool in get_args(error.argument.hint)), *get_args(error.target_type)]
            return f"{refused} {choose_from(choices)}.{did_you_mean(error.token.value, choices)}"
        if kind := KINDS.get(getattr(error.target_type, "__name__", "")):
            return f"{refused} Give {kind}."
    return str(error)


def refuse_fractions(arguments: Sequence[str], app: App) -> None:
    """The parser would round a value such as 2.5 for an option that takes a whole number."""
    words = [part for word in takewhile("--".__ne__, arguments) for part in word.split("=", word.startswith("--"))]
    fractions = {
        flag.replace("_", "-"): value
        for flag, value in pairwise(words)
        if flag.startswith("--") and _DECIMAL.fullmatch(value) and Decimal(value) != int(Decimal(value))
    }
    if fractions and arguments[0] in app:
        for argument in app[arguments[0]].assemble_argument_collection():
            if argument.hint in (int, int | None) and (flag := next(filter(fractions.get, argument.names), None)):
                raise ShardwiseError(f"{flag} cannot be {fractions[flag]!r}. Give {KINDS['int']}.")
