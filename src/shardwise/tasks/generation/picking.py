"""Picks the next tokens on the device that holds the logits. Only the picks and their scores go to the host."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from shardwise.kernels.log_sum_exp import log_sum_exp
from shardwise.machine.capabilities import sent
from shardwise.runtime.limits import ROWS_PICKED_TOGETHER
from shardwise.tasks.generation.search import Candidate, Search
from shardwise.tasks.generation.settings import Settings

_BLOCK = 128


class NonFinite(Exception):
    def __init__(self, search: Search) -> None:
        self.search = search


def top(values: Tensor, count: int) -> Tensor:
    """The indices of each long row's `count` largest values. Only the blocks with the highest maxima are searched."""
    rows, length = values.shape
    blocks = length // _BLOCK
    if blocks <= count or not values.is_cpu:
        return values.topk(min(count, length)).indices
    best = values[:, : blocks * _BLOCK].unflatten(1, (blocks, _BLOCK)).amax(2).topk(count).indices
    inside = (best[:, :, None] * _BLOCK + torch.arange(_BLOCK)).flatten(1)
    places = torch.cat([inside, torch.arange(blocks * _BLOCK, length).expand(rows, -1)], 1)
    return places.gather(1, values.gather(1, places).topk(count).indices)


class Picker:
    def __init__(self, settings: Settings, *, repeatable: bool) -> None:
        """If the picks need not be `repeatable` from each search's seed, an accelerator makes its own noise."""
        self._settings, self._repeatable = settings, repeatable
        self._sampling: bool = settings.config.do_sample
        self._by_device: dict[torch.device, tuple[Tensor, bool, list[Any]]] = {}
        self.picked = 0
        """Tokens, counting a prompt's beams as one."""

    def advance(self, searches: Sequence[Search], logits: Tensor) -> list[int]:
        """Extend each search, given the float32 logits of all their rows. Returns the parent of each new row."""
        totals = log_sum_exp(logits)[:, None]
        parts = [self._candidates(group, logits[rows], totals[rows]) for group, rows in self._groups(searches, logits)]
        found = iter(torch.cat(parts).tolist())
        parents, first = [], 0
        for search in searches:
            own, rows = [next(found) for _ in search.draws], len(search.rows)
            if not all(math.isfinite(draw[0][-1]) for draw in own):
                raise NonFinite(search)
            search.processors.forget_before(search.length)
            self.picked += 1 if self._settings.searches_beams else len(own)
            candidates = [[Candidate(int(token), *numbers) for token, *numbers, _ in draw] for draw in own]
            parents += [first + parent for parent in search.advance(candidates)]
            first += rows
        return parents

    def likely_picks(
        self, paths: Sequence[tuple[Search, tuple[int, ...]]], logits: Tensor, count: int, error: float
    ) -> list[list[tuple[int, float]]]:
        """For a draft's logits after each path that a search may take, the likeliest picks with their chances.

        `error` is how far those logits usually are from the model's. End tokens are left out, as nothing follows them.
        """
        ends, has_own, _ = self._on(paths[0][0], logits)
        scores, top_k = logits.clone(), self._settings.config.top_k
        for row, (search, path) in enumerate(paths):
            if search.length + len(path) < search.fewest_tokens:
                scores[row].index_fill_(0, ends, -math.inf)
            if has_own:
                history, rows = search.rows[0].tokens + path, slice(row, row + 1)
                scores[rows] = search.processors.apply([history], scores[rows], logits[rows])
        tokens = top(scores, (top_k or scores.shape[1]) if self._sampling else count)
        scores = scores.gather(1, tokens)
        if self._sampling:
            noise = torch.cat([search.noise(logits.shape[1], len(path)) for search, path in paths])
            scores = self._warped(paths[0][0], scores) - sent(noise, scores.device).gather(1, tokens).log_()
        best = scores.topk(min(count, scores.shape[1]))
        found = torch.stack([tokens.gather(1, best.indices).float(), (best.values / error).softmax(1)], 2).tolist()
        banned = self._settings.end_tokens
        return [[(int(token), chance) for token, chance in row if chance > 0 and token not in banned] for row in found]

    def _warped(self, search: Search, scores: Tensor) -> Tensor:
        """After temperature, top-k, top-p and the like, which are the same for all searches."""
        for warper in self._on(search, scores)[2]:
            scores = warper(None, scores)
        return scores

    def _on(self, search: Search, logits: Tensor) -> tuple[Tensor, bool, list[Any]]:
        """The end tokens, whether searches have processors of their own, and the warpers."""
        if (device := logits.device) not in self._by_device:
            settings = self._settings
            ends = [token for token in settings.end_tokens if token < logits.shape[1]]
            own, warpers = settings.processors(search.request, device)
            has_own = bool(own or settings.schema)
            self._by_device[device] = torch.tensor(ends, dtype=torch.long, device=device), has_own, warpers
        return self._by_device[device]

    def _groups(self, searches: Sequence[Search], logits: Tensor) -> Iterator[tuple[Sequence[Search], slice]]:
        """Processors and sampling make many copies of their rows, so they take a limited number at a time."""
        _, has_own, warpers = self._on(searches[0], logits)
        size = len(searches)
        if has_own or warpers or self._sampling:
            size = 1 if logits.is_cpu else max(ROWS_PICKED_TOGETHER // self._settings.rows, 1)
        first = 0
        for at in range(0, len(searches), size):
            group = searches[at : at + size]
            rows = sum(len(search.rows) for search in group)
            yield group, slice(first, first + rows)
            first += rows

    def _candidates(self, searches: Sequence[Search], logits: Tensor, totals: Tensor) -> Tensor:
        """[draws, candidates, 5]: the fields of a `Candidate`, and its row's log-sum-exp."""
        scores = self._processed(searches, logits, totals)
        if self._settings.searches_beams:
            keys = scores - self._noise(searches, scores).log_() if self._sampling else scores
            tokens = top(keys, self._settings.candidates)
            logprobs = logits.gather(1, tokens) - totals
            ranking = [logprobs if scores is logits else each.gather(1, tokens) for each in (scores, keys)]
            return torch.stack([tokens.float(), logprobs, *ranking, totals.expand_as(tokens)], 2)
        if self._sampling:
            scores = scores.softmax(1)
            if sum(len(search.draws) for search in searches) > len(scores):  # all of a prompt's samples begin alike
                scores, logits, totals = (
                    each.repeat_interleave(self._settings.rows, 0) for each in (scores, logits, totals)
                )
            scores = scores.div_(self._noise(searches, scores))
        # numpy's argmax is several times as fast as torch's on a CPU.
        tokens = (torch.from_numpy(scores.numpy().argmax(1)) if scores.is_cpu else scores.argmax(1))[:, None]
        logprobs = logits.gather(1, tokens) - totals
        return torch.stack([tokens.float(), logprobs, logprobs, logprobs, totals], 2)

    def _processed(self, searches: Sequence[Search], logits: Tensor, totals: Tensor) -> Tensor:
        """With no processor this is `logits` itself, in which end tokens that come too early are banned."""
        ends, has_own, warpers = self._on(searches[0], logits)
        scores = logits
        if has_own or warpers or self._sampling:
            scores = logits - totals if self._settings.searches_beams else logits.clone()
        spans = [slice(*span) for span in pairwise(accumulate((len(each.rows) for each in searches), initial=0))]
        too_short = [rows for each, rows in zip(searches, spans, strict=True) if each.length < each.fewest_tokens]
        for rows in [slice(None)] if len(too_short) == len(searches) else too_short:
            scores[rows].index_fill_(1, ends, -math.inf)
        for search, rows in zip(searches, spans, strict=True) if has_own else ():
            scores[rows] = search.processors.apply([row.tokens for row in search.rows], scores[rows], logits[rows])
        return self._warped(searches[0], scores)

    def _noise(self, searches: Sequence[Search], like: Tensor) -> Tensor:
        if not (like.is_cpu or self._repeatable):
            return torch.empty_like(like).exponential_()
        # An accelerator is still computing the logits while the host draws this.
        return sent(torch.cat([search.noise(like.shape[1])[list(search.draws)] for search in searches]), like.device)
