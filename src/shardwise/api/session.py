"""Checks each call's inputs, lays the model out for it and runs its task."""

import logging
import time
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from shardwise.api.generating import Generation, Results
from shardwise.api.opening import Opened
from shardwise.api.planned_model import PlannedModel
from shardwise.data import tokens
from shardwise.data.remarks import Remarks
from shardwise.data.tokens import Prompt
from shardwise.errors import ShardwiseError
from shardwise.machine.group import Group
from shardwise.model.languages import languages_kept, set_languages
from shardwise.model.structure import length_limit
from shardwise.options.evaluation import WindowOptions
from shardwise.options.generation import GenerationOptions
from shardwise.options.model import ModelOptions
from shardwise.planning.plan import Plan
from shardwise.planning.site import Site
from shardwise.planning.workloads.base import Workload
from shardwise.planning.workloads.scoring import Scoring
from shardwise.progress import progress
from shardwise.runtime.examples import Example
from shardwise.runtime.runner import Runner
from shardwise.tasks.evaluation.framing import Framing
from shardwise.tasks.evaluation.likelihood import Score, continuation_example, score_all
from shardwise.tasks.evaluation.perplexity import TextPerplexity, Windows, perplexity
from shardwise.tasks.generation.requests import Requests
from shardwise.tasks.generation.settings import Request, Settings

logger = logging.getLogger(__name__)

_ID_BYTES = 48  # of a token id in a Python list
_MANY_PROMPTS = 1000
_DEFAULT_WINDOW = 2048
_ENCODER_DECODER_WINDOW = 512


class Session:
    """Weights are read for the first call, and move only if a later call's plan puts them elsewhere."""

    def __init__(
        self,
        opened: Opened,
        options: ModelOptions,
        on_plan: Callable[[Plan], None] | None = None,
        group: Group | None = None,
        *,
        always_trace: bool = False,
        hardware: str | None = None,
    ) -> None:
        self.opened, self.spec, self.tokenizer, self.group = opened, opened.spec, opened.tokenizer, group or Group()
        site = Site.of(self.spec, options, self.group, always_trace=always_trace, hardware=hardware)
        self.model = PlannedModel(self.spec, replace(site, advises=always_trace), on_plan)
        self.root, self.dtype = self.model.root, self.model.dtype
        self.generation = Generation(self.model, self.tokenizer)
        self._remarks = Remarks()
        self._framing: Framing | None = None

    def run_on_all_ranks(self, method: str, *arguments: Any) -> Iterator[Any]:
        """Runs a method on every rank. The other ranks must be waiting in `serve`."""
        self.group.broadcast((method, arguments))
        yield from getattr(self, method)(*arguments)

    def serve(self) -> None:
        while order := self.group.broadcast(tuple[Any, ...]()):
            deque(getattr(self, order[0])(*order[1]), maxlen=0)

    def runner(self, workload: Workload, extra: int = 0) -> Runner:
        """Lays the model out for this work. `extra` is host memory that the call's own inputs and results take."""
        self.generation.release_assistant()
        return self.model.runner(workload, Counter(cpu=extra))

    def settings(self, options: GenerationOptions) -> Settings:
        return self.generation.settings(self.spec.generation_config, options)

    @contextmanager
    def speaking(self, source: str | None, target: str | None) -> Iterator[None]:
        """Gives a translation model other languages for one call."""
        if not (source or target):
            yield
            return
        spec, framing = self.spec, self._framing
        with languages_kept(self.tokenizer):
            self.spec, self._framing = set_languages(spec, self.tokenizer, source, target), None
            try:
                yield
            finally:
                self.spec, self._framing = spec, framing

    @property
    def framing(self) -> Framing:
        """It is built on first use, as generation needs no target language."""
        self._framing = self._framing or Framing(self.tokenizer, self.spec)
        return self._framing

    def checked(self, ids: Sequence[int]) -> Sequence[int]:
        rows = self.root.structure.vocabulary
        if len(ids) and not 0 <= min(ids) <= max(ids) < rows:
            raise ShardwiseError(
                f"The token id {min(ids) if min(ids) < 0 else max(ids)} is outside the model's {rows} tokens.\n"
                "Use the tokenizer that the model was trained with."
            )
        return ids

    def _or_start(self, ids: Sequence[int]) -> Sequence[int]:
        return self.checked(ids or [tokens.start_token(self.tokenizer, self.spec.generation_config.bos_token_id)])

    def encode(self, prompt: Prompt, room: int | None = None, settings: Settings | None = None) -> list[int]:
        """A text far past `room` tokens, or the model's context, is refused before all of it is tokenized."""
        form = partial(self.generation.chat_format, settings) if settings else None
        continued = settings.options.continue_final_message if settings else None
        room = room or self.root.structure.context
        ids = tokens.encode_prompt(self.tokenizer, prompt, room, self._remarks, form, continued)
        self._remarks.log("Prompts")
        return ids

    def request(self, prompt: Prompt, settings: Settings) -> Request:
        if settings.options.system:
            prompt = tokens.with_system(prompt, settings.options.system, self._remarks)
        ids = self._or_start(self.encode(prompt, settings=settings))
        return settings.request(ids, is_chat=tokens.is_chat(prompt))

    def requests(self, prompts: Iterable[Prompt], settings: Settings, count: int) -> Requests:
        def checked() -> Iterator[Request]:
            with progress("Reading prompts", count) if count > _MANY_PROMPTS else nullcontext() as advance:
                for number, prompt in enumerate(prompts, 1):
                    try:
                        yield self.request(prompt, settings)
                    except ShardwiseError as error:
                        error.args = (f"Prompt {number}: {error}" if count > 1 else str(error),)
                        raise
                    if advance:
                        advance(1, "")

        requests = Requests(checked(), settings)
        self.generation.refuse_unused_template(settings)
        return requests

    def complete(self, prompts: Sequence[Prompt], options: GenerationOptions) -> Results:
        settings = self.settings(options)
        with closing(self.requests(prompts, settings, len(prompts))) as requests:
            yield from self.generation.answer(requests, settings)

    def answer(self, given: Sequence[Request], options: GenerationOptions) -> Results:
        settings = self.settings(options)
        with closing(Requests(given, settings)) as requests:
            yield from self.generation.answer(requests, settings)

    def pair(self, pair: Any) -> Example:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ShardwiseError(f"{pair!r:.60} is not a pair. Give a list such as [('The sky is', ' blue')].")
        context, continuation = pair
        encoder_decoder, limit = self.root.structure.is_encoder_decoder, self.root.structure.context
        if isinstance(context, str) and isinstance(continuation, str) and not encoder_decoder:
            before, target = tokens.encode_pair(self.tokenizer, context, continuation, limit)
        elif isinstance(continuation, str):
            before = self.encode(context)
            target = tokens.encode_text(self.tokenizer, continuation, limit, target=encoder_decoder)
        else:
            before, target = self.encode(context), self.encode(continuation)
        if encoder_decoder and isinstance(continuation, str):
            example = self.framing.answer(self._or_start(before), self.checked(target))
        else:
            example = continuation_example(self._or_start(before), self.checked(target), encoder_decoder)
        if limit is not None and max(len(example.input_ids), len(example.labels)) > limit:
            raise ShardwiseError(
                f"A context of {len(before)} tokens and a continuation of {len(target)} do not fit in the "
                f"model's context of {limit}.\nShorten them, or use perplexity, which works in windows."
            )
        return example

    def score(self, examples: Sequence[Example], batch_size: int | None = None) -> Iterator[tuple[int, Score]]:
        lengths = [example.longer_side for example in examples]
        if lengths:
            runner = self.runner(
                Scoring(max(lengths), sum(lengths), batch_size, processes=self.group.size), _ID_BYTES * sum(lengths)
            )
            mine = list(self.group.share(range(len(examples)), run=64))  # neighbours tend to share a prefix
            found = score_all(runner, [examples[index] for index in mine])
            yield from self.group.pooled([(mine[at], score)] for at, score in found)

    def perplexity(self, chunks: Iterable[str], options: WindowOptions) -> TextPerplexity:
        structure = self.root.structure
        usual = _ENCODER_DECODER_WINDOW if structure.is_encoder_decoder else _DEFAULT_WINDOW
        length = length_limit(structure, options.max_length, usual)
        framing, sizes = Framing(self.tokenizer, self.spec), []

        def measured(chunk: str) -> str:
            sizes.append(len(chunk.encode(errors="replace")))
            return chunk

        ids = array("i", framing.text_ids(map(measured, chunks)))
        # An encoder reads only what a window shares with the one before.
        stride = options.stride or (length // 2 if structure.is_encoder_decoder else length)
        windows = Windows(len(self.checked(ids)), length, stride, framing.added, framing.scores_first)
        runner = self.runner(
            Scoring(
                min(length, len(ids) + framing.added),
                windows.passed,
                options.batch_size,
                processes=self.group.size,
                fill=1 / (1 + structure.is_encoder_decoder),
                supervised=min(len(ids) / max(windows.passed, 1), 1),
            ),
            24 * min(len(ids), 1 << 19) + 8 * len(ids),
        )
        started = time.perf_counter()
        found = perplexity(runner, ids, windows, framing, self.group)
        logger.info("Scored %s tokens in %.2f s.", f"{windows.passed:,}", time.perf_counter() - started)
        return TextPerplexity.over(found, len(ids), sum(sizes))
