"""The options of generation. Those left out come from the model's generation_config.json."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt
from cyclopts import Parameter
from pydantic import BeforeValidator, FiniteFloat, TypeAdapter

from shardwise.errors import ShardwiseError
from shardwise.options.base import Count, Natural, Texts
from shardwise.options.data import TemplateOptions

_MOST_STOPS = 1000  # each is looked for after every token
_Penalty = Annotated[float, Ge(-2), Le(2)]


def _as_biases(value: Any) -> object:
    try:
        given = json.loads(value) if isinstance(value, str) else value
        return TypeAdapter(dict[Natural, Annotated[float, Ge(-100), Le(100)]] | None).validate_python(given)
    except ValueError:
        raise ValueError('Give token ids with numbers from -100 to 100, such as {"50256": -100}') from None


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    system: str | None = None
    """A system message for each chat that has none. It makes a text prompt the user's message in a chat."""
    max_new_tokens: Count | None = None
    """The most tokens to add. Default: the model's; or 2048 for a chat, a schema or an encoder-decoder model, and
    otherwise 20."""
    min_new_tokens: Natural | None = None
    """Allow no end token before this many. Default: the model's, or 0."""
    num_beams: Count | None = None
    """Beams to search with. Default: the model's, or 1."""
    num_return_sequences: Count | None = None
    """Completions for each prompt. Default: the model's, or 1."""
    length_penalty: Annotated[float, Ge(-20), Le(20)] | None = None
    """A beam's score is divided by its length to this power. Default: the model's, or 1."""
    early_stopping: bool | Literal["never"] | None = None
    """true ends a beam search once enough beams have ended; false, once better ones are unlikely;
    never, once they are impossible. Default: the model's, or false."""
    do_sample: bool | None = None
    """Sample instead of taking the likeliest token. Default: true with --temperature, --top-k, --top-p or
    --min-p, and otherwise the model's, or false."""
    temperature: Annotated[FiniteFloat, Ge(0)] | None = None
    """Divides the logits when sampling; 0 is greedy. Default: the model's, or 1."""
    top_k: Annotated[int, Ge(-1)] | None = None
    """Sample among this many tokens; 0 or -1 for all. Default: the model's, or 50."""
    top_p: Annotated[float, Gt(0), Le(1)] | None = None
    """Sample among the tokens that make up this much probability. Default: the model's, or 1."""
    min_p: Annotated[float, Ge(0), Le(1)] | None = None
    """Sample among the tokens with at least this share of the likeliest one's probability. Default: the model's, or
    0."""
    presence_penalty: _Penalty | None = None
    """Taken off the logit of each token that the completion has already. Default: the model's, or 0."""
    frequency_penalty: _Penalty | None = None
    """Taken off a token's logit for each time that the completion has it. Default: the model's, or 0."""
    logit_bias: Annotated[Any, BeforeValidator(_as_biases), Parameter(metavar="JSON")] = None
    """Added to the logits of these token ids: '{"50256": -100}'. In Python, also a dict. Default: the model's."""
    repetition_penalty: Annotated[FiniteFloat, Gt(0)] | None = None
    """Above 1, makes tokens that already occurred less likely. Default: the model's, or 1."""
    no_repeat_ngram_size: Natural | None = None
    """Never repeat this many tokens in a row. Default: the model's, or 0."""
    stop: Texts = ()
    """End a completion at this text, which is left out of it. Repeatable, up to 1,000 times."""
    seed: Annotated[int, Ge(0), Lt(2**63)] | None = None
    """Makes sampling repeatable. Default: drawn from torch's generator."""
    json_schema: Annotated[Any, Parameter(metavar="FILE")] = None
    """Make each completion follow the JSON schema in this file. In Python, also a dict."""
    tool_choice: Annotated[str | None, Parameter(metavar="CHOICE")] = None
    """auto lets a chat's reply call its tools, none forbids it, required demands a call, and a tool's name demands one
    call of that tool. Default: auto."""
    parallel_tool_calls: bool | None = None
    """Allow more than one tool call in a reply. Default: true."""
    logprobs: bool = False
    """Give the log-probability of each new token, as token_logprobs."""
    top_logprobs: Natural | None = None
    """Give this many of the likeliest tokens at each place, with their log-probabilities, as top_logprobs."""
    speculate: Literal["auto", "off", "self", "lookup"] = "auto"
    """Draft tokens, and check many in one pass. self drafts with a 4-bit copy of the streamed weights, and lookup from
    the text so far; auto does what the plan expects to be fastest. The tokens are the same."""
    assistant_model: Annotated[Any, Parameter(metavar="MODEL")] = None
    """Draft with this smaller model, which has the same tokenizer."""

    def __post_init__(self) -> None:
        if "" in self.stop:
            raise ShardwiseError("--stop cannot be empty. Give the text at which to stop.")
        if len(self.stop) > _MOST_STOPS:
            raise ShardwiseError(f"There are {len(self.stop):,} --stop strings. Give at most {_MOST_STOPS:,}.")
        if self.assistant_model is not None and self.speculate != "auto":
            raise ShardwiseError(f"--assistant-model and --speculate {self.speculate} exclude each other. Give one.")


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(SearchOptions, TemplateOptions):
    continue_final_message: bool | None = None
    """Go on with a chat's last turn if that is the assistant's. Default: in Python it is continued, and in a file it
    is held back as the reference."""
    adapter: str | None = None
    """Answer with this adapter of --lora-modules. Default: the base alone."""
    batch_size: Count | None = None
    """The most prompts to decode together. Default: as many as fit and help."""
