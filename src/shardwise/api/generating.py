"""An open model's generation: it plans each call, and keeps what later calls can use again."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from shardwise.api.assistant import MOST_PROMPTS, Assistant
from shardwise.data.chat.form import ChatFormat
from shardwise.data.chat.template import Template
from shardwise.generation.completions import Completion, Generator
from shardwise.generation.requests import Job, Requests, seed_for
from shardwise.generation.scheduler import Tally
from shardwise.generation.schema import BYTES_FOR_A_TOKEN, Schema, read_schema, schema_vocabulary
from shardwise.generation.settings import Request, Settings
from shardwise.machine.devices import HOST
from shardwise.machine.rates import bytes_from_disk
from shardwise.options.base import names_of
from shardwise.options.data import TemplateOptions
from shardwise.options.generation import GenerationOptions
from shardwise.options.unused import note_unused
from shardwise.planning.workloads.speculating import Speculating
from shardwise.progress import progress
from shardwise.replay import cpu_graph

if TYPE_CHECKING:
    from shardwise.api.session import Session

logger = logging.getLogger(__name__)

Results = Iterator[tuple[int, list[Completion]]]
_RESULT_BYTES, _TOKEN_BYTES, _LOGPROB_BYTES = 512, 48, 32


class Generation:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._noted = GenerationOptions()
        self._assistant: Assistant | None = None
        self._assistant_memory = Counter[str]()
        self._vocabulary: Any = None
        self._formats = WeakKeyDictionary[Settings, ChatFormat]()
        self.now: datetime | None = None
        """The time that chat templates are told, if not that of each call."""
        self.tally = Tally()
        """Of the latest call."""

    def settings(self, options: GenerationOptions) -> Settings:
        session = self._session
        settings = Settings(session.spec.generation_config, options, session.root.model, session.root.structure)
        if (given := replace(options, max_new_tokens=None)) != self._noted:  # once for calls that are alike
            self._noted = given
            settings.note_unused(options)
        if options.json_schema is not None:
            if settings.stop or options.min_new_tokens or options.no_repeat_ngram_size:
                logger.warning(
                    "With --json-schema, a stop string can cut the JSON short, and --min-new-tokens and "
                    "--no-repeat-ngram-size give way where the schema leaves no other token."
                )
            source, size = read_schema(options.json_schema), session.root.structure.vocabulary
            self._vocabulary = self._vocabulary or schema_vocabulary(session.tokenizer, size, settings.end_tokens)
            settings.schema = Schema(source, self._vocabulary)
        return settings

    def chat_format(self, settings: Settings) -> ChatFormat:
        if settings not in self._formats:
            self._formats[settings] = ChatFormat(Template(self._session.tokenizer, settings.options, self.now))
        return self._formats[settings]

    def note_unused_template(self, settings: Settings) -> None:
        if settings not in self._formats:
            note_unused(settings.options, names_of(TemplateOptions), "on prompts that are not chats")

    @property
    def held(self) -> Counter[str]:
        """What stays in memory for later calls, whatever their work."""
        return Counter({HOST: BYTES_FOR_A_TOKEN * self._session.root.structure.vocabulary * bool(self._vocabulary)})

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
    ) -> Generator:
        """Plans for this many prompts on each process, and lays the model out."""
        session, options, layout = self._session, settings.options, self._session.layout
        token = _TOKEN_BYTES + _LOGPROB_BYTES * options.logprobs
        result = settings.config.num_return_sequences * (_RESULT_BYTES + new_tokens * token)
        work = Speculating(
            *(length, new_tokens, prompts, settings.rows, options.batch_size),
            fill=fill,
            beams=settings.searches_beams,
            kept=layout.context.cache.shape if layout.context.cache else None,
            waiting_bytes=0 if results_kept else result * session.group.size,
            wanted=options.speculate,
            obstacle=settings.against_drafts,
            drafts_made=layout.has_drafts,
        )
        held = Counter({HOST: results_kept * result * prompts * session.group.size})
        if assistant := self._assistant_for(options.assistant_model):
            share = assistant.active_parameters / session.root.structure.active_parameters
            work = replace(work, wanted="assistant", obstacle=work.obstacle or assistant.obstacle(work))
            if work.obstacle is None and work.rows == 1:
                work = replace(
                    work, batch_size=min(work.batch_size or MOST_PROMPTS, MOST_PROMPTS), assistant_share=share
                )
                held += assistant.memory_for(work)
        if work.wanted != "assistant" or not work.assistant_share:
            self.release_assistant()
        self._assistant_memory = held
        runner, self.tally = session.planned(work, held), Tally()
        drafting = partial(assistant.runner, session.plan) if assistant else None
        return Generator(runner, session.tokenizer, settings, self.tally, drafting)

    def _assistant_for(self, given: Any) -> Assistant | None:
        if given is not None and (self._assistant is None or self._assistant.given != given):
            self.release_assistant()
            session = self._session
            self._assistant = Assistant(given, session.opened, session.dtype, session.site, session.planner)
        return None if given is None else self._assistant

    def answer(self, requests: Requests, settings: Settings, first: int = 0, *, results_kept: bool = True) -> Results:
        """The results from this index on, as they finish. Each process takes a share, and gets all results."""
        group, count = self._session.group, requests.count - first
        if count <= 0:
            return
        sizes = requests.longest, requests.most_new_tokens, -(-count // group.size)
        generator = self.prepare(
            settings, *sizes, results_kept=results_kept, fill=requests.tokens / requests.count / requests.longest
        )
        by_tokens = group.size == 1 and count <= self._session.plan.settings.limit.prompts
        with self._watching_disk(), self._progress(requests, first, settings, by_tokens) as show:
            found = generator.complete(group.share(requests.jobs(first)), partial(show, 0))
            for result in group.pooled(found):
                show(1)
                yield result
        self.tally = Tally.of_ranks(group.gather(self.tally))
        logger.info("Generated %s.", self.tally)

    @contextmanager
    def _progress(
        self, requests: Requests, first: int, settings: Settings, by_tokens: bool
    ) -> Iterator[Callable[[int], None]]:
        """Takes the number of prompts that have just finished. The prompts of a single batch are counted in tokens."""
        tally, shown, processes = self.tally, 0, self._session.group.size
        most = (requests.count - first) * requests.most_new_tokens * (1 if settings.searches_beams else settings.rows)
        with progress("Tokens", most) if by_tokens else progress("Prompts", requests.count, first) as advance:

            def show(finished: int) -> None:
                nonlocal shown
                advance(tally.tokens - shown if by_tokens else finished, f"{tally.rate * processes:,.1f} tokens/s")
                shown = tally.tokens

            yield show

    @contextmanager
    def _watching_disk(self) -> Iterator[None]:
        """Tells the planner if weights came from the disk itself after the first passes had read them."""
        tally, before, streamed = self.tally, bytes_from_disk(), self._session.planner.on_disk(self._session.plan)
        yield
        if streamed and tally.passes > 3:
            self._session.planner.rates.missed_cache = bytes_from_disk() - before > streamed * (1 + tally.passes / 4)

    def stream(self, request: Request, settings: Settings) -> Iterator[str]:
        """While it is paused, other calls plan around its cache, its recordings and its assistant."""
        session = self._session
        self.note_unused_template(settings)
        generator = self.prepare(settings, len(request.prompt), request.new_tokens)
        held = Counter({device: uses.get("cache", 0) for device, uses in session.plan.memory_by_use.items()})
        held += self._assistant_memory + Counter({HOST: cpu_graph.MOST_BYTES * session.root.fast.replay})
        assistant, self._assistant = self._assistant, None
        session.paused += held
        try:
            with self._watching_disk():
                yield from generator.stream(Job(0, request, seed_for(settings)))
        finally:
            session.paused -= held
            self.release_assistant()
            self._assistant = assistant
