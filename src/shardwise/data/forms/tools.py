"""Reads tool definitions and calls, as OpenAI, transformers, ShareGPT and LlamaFactory spell them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from shardwise.data.forms.values import parsed
from shardwise.data.readers.json_values import loads
from shardwise.data.readers.rows import ROW_LIMIT, BadRow, ToolCall
from shardwise.data.tokenizing import half_character
from shardwise.errors import explaining, some_of

_SCHEMAS = ("input_schema", "inputSchema")  # Anthropic's and MCP's names for a tool's parameters
_ARGUMENTS = ("arguments", "parameters", "input", "args")
_OF_A_CALL = ("name", "type", "id", "call_id", "index", "status")


def _as_json(value: Any, name: str) -> Any:
    """Keeps only what JSON can hold. pandas gives arrays in place of lists."""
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
    """Returns tools in transformers' form, in which each definition is inside {"type": "function", "function": ...}."""
    tools = []
    for item in _listed(value, "list of tools"):
        given = _function_in(item, "tool")
        function = {"parameters" if key in _SCHEMAS else key: each for key, each in given.items()}
        if item is given:
            function.pop("type", None)
        tools.append(({"type": "function"} if item is given else item) | {"function": function})
    return tools


def calls_of(value: Any) -> list[ToolCall]:
    calls = []
    for item in _listed(value, "tool call"):
        function = _function_in(item, "tool call")
        given: Any = next((function[key] for key in _ARGUMENTS if function.get(key)), {})
        unknown = [key for key, each in function.items() if each and key not in _OF_A_CALL]
        if unknown and not function.keys() & _ARGUMENTS:
            raise BadRow(f"its call to {function['name'][:60]!r} has no arguments, but has {some_of(unknown)}")
        if not isinstance(arguments := _as_json(parsed(given, "tool call's argument list"), "tool call"), Mapping):
            raise BadRow(f"the arguments of its call to {function['name'][:60]!r} are not a JSON object")
        calls.append(ToolCall(function["name"], arguments, str(item.get("call_id") or item.get("id") or "")))
    return calls


def given_tools(option: Any) -> list[Mapping[str, Any]]:
    """Reads --tools, which is a JSON file, or a list of definitions and documented functions."""
    remedy = "Give a UTF-8 JSON file that lists tools, each with its name, description and parameters."
    with explaining("--tools cannot be read", remedy, Exception):  # transformers has classes of its own for functions
        if isinstance(option, str):
            with Path(option).expanduser().open(encoding="utf-8-sig") as file:
                option = loads(file.read(ROW_LIMIT))
            option = option.get("tools", option) if isinstance(option, Mapping) else option
        items = option if isinstance(option, list | tuple) else [option] * (option is not None)
        return tools_of([get_json_schema(item) if callable(item) else item for item in items])
