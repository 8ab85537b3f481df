"""Works out what a chat's reply may hold, and binds it with a grammar where the request asks for that."""

import copy
import json
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

from shardwise.compat import Tokenizer
from shardwise.data.chat.form import ChatFormat
from shardwise.data.chat.template import Template
from shardwise.data.forms.tools import given_tools
from shardwise.data.vocabulary import template_named
from shardwise.errors import ShardwiseError, did_you_mean
from shardwise.machine.devices import HOST
from shardwise.options.generation import GenerationOptions
from shardwise.tasks.generation.calls import Tools, by_name
from shardwise.tasks.generation.grammar import Grammar
from shardwise.tasks.generation.reply import Expected, Turn
from shardwise.tasks.generation.schema import BYTES_FOR_A_TOKEN, Schema, schema_vocabulary


class Chats:
    """Keeps what is slow to learn about a session's chat template and tokenizer. It does not hold the model."""

    def __init__(self, tokenizer: Tokenizer, size: int, kept: Counter[str], note_once: Callable[[str], None]) -> None:
        """`size` is the model's vocabulary, and `kept` counts the memory that outlives a call."""
        self._tokenizer, self._size, self._kept, self._note_once = tokenizer, size, kept, note_once
        self._vocabulary: Any = None
        self._latest: tuple[str, ChatFormat] | None = None
        self.rules = lru_cache(2)(self._rules)

    def vocabulary(self, end_tokens: Sequence[int]) -> Any:
        self._vocabulary = self._vocabulary or schema_vocabulary(self._tokenizer, self._size, end_tokens)
        self._kept[HOST] = BYTES_FOR_A_TOKEN * self._size
        return self._vocabulary

    def format(self, options: GenerationOptions, end_tokens: Sequence[int], now: datetime | None) -> ChatFormat:
        """Calls with the same template share a format. One that prints the time is made again each minute."""
        tokenizer = self._tokenizer
        if options.chat_template != "auto":
            tokenizer = copy.copy(tokenizer)
            tokenizer.chat_template = template_named(options.chat_template, tokenizer)
        if not tokenizer.chat_template:
            raise ShardwiseError(
                "This model has no chat template, so it cannot take messages or a system prompt.\n"
                "Use plain text or a chat model, or give a template with --chat-template."
            )
        source, declared = tokenizer.chat_template, getattr(tokenizer, "response_template", None)
        time = (now or f"{datetime.now():%F %R}") if "strftime_now" in str(source) else None
        key = repr((source, declared, given_tools(options.tools), options.chat_template_kwargs, end_tokens, time))
        if (latest := self._latest) is None or latest[0] != key:
            ends = [tokenizer.decode([token]) for token in end_tokens]
            self._latest = latest = key, ChatFormat(Template(tokenizer, options, now), ends)
        return latest[1]

    def _rules(
        self, chat: ChatFormat, ends: tuple[int, ...], schema: Schema | None, turn: Turn, choice: str, parallel: bool
    ) -> tuple[Expected, Schema | None]:
        """Returns what the parser looks for, and the grammar, which is the plain `schema` if that is enough."""
        form, tools = chat.reply_form, by_name(json.loads(turn.tools))
        # A template that has no place for tools leaves them to the system message.
        may_call = choice != "none" and (tools or not chat.template.takes_tools)
        expected = Expected(self._tokenizer, form, turn.place, tools if may_call else None)
        allowed, may_answer = _allowed(tools, choice), choice in ("auto", "none")
        parallel = parallel and choice in ("auto", "required")
        if tools and not form.calls:
            if choice != "auto" or not parallel:
                raise ShardwiseError(
                    f"{'parallel_tool_calls' if choice == 'auto' else 'tool_choice'} cannot be enforced, as the chat "
                    "template does not show how a call is written.\nLeave it out, or give another --chat-template."
                )
            if not form.declared:
                self._note_once("Replies: The chat template does not show how a call is written, so calls stay text.")
            tools = allowed = {}
        is_limited = choice != "auto" or any(tool.get("strict") for tool in tools.values())
        binds_calls = tools and (is_limited or schema or (not parallel and form.calls[0].between is not None))
        if not (binds_calls or (schema and form.reasoning)):
            return expected, schema
        vocabulary, source = self.vocabulary(ends), schema.source if schema else None
        assert not isinstance(source, str)
        try:
            grammar = Grammar(expected, vocabulary).written(source, allowed, may_answer=may_answer, parallel=parallel)
            return expected, Schema(grammar, vocabulary)
        except (ShardwiseError, TypeError, AttributeError, RecursionError) as error:
            cause = error if isinstance(error, ShardwiseError) else "Give each tool a JSON schema as its parameters."
            raise ShardwiseError(
                f"The tools cannot be bound, for tool_choice, parallel_tool_calls or strict. {cause}"
            ) from error


def _allowed(tools: Tools, choice: str) -> Tools:
    if choice in ("auto", "none") or (choice == "required" and tools):
        return {} if choice == "none" else tools
    if choice not in tools:
        raise ShardwiseError(
            f"tool_choice is {choice!r:.80}, and the chat has no such tool.{did_you_mean(choice, tools)}\n"
            "Give the chat its tools, and choose auto, none, required or the name of one."
        )
    return {choice: tools[choice]}
