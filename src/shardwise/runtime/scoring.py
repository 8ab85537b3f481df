"""Scores examples in one pass, packed into one row if the model allows it, or else padded."""

from collections.abc import Callable, Sequence, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from shardwise import compat
from shardwise.errors import ShardwiseError
from shardwise.machine.capabilities import capabilities, sent
from shardwise.runtime.examples import IGNORED, Continuation, Example, Scores, shared_length
from shardwise.runtime.layers.linear import autocast_input
from shardwise.runtime.layers.loss import HeadTail, head_logits, head_scores, known_output, logit_scores, measured_tail
from shardwise.runtime.layers.packing import LONG_SPAN, pack
from shardwise.runtime.layers.token_loss import TokenLoss
from shardwise.runtime.root import Root

_Routers = Sequence[Tensor]
"""Holds each router's logits, for the load-balancing loss."""
_Arranged = tuple[dict[str, Any], Sequence[Tensor]]
"""Holds the model's inputs, and each example's positions in its flattened output."""


class _Pass(NamedTuple):
    inputs: dict[str, Any]
    positions: Sequence[Tensor]
    places: Tensor
    """Lists the positions that predict a label. The next two have those labels, and their examples."""
    labels: Tensor
    owners: Tensor


def arranged(
    examples: Sequence[Example], root: Root, device: torch.device, tile: int | None, share: bool, whole: bool = False
) -> _Pass:
    """With `whole`, the pass has every input token, and nothing for an encoder-decoder model's decoder."""
    root.forget_lengths()
    if root.structure.is_encoder_decoder and not whole:
        labels = [torch.tensor(example.labels, dtype=torch.long) for example in examples]
        inputs, positions = _encoder_decoder(examples, labels, root)
    else:
        labels = [torch.tensor(example.labels[1:], dtype=torch.long) for example in examples]
        sequences = [example.input_ids if whole else _read(example, root) for example in examples]
        inputs, positions = _packed(sequences, root, device, tile, share) if root.fast.packing else _padded(sequences)
    inputs = {name: sent(value, device) if isinstance(value, Tensor) else value for name, value in inputs.items()}
    places = torch.cat([own[: len(each)] for own, each in zip(positions, labels, strict=True)])
    owners, all_labels = torch.repeat_interleave(torch.tensor([len(each) for each in labels])), torch.cat(labels)
    supervised = all_labels != IGNORED
    return _Pass(inputs, positions, places[supervised], all_labels[supervised], owners[supervised])


def head_inputs(
    examples: Sequence[Example], root: Root, device: torch.device, tile: int | None
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Returns the final hidden states that predict the targets, and a function from those to logits."""
    work = arranged(examples, root, device, tile, share=True)
    head, hidden, tail, _ = _up_to_head(root, work.inputs, work.places)
    device = hidden.device
    return hidden, lambda states: root(lambda _: head_logits(head, tail, autocast_input(sent(states, device))))


def score_examples(
    examples: Sequence[Example],
    root: Root,
    device: torch.device,
    tile: int | None = None,
    loss_scale: float | None = None,
    token_loss: TokenLoss | None = None,
    share: bool = False,
) -> Scores:
    """`device` takes the inputs. For `loss_scale`, see `head_scores`.

    A common prefix is computed once. Training does that only with `share`, as dropout would differ.
    """
    inputs, positions, places, labels, owners = arranged(examples, root, device, tile, share or not root.training)
    if root.fast.head:
        head, hidden, tail, routers = _up_to_head(root, inputs, places)
        loss, logprobs, greedy = head_scores(head, hidden, sent(labels, hidden.device), loss_scale, tail, token_loss)
    else:
        logits, routers = _forward(root, inputs)
        logits = logits.flatten(0, 1)[sent(places, logits.device)]
        loss, logprobs, greedy = logit_scores(logits, sent(labels, logits.device), token_loss)
    scores = Scores(loss, torch.stack([logprobs.float(), greedy.float()]), owners, len(examples))
    if not root.balances_experts:
        return scores
    balance = balancing_loss(root, routers, examples, positions).to(loss.device)
    return scores._replace(loss=loss + root.router_aux_loss_coef * balance, balance=float(balance.detach()))


def balancing_loss(
    root: Root, routers: Sequence[Tensor], examples: Sequence[Example], tokens: Sequence[Tensor]
) -> Tensor:
    """Sums each example's own load-balancing loss times its targets, so that no batching or layout changes it.

    `routers` has each router's logits, and `tokens` each example's rows of them.
    """
    loss_of = compat.balancing_loss_of(type(root.model))
    if loss_of is None or not routers:
        raise ShardwiseError(
            "no block of this model reports a router's logits to balance.\n"
            "Leave out --router-aux-loss-coef or, if the model has experts, upgrade transformers."
        )
    rows, sizes = torch.cat(list(tokens)), [len(each) for each in tokens]
    by_router = [each.flatten(0, -2).index_select(0, sent(rows, each.device)).float().split(sizes) for each in routers]
    experts, active = routers[0].shape[-1], root.structure.experts_per_token
    by_example = zip(examples, zip(*by_router, strict=True), strict=True)
    return torch.stack([each.targets(False) * loss_of(logits, experts, active) for each, logits in by_example]).sum()


def _forward(root: Root, inputs: dict[str, Any]) -> tuple[Tensor, _Routers]:
    if not root.balances_experts:
        return root.model(**inputs, use_cache=False).logits, ()
    output = root.model(**inputs, use_cache=False, output_router_logits=True)
    return output.logits, getattr(output, "router_logits", None) or ()


def _up_to_head(root: Root, inputs: dict[str, Any], places: Tensor) -> tuple[nn.Linear, Tensor, HeadTail, _Routers]:
    head = root.model.get_output_embeddings()
    taken = []

    def take(_head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        taken.append(args[0].flatten(0, 1))
        return args[0][:, :0].detach()  # the model's own head gets no tokens

    def replace(_head: nn.Module, _args: object, output: Tensor) -> Tensor:
        return known_output(root.fast.head_tail, output.detach())

    with head.register_forward_pre_hook(take), head.register_forward_hook(replace):
        logits, routers = _forward(root, inputs)
    hidden, tail = taken.pop(), measured_tail(root.fast.head_tail, logits)
    return head, hidden.index_select(0, sent(places, hidden.device)), tail, routers


def _read(example: Example, root: Root) -> Sequence[int]:
    """The last token predicts nothing, but it counts where positions scale with the length, and for routers."""
    ids = example.input_ids
    return ids[:-1] if 1 < len(ids) <= root.structure.rope_rescale_from and not root.balances_experts else ids


def _packed(
    sequences: Sequence[Sequence[int]], root: Root, device: torch.device, tile: int | None, share: bool
) -> _Arranged:
    """A tree's masks grow with the square of its depth, so long sequences get a span each."""
    by_sequence = root.training or max(map(len, sequences)) > 4 * LONG_SPAN or _has_varlen(sequences, root, device)
    packed_batch = pack(sequences, share=share, by_sequence=by_sequence, tile=tile)
    return packed_batch.inputs(), packed_batch.paths


def _has_varlen(sequences: Sequence[Sequence[int]], root: Root, device: torch.device) -> bool:
    """Says whether to use varlen attention, which copies shared keys. At most half may be shared."""
    if not capabilities(device).varlen_attention or (root.autocast_dtype or root.model.dtype).itemsize > 2:
        return False
    ordered = sorted(map(list, sequences))
    return 2 * sum(map(shared_length, ordered, ordered[1:])) <= sum(map(len, ordered))


def _padded(sequences: Sequence[Sequence[int]], outputs: Sequence[Sized] = ()) -> _Arranged:
    """A decoder's `outputs` have lengths of their own."""
    ids = pad_sequence([torch.tensor(each, dtype=torch.long) for each in sequences], True, padding_value=-1)
    lengths = list(map(len, outputs or sequences))
    longest = max(lengths)
    positions = [torch.arange(length) + at * longest for at, length in enumerate(lengths)]
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}, positions


def _encoder_decoder(examples: Sequence[Example], labels: list[Tensor], root: Root) -> _Arranged:
    inputs, positions = _padded([example.input_ids for example in examples], labels)
    targets = pad_sequence(labels, batch_first=True, padding_value=IGNORED)
    if hasattr(root.model, "prepare_decoder_input_ids_from_labels"):
        shifted = root.model.prepare_decoder_input_ids_from_labels(targets)
    else:
        shifted = targets.clamp(min=0).roll(1, 1)
        shifted[:, 0] = root.model.config.decoder_start_token_id
    for row, example in enumerate(examples):
        if isinstance(example, Continuation):  # mBART would otherwise start from the last label
            shifted[row, : len(example.lead)] = torch.tensor(example.lead)
    return inputs | {"decoder_input_ids": shifted}, positions
