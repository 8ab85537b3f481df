"""Holds what the engine knows of one request. Its search outlasts its rows, so it can be dropped and recomputed."""

from collections.abc import Sequence
from functools import reduce

from torch import Tensor

from shardwise.compat import Tokenizer
from shardwise.errors import ShardwiseError
from shardwise.runtime.decode.decoding import Decoding, Prompt, Row
from shardwise.runtime.examples import shared_length
from shardwise.runtime.runner import Runner
from shardwise.tasks.generation.completions import Writer
from shardwise.tasks.generation.picking import NonFinite, scores_of
from shardwise.tasks.generation.search import BeamSearch, Search, TopLogprobs
from shardwise.tasks.generation.settings import Request

_PICKING_BYTES = 10 * 4  # sorting and sampling make this much of each logit


class Job:
    def __init__(self, number: int, request: Request, tokenizer: Tokenizer) -> None:
        settings = request.settings
        if request.prompt_logprobs and settings.decoder_start is not None:
            raise ShardwiseError("An encoder-decoder model gives its prompt no log-probabilities. Ask without them.")
        self.id, self.request, self.writer = number, request, Writer(tokenizer, request)
        kind = BeamSearch if settings.searches_beams and request.new_tokens else Search
        self.search = kind(request, self.writer.reaches_stop)
        scored, schema = request.new_tokens + (len(request.prompt) if request.prompt_logprobs else 0), settings.schema
        self.host_bytes = settings.token_bytes * scored + (settings.rows - 1) * settings.vocabulary * _PICKING_BYTES
        """Estimates what its results, its extra rows and its schema take while it runs."""
        self.host_bytes += schema.held_bytes + settings.rows * schema.row_bytes(request.new_tokens) if schema else 0
        self.rows: list[Row] = []
        """While it runs, the decoding has one for each row of the search. A prompt that is being read has one."""
        self.read = self.cached = 0
        self.prompt_logprobs: list[tuple[float, TopLogprobs]] | None = None

    @property
    def is_reading(self) -> bool:
        return bool(self.rows and self.rows[0].unread)

    @property
    def is_behind(self) -> bool:
        """Says whether it is being recomputed, so that the next step gives it no new token."""
        return self._fed < self.search.length - 1

    @property
    def unread(self) -> int:
        """Counts the tokens of its prompt that no pass has read, those in the cache included."""
        row, has_encoder = self.rows[0], self.request.settings.decoder_start is not None
        return row.unread + row.cached + (len(row.prompt.ids) - 1 if has_encoder and not row.length else 0)

    @property
    def _fed(self) -> int:
        return self.rows[0].length - len(self.request.start)

    def order(self) -> tuple[bool, str]:
        """Jobs that pick alike are neighbours in a pass, so that they pick together."""
        return self.is_behind, self.request.settings.picking

    def next_tokens(self) -> list[int]:
        return [row.tokens[self._fed] for row in self.search.rows]

    def prompt(self, histories: Sequence[Sequence[int]] = ()) -> Prompt:
        """Earlier new tokens on which all rows agree are read with the prompt, and the rest step by step."""
        request, settings = self.request, self.request.settings
        histories = histories or [row.tokens[:-1] for row in self.search.rows] or [()]
        agreed = reduce(lambda first, second: first[: shared_length(first, second)], histories)
        written = agreed if settings.decoder_start is None else (settings.decoder_start, *agreed)
        all_logits = request.prompt_logprobs and not self.search.length
        new_tokens = request.new_tokens - len(agreed)
        return Prompt(request.prompt, new_tokens, settings.rows, written, settings.adapter, all_logits=all_logits)

    def admit(self, decoding: Decoding) -> bool:
        if row := decoding.admit(self.prompt()):
            self.rows = [row]
            self.prompt_logprobs = [] if row.prompt.all_logits else self.prompt_logprobs
        return row is not None

    def note_read(self, logits: Tensor | None) -> int:
        """Takes what a pass gave for its prompt. Returns its cached tokens, the first time that it is all read."""
        row, prompt = self.rows[0], self.request.prompt
        self.read = max(self.read, len(prompt) - self.unread + row.cached)
        if row.prompt.all_logits and logits is not None and self.prompt_logprobs is not None:
            targets = prompt[len(self.prompt_logprobs) + 1 :][: len(logits)]
            with self.search.failing_alone():
                self.prompt_logprobs += scores_of(logits[: len(targets)], targets, self.request.settings)
        if row.unread or self.search.length:
            return 0
        self.cached = row.cached
        return row.cached

    def explained(self, runner: Runner, decoding: Decoding) -> Exception | None:
        """Returns the error that ended its search. After a NaN its text is read again, to find where that appears."""
        error = self.search.error
        if not isinstance(error, NonFinite) or not (row := decoding.admit(self.prompt([error.tokens]))):
            return error

        def read() -> None:
            while row.unread:
                decoding.read([row])

        error = runner.non_finite(read)
        decoding.free(row, keep=False)
        return error
