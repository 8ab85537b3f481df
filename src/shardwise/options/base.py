"""Checks the values of any group of options, wherever they came from, and refuses them in our own words."""

import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import cache
from typing import Annotated, Any, Literal, Self, TypeVar

from annotated_types import Ge
from cyclopts import Parameter
from pydantic import AfterValidator, BeforeValidator, TypeAdapter, ValidationError

from shardwise.errors import ShardwiseError, did_you_mean

Options = TypeVar("Options")
_LARGEST = 10**15  # keeps the planner's arithmetic exact in floats; whether a job fits is for the planner to say
_adapter = cache(TypeAdapter[Any])
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80
_KINDS = {
    "int": "a whole number",
    "float": "a number, with a point for decimals and no separators",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text; in a recipe, put it in quotes",
    "tuple": "one value or a list of them",
}
"""Names what an option takes, by the first word of pydantic's name for the error."""
_BOUNDS = {"ge": "of at least", "gt": "above", "le": "of at most", "lt": "below"}


def path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_tuple(value: object) -> object:
    """Accepts one value where several are allowed."""
    return (value,) if isinstance(value, str | os.PathLike) else value


def as_words(value: Any) -> object:
    """Accepts several values, given apart or joined by commas."""
    parts = value if isinstance(value, list | tuple | set) else [] if value is None else [value]
    words = (word for part in parts for word in (part.split(",") if isinstance(part, str) else [part]))
    return [word.strip() if isinstance(word, str) else word for word in words if word != ""]


def as_dtype_name(value: object) -> object:
    return str(value).removeprefix("torch.")


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("Name an encoding that Python knows, such as utf-8, cp1252 or utf-16") from None
    return name


Count = Annotated[int, Ge(1)]
Natural = Annotated[int, Ge(0)]
Location = Annotated[str, BeforeValidator(path_as_text)]
Dtype = Annotated[Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(as_dtype_name)]
Encoding = Annotated[str, AfterValidator(_known_encoding)]
Texts = Annotated[tuple[str, ...], BeforeValidator(as_tuple), Parameter(allow_leading_hyphen=True)]
Words = Annotated[tuple[str, ...], BeforeValidator(as_words), Parameter(consume_multiple=True)]


class Given:
    """Remembers which options were given, so that only those override a recipe's or an adapter's."""

    _given: dict[str, Any]

    def __new__(cls, **given: Any) -> Self:
        return super().__new__(cls).remembering(given)

    def remembering(self, given: Mapping[str, Any]) -> Self:
        """Counts these options, and no others, as given. The record is no field, so it takes no part in equality."""
        object.__setattr__(self, "_given", dict(given))  # the groups are frozen dataclasses
        return self

    def given(self) -> dict[str, Any]:
        return dict(self._given)

    def filled(self, **values: Any) -> Self:
        """Changes values as `dataclasses.replace` does, after which every option would count as given."""
        return replace(self, **values).remembering(self._given)  # type: ignore[type-var]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def names_of(group: Any) -> list[str]:
    return [field.name for field in fields(group)]


def parse(group: type[Options], values: Mapping[str, Any]) -> Options:
    """Unknown names and wrong values are refused by name."""
    known = names_of(group)
    for name in values:
        if name not in known:
            raise ShardwiseError(f"There is no option {name}.{did_you_mean(str(name), known)}")
    try:
        options: Options = _adapter(group).validate_python(dict(values))  # type: ignore[arg-type]
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise ShardwiseError(
            f"{name} ({flag(name)}) cannot be {_SHORT.repr(values[name])}. {remedy(error.errors())}"
        ) from None
    for name, value in values.items():
        if isinstance(value, bool) and not isinstance(getattr(options, name), bool):
            raise ShardwiseError(f"{name} ({flag(name)}) cannot be {value}. It is not a switch.")
        if name != "seed" and isinstance(number := getattr(options, name), int) and number > _LARGEST:
            raise ShardwiseError(f"{name} ({flag(name)}) is too large. Give a number of at most {_LARGEST:,}.")
    return options.remembering(values) if isinstance(options, Given) else options


def checked(options: Options) -> Options:
    """Validates a group that the command-line parser built, since the parser keeps values as they were typed."""
    names = options.given() if isinstance(options, Given) else names_of(options)
    return parse(type(options), {name: getattr(options, name) for name in names})


def remedy(problems: Sequence[Mapping[str, Any]]) -> str:
    """Advises on the first option that is wrong. One that takes several types has a problem for each."""
    is_union = problems[0]["loc"][-1:] == ("bool",)  # of a switch and words, whose problem comes next
    first = problems[1] if is_union else problems[0]
    context = first.get("ctx", {})
    if first["type"] == "literal_error":
        choices = [*["true", "false"] * is_union, *re.findall(r"'([^']*)'", context["expected"])]
        misspelt = did_you_mean(first["input"], choices) if isinstance(first["input"], str) else ""
        listed = f"{', '.join(choices[:-1])} or {choices[-1]}" if choices[1:] else choices[0]
        return f"Use {listed}.{misspelt}"
    if first["type"] == "value_error":  # one of our own checks
        return f"{context['error']}."
    if bound := next((name for name in _BOUNDS if name in context), None):
        return f"Give a number {_BOUNDS[bound]} {context[bound]:,}."
    if kind := _KINDS.get(first["type"].partition("_")[0]):
        return f"Give {'a whole number or auto' if 'auto' in context.get('pattern', '') else kind}."
    return "See --help for what it takes."
