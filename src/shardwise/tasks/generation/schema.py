"""Makes completions follow a JSON schema, through llguidance."""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.compat import Tokenizer
from shardwise.errors import ShardwiseError, explaining, import_extra, some_of
from shardwise.options.files import json_file
from shardwise.sizes import KIB, MIB, format_size

logger = logging.getLogger(__name__)

BYTES_FOR_A_TOKEN = 640
"""This is what llguidance holds for each token of the vocabulary, at its peak."""
_LARGEST = MIB
# Free white space would let a model write nothing else until its length ran out.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_CONSTRAINTS = {"type", "properties", "required", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_LEXER_FUEL = 4_000_000  # llguidance's default gives up on an enum of some thousands of names
_COMPILED_BYTES = 128  # for each character of a schema, at the peak of compiling it
_COUNTED_STRING = re.compile(r'"(?:minLength|maxLength)":(\d+)|"(?:pattern|patternProperties|format)":')
# llguidance's own advice is for those who write its grammars. Each of these stands in for its messages that match.
_REFUSALS = {
    "coerce_one_of": "a value could match several branches of a oneOf.\n"
    "Write anyOf if that is allowed, or give each branch a required property with a const of its own.",
    "left-recursive": "it allows too many different things at one place.\n"
    "Make more of its properties required, or put fewer objects in an enum or anyOf.",
    "too big|too many": "it is too large.\n"
    f"Shorten its largest enum or pattern. A schema may have at most {format_size(_LARGEST)}.",
    "noextension": "no token can come next.\nCheck that some JSON fits it, and that the tokenizer can write that.",
}
_KINDS = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
Branch = dict[str, Any]


def read_schema(given: Any) -> dict[str, Any]:
    """Reads a schema from a file or a mapping. OpenAI's `response_format` may be around it."""
    name = "json_schema"
    if isinstance(given, str | os.PathLike):
        with json_file(Path(given), "schema", "Give --json-schema the name of a JSON file.") as found:
            name, given = os.fspath(given), found
    for wrapper in ("json_schema", "schema"):
        if isinstance(given, Mapping) and isinstance(given.get(wrapper), Mapping) and "properties" not in given:
            given = given[wrapper]
    if not isinstance(given, Mapping) or (given and _CONSTRAINTS.isdisjoint(given)):
        found = f"has only the keys {some_of(given)}" if isinstance(given, Mapping) else "is not a JSON object"
        raise ShardwiseError(
            f"{name} is not a JSON schema: it {found}.\n"
            'Give one such as {"type": "object", "properties": {"name": {"type": "string"}}}.'
        )
    return dict(given)


def schema_vocabulary(tokenizer: Tokenizer, size: int, end_tokens: Sequence[int]) -> Any:
    """Returns llguidance's form of a tokenizer, which takes about a second to make."""
    adapters = import_extra("llguidance.hf", "schema")
    with explaining("A schema cannot be applied to this model's tokens", "Leave out --json-schema.", ValueError):
        if not end_tokens:
            raise ValueError("the model has no end token")
        return adapters.from_tokenizer(tokenizer, max(size, len(tokenizer)), list(end_tokens))


def _refusal(message: str) -> ShardwiseError:
    message = message.partition("<state>")[0]
    theirs = " ".join(message.split())[:300].rstrip(". ") + ".\nCorrect it, or leave that keyword out."
    ours = (text for pattern, text in _REFUSALS.items() if re.search(pattern, message, re.IGNORECASE))
    return ShardwiseError(f"The JSON schema cannot be followed: {next(ours, theirs)}")


def json_rule(schema: Mapping[str, Any], **options: bool) -> str:
    """Returns the body of a grammar's rule that allows the values of a schema. `options` are llguidance's."""
    guidance = _ONE_LINE | options | schema.get("x-guidance", {})
    whole = without_one_of(dict(schema), schema) | {"x-guidance": guidance}
    return f"%json {json.dumps(whole, ensure_ascii=False, separators=(',', ':'))}"


class Schema:
    def __init__(self, source: dict[str, Any] | str, vocabulary: Any) -> None:
        """`source` is a JSON schema, or the text of a grammar that holds some."""
        self.source = source
        library = import_extra("llguidance", "schema")
        kind, limits = library.LLMatcher, library.LLParserLimits(step_lexer_fuel=_LEXER_FUEL)
        try:
            text = source if isinstance(source, str) else json.dumps(source, ensure_ascii=False, separators=(",", ":"))
            if len(text) > _LARGEST:
                raise ValueError("too big")
            grammar = source if isinstance(source, str) else f"start: {json_rule(source)}"
            words = {word for word in text.split('"') if not word.isalnum()}
            if any(vocabulary.is_special_token(token) for word in words for token in vocabulary.tokenize_str(word)):
                # llguidance would force that special token, and not the letters that spell it.
                grammar = f'%llguidance {{"no_forcing": true}}\n{grammar}'
            self.start = kind(vocabulary, kind.grammar_from_lark(grammar), log_level=0, limits=limits)
            if self.start.is_error():
                raise ValueError(self.start.get_error())
        except (TypeError, ValueError, RecursionError) as error:
            raise _refusal(str(error)) from error
        self._size, self._vocabulary_size = len(text), int(vocabulary.vocab_size)
        self._counted = sum(int(length or 64) for length in _COUNTED_STRING.findall(text))
        """Counts the characters of strings whose length or form is limited, as each can need its own state."""
        self.held_bytes = _COMPILED_BYTES * len(text)
        for warning in self.start.get_grammar_warnings():
            logger.warning("In the JSON schema: %s", warning)

    def row_bytes(self, new_tokens: int) -> int:
        """Returns the host memory for each row or drafted token, which has a matcher for this step and the last.

        The factors are measured. A matcher copies the grammar, and adds states as it tries each token on it.
        """
        states = min(48 * self._size, 160 * self._vocabulary_size) + 2 * KIB * min(self._counted, 4 * new_tokens)
        return 2 * (64 * KIB + self._size + states)


class Matchers:
    """Holds the state of the schema after each history of one prompt that may still be extended."""

    def __init__(self, schema: Schema) -> None:
        self._after: dict[tuple[int, ...], Any] = {(): schema.start}

    def banned(self, histories: Sequence[tuple[int, ...]], vocabulary: int) -> Tensor:
        """Returns [histories, vocabulary], true for each token that may not come next."""
        masks = np.stack([np.frombuffer(self._mask(history), np.uint8) for history in histories])
        return torch.from_numpy(np.unpackbits(masks, axis=1, count=vocabulary, bitorder="little") == 0)

    def forget_before(self, length: int) -> None:
        self._after = {history: each for history, each in self._after.items() if len(history) >= length}

    def _mask(self, history: tuple[int, ...]) -> bytes:
        if history not in self._after:
            self._after[history] = self._after[history[:-1]].deep_copy()
            self._after[history].consume_token(history[-1])
        matcher = self._after[history]
        mask: bytes = matcher.compute_bitmask()
        if matcher.is_error():
            raise _refusal(matcher.get_error())
        return mask


def without_one_of(node: Any, root: Any) -> Any:
    """Rewrites each `oneOf` as an `anyOf` whose branches cannot overlap, or else leaves it for llguidance to judge."""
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
    keys = {"required": list(dict.fromkeys(required)), "properties": dict.fromkeys(forbidden, False)}
    return {"allOf": [given, {"type": "object", **keys}]}
