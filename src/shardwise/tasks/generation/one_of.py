"""Rewrites a schema's `oneOf` as an `anyOf` whose branches cannot overlap, which llguidance can follow."""

from functools import reduce
from operator import getitem
from typing import Any

_KINDS = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
Branch = dict[str, Any]


def without_one_of(node: Any, root: Any) -> Any:
    """A `oneOf` whose branches cannot be told apart here is left for llguidance to prove or refuse."""
    if isinstance(node, list):
        return [without_one_of(each, root) for each in node]
    if not isinstance(node, dict):
        return node
    node = {key: value if key in ("const", "enum") else without_one_of(value, root) for key, value in node.items()}
    if not isinstance(node.get("oneOf"), list) or "anyOf" in node:
        return node
    try:
        branches = [_resolved(each, root, node) for each in node["oneOf"]]
        narrowed = [
            _narrowed(given, branches[at], branches[:at] + branches[at + 1 :], root)
            for at, given in enumerate(node["oneOf"])
        ]
    except (LookupError, TypeError, AttributeError, ValueError):  # it overlaps, or is no valid schema
        return node
    return {key: value for key, value in node.items() if key != "oneOf"} | {"anyOf": narrowed}


def _resolved(schema: Branch, root: Any, parent: Branch | None = None) -> Branch:
    """Returns some of what a value must satisfy, with a local `$ref` followed and the `parent`'s demands added."""
    if schema.get("$ref", "").startswith("#"):
        schema = reduce(getitem, schema["$ref"].split("/")[1:], root) | schema
    if parent is None:
        return schema
    required = [*parent.get("required", ()), *schema.get("required", ())]
    return {"type": parent.get("type")} | schema | {"required": required}


def _values(schema: Branch) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _kinds(schema: Branch) -> set[str]:
    if (values := _values(schema)) is not None:
        return {_KINDS.get(type(value), "null") for value in values}
    named = schema.get("type") or [*_KINDS.values(), "null"]
    return {"number" if kind == "integer" else kind for kind in ([named] if isinstance(named, str) else named)}


def kinds_allowed(schema: Branch, root: Any = None) -> set[str]:
    """Returns the JSON types that a schema's values may have, with integers among the numbers."""
    schema = _resolved(schema, root)
    branches = schema.get("anyOf") or schema.get("oneOf")
    kinds = {kind for each in branches for kind in kinds_allowed(each, root)} if branches else _kinds(schema)
    return kinds | {"null"} if schema.get("nullable") else kinds


def _are_disjoint(first: Branch, second: Branch) -> bool:
    ours, theirs = _values(first), _values(second)
    if ours is not None and theirs is not None:
        return not any(value in theirs for value in ours)
    return _kinds(first).isdisjoint(_kinds(second))


def _narrowed(given: Branch, branch: Branch, others: list[Branch], root: Any) -> Branch:
    """Returns the branch, with a key demanded or forbidden wherever its objects could match another branch too."""
    own, required, forbidden = branch.get("properties", {}), list(branch["required"]), list[str]()
    overlapping = [other for other in others if not _are_disjoint(branch, other)]
    is_object = branch["type"] == "object" or (not branch["type"] and (own or required))
    if overlapping and (_values(branch) is not None or not is_object):
        raise ValueError("only objects can be narrowed")
    for other in overlapping:
        theirs = other.get("properties", {})
        tags = [key for key in own if _are_disjoint(_resolved(own[key], root), _resolved(theirs.get(key, {}), root))]
        if other.get("additionalProperties") is False and "patternProperties" not in other:
            tags += [key for key in (*own, *required) if key not in theirs]
        if not set(tags).isdisjoint(required):
            continue
        missing = [key for key in other["required"] if key not in (*required, *tags)]
        if missing:
            forbidden.append(min(missing, key=own.__contains__))  # if possible, one that this branch does not name
        elif tags := [key for key in tags if key not in forbidden]:
            required.append(tags[0])
        else:
            raise ValueError("no key tells the branches apart")
    if not overlapping or (branch["type"] and required == branch["required"] and not forbidden):
        return given
    return {
        "allOf": [
            given,
            {
                "type": "object",
                "required": list(dict.fromkeys(required)),
                "properties": dict.fromkeys(forbidden, False),
            },
        ]
    }
