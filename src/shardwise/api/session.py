"""Checks each call's inputs, lays the model out for it and runs its task."""

import json
import logging
import time
from array import array
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from shardwise.api import answering
from shardwise.api.opening import Opened
from shardwise.api.planned_model import EnginePlanner, PlannedModel
from shardwise.api.prefix_folder import open_prefix_folder
from shardwise.api.replies import Chats
from shardwise.api.sharing import SharedEngine, Turns
from shardwise.data import tokens
from shardwise.data.chat.form import ChatFormat
from shardwise.data.chat.reply_form import ReasoningForm, ReplyForm
from shardwise.data.forms.messages import role_of
from shardwise.data.forms.tools import tools_of
from shardwise.data.remarks import Remarks
from shardwise.data.tokens import Prompt
from shardwise.errors import ShardwiseError
from shardwise.machine.devices import HOST
from shardwise.machine.group import Group
from shardwise.model.languages import chooses_own_language, languages_kept, set_languages
from shardwise.model.structure import length_limit
from shardwise.options.base import names_of
from shardwise.options.data import TemplateOptions
from shardwise.options.evaluation import WindowOptions
from shardwise.options.generation import GenerationOptions
from shardwise.options.model import LoadOptions, ModelOptions
from shardwise.options.unused import refuse_unused
from shardwise.planning.plan import Plan
from shardwise.planning.site import Site
from shardwise.planning.workloads.base import Workload
from shardwise.planning.workloads.scoring import Scoring
from shardwise.runtime.examples import Example
from shardwise.runtime.runner import Runner
from shardwise.tasks.evaluation.framing import Framing
from shardwise.tasks.evaluation.likelihood import Score, continuation_example, score_all
from shardwise.tasks.evaluation.perplexity import TextPerplexity, Windows, perplexity
from shardwise.tasks.generation.capacity import Capacity
from shardwise.tasks.generation.completions import Delta
from shardwise.tasks.generation.engine import Engine
from shardwise.tasks.generation.reply import Expected, Turn, place_after
from shardwise.tasks.generation.schema import BYTES_FOR_A_TOKEN, Schema, read_schema
from shardwise.tasks.generation.settings import Request, Settings
from shardwise.tasks.generation.stats import GenerationStats

logger = logging.getLogger(__name__)

_ID_BYTES = 48  # of a token id in a Python list
_TURN_END = 128  # tokens, which hold any mark with which a prompt ends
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
        turns: Turns | None = None,
    ) -> None:
        self.opened, self.spec, self.tokenizer, self.group = opened, opened.spec, opened.tokenizer, group or Group()
        site = Site.of(self.spec, options, self.group, hardware=hardware)
        self.model = PlannedModel(self.spec, replace(site, always_trace=always_trace, advises=always_trace), on_plan)
        self.root, self.dtype = self.model.root, self.model.dtype
        if isinstance(options, LoadOptions) and options.prefix_cache_folder and self.spec.has_numbers:
            self.model.context.prefix_folder = open_prefix_folder(options.prefix_cache_folder, self.model, options)
        self.planner = EnginePlanner(self.model, self.tokenizer)
        self.shared = SharedEngine(self.planner, turns or Turns())
        self.now: datetime | None = None
        """If set, chat templates see this instead of the current time."""
        self._formats = WeakKeyDictionary[Settings, ChatFormat]()
        self._chats = Chats(self.tokenizer, self.root.structure.vocabulary, self.model.kept)
        self._noted, self._note_once = set[str](), cache(logger.warning)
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
        self.shared.suspend()
        return self.model.runner(workload, Counter(cpu=extra))

    def release(self) -> None:
        """Frees the weights, the cache and any assistant."""
        self.shared.suspend()
        self.model.release()

    def settings(self, options: GenerationOptions, call: Settings | None = None) -> Settings:
        """A row's settings take the languages, processors, chat format and compiled schema from those of its `call`."""
        defaults = call.defaults if call else self.spec.generation_config
        settings = Settings(defaults, options, self.root.model, self.root.structure)
        settings.adapter = self.spec.adapter_number(options.adapter)
        settings.logits_processors = call.logits_processors if call else ()
        settings.note_unused(self._noted)
        if chooses_own_language(self.tokenizer, defaults):
            self._note_once("No target language is set, so the model chooses one. To translate, give --tgt-lang.")
        if call and call in self._formats:
            self._formats[settings] = self._formats[call]
        if call and options.json_schema is call.options.json_schema:
            settings.schema = call.schema
        elif options.json_schema is not None:
            if settings.stop or options.min_new_tokens or options.no_repeat_ngram_size:
                self._note_once(
                    "With --json-schema, a stop string can cut the JSON short, and --min-new-tokens and "
                    "--no-repeat-ngram-size give way where the schema leaves no other token."
                )
            settings.schema = Schema(read_schema(options.json_schema), self._chats.vocabulary(settings.end_tokens))
        return settings

    def chat_format(self, settings: Settings) -> ChatFormat:
        if settings not in self._formats:
            self._formats[settings] = self._chats.format(settings.options, settings.end_tokens, self.now)
        return self._formats[settings]

    def refuse_unused_template(self, settings: Settings) -> None:
        if settings not in self._formats:
            of_a_chat = [*names_of(TemplateOptions), "tool_choice", "parallel_tool_calls"]
            refuse_unused(settings.options, of_a_chat, "without --chat or messages")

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

        def form() -> ChatFormat:
            return self.chat_format(settings or self.settings(GenerationOptions()))

        continued = settings.options.continue_final_message if settings else None
        room = room or self.root.structure.context
        ids = tokens.encode_prompt(self.tokenizer, prompt, room, self._remarks, form, continued)
        self._remarks.log("Prompts")
        return ids

    def request(self, prompt: Prompt, settings: Settings, seed: int | None = None) -> Request:
        ids, is_chat = self.prompt_ids(prompt, settings), tokens.is_chat(prompt) or settings.options.system
        request = self.request_of(ids, settings, self.turn(prompt, ids, settings) if is_chat else None)
        return replace(request, seed=settings.seed_of_call() if seed is None else seed)

    def turn(self, chat: Prompt, ids: Sequence[int], settings: Settings) -> Turn:
        """Says where the reply to a chat begins, and with which tools. The chat was rendered as `ids`."""
        form, last = self.chat_format(settings), role_of(chat[-1] if chat else None)
        continued = last == "assistant" and settings.options.continue_final_message is not False
        place = place_after(form.reply_form, self.tokenizer.decode(ids if continued else ids[-_TURN_END:]), continued)
        return Turn(place, json.dumps(tools_of(getattr(chat, "row", {}).get("tools", ())) or form.template.tools))

    def request_of(self, ids: Sequence[int], settings: Settings, turn: Turn | None) -> Request:
        """A chat's request says how its reply is parsed, and has settings of its own if it needs its own grammar."""
        if turn is None:
            return settings.request(ids)
        choice, parallel = settings.options.tool_choice or "auto", settings.options.parallel_tool_calls is not False
        how = self.chat_format(settings), tuple(settings.end_tokens), settings.schema, turn, choice, parallel
        expected, schema = self._chats.rules(*how)
        return replace(settings.with_schema(schema).request(ids, is_chat=True), turn=turn, expected=expected)

    def prompt_ids(self, prompt: Prompt, settings: Settings, room: int | None = None) -> Sequence[int]:
        if settings.options.system:
            prompt = tokens.with_system(prompt, settings.options.system, self._remarks)
        return self._or_start(self.encode(prompt, room, settings))

    def engine(self, max_length: int | None, settings: Settings, held: int = 0) -> Engine:
        """Plans once for whatever a server is asked. `settings` are its defaults, and it holds `held` host bytes."""
        self.shared.suspend()
        self.model.kept[HOST] = BYTES_FOR_A_TOKEN * self.root.structure.vocabulary  # any request may bring a schema
        if max_length is not None:
            max_length = length_limit(self.root.structure, max_length, max_length)
        return Engine(self.tokenizer, self.planner.lay_out_for_server(max_length, settings, held))

    @property
    def stats(self) -> GenerationStats:
        return self.shared.stats

    def complete_each(
        self, questions: Sequence[tuple[Sequence[int], int, int, GenerationOptions]], think_end: str | None = None
    ) -> answering.Results:
        """Answers prompts that each come with a limit on new tokens, a seed and options, which can all be pickled.

        With `think_end`, the text up to that mark is reasoning.
        """
        expected = Expected(self.tokenizer, ReplyForm(ReasoningForm("", think_end)), "reasoning") if think_end else None
        made, requests = dict[tuple[int, int], Settings](), []
        for ids, new_tokens, seed, options in questions:
            if (key := (id(options), new_tokens)) not in made:
                made[key] = self.settings(replace(options, max_new_tokens=new_tokens))
            requests.append(replace(made[key].request(self.checked(ids)), seed=seed, expected=expected))
        if requests:
            capacity = replace(sum(map(Capacity.of, requests), Capacity()), results_kept=True)
            yield from answering.answer(self.shared, enumerate(requests), capacity, 0, False)

    def stream(self, request: Request) -> Generator[Delta]:
        if request.turn is None:
            self.refuse_unused_template(request.settings)
        return answering.stream(self.shared, request)

    def pair(self, pair: Any) -> Example:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or tokens.is_chat(pair[1]):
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

    def score(
        self, examples: Sequence[Example], batch_size: int | None = None, by_token: bool = False
    ) -> Iterator[tuple[int, Score]]:
        lengths = [example.longer_side for example in examples]
        if lengths:
            work = Scoring(max(lengths), sum(lengths), batch_size, processes=self.group.size)
            runner = self.runner(work, _ID_BYTES * sum(lengths) * (2 if by_token else 1))
            mine = list(self.group.share(range(len(examples)), run=64))  # neighbours tend to share a prefix
            found = score_all(runner, [examples[index] for index in mine], by_token)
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
        windows = Windows(self.checked(ids), length, stride, framing)
        work = Scoring(
            min(length, len(ids) + framing.added),
            windows.passed,
            options.batch_size,
            processes=self.group.size,
            fill=1 / (1 + structure.is_encoder_decoder),
            supervised=min(len(ids) / max(windows.passed, 1), 1),
        )
        runner = self.runner(work, 24 * min(len(ids), 1 << 19) + 8 * len(ids))
        started = time.perf_counter()
        found = perplexity(runner, windows, sum(sizes), self.group)
        logger.info("Scored %s tokens in %.2f s.", f"{windows.passed:,}", time.perf_counter() - started)
        return found
