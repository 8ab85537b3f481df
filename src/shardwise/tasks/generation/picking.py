"""Picks the next tokens on the device that holds the logits. Only the picks and their scores go to the host."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import ShardwiseError
from shardwise.kernels.activations import log_sum_exp
from shardwise.machine.capabilities import sent
from shardwise.runtime.limits import ROWS_PICKED_TOGETHER
from shardwise.tasks.generation.search import Candidate, Search, TopLogprobs
from shardwise.tasks.generation.settings import Settings

Paths = Sequence[tuple[Search, tuple[int, ...]]]
_BLOCK = 128
_BRANCHES = 6  # of each node in a draft
_TIES = 8  # Top-k also keeps the tokens that tie with its last, so this many more are looked at.


class NonFinite(ShardwiseError):
    def __init__(self, tokens: Sequence[int] = ()) -> None:
        super().__init__("The logits have a NaN or infinity.\nUse --dtype float32, or fetch the weights again.")
        self.tokens = tokens
        """The logits after these new tokens had a NaN or an infinity."""


def top(values: Tensor, count: int) -> Tensor:
    """Returns the indices of each row's `count` largest values. Only the blocks with the highest maxima are read."""
    if count == 1:  # numpy's argmax is several times as fast as torch's on a CPU.
        return (torch.from_numpy(values.numpy().argmax(1)) if values.is_cpu else values.argmax(1))[:, None]
    rows, length = values.shape
    blocks = length // _BLOCK
    if blocks <= count or not values.is_cpu:
        return values.topk(min(count, length)).indices
    best = values[:, : blocks * _BLOCK].unflatten(1, (blocks, _BLOCK)).amax(2).topk(count).indices
    inside = (best[:, :, None] * _BLOCK + torch.arange(_BLOCK)).flatten(1)
    places = torch.cat([inside, torch.arange(blocks * _BLOCK, length).expand(rows, -1)], 1)
    return places.gather(1, values.gather(1, places).topk(count).indices)


def _contenders(scores: Tensor, config: Any) -> Tensor | None:
    """Returns a few tokens for each row, in order, among which are all that top-k keeps. None means the whole row."""
    if config.num_beams > 1 or config.top_h or not (scores.is_cpu and config.do_sample and config.top_k):
        return None
    tokens = top(scores, config.top_k + _TIES)
    last = scores.gather(1, tokens[:, config.top_k - 1 :])
    return tokens.sort().values if last.numel() and (last[:, -1] < last[:, 0]).all() else None


def _likeliest(logits: Tensor, totals: Tensor, count: int) -> Tensor:
    """Returns [rows, count, 2]: each row's likeliest tokens and their log-probabilities."""
    tokens = top(logits, count)
    return torch.stack([tokens.float(), logits.gather(1, tokens) - totals], 2)


def _named(pairs: Sequence[Sequence[float]]) -> TopLogprobs:
    return [{"token_id": int(token), "logprob": logprob} for token, logprob in pairs]


def scores_of(logits: Tensor, targets: Sequence[int], settings: Settings) -> list[tuple[float, TopLogprobs]]:
    """Returns the log-probability of each row's target, and the likeliest tokens in its place."""
    if not targets:
        return []
    totals = log_sum_exp(logits)[:, None]
    logprobs = (logits.gather(1, sent(torch.tensor(targets)[:, None], logits.device)) - totals)[:, 0].tolist()
    if any(map(math.isnan, logprobs)):
        raise NonFinite
    return list(zip(logprobs, map(_named, _likeliest(logits, totals, settings.top_logprobs).tolist()), strict=True))


class Picker:
    """Neighbouring searches whose settings agree are picked for together. One that fails, fails alone."""

    def __init__(self, *, repeatable: bool) -> None:
        """If the picks need not be `repeatable` from each search's seed, an accelerator makes its own noise."""
        self._repeatable = repeatable
        self.picked = 0
        """Counts tokens, and a prompt's beams as one."""

    def advance(self, searches: Sequence[Search], logits: Tensor) -> None:
        """Extends each search, given float32 logits that begin with those of all their rows."""
        if not searches:
            return
        totals, groups, parts = log_sum_exp(logits)[:, None], list(self._groups(searches, logits)), []
        for group, rows in groups:
            count = group[0].settings.top_logprobs  # these come first, as picking bans tokens in the logits themselves
            parts.append(_likeliest(logits[rows], totals[rows], count) if count else totals[:0])
            parts.append(self._candidates(group, logits[rows], totals[rows]))
        if not logits.is_cpu:  # one copy serves all groups
            copied = torch.cat([part.flatten() for part in parts]).cpu().split([part.numel() for part in parts])
            parts = [values.view(part.shape) for values, part in zip(copied, parts, strict=True)]
        for (group, _), tops, candidates in zip(groups, parts[::2], parts[1::2], strict=True):
            likeliest, found = map(_named, tops.tolist()), iter(candidates.tolist())
            for search in group:
                self._extend(search, [next(found) for _ in search.draws], [next(likeliest, None) for _ in search.rows])

    def _extend(self, search: Search, draws: list[list[list[float]]], tops: list[TopLogprobs | None]) -> None:
        if not all(math.isfinite(draw[0][-1]) for draw in draws):
            search.error = NonFinite(search.rows[0].tokens)
        candidates = [
            [Candidate(int(token), logprob, score, key, tops[row]) for token, logprob, score, key, _ in draw]
            for draw, row in zip(draws, search.draws.values(), strict=True)
        ]
        if search.error is None:
            self.picked += 1 if search.settings.searches_beams else len(draws)
            with search.failing_alone():
                search.advance(candidates)
        if search.error is not None:
            search.rows = []

    def likely_picks(self, paths: Paths, logits: Tensor, error: float) -> Iterator[list[tuple[int, float]]]:
        """For a draft's logits after each path that a search may take, yields the likeliest picks with their chances.

        `error` is how far those logits usually are from the model's. End tokens are left out, as nothing follows them.
        """
        for _, alike in groupby(paths, lambda path: path[0].settings.picking):
            group = list(alike)
            try:
                yield from self._likely_picks(group, logits[: len(group)], error)
            except ShardwiseError:  # a schema has failed on a path that may never be taken
                yield from ([] for _ in group)
            logits = logits[len(group) :]

    def _likely_picks(self, paths: Paths, logits: Tensor, error: float) -> list[list[tuple[int, float]]]:
        settings, shared = paths[0][0].settings, paths[0][0].processors(logits.device)
        scores, top_k = logits.clone(), settings.config.top_k
        for row, (search, path) in enumerate(paths):
            if search.length + len(path) < search.fewest_tokens:
                scores[row].index_fill_(0, shared.ends, -math.inf)
            if shared.read_history:
                history, rows = search.rows[0].tokens + path, slice(row, row + 1)
                scores[rows] = search.processors(logits.device).apply([history], scores[rows], logits[rows])
        tokens = top(scores, (top_k or scores.shape[1]) if settings.config.do_sample else _BRANCHES)
        scores = scores.gather(1, tokens)
        if settings.config.do_sample:
            noise = torch.cat([search.noise(logits.shape[1], len(path)) for search, path in paths])
            scores = shared.warped(scores) - sent(noise, scores.device).gather(1, tokens).log_()
        best = scores.topk(min(_BRANCHES, scores.shape[1]))
        found = torch.stack([tokens.gather(1, best.indices).float(), (best.values / error).softmax(1)], 2).tolist()
        banned = settings.end_tokens
        return [[(int(token), chance) for token, chance in row if chance > 0 and token not in banned] for row in found]

    def _groups(self, searches: Sequence[Search], logits: Tensor) -> Iterator[tuple[Sequence[Search], slice]]:
        """Processors and sampling make many copies of their rows, so they take a limited number at a time."""
        first = 0
        for _, run in groupby(searches, lambda search: search.settings.picking):
            alike = list(run)
            size, settings = len(alike), alike[0].settings
            if alike[0].processors(logits.device).change_scores:
                size = 1 if logits.is_cpu else max(ROWS_PICKED_TOGETHER // settings.rows, 1)
            for group in (alike[at : at + size] for at in range(0, len(alike), size)):
                rows = sum(len(search.rows) for search in group)
                yield group, slice(first, first + rows)
                first += rows

    def _candidates(self, searches: Sequence[Search], logits: Tensor, totals: Tensor) -> Tensor:
        """Returns [draws, candidates, 5]: the fields of a `Candidate`, and its row's log-sum-exp."""
        settings, scores = searches[0].settings, self._processed(searches, logits, totals)
        kept = _contenders(scores, settings.config)
        keys = scores = searches[0].processors(logits.device).warped(scores if kept is None else scores.gather(1, kept))
        if settings.config.do_sample:
            if sum(len(search.draws) for search in searches) > len(scores):  # all of a prompt's samples begin alike
                scores, logits, totals = (each.repeat_interleave(settings.rows, 0) for each in (scores, logits, totals))
            noise = self._noise(searches, logits)
            keys = scores - (noise if kept is None else noise.take_along_dim(kept, 1)).log_()
        places = top(keys, settings.candidates if settings.searches_beams else 1)
        tokens = places if kept is None else kept.take_along_dim(places, 1)
        logprobs = logits.gather(1, tokens) - totals
        ranking = [logprobs if scores is logits else each.gather(1, places) for each in (scores, keys)]
        return torch.stack([tokens.float(), logprobs, *ranking, totals.expand_as(tokens)], 2)

    def _processed(self, searches: Sequence[Search], logits: Tensor, totals: Tensor) -> Tensor:
        """With no processor this is `logits` itself, in which end tokens that come too early are banned."""
        settings, shared, scores = searches[0].settings, searches[0].processors(logits.device), logits
        if shared.change_scores:
            scores = logits - totals if settings.searches_beams else logits.clone()
        spans = [slice(*span) for span in pairwise(accumulate((len(each.rows) for each in searches), initial=0))]
        too_short = [rows for each, rows in zip(searches, spans, strict=True) if each.length < each.fewest_tokens]
        for rows in [slice(None)] if len(too_short) == len(searches) else too_short:
            scores[rows].index_fill_(1, shared.ends, -math.inf)
        for search, rows in zip(searches, spans, strict=True) if shared.read_history else ():
            with search.failing_alone():
                histories = [row.tokens for row in search.rows]
                scores[rows] = search.processors(logits.device).apply(histories, scores[rows], logits[rows])
        return scores

    def _noise(self, searches: Sequence[Search], like: Tensor) -> Tensor:
        seeded = (each.request.streamed or each.settings.seed is not None for each in searches)
        if not (like.is_cpu or self._repeatable or any(seeded)):
            return torch.empty_like(like).exponential_()
        # An accelerator is still computing the logits while the host draws this.
        return sent(torch.cat([search.noise(like.shape[1])[list(search.draws)] for search in searches]), like.device)
