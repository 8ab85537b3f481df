"""`load`, and the model that it returns."""

import logging
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

import torch

from shardwise.api.data import length_limit
from shardwise.api.opening import Opened, Site, arithmetic_dtype, model_options, open_model
from shardwise.api.planning import Planner
from shardwise.data import tokens
from shardwise.data.tokens import Prompt
from shardwise.errors import ShardwiseError
from shardwise.evaluation.likelihood import Score, continuation_example, score_all
from shardwise.evaluation.perplexity import TextPerplexity, Windows, perplexity
from shardwise.generation.loop import Completion, Generator, seeds_for
from shardwise.generation.settings import Request, Settings
from shardwise.group import Group
from shardwise.layouts.local import LocalLayout
from shardwise.model.assembly import assemble
from shardwise.model.examples import Example
from shardwise.model.runner import Piece, Runner
from shardwise.options.base import parse
from shardwise.options.evaluation import WindowOptions
from shardwise.options.generation import GenerationOptions
from shardwise.options.model import ModelOptions
from shardwise.planning.plan import Plan
from shardwise.planning.workload import Generating, Scoring, Workload
from shardwise.progress import progress

logger = logging.getLogger(__name__)

_DEFAULT_WINDOW = 2048
_ENCODER_DECODER_WINDOW = 512


def load(model: Any, **options: Any) -> "LanguageModel":
    """Open a hub name, a folder or a transformers model, laid out to fit.

    The options are those of every command that takes a model, such as `max_memory`, `dtype`, `device`,
    `device_map` and `tokenizer`.
    """
    settings, tokenizer = model_options(options)
    lm = LanguageModel(open_model(model, settings, tokenizer), settings)
    lm._runner(Generating(length=8, new_tokens=8))  # a small job; larger ones are planned as they come
    return lm


class LanguageModel:
    """Made by `load`. Each call is planned, and weights move only if that call needs or gains by it."""

    plan: Plan
    """The plan of the latest call."""

    def __init__(
        self,
        opened: Opened,
        options: ModelOptions,
        on_plan: Callable[[Plan], None] | None = None,
        group: Group | None = None,
        *,
        always_trace: bool = False,
    ) -> None:
        blueprint, self.tokenizer = opened.blueprint, opened.tokenizer
        self._group = group or Group()
        site = Site.of(blueprint, options, self._group, always_trace=always_trace)
        dtype = arithmetic_dtype(options, site.survey().compute)
        self._blueprint, self._on_plan = blueprint, on_plan
        self._root = assemble(blueprint, dtype)
        self._layout = LocalLayout(self._root, blueprint.sources)
        self._site, self._dtype = site, dtype
        self._paused = Counter[str]()
        """The caches of streams that have not ended, by device."""

    def generate(self, prompts: Prompt | Sequence[Prompt], **options: Any) -> list[list[Completion]]:
        """A list of completions for each prompt, best first. The options are those of `shardwise generate`."""
        found = dict(self._complete(_as_prompts(prompts), parse(GenerationOptions, options)))
        return [found[index] for index in range(len(found))]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Pieces of text as they come. Joined, they are the text that `generate` gives."""
        settings = self._settings(parse(GenerationOptions, options))
        if settings.config.num_return_sequences > 1:
            raise ShardwiseError("A stream has one completion. Use generate for num_return_sequences above 1.")
        return self._stream(self._request(prompt, settings), settings)

    def score(self, pairs: Iterable[tuple[str | Sequence[int], str | Sequence[int]]]) -> list[Score]:
        """The likelihood of each continuation after its context. Each is a string or token ids."""
        found = dict(self._score([self._pair(pair) for pair in pairs]))
        return [found[index] for index in range(len(found))]

    def perplexity(self, text: str, *, max_length: int | None = None, stride: int | None = None) -> TextPerplexity:
        """In windows of `max_length` tokens, one every `stride`."""
        if not isinstance(text, str):
            raise ShardwiseError(f"perplexity takes the text itself, not a {type(text).__name__}.")
        return self._perplexity([text], parse(WindowOptions, {"max_length": max_length, "stride": stride}))

    @cached_property
    def _planner(self) -> Planner:
        return Planner(self._blueprint, self._root, self._dtype, self._site)

    def _directed(self, method: str, *arguments: Any) -> Iterator[Any]:
        """Run a method that shares out its work, with the other processes in `_serve`."""
        self._group.from_leader((method, arguments))
        yield from getattr(self, method)(*arguments)

    def _serve(self) -> None:
        while order := self._group.from_leader(tuple[Any, ...]()):
            deque(getattr(self, order[0])(*order[1]), maxlen=0)

    def _runner(self, workload: Workload, extra: int = 0) -> Runner:
        """`extra` is host memory that the call's own inputs and results take."""
        layout, held = self._layout, self._paused + Counter(cpu=extra)

        def arrange() -> Piece:
            whole = len(layout.places) == len(self._root.anatomy.units)
            plan = self._planner.plan(workload, layout.places if whole else None, held)
            if self._on_plan is not None:
                self._on_plan(plan)
            self.plan = plan
            with suppress(torch.OutOfMemoryError):
                layout.follow(plan)
                return plan.method.piece
            return make_room()

        def make_room() -> Piece:
            logger.warning("An accelerator ran out of memory. Planning again with less.")
            self._planner.tighten(self.plan)
            return arrange()

        return Runner(self._root, arrange(), make_room=make_room)

    def _settings(self, options: GenerationOptions) -> Settings:
        return Settings(self._blueprint.generation_config, options, self._root.model, self._root.anatomy)

    def _checked(self, ids: Sequence[int]) -> Sequence[int]:
        rows = self._root.anatomy.vocabulary
        if len(ids) and not 0 <= min(ids) <= max(ids) < rows:
            raise ShardwiseError(
                f"The token id {min(ids) if min(ids) < 0 else max(ids)} is outside the model's {rows} tokens.\n"
                "Use the tokenizer that the model was trained with."
            )
        return ids

    def _or_start(self, ids: Sequence[int]) -> Sequence[int]:
        return self._checked(
            ids or [tokens.start_token(self.tokenizer, self._blueprint.generation_config.bos_token_id)]
        )

    def _request(self, prompt: Prompt, settings: Settings) -> Request:
        return settings.request(self._or_start(tokens.encode_prompt(self.tokenizer, prompt)))

    def _generator(self, requests: Sequence[Request], settings: Settings) -> Generator:
        length, new_tokens = (
            max(len(each.prompt) for each in requests),
            max(each.new_tokens for each in requests),
        )
        workload = Generating(
            length, new_tokens, -(-len(requests) // self._group.size), settings.rows, settings.batch_size
        )
        ids = sum(len(each.prompt) + 16 + each.new_tokens * settings.config.num_return_sequences for each in requests)
        return Generator(self._runner(workload, 48 * ids), self.tokenizer, settings)

    def _complete(
        self, prompts: Sequence[Prompt], options: GenerationOptions
    ) -> Iterator[tuple[int, list[Completion]]]:
        settings = self._settings(options)
        return self._answer([self._request(prompt, settings) for prompt in prompts], options)

    def _answer(
        self, requests: Sequence[Request], options: GenerationOptions
    ) -> Iterator[tuple[int, list[Completion]]]:
        if requests:
            settings = self._settings(options)
            generator = self._generator(requests, settings)
            with progress("Prompts", len(requests)) as advance:
                mine, seeds = self._group.share(len(requests)), seeds_for(requests, settings)
                found = generator.complete([requests[index] for index in mine], [seeds[index] for index in mine])
                for result in self._group.pooled((mine[at], completions) for at, completions in found):
                    advance(1, "")
                    yield result

    def _stream(self, request: Request, settings: Settings) -> Iterator[str]:
        generator = self._generator([request], settings)
        cache = Counter({device: bill.get("cache", 0) for device, bill in self.plan.bills.items()})
        self._paused += cache
        try:
            yield from generator.stream(request, seeds_for([request], settings)[0])
        finally:
            self._paused -= cache

    def _pair(self, pair: Any) -> Example:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ShardwiseError(f"{pair!r:.60} is not a pair. Give a list such as [('The sky is', ' blue')].")
        context, continuation = pair
        paired, limit = self._root.anatomy.is_encoder_decoder, self._root.anatomy.context
        if isinstance(context, str) and isinstance(continuation, str) and not paired:
            before, target = tokens.encode_pair(self.tokenizer, context, continuation)
        else:
            before = tokens.encode_prompt(self.tokenizer, context)
            encode = tokens.encode if isinstance(continuation, str) else tokens.encode_prompt
            target = encode(self.tokenizer, continuation)
        example = continuation_example(self._or_start(before), self._checked(target), paired)
        if limit is not None and max(len(example.input_ids), len(example.labels)) > limit:
            raise ShardwiseError(
                f"A context of {len(before)} tokens and a continuation of {len(target)} do not fit in the "
                f"model's context of {limit}.\nShorten them, or use perplexity, which works in windows."
            )
        return example

    def _score(self, examples: Sequence[Example], batch_size: int | None = None) -> Iterator[tuple[int, Score]]:
        lengths = [example.longer_side for example in examples]
        if lengths:
            runner = self._runner(Scoring(max(lengths), sum(lengths), batch_size), 48 * sum(lengths))
            mine = self._group.share(len(examples), run=64)  # neighbours tend to share their beginning
            found = score_all(runner, [examples[index] for index in mine])
            yield from self._group.pooled((mine[at], score) for at, score in found)

    def _perplexity(self, chunks: Iterable[str], options: WindowOptions) -> TextPerplexity:
        anatomy = self._root.anatomy
        usual = _ENCODER_DECODER_WINDOW if anatomy.is_encoder_decoder else _DEFAULT_WINDOW
        length = length_limit(anatomy, options.max_length, usual)
        before, after = tokens.added_around(self.tokenizer)
        sizes = []

        def measured(chunk: str) -> str:
            sizes.append(len(chunk.encode(errors="replace")))
            return chunk

        pieces = tokens.encode_long(self.tokenizer, map(measured, chunks))
        ids = array("i", chain(before, chain.from_iterable(pieces), after))
        windows = Windows(len(self._checked(ids)), length, options.stride or length)
        runner = self._runner(
            Scoring(min(length, len(ids)), windows.passed), 24 * min(len(ids), 1 << 19) + 8 * len(ids)
        )
        return TextPerplexity.over(perplexity(runner, ids, windows, self._group), sum(sizes))


def _as_prompts(prompts: Any) -> list[Any]:
    """One prompt of any kind counts as a list of one."""
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts)
    return [listed] if listed and isinstance(listed[0], int | Mapping) else listed
