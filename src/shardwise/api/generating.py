"""Plans and runs each call to generate, and keeps what later calls can reuse."""

import copy
import logging
from collections import Counter, abc
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from shardwise.api.assistant import MOST_PROMPTS, Assistant
from shardwise.api.planned_model import PlannedModel
from shardwise.compat import Tokenizer
from shardwise.data.chat.form import ChatFormat
from shardwise.data.chat.template import Template
from shardwise.data.tokens import require_template
from shardwise.data.vocabulary import template_named
from shardwise.kernels.replay import cpu_graph
from shardwise.machine.devices import HOST
from shardwise.machine.rates import bytes_from_disk
from shardwise.model.languages import chooses_own_language
from shardwise.options.base import names_of
from shardwise.options.data import TemplateOptions
from shardwise.options.generation import GenerationOptions
from shardwise.options.unused import refuse_unused
from shardwise.planning.plan import Plan
from shardwise.planning.planner import DoesNotFit
from shardwise.planning.workloads.speculating import Speculating
from shardwise.progress import progress
from shardwise.runtime.runner import Runner
from shardwise.tasks.generation.completions import Completer, Completion
from shardwise.tasks.generation.requests import Job, Requests, seed_at, seed_of_call
from shardwise.tasks.generation.scheduler import GenerationStats, TokenBudget
from shardwise.tasks.generation.schema import BYTES_FOR_A_TOKEN, Schema, read_schema, schema_vocabulary
from shardwise.tasks.generation.settings import USUAL_NEW_TOKENS, Request, Settings

logger = logging.getLogger(__name__)

Results = Iterator[tuple[int, list[Completion]]]
_RESULT_BYTES, _TOKEN_BYTES, _LOGPROB_BYTES = 512, 48, 32
_SMALLER_ROOMS = (512, 128)  # new tokens
_AS_FAST = 1.2
_MOST_AHEAD = 64  # results, of the slowest process
_Described = Callable[[int], tuple[Speculating, Counter[str]]]


class Generation:
    def __init__(self, model: PlannedModel, tokenizer: Tokenizer) -> None:
        self._model, self._tokenizer, self._group = model, tokenizer, model.site.group
        self._noted, self._noted_language = GenerationOptions(), False
        self._assistant: Assistant | None = None
        self._in_use = Counter[str]()
        """The cache, recordings and assistant of the running call take this much of each device."""
        self._vocabulary: Any = None
        self._formats = WeakKeyDictionary[Settings, ChatFormat]()
        self.now: datetime | None = None
        """If set, chat templates see this instead of the current time."""
        self.tally = GenerationStats()

    def settings(self, defaults: Any, options: GenerationOptions) -> Settings:
        """`defaults` is the model's generation config, with the languages of this call."""
        root = self._model.root
        settings = Settings(defaults, options, root.model, root.structure)
        if (given := replace(options, max_new_tokens=None)) != self._noted:  # once for calls that are alike
            self._noted = given
            settings.note_unused(options)
        if not self._noted_language and chooses_own_language(self._tokenizer, defaults):
            self._noted_language = True
            logger.warning("No target language is set, so the model chooses one. To translate, give --tgt-lang.")
        if options.json_schema is not None:
            if settings.stop or options.min_new_tokens or options.no_repeat_ngram_size:
                logger.warning(
                    "With --json-schema, a stop string can cut the JSON short, and --min-new-tokens and "
                    "--no-repeat-ngram-size give way where the schema leaves no other token."
                )
            source, size = read_schema(options.json_schema), root.structure.vocabulary
            self._vocabulary = self._vocabulary or schema_vocabulary(self._tokenizer, size, settings.end_tokens)
            self._model.kept[HOST] = BYTES_FOR_A_TOKEN * size
            settings.schema = Schema(source, self._vocabulary)
        return settings

    def chat_format(self, settings: Settings) -> ChatFormat:
        if settings not in self._formats:
            tokenizer, named = self._tokenizer, settings.options.chat_template
            if named != "auto":
                tokenizer = copy.copy(tokenizer)
                tokenizer.chat_template = template_named(named, tokenizer)
            require_template(tokenizer)
            self._formats[settings] = ChatFormat(Template(tokenizer, settings.options, self.now))
        return self._formats[settings]

    def refuse_unused_template(self, settings: Settings) -> None:
        if settings not in self._formats:
            refuse_unused(settings.options, names_of(TemplateOptions), "without --chat or messages")

    def release_assistant(self) -> None:
        if self._assistant is not None:
            self._assistant.release()

    def prepare(
        self,
        settings: Settings,
        length: int,
        new_tokens: int,
        prompts: int = 1,
        *,
        results_kept: bool = False,
        fill: float = 1,
    ) -> Completer:
        """Plans for this many prompts on each process, and lays the model out.

        Most completions end far below a default limit on new tokens. So the cache is only as long as costs no
        speed, and is enlarged when a completion fills it.
        """
        model, options = self._model, settings.options
        described = partial(self._described, settings, length, prompts, results_kept, fill)
        fewest = min(new_tokens, options.max_new_tokens or max(options.min_new_tokens or 0, USUAL_NEW_TOKENS))
        larger = (size for size in dict.fromkeys([new_tokens, *_SMALLER_ROOMS]) if fewest < size <= new_tokens)
        count = next((size for size in larger if self._is_as_fast(described, size, fewest)), fewest)
        (runner, room), self.tally = self._laid_out(described, count, new_tokens), GenerationStats()
        assistant = self._assistant_for(options.assistant_model)
        drafting = partial(assistant.runner, model.plan) if assistant else None
        return Completer(runner, self._tokenizer, settings, self.tally, drafting, room)

    def _is_as_fast(self, described: _Described, count: int, fewest: int) -> bool:
        """Says whether short completions lose little time under a plan that has room for `count` new tokens."""
        model, (short, held) = self._model, described(fewest)
        if not (plan := self._fitting(described, count)) or described(count)[0].obstacle != short.obstacle:
            return False
        if plan.strategy == "resident" and plan.settings.limit.prompts == short.prompts:
            return True
        plain, seconds = model.nearest(short, held), partial(model.planner.seconds, short)
        batch, plain_batch = plan.settings.limit.prompts, plain.settings.limit.prompts
        if plan.strategy != plain.strategy or 2 * batch < plain_batch:
            return False
        return (plan.strategy == "resident" and batch >= plain_batch) or seconds(plan) <= _AS_FAST * seconds(plain)

    def _fitting(self, described: _Described, count: int) -> Plan | None:
        with suppress(DoesNotFit):  # an assistant is planned first, and may not fit by itself
            if (plan := self._model.nearest(*described(count))).fits:
                return plan
        return None

    def _laid_out(self, described: _Described, count: int, most: int) -> tuple[Runner, TokenBudget | None]:
        model, (work, held) = self._model, described(count)
        if work.wanted != "assistant" or not work.assistant_share:
            self.release_assistant()
        runner = model.runner(work, held)
        cache = Counter({device: uses.get("cache", 0) for device, uses in model.plan.memory_by_use.items()})
        self._in_use = cache + held + Counter({HOST: cpu_graph.MOST_BYTES if model.root.fast.replay else 0})

        def enlarged() -> tuple[Runner, TokenBudget | None] | None:
            for size in (min(max(4 * count, _SMALLER_ROOMS[-1]), most), min(2 * count, most)):
                if self._fitting(described, size):
                    return self._laid_out(described, size, most)
            logger.warning("Completions are cut at %d tokens, as longer ones do not fit. Raise --max-memory.", count)
            return None

        return runner, TokenBudget(count, enlarged) if count < most else None

    def _described(
        self, settings: Settings, length: int, prompts: int, results_kept: bool, fill: float, new_tokens: int
    ) -> tuple[Speculating, Counter[str]]:
        """Returns the job as the planner sees it, and the memory that its results and its assistant take."""
        model, options = self._model, settings.options
        token = _TOKEN_BYTES + _LOGPROB_BYTES * options.logprobs
        result = settings.config.num_return_sequences * (_RESULT_BYTES + new_tokens * token)
        work = Speculating(
            *(length, new_tokens, prompts, settings.rows, options.batch_size),
            fill=fill,
            likely_tokens=None if options.max_new_tokens else _SMALLER_ROOMS[-1],
            beams=settings.searches_beams,
            kept=model.context.cache.shape if model.context.cache else None,
            waiting_bytes=0 if results_kept else result * self._group.size,
            schema_bytes=settings.schema.row_bytes(new_tokens) if settings.schema else 0,
            wanted=options.speculate,
            obstacle=settings.against_drafts,
            drafts_made=model.has_drafts,
        )
        held = Counter({HOST: result * prompts * self._group.size if results_kept else 0})
        held[HOST] += settings.schema.held_bytes if settings.schema else 0
        if assistant := self._assistant_for(options.assistant_model):
            share = assistant.root.structure.active_parameters / model.root.structure.active_parameters
            work = replace(work, wanted="assistant", obstacle=work.obstacle or assistant.obstacle(work))
            if work.obstacle is None and work.rows == 1:
                work = replace(
                    work, batch_size=min(work.batch_size or MOST_PROMPTS, MOST_PROMPTS), assistant_share=share
                )
                held += assistant.memory_for(work)
        return work, held

    def _assistant_for(self, given: Any) -> Assistant | None:
        if given is not None and (self._assistant is None or self._assistant.given != given):
            self.release_assistant()
            self._assistant = Assistant(given, self._model, self._tokenizer)
        return None if given is None else self._assistant

    def answer(self, requests: Requests, settings: Settings, first: int = 0, *, results_kept: bool = True) -> Results:
        """Yields the results from `first` on, as they finish. Each process takes a share, and gets all results."""
        group, count = self._group, requests.count - first
        if count <= 0:
            return
        sizes = requests.longest, requests.most_new_tokens, -(-count // group.size)
        generator = self.prepare(
            settings, *sizes, results_kept=results_kept, fill=requests.tokens / requests.count / requests.longest
        )
        batch, seed = self._model.plan.settings.limit.prompts, group.broadcast(seed_of_call(settings))
        by_tokens, wanted, short = group.size == 1 and count <= batch, settings.config.num_return_sequences, 0
        with self._watching_disk(), self._progress(requests, first, settings, by_tokens) as show:

            def passes() -> Iterator[list[tuple[int, list[Completion]]]]:
                for ended in generator.complete(group.share(requests.jobs(seed, first))):
                    show(0)
                    yield ended

            for result in group.pooled(passes(), lead=max(batch, _MOST_AHEAD)):
                show(1)
                if len(result[1]) < wanted:
                    short += 1
                yield result
        if short:
            logger.warning(
                "For %s of %s prompts the search found fewer than %d completions, as %s.",
                *(f"{short:,}", f"{count:,}", wanted),
                "the schema allows so few" if settings.schema else "too many tokens are banned",
            )
        self.tally = GenerationStats.of_ranks(group.all_gather(self.tally))
        logger.info("Generated %s.", self.tally)

    @contextmanager
    def _progress(
        self, requests: Requests, first: int, settings: Settings, by_tokens: bool
    ) -> Iterator[Callable[[int], None]]:
        """Yields a function that advances the bar by the prompts just finished, or by the new tokens if `by_tokens`."""
        tally, shown, processes = self.tally, 0, self._group.size
        most = (requests.count - first) * requests.most_new_tokens * (1 if settings.searches_beams else settings.rows)
        with progress("Tokens", most) if by_tokens else progress("Prompts", requests.count, first) as advance:

            def show(finished: int) -> None:
                nonlocal shown
                advance(tally.tokens - shown if by_tokens else finished, f"{tally.rate * processes:,.1f} tokens/s")
                shown = tally.tokens

            yield show

    @contextmanager
    def _watching_disk(self) -> Iterator[None]:
        """Tells the planner whether streamed weights kept missing the page cache."""
        tally, before, streamed = self.tally, bytes_from_disk(), self._model.planner.on_disk(self._model.plan)
        yield
        if streamed and tally.passes > 3:
            self._model.planner.note_cache(missed=bytes_from_disk() - before > streamed * (1 + tally.passes / 4))

    def stream(self, request: Request, settings: Settings, place: int = 0) -> abc.Generator[str, None, None]:
        """`place` counts the earlier prompts that had these settings, as the turns of a chat do."""
        self.refuse_unused_template(settings)
        generator = self.prepare(settings, len(request.prompt), request.new_tokens)
        job = Job(0, request, seed_at(seed_of_call(settings), place))
        with self._watching_disk(), closing(generator.stream(job)) as pieces:
            for piece in pieces:
                with self._paused():
                    yield piece

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """While a stream is paused, other calls plan around its cache, its recordings and its assistant."""
        held, assistant, self._assistant = self._in_use, self._assistant, None
        self._model.paused += held
        try:
            yield
        finally:
            self._model.paused -= held
            self.release_assistant()
            self._in_use, self._assistant = held, assistant
