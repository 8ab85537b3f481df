"""Reads tool definitions and calls, as OpenAI, transformers, ShareGPT and LlamaFactory spell them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from shardwise.data.formats.values import parsed
from shardwise.data.readers.json_values import loads
from shardwise.data.readers.rows import ROW_LIMIT, BadRow, ToolCall
from shardwise.data.tokenizing import half_character
from shardwise.errors import ShardwiseError, first_line


def _as_json(value: Any, name: str) -> Any:
    """Only what JSON can hold. pandas gives arrays in place of lists."""
    try:
        text = json.dumps(value, ensure_ascii=False, default=lambda each: each.tolist())
    except (AttributeError, TypeError, ValueError):
        raise BadRow(f"its {name} cannot be written as JSON") from None
    if half := half_character(text):
        raise BadRow(f"its {name} holds {half!r}, which is half of a character")
    return json.loads(text)


def _listed(value: Any, name: str) -> list[Any]:
    value = _as_json(parsed(value or [], name) if isinstance(value, str) else value, name)
    return [parsed(each, name) for each in (value if isinstance(value, list) else [value])]


def _function_in(item: Any, name: str) -> Mapping[str, Any]:
    function = item.get("function") or item if isinstance(item, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadRow(f"the {name} {item!r:.60} has no name")
    return function


def tools_of(value: Any) -> list[Mapping[str, Any]]:
    """In transformers' form, in which each definition is inside {"type": "function", "function": ...}."""
    functions = ((item, _function_in(item, "tool")) for item in _listed(value, "list of tools"))
    return [
        item if item is not function else {"type": "function", "function": _without(function, "type")}
        for item, function in functions
    ]


def _without(mapping: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in mapping.items() if name != key}


def calls_of(value: Any) -> list[ToolCall]:
    calls = []
    for item in _listed(value, "tool call"):
        function = _function_in(item, "tool call")
        given: Any = next((function[key] for key in ("arguments", "parameters", "input") if function.get(key)), {})
        if not isinstance(arguments := _as_json(parsed(given, "tool call's argument list"), "tool call"), Mapping):
            raise BadRow(f"the arguments of its call to {function['name'][:60]!r} are not a JSON object")
        calls.append(ToolCall(function["name"], arguments, str(item.get("call_id") or item.get("id") or "")))
    return calls


def given_tools(option: Any) -> list[Mapping[str, Any]]:
    """Those of --tools: a JSON file, or a list of definitions and documented functions."""
    try:
        if isinstance(option, str):
            with Path(option).expanduser().open(encoding="utf-8-sig") as file:
                option = loads(file.read(ROW_LIMIT))
            option = option.get("tools", option) if isinstance(option, Mapping) else option
        items = option if isinstance(option, list | tuple) else [option] * (option is not None)
        return tools_of([_described(item) if callable(item) else item for item in items])
    except (OSError, ValueError, BadRow) as error:
        raise ShardwiseError(
            f"--tools cannot be read: {first_line(error)}.\n"
            "Give a UTF-8 JSON file that lists tools, each with its name, description and parameters."
        ) from error


def _described(function: Any) -> Any:
    try:
        return get_json_schema(function)
    except Exception as error:  # transformers has its own classes for a missing type or description
        raise BadRow(first_line(error)) from error
