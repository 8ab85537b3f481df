"""Builds the logits processors of a request: those of transformers, the penalties of vLLM, and a schema."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor

from shardwise import compat
from shardwise.machine.capabilities import sent
from shardwise.machine.user_code import UserCodeFailed, name_of, tensor_from
from shardwise.tasks.generation.schema import Matchers
from shardwise.tasks.generation.settings import Request

_MINIMUMS = MinLengthLogitsProcessor | MinNewTokensLengthLogitsProcessor


def _callers(processor: Any, rows: int, ids: Tensor, scores: Tensor) -> Tensor:
    """Runs the caller's processor. In transformers it always gets all of a prompt's `rows`, so the last repeats."""
    every = torch.arange(rows, device=ids.device).clamp(max=len(ids) - 1)
    what, given = f"The logits processor {name_of(processor)}", scores[every]
    result = tensor_from(what, given.shape, lambda: processor(ids[every], given))[: len(ids)].detach().to(scores)
    if result.isnan().any() and not scores.isnan().any():
        raise UserCodeFailed(f"{what} gave NaN. Check its arithmetic on banned tokens, whose score is -inf.")
    return result


def _is_warper(processor: Any) -> bool:
    return type(processor).__name__.endswith(("LogitsWarper", "LogitNormalization"))


def _biased(tokens: Tensor, biases: Tensor, _ids: Tensor, scores: Tensor) -> Tensor:
    return scores.index_add_(1, tokens, biases.expand(len(scores), -1))


def _penalised(presence: float, frequency: float, start: int, ids: Tensor, scores: Tensor) -> Tensor:
    """Unlike a repetition penalty, these count only the new tokens, which follow the first `start`."""
    new = ids[:, start:]
    counts = torch.zeros_like(scores).scatter_add_(1, new, torch.ones_like(new, dtype=scores.dtype)).gather(1, new)
    return scores.scatter_(1, new, scores.gather(1, new) - frequency * counts - presence)


class Processors:
    """They are given a row's whole history each time, so a draft can ask about tokens that are never picked."""

    def __init__(self, request: Request, matchers: Matchers | None, device: torch.device) -> None:
        settings, start = request.settings, len(request.start)
        config = copy.copy(settings.config)
        config.max_length = start + request.new_tokens
        prompt = sent(torch.tensor([request.prompt]), device)
        callers, given = settings.logits_processors, settings.penalties
        made = compat.logits_processors(settings.model, config, start, prompt, settings.end_tokens, callers)
        own = [partial(_callers, each, settings.rows) if each in callers else each for each in made]
        own = [each for each in own if not isinstance(each, _MINIMUMS)]
        if given.presence_penalty or given.frequency_penalty:
            first = next((at for at, each in enumerate(own) if _is_warper(each) or type(each) is partial), len(own))
            own.insert(first, partial(_penalised, given.presence_penalty or 0, given.frequency_penalty or 0, start))
        if given.logit_bias:
            biases = torch.tensor(list(given.logit_bias.values()), dtype=torch.float32, device=device)
            own.insert(0, partial(_biased, torch.tensor(list(given.logit_bias), device=device), biases))
        self._warpers: list[Any] = []
        """These follow the others and read only the scores, so they can take many prompts' rows at once."""
        while own and _is_warper(own[-1]):  # the caller's own are wrapped, so they never count
            self._warpers.insert(0, own.pop())
        self._own, self._matchers = own, matchers
        self._start = sent(torch.tensor([request.start]), device)
        ends = [token for token in settings.end_tokens if token < settings.vocabulary]
        self.ends = sent(torch.tensor(ends, dtype=torch.long), device)
        """`Picker` bans these until the minimum length, in place of transformers' processors for that."""
        self.read_history = bool(own or matchers)
        self.change_scores = bool(own or matchers or self._warpers or config.do_sample)

    def apply(self, histories: Sequence[tuple[int, ...]], scores: Tensor, logits: Tensor) -> Tensor:
        """`histories` are the rows' new tokens, equally many in each. `scores` may be changed, and `logits` is not."""
        device = scores.device
        if self._own:
            new = sent(torch.tensor(histories, dtype=torch.long), device)
            ids = torch.cat([self._start.expand(len(new), -1), new], 1)
            for processor in self._own:
                scores = processor(ids, scores)
        if self._matchers is None:
            return scores
        banned = sent(self._matchers.banned(histories, scores.shape[1]), device)
        scores = scores.masked_fill(banned, -math.inf)
        # The schema prevails over a processor that bans every token which it allows.
        stuck = scores.amax(1, keepdim=True) == -math.inf
        return torch.where(stuck, logits.log_softmax(1).masked_fill_(banned, -math.inf), scores)

    def warped(self, scores: Tensor) -> Tensor:
        """Applies the temperature, top-k, top-p and the like, which are the same for searches that pick together."""
        for warper in self._warpers:
            scores = warper(None, scores)
        return scores
