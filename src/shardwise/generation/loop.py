"""The one decode loop, behind both batched generation and the token stream."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from shardwise.examples import Example
from shardwise.generation.beam import BeamSearch
from shardwise.generation.sampling import Sampling
from shardwise.generation.search import Hypothesis, Search
from shardwise.generation.settings import Request, Settings
from shardwise.generation.text import Transcript
from shardwise.hf_internals import Tokenizer
from shardwise.kernels.log_sum_exp import log_sum_exp
from shardwise.progress import Advance
from shardwise.runtime.decoding import Decoding
from shardwise.runtime.runner import Runner


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    """The new tokens, with the end token if one was produced."""
    score: float
    """For a beam, transformers' `sequences_scores`. Otherwise the log-probability of the tokens."""
    finish_reason: str
    """`stop` for an end token or a stop string, or `length`."""


class Generator:
    def __init__(self, runner: Runner, tokenizer: Tokenizer, settings: Settings) -> None:
        self._runner, self._tokenizer, self._settings = runner, tokenizer, settings

    def complete(
        self, requests: Sequence[Request], seeds: Sequence[int], advance: Advance
    ) -> Iterator[tuple[int, list[Completion]]]:
        """Each request's index and completions, batch by batch."""
        return self._runner.retry_on_oom(range(len(requests)), partial(self._complete_some, requests, seeds, advance))

    def _complete_some(
        self, requests: Sequence[Request], seeds: Sequence[int], advance: Advance, wanted: list[int]
    ) -> Iterator[tuple[int, list[Completion]]]:
        for places, decoding in self._decodings([requests[index] for index in wanted]):
            group = [wanted[at] for at in places]
            searches = [self._search(requests[index], seeds[index]) for index in group]
            for count, _ in enumerate(self._decode(decoding, searches), 1):
                advance(0, f"token {count}")
            del decoding  # its cache must be gone before the next is made
            for index, search in zip(group, searches, strict=True):
                yield index, [self._completion(search.request, each) for each in search.results()]

    def stream(self, request: Request, seed: int) -> Iterator[str]:
        """Pieces of the best completion. Beam search gives one piece, as any beam may yet win."""
        transcript = self._transcript(request)

        def attempt(places: list[int]) -> Iterator[tuple[int, Sequence[int]]]:
            """Each new token with its index. A retry makes the earlier ones again from the seed, and skips them."""
            search, due = self._search(request, seed), places[0]
            for _ in self._decode(next(self._decodings([request]))[1], [search]):
                if isinstance(search, Sampling) and len(tokens := search.latest[0].tokens) > due:
                    yield due, tokens[-1:]
                    due += 1
            rest = search.results()[0].tokens[due:]
            yield from ((place, rest if place == due else ()) for place in range(due, request.new_tokens))

        for _, tokens in self._runner.retry_on_oom(range(request.new_tokens), attempt):
            self._write(transcript, tokens)
            yield from filter(None, [transcript.take()] if tokens else [])
        yield from filter(None, [transcript.take(final=True)])

    def _decode(self, decoding: Decoding, searches: list[Search]) -> Iterator[None]:
        """Runs the searches to their end, and yields after each step."""
        logits = decoding.start([search.request.prompt for search in searches], self._settings.decoder_start)
        while True:
            totals = log_sum_exp(logits)
            finite = totals.isfinite().tolist()
            parents: list[int] = []
            first = 0
            for search in searches:
                rows = slice(first, first + len(search.rows))
                if not all(finite[rows]):
                    raise self._runner.non_finite([self._example(search.request, row) for row in search.rows[:1]])
                parents += [first + parent for parent in search.advance(logits[rows], totals[rows])]
                first = rows.stop
            yield
            searches = [search for search in searches if search.rows]  # finished prompts leave the batch
            if not searches:
                return
            decoding.select(parents)
            logits = decoding.step([row.tokens[-1] for search in searches for row in search.rows])

    def _decodings(self, requests: Sequence[Request]) -> Iterator[tuple[list[int], Decoding]]:
        lengths, new_tokens = [len(each.prompt) for each in requests], [each.new_tokens for each in requests]
        return self._runner.decodings(lengths, new_tokens, self._settings.rows)

    def _search(self, request: Request, seed: int) -> Search:
        kind = BeamSearch if self._settings.config.num_beams > 1 else Sampling
        return kind(request, self._settings, seed, self._transcript(request).reaches_stop)

    def _transcript(self, request: Request) -> Transcript:
        return Transcript(self._tokenizer, request.start, self._settings.stop)

    def _write(self, transcript: Transcript, tokens: Sequence[int]) -> None:
        for token in tokens:
            if token not in self._settings.end_tokens:
                transcript.add(token)

    def _completion(self, request: Request, found: Hypothesis) -> Completion:
        transcript = self._transcript(request)
        self._write(transcript, found.tokens)
        reason = "stop" if found.stopped else "length"
        return Completion(transcript.take(final=True), list(found.tokens), found.score, reason)

    def _example(self, request: Request, row: Hypothesis) -> Example:
        """The row so far, with one more token so that the position that failed is scored."""
        if self._runner.structure.is_encoder_decoder:
            return Example(request.prompt, [*row.tokens, 0])
        return Example([*request.prompt, *row.tokens, 0], [*request.prompt, *row.tokens, 0])


def seeds_for(requests: Sequence[Request], settings: Settings) -> list[int]:
    """A prompt samples as it would alone. One that is repeated takes the next seed each time."""
    if not settings.config.do_sample:
        return [0] * len(requests)
    if settings.seed is None:
        return torch.randint(2**62, (len(requests),)).tolist()
    seen = Counter[tuple[int, ...]]()
    seeds = []
    for request in requests:
        seeds.append(settings.seed + seen[tuple(request.prompt)])
        seen[tuple(request.prompt)] += 1
    return seeds
