"""Says in our own words what an option takes, given pydantic's account of a wrong value."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from shardwise.errors import did_you_mean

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


def choose_from(choices: Sequence[str]) -> str:
    return f"Use {', '.join(choices[:-1])} or {choices[-1]}" if choices[1:] else f"Use {choices[0]}"


def remedy(problems: Sequence[Mapping[str, Any]]) -> str:
    """Advises on the first option that is wrong. One that takes several types has a problem for each."""
    first = problems[0]
    context = first.get("ctx", {})
    own = [each for each in problems if each["loc"][:-1] == first["loc"][:-1] and each["input"] is first["input"]]
    is_union = first["loc"][-1:] == ("bool",)
    literal = next((each for each in (own if is_union else [first]) if each["type"] == "literal_error"), None)
    if literal is not None:
        choices = [*["true", "false"] * is_union, *re.findall(r"'([^']*)'", literal["ctx"]["expected"])]
        misspelt = did_you_mean(first["input"], choices) if isinstance(first["input"], str) else ""
        return f"{choose_from(choices)}.{misspelt}"
    if first["type"] == "value_error":  # one of our own checks
        return f"{context['error']}."
    if bound := next((name for name in _BOUNDS if name in context), None):
        return f"Give a number {_BOUNDS[bound]} {context[bound]:,}."
    if kind := _KINDS.get(first["type"].partition("_")[0]):
        return f"Give {'a whole number or auto' if 'auto' in context.get('pattern', '') else kind}."
    return "See --help for what it takes."
