"""`load`, and the model that it returns."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from shardwise.api.opening import model_options, open_model
from shardwise.api.requests import Requests
from shardwise.api.session import Session
from shardwise.api.sharing import Turns
from shardwise.compat import Tokenizer
from shardwise.data.prompt_files import given_rows, is_row
from shardwise.data.tokens import Prompt
from shardwise.errors import ShardwiseError
from shardwise.machine.process import end_own_workers, process_settings
from shardwise.options.base import parse
from shardwise.options.evaluation import WindowOptions
from shardwise.options.generation import GenerationOptions
from shardwise.options.model import LoadOptions, ModelOptions
from shardwise.options.unused import refuse_unused
from shardwise.planning.plan import Plan
from shardwise.planning.workloads.generating import Generating
from shardwise.planning.workloads.scoring import Scoring
from shardwise.runtime.examples import Example
from shardwise.runtime.hooks import Layers, register_hook
from shardwise.runtime.layers.adapters import using_adapters
from shardwise.tasks.evaluation.likelihood import Score
from shardwise.tasks.evaluation.perplexity import TextPerplexity
from shardwise.tasks.generation.completions import Completion, Delta, Piece
from shardwise.tasks.generation.settings import Settings

logger = logging.getLogger(__name__)

Row = Mapping[str, Any]
_DRAFTING = ("speculate", "assistant_model")
_WINDOW_TOKENS, _WINDOW_BYTES = 8192, 2**26  # of the prompts whose states are read together, and of those states


class CurrentSession:
    """Opens a built model again once it has changed, so that no copy, cache, draft or recording of the old is used."""

    def __init__(self, model: Any, open_session: Callable[[], Session]) -> None:
        self._model, self._open = model, open_session
        self.latest = open_session()
        self._marks = _marks(model)

    def __call__(self) -> Session:
        if (marks := _marks(self._model)) != self._marks:
            if self.latest.model.context.hooks:
                raise ShardwiseError("The model was changed inside the block of a hook. Change it before that begins.")
            self._marks = None  # in case the changed model is refused
            if not self.latest.shared.is_busy:  # an unfinished call goes on with the session that it began in
                self.latest.release()
            self.latest, self._marks = self._open(), marks
        return self.latest


def _marks(model: Any) -> list[object] | None:
    if not isinstance(model, nn.Module):
        return None
    settings = [repr(vars(each)) for each in (model.config, model.generation_config)]
    modules = [(type(each), len(each._forward_hooks), len(each._forward_pre_hooks)) for each in model.modules()]
    return [*settings, *modules, *map(_checksum, chain(model.parameters(), model.buffers()))]


def _checksum(tensor: Tensor) -> tuple[object, ...]:
    """torch counts writes, but not those through `.data` or by fused optimizers, so every byte is read."""
    mark = tensor.shape, tensor.dtype, tensor.device, 0 if tensor.is_inference() else tensor._version
    if tensor.is_meta or not tensor.numel():
        return mark
    found = tensor.data.reshape(-1).view(torch.uint8)
    if tensor.ndim > 1 and len(found) % (8 * len(tensor)) == found.storage_offset() % 8 == 0:
        found = found.view(torch.int64).view(len(tensor), -1).sum(1)  # by row, as hashing takes several times longer
    return *mark, hash(found.cpu().numpy().tobytes())


@process_settings()
def load(model: Any, **options: Any) -> "LanguageModel":
    """Open a hub name, a folder or a transformers model, laid out to fit.

    The options are those of every command that takes a model, such as `max_memory`, `dtype`, `device`,
    `device_map` and `tokenizer`. `speculate` and `assistant_model` are the defaults for its calls.
    """
    drafting = {name: options.pop(name) for name in _DRAFTING if name in options}
    parse(GenerationOptions, drafting)
    settings, tokenizer = model_options(options, LoadOptions)
    turns = Turns()

    def open_session() -> Session:
        nonlocal tokenizer
        session = Session(open_model(model, settings, tokenizer), settings, turns=turns)
        session.runner(Generating(length=8, new_tokens=8))  # a small job; larger ones are planned as they come
        tokenizer = session.tokenizer
        end_own_workers()
        return session

    return LanguageModel(CurrentSession(model, open_session), turns, drafting)


class LanguageModel:
    """`load` returns this. Each call is planned, so that it stays inside the budget. Threads share their passes."""

    def __init__(self, current: CurrentSession, turns: Turns, drafting: Mapping[str, Any]) -> None:
        self._current, self._turns, self._drafting = current, turns, drafting

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the model's memory. Unfinished calls and later ones fail."""
        with suppress(ShardwiseError), self._turn():  # it may be closed already
            self._session.release()
            self._turns.closed = True
            del self._current

    @property
    def _session(self) -> Session:
        self._turns.check()
        return self._current.latest

    @contextmanager
    def _settings(self) -> Iterator[None]:
        model = self._session.model
        with process_settings(release_freed=model.plan.release_freed):
            model.enforce(model.plan)
            yield

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._turns.take(), self._settings():
            yield
        end_own_workers()

    @property
    def plan(self) -> Plan:
        """The plan of the latest call. The first one that is asked for takes a second, to time the machine."""
        return self._session.model.plan.timed()

    @property
    def tokenizer(self) -> Tokenizer:
        return self._session.tokenizer

    def generate(self, prompts: Prompt | Row | Sequence[Prompt | Row], **options: Any) -> list[list[Completion]]:
        """Returns each prompt's completions, best first. The options are those of `shardwise generate`.

        A dict among the prompts is read as a row of a file is, and may have settings of its own.
        """
        prompts = _as_prompts(prompts)
        with self._settings():
            with self._turns.take(), self._speaking(options):
                settings = self._search(options, {})
                requests = Requests(self._session, given_rows(prompts), len(prompts), settings)
            with closing(requests):
                found: list[Any] = list(requests.answers())
        return found

    def stream(self, prompt: Prompt | Row, **options: Any) -> Iterator[Piece]:
        """Yields pieces of text as they come. Joined, they are the text that `generate` gives."""
        (row,) = given_rows([prompt])
        with self._turn(), self._speaking(options):
            settings = self._search(options, row.options())
            if settings.config.num_return_sequences > 1:
                raise ShardwiseError("A stream has one completion. Use generate for num_return_sequences above 1.")
            refuse_unused(settings.options, ["logprobs", "top_logprobs"], "in a stream")
            return self._pieces(self._session.stream(self._session.request(row.prompt, settings)))

    def _speaking(self, options: dict[str, Any]) -> AbstractContextManager[None]:
        """Takes the languages out of a call's options. They replace those of `load` until the call ends."""
        languages = parse(ModelOptions, {name: options.pop(name, None) for name in ("src_lang", "tgt_lang")})
        return self._current().speaking(languages.src_lang, languages.tgt_lang)

    def _search(self, given: dict[str, Any], of_row: Mapping[str, Any]) -> Settings:
        processors = given.pop("logits_processor", None) or []
        if not (isinstance(processors, list | tuple) and all(map(callable, processors))):
            raise ShardwiseError("logits_processor must be a list of functions, each of input_ids and scores.")
        options = parse(GenerationOptions, given if given.keys() & _DRAFTING else {**self._drafting, **given})
        settings = self._session.settings(replace(options, **of_row))
        settings.logits_processors = processors
        return settings

    def _pieces(self, deltas: Iterator[Delta]) -> Iterator[Piece]:
        """The process has its own settings back whenever the caller has a piece."""
        pieces = (Piece.of(each) for each in deltas if each.text or each.reasoning or each.tool_calls)
        while True:
            with self._settings():
                piece = next(pieces, None)
            if piece is None:
                return
            yield piece

    def score(
        self,
        pairs: Iterable[tuple[str | Sequence[int], str | Sequence[int]]],
        *,
        logprobs: bool = False,
        adapter: str | None = None,
        src_lang: str | None = None,
        tgt_lang: str | None = None,
    ) -> list[Score]:
        """Returns the likelihood of each continuation after its context. Each is a string or token ids."""
        pairs = list(pairs)
        with self._turn(), self._speaking({"src_lang": src_lang, "tgt_lang": tgt_lang}):
            session = self._session
            with using_adapters(torch.tensor([session.spec.adapter_number(adapter)]) if adapter is not None else None):
                found = dict(session.score([session.pair(pair) for pair in pairs], None, logprobs))
        return [found[index] for index in range(len(found))]

    def hidden_states(
        self, prompts: Prompt | Iterable[Prompt], layers: Sequence[int] = (-1,), pooling: str | None = None
    ) -> Iterator[Tensor]:
        """Yields each prompt's [layers, tokens, width], or its [layers, width] if `pooling` is "mean" or "last"."""
        session = self._session
        return self._in_windows(prompts, Layers(session.root, layers, pooling), session.model.context.hooks)

    def _in_windows(self, prompts: Any, wanted: Layers, hooks: frozenset[object]) -> Iterator[Tensor]:
        window, tokens, size = list[Example](), 0, 0
        for prompt in prompts if isinstance(prompts, Iterator) else _as_prompts(prompts):
            with self._turns.take():
                window.append(example := self._session.pair((prompt, [])))
            tokens, size = tokens + example.longer_side, size + wanted.held_bytes(example)
            if tokens >= _WINDOW_TOKENS or size >= _WINDOW_BYTES:
                yield from self._states(window, wanted, size, hooks)
                window, tokens, size = [], 0, 0
        yield from self._states(window, wanted, size, hooks) if window else ()

    def _states(self, examples: Sequence[Example], layers: Layers, held: int, hooks: frozenset[object]) -> list[Tensor]:
        lengths = [example.longer_side for example in examples]
        with self._turn():
            if hooks - self._session.model.context.hooks:
                raise ShardwiseError("hidden_states was called under a hook whose block has ended. Iterate inside it.")
            runner = self._current().runner(Scoring(max(lengths), sum(lengths), supervised=0), held)
            found = dict(runner.hidden_states(examples, layers))
        return [found[index] for index in range(len(found))]

    @contextmanager
    def hook(self, name: str, function: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
        """Inside this block, `function` gets that module's output as [tokens, width], and may return a replacement."""
        with self._turn():
            session = self._current()
            session.shared.suspend()  # unfinished requests are read again, under the hooks of that moment
            handle, called = register_hook(session.root, name, function)
            session.model.context.hooks |= {handle}
        try:
            yield
        finally:
            with suppress(ShardwiseError), self._turn(), handle:  # the model may be closed by now
                session.shared.suspend()
                session.model.context.hooks -= {handle}
        if not called.is_set():
            logger.warning("The hook on %s had no effect, as no pass called that module.", name)

    def perplexity(self, text: str, *, max_length: int | None = None, stride: int | None = None) -> TextPerplexity:
        """Scores the text in windows of `max_length` tokens, one every `stride`."""
        if not isinstance(text, str):
            raise ShardwiseError(f"perplexity takes the text itself, not a {type(text).__name__}.")
        with self._turn():
            window = parse(WindowOptions, {"max_length": max_length, "stride": stride})
            return self._current().perplexity([text], window)


def _as_prompts(prompts: Any) -> list[Any]:
    """One prompt of any kind counts as a list of one."""
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts)
    return [listed] if listed and isinstance(listed[0], int | Mapping) and not is_row(listed[0]) else listed
