"""The layout of --help, how options are read from text, and our own words for what the parser refuses."""

from collections.abc import Sequence
from typing import Any, get_origin

import pydantic
from cyclopts import CoercionError, CycloptsError, Token, UnknownOptionError, ValidationError
from cyclopts.help import AsteriskRenderer, ColumnSpec, DefaultFormatter, DescriptionRenderer, HelpEntry, NameRenderer

from shardwise.errors import did_you_mean
from shardwise.options.base import remedy


def _columns(console: Any, options: Any, entries: list[HelpEntry]) -> tuple[ColumnSpec, ...]:
    """Makes the parser's usual columns wide enough for the longest flag, which would otherwise be split."""
    labels = (word for entry in entries for label in entry.display_labels_with_metavar for word in label.split())
    width = max([console.width * 35 // 100, *(len(label) + 2 for label in labels)])  # later lines are indented
    required = [ColumnSpec(renderer=AsteriskRenderer(), width=1)] * any(entry.required for entry in entries)
    names = ColumnSpec(renderer=NameRenderer(max_width=width), style="cyclopts.name", max_width=width, no_wrap=True)
    return (*required, names, ColumnSpec(renderer=DescriptionRenderer(), overflow="fold"))


HELP_FORMATTER = DefaultFormatter(column_specs=_columns)


def converted(hint: Any, tokens: Sequence[Token]) -> object:
    """Reads an option's text as a recipe's is read. What cannot be read is passed on, for validation to refuse."""
    given = tuple(token.value for token in tokens) if get_origin(hint) is tuple else tokens[-1].value
    try:
        return pydantic.TypeAdapter(hint).validate_python(given)
    except pydantic.ValidationError:
        return None if str(given).lower() in ("none", "null") else given


def explained(error: CycloptsError) -> str:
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
