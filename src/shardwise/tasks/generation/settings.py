"""Joins the options given with the model's own generation settings, as transformers does."""

import copy
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardwise import compat
from shardwise.compat.patching import set_attributes
from shardwise.data.tokens import TooLong
from shardwise.errors import ShardwiseError
from shardwise.machine.random_state import fresh_seed
from shardwise.model.structure import Structure
from shardwise.options.base import names_of, parse
from shardwise.options.data import TemplateOptions
from shardwise.options.generation import GenerationOptions
from shardwise.options.unused import changed, note_unused
from shardwise.tasks.generation.reply import Expected, Turn
from shardwise.tasks.generation.schema import Schema

logger = logging.getLogger(__name__)

USUAL_NEW_TOKENS = 20
"""This is transformers' default. Plain text keeps it, because a base model seldom ends by itself."""
LONGEST_ANSWER = 2048
"""This is the default for what has an end: a chat's reply, JSON under a schema, or an encoder-decoder model's text."""
_COLDEST = 1e-6  # a lower temperature is taken as greedy search
_OF_SAMPLING = ("temperature", "top_k", "top_p")
_AS_IN_VLLM = ("presence_penalty", "frequency_penalty", "logit_bias")
_NOT_OF_PICKING = ("max_new_tokens", "min_new_tokens", "adapter", "tool_choice", "parallel_tool_calls")
_TOKEN_BYTES, _LOGPROB_BYTES, _TOP_BYTES = 48, 32, 256  # in a result's Python lists
_NOT_IN_CONFIG = (
    *("stop", "seed", "batch_size", "json_schema", "logprobs", "speculate", "assistant_model"),
    *("system", "continue_final_message"),
    *names_of(TemplateOptions),
)
# Settings that would need another kind of search, with the values at which they do nothing.
_UNSUPPORTED = {
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "force_words_ids": None,
    "constraints": None,
    "token_healing": False,
}


@dataclass(frozen=True)
class Request:
    """Holds one prompt, checked against the model's limits."""

    prompt: Sequence[int]
    new_tokens: int
    settings: "Settings"
    seed: int = 0
    streamed: bool = False
    prompt_logprobs: bool = False
    turn: Turn | None = None
    """A chat has this, from which its request can be made again."""
    expected: Expected | None = None
    """With this, the completion is divided into reasoning, answer and tool calls."""

    @property
    def start(self) -> Sequence[int]:
        """The decoder holds these before the first new token."""
        return self.prompt if self.settings.decoder_start is None else [self.settings.decoder_start]


def seed_at(seed: int, place: int) -> int:
    """The first prompt keeps the seed, so it samples as in transformers. Each later one gets an unrelated seed."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {place}".encode(), digest_size=7).digest()) if place else seed


class Settings:
    def __init__(self, defaults: Any, options: GenerationOptions, model: compat.Model, structure: Structure) -> None:
        self.defaults, self.model, self._structure = defaults, model, structure
        self.vocabulary = structure.vocabulary
        self._has_max_length = defaults.max_length is not None
        self.config = config = compat.with_library_defaults(defaults)
        values = {name: getattr(options, name) for name in names_of(options) if name not in _NOT_IN_CONFIG}
        set_attributes(config, {name: value for name, value in values.items() if value is not None})
        config.top_k = max(config.top_k, 0)
        if options.do_sample is None and any(getattr(options, name) is not None for name in (*_OF_SAMPLING, "min_p")):
            config.do_sample = True
        if config.do_sample and config.temperature < _COLDEST:
            if options.do_sample and options.temperature is None:
                raise ShardwiseError("The model's own temperature is 0, which is greedy. Give a --temperature above 0.")
            config.do_sample = False
        self.longest_answer = LONGEST_ANSWER
        own_stops = [config.stop_strings] if isinstance(config.stop_strings, str) else config.stop_strings
        if options.json_schema is not None:
            own_stops = None  # the schema says where the text ends, and these could cut it short
        self.stop: Sequence[str] = options.stop or own_stops or ()
        ends = config.eos_token_id
        self.end_tokens: list[int] = [ends] if isinstance(ends, int) else list(ends or ())
        self.options, self.seed = options, options.seed
        self.schema: Schema | None = None
        self.adapter = 0
        """This is the number of the adapter that answers, or 0 for the base alone."""
        self.logits_processors: Sequence[Any] = ()
        """The caller's own follow the model's, and come before the temperature, as in transformers."""
        own = {name: value for name in _AS_IN_VLLM if (value := getattr(config, name, None)) is not None}
        self.penalties = parse(GenerationOptions, own)  # transformers does not check them in a model's file
        self.top_logprobs = min(options.top_logprobs or 0, self.vocabulary)
        token = _TOKEN_BYTES + (_LOGPROB_BYTES if options.logprobs else 0) + _TOP_BYTES * self.top_logprobs
        self.token_bytes: int = config.num_return_sequences * token
        """The results take this much for each new token."""
        self.samples_as_torch = options.seed is not None
        """Says whether a seed gives the tokens that torch.multinomial does. Other noise is several times as fast."""
        self.searches_beams: bool = config.num_beams > 1
        self.rows: int = config.num_beams if self.searches_beams else config.num_return_sequences
        self.candidates: int = max(2, 1 + len(self.end_tokens)) * config.num_beams
        """A beam search ranks this many, which fills the beams even if every end token is among them."""
        self.idle = [] if config.do_sample else [*_OF_SAMPLING, "seed"]
        """Names the settings that this kind of search does not read."""
        self.idle += [] if self.searches_beams else ["length_penalty", "early_stopping"]
        start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
        self.decoder_start: int | None = start if structure.is_encoder_decoder else None
        self._check()

    def _check(self) -> None:
        options, config = self.options, self.config
        if hook := compat.FAMILIES["unsupported_generation"].get(self.model.config.model_type):
            raise ShardwiseError(
                f"To generate with {type(self.model).__name__}, transformers {hook}, which is not supported.\n"
                "Generate with transformers itself."
            )
        if self._structure.is_encoder_decoder and self.decoder_start is None:
            raise ShardwiseError("The model has no decoder_start_token_id. Add it to generation_config.json.")
        if config.max_time is not None:
            logger.warning("The model's max_time has no effect here. Limit the length with --max-new-tokens.")
        if config.do_sample or self.searches_beams or config.top_k <= 1:
            config.penalty_alpha = None  # it asks for contrastive search only in place of greedy search
        for name, idle in _UNSUPPORTED.items():
            if getattr(config, name, None) not in (None, idle):
                raise ShardwiseError(
                    f"The model sets {name}, which is not supported. Remove it from generation_config.json."
                )
        if config.num_return_sequences > config.num_beams and (config.num_beams > 1 or not config.do_sample):
            raise ShardwiseError(
                f"--num-return-sequences is {config.num_return_sequences}, and --num-beams only {config.num_beams}.\n"
                "Raise --num-beams, or use --do-sample with one beam."
            )
        if (token := max(self.penalties.logit_bias or [0])) >= self.vocabulary:
            raise ShardwiseError(
                f"--logit-bias has the token id {token}, which is outside the model's {self.vocabulary} tokens.\n"
                "Use the ids of this model's tokenizer."
            )
        asks_for_beams = options.length_penalty not in (None, 1) or options.early_stopping
        if asks_for_beams and not self.searches_beams and options.num_beams is None:
            name = "--early-stopping" if options.early_stopping else "--length-penalty"
            raise ShardwiseError(f"{name} applies only to beam search. Give --num-beams too, or leave it out.")

    def note_unused(self, noted: set[str]) -> None:
        """Notes the given options that have no effect, unless they are in `noted`, and adds them to that."""
        options, config = self.options, self.config
        search = "sampling" if config.do_sample else "beam search" if self.searches_beams else "greedy search"
        idle = self.idle + ([] if config.do_sample else ["min_p"])
        unused = [name for name in idle if name != "temperature" or options.temperature]  # 0 asks for greedy
        note_unused(options, new := [name for name in changed(options, unused) if name not in noted], f"in {search}")
        noted.update(new)

    @cached_property
    def _of_picking(self) -> str:
        return repr(sorted((name, value) for name, value in vars(self.config).items() if name not in _NOT_OF_PICKING))

    @property
    def picking(self) -> str:
        """Requests for which this is equal pick their tokens together."""
        return f"{self._of_picking} {self.schema is None} {not self.logits_processors}"

    def with_schema(self, schema: Schema | None) -> "Settings":
        if schema is self.schema:
            return self
        bound = copy.copy(self)
        bound.schema = schema
        return bound

    @property
    def against_drafts(self) -> str | None:
        """Says why a draft cannot be used with these settings."""
        if self.config.watermarking_config is None and not self.logits_processors:
            return None
        return f"a {'logits processor' if self.logits_processors else 'watermark'} must see one token at a time"

    def seed_of_call(self) -> int:
        """Without a seed of its own, a call that samples draws one from torch's generator."""
        if not self.config.do_sample:
            return 0
        return fresh_seed() if self.seed is None else self.seed

    def request(self, prompt: Sequence[int], *, is_chat: bool = False) -> Request:
        context = self._structure.context
        start = prompt if self.decoder_start is None else [self.decoder_start]
        if context is not None and len(prompt) + (start is prompt) > context:
            raise TooLong(
                f"A prompt has {len(prompt)} tokens, and the model's context holds {context}, new tokens included.\n"
                "Shorten the prompt."
            )
        new_tokens = self.options.max_new_tokens
        if new_tokens is None:
            new_tokens = self._default_new_tokens(len(start), is_chat)
            new_tokens = new_tokens if context is None else min(new_tokens, context - len(start))
        if context is not None and len(start) + new_tokens > context:
            raise ShardwiseError(
                f"{len(start)} prompt tokens and {new_tokens} new ones make {len(start) + new_tokens}, "
                f"and the model's context holds {context}.\n"
                f"Lower --max-new-tokens to {context - len(start)}, or shorten the prompt."
            )
        return Request(prompt, new_tokens, self)

    def _default_new_tokens(self, start: int, is_chat: bool) -> int:
        config = self.config
        has_end = is_chat or self.schema is not None or self._structure.is_encoder_decoder
        usual = self.longest_answer if has_end else USUAL_NEW_TOKENS
        count = config.max_new_tokens
        if count is None:
            count = config.max_length - start if self._has_max_length else usual
            # A causal model's max_length counts the prompt too, and one of 20 is only transformers' default, saved.
            is_meant = self._structure.is_encoder_decoder and config.max_length != USUAL_NEW_TOKENS
            if usual > USUAL_NEW_TOKENS and not is_meant:
                count = max(count, usual)
        if count < 1:
            raise ShardwiseError(
                f"A prompt has {start} tokens, and the model's max_length is {config.max_length}.\n"
                "Give --max-new-tokens."
            )
        return int(max(count, self.options.min_new_tokens or 0))
