"""Checks the values of any group of options, wherever they came from."""

import os
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import Annotated, Any, TypeVar

from annotated_types import Ge
from cyclopts import Parameter
from pydantic import BeforeValidator, TypeAdapter, ValidationError

from shardwise.errors import ShardwiseError, did_you_mean

Options = TypeVar("Options")


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_tuple(value: object) -> object:
    """One value where several are allowed."""
    return (value,) if isinstance(value, str | os.PathLike) else value


Count = Annotated[int, Ge(1)]
Natural = Annotated[int, Ge(0)]
Location = Annotated[str, BeforeValidator(_path_as_text)]
Texts = Annotated[tuple[str, ...], BeforeValidator(as_tuple), Parameter(allow_leading_hyphen=True)]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def names_of(group: Any) -> list[str]:
    return [field.name for field in fields(group)]


@cache
def _adapter(group: Any) -> TypeAdapter[Any]:
    return TypeAdapter(group)


def parse(group: type[Options], values: Mapping[str, Any]) -> Options:
    """Unknown names and wrong values are refused by name."""
    known = names_of(group)
    for name in values:
        if name not in known:
            raise ShardwiseError(f"There is no option {name}.{did_you_mean(str(name), known)}")
    try:
        options: Options = _adapter(group).validate_python(dict(values))  # type: ignore[arg-type]
    except ValidationError as error:
        problem = error.errors()[0]
        name, reason = str(problem["loc"][0]), problem["msg"].removeprefix("Value error, ")
        raise ShardwiseError(f"{name} ({flag(name)}) cannot be {values[name]!r}. {reason}.") from None
    return options
