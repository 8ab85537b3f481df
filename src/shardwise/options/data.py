"""The options that turn files into examples."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Ge, Gt, Lt
from cyclopts import Parameter
from pydantic import BeforeValidator, FiniteFloat

from shardwise.errors import ShardwiseError
from shardwise.options.base import (
    Count,
    Encoding,
    Given,
    Location,
    Words,
    as_words,
    path_as_text,
)

RESERVED_VARIABLES = (
    *("messages", "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs"),
    "return_assistant_tokens_mask",
)


def _as_variables(value: Any) -> object:
    try:
        value = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (TypeError, ValueError):
        value = ()
    if value is not None and not isinstance(value, Mapping):
        raise ValueError("""Give a JSON object, such as '{"enable_thinking": false}'""")
    if taken := [name for name in value or () if name in RESERVED_VARIABLES]:
        raise ValueError(f"Leave out {taken[0]}, which is not a variable that a template can be given")
    return value


@dataclass(frozen=True, kw_only=True)
class TemplateOptions:
    chat_template: Location = "auto"
    """auto, oasst, or a Jinja file. auto is the model's own; to read data for a model that has none, it is oasst."""
    tools: Annotated[Any, BeforeValidator(path_as_text), Parameter(metavar="FILE")] = None
    """Tool definitions for chats that have none of their own, as a JSON file. In Python, also a list."""
    chat_template_kwargs: Annotated[Any, BeforeValidator(_as_variables), Parameter(metavar="JSON")] = None
    """Variables for the chat template: '{"enable_thinking": false}'. In Python, also a dict."""


def _as_sources(value: Any) -> object:
    """A path, a `datasets` object or a list of rows is one source. A list of those is several."""
    if value is None:
        return ()
    several = isinstance(value, list | tuple) and not any(isinstance(item, Mapping) for item in value[:1])
    return tuple(value) if several else (value,)


def _as_mappings(value: object) -> object:
    return [f"{role}={column}" for role, column in value.items()] if isinstance(value, Mapping) else as_words(value)


Sources = Annotated[
    tuple[Any, ...],
    BeforeValidator(_as_sources),
    Parameter(consume_multiple=True, metavar="FILE"),
]


@dataclass(frozen=True, kw_only=True)
class ReadingOptions(TemplateOptions, Given):
    dataset_text_field: str | None = None
    """Train on this column as plain text."""
    columns: Annotated[tuple[str, ...], BeforeValidator(_as_mappings)] = ()
    """Other names for columns: prompt=question,completion=answer."""
    encoding: Encoding = "utf-8"
    """Of text files."""
    skip_bad_rows: bool = False
    """Count rows that cannot be read, and go on."""
    additional_special_tokens: Words = ()
    """Tokens to add to the vocabulary."""
    eos_token: str | None = None
    """The end token. Default: the tokenizer's."""
    pad_token: str | None = None
    """The padding token to save with the model. Default: the tokenizer's."""
    max_length: Annotated[int, Ge(2)] | None = None
    """The most tokens in an example. Default: the model's context, and 1024 for a block of plain text."""
    oasst_top_k: Count = 1
    """How many of the best-ranked replies to follow in an Open-Assistant tree."""
    oasst_lang: Words = ()
    """Keep Open-Assistant trees in these languages: en,de. Default: all."""

    def column_names(self) -> dict[str, str]:
        """Maps each role to the column that holds it."""
        if malformed := [pair for pair in self.columns if "=" not in pair]:
            raise ShardwiseError(
                f"--columns cannot take '{malformed[0]}'. Write it as prompt=question,completion=answer."
            )
        names = {role.strip().lower(): column for role, column in (pair.split("=", 1) for pair in self.columns)}
        if self.dataset_text_field and names.keys() & {"prompt", "completion", "messages", "instruction", "output"}:
            raise ShardwiseError("--dataset-text-field and --columns name different forms of row. Give one of them.")
        if self.dataset_text_field and names.get("text") not in (None, self.dataset_text_field):
            logging.getLogger(__name__).warning("--columns has no effect with --dataset-text-field.")
        return names | ({"text": self.dataset_text_field} if self.dataset_text_field else {})


@dataclass(frozen=True, kw_only=True)
class SourceOptions(Given):
    data: Sources = ()
    """A file, folder or glob to train on. Each is one source. Repeatable."""
    dataset_name: Location | None = None
    """A data set on the hub, as one more source."""
    dataset_config: str | None = None
    """Its configuration."""
    data_weights: Annotated[
        tuple[Annotated[FiniteFloat, Gt(0)], ...],
        BeforeValidator(as_words),
        Parameter(metavar="3,1"),
    ] = ()
    """Each source's share of the examples. Default: each example once in an epoch."""
    eval_data: Sources = ()
    """A file, folder or glob to evaluate on, which is never trained on. Repeatable."""
    validation_split_percentage: Annotated[float, Ge(0), Lt(100)] = 0
    """Hold out this much of each source for evaluation. The data alone decides which part."""
