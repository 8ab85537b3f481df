"""Code that a researcher might bring, and what plain transformers does with the same code."""

from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase

import torch
from torch import nn
from transformers import PrefixConstrainedLogitsProcessor

from tests.support import models, oracle
from tests.support.layouts import block_names


def steer(states):
    """It is not linear and mixes a token's numbers, so it shows if it is applied twice or to the wrong shape."""
    assert states.ndim == 2
    return states + 0.3 * states.roll(1, 1).sin()


def modules_to_hook(model):
    """The second block of each stack, and the attention, feed-forward and norm modules of the first."""
    names = []
    for block in block_names(model):
        if block.endswith(".0"):
            block += ".layer" if hasattr(model.get_submodule(block), "layer") else ""  # T5 lists its parts
            names += [
                f"{block}.{name}" for name, part in model.get_submodule(block).named_children() if [*part.parameters()]
            ]
        elif block.endswith(".1"):
            names.append(block)
    return names


@contextmanager
def hooked(model, names, function=steer):
    """Hooks ours or a transformers model."""

    def plain(_module, _inputs, output):
        first = output if isinstance(output, torch.Tensor) else output[0]
        new = function(first.flatten(0, -2)).view_as(first)
        return new if first is output else (new, *output[1:])

    with ExitStack() as hooks:
        for name in names:
            is_plain = isinstance(model, nn.Module)
            hooks.enter_context(
                model.get_submodule(name).register_forward_hook(plain, prepend=True)
                if is_plain
                else model.hook(name, function)
            )
        yield


@torch.no_grad()
def hidden_states(model, prompt):
    """A [tokens, width] for each layer."""
    model = oracle._unused(model)
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    return [each[0] for each in model(torch.tensor([oracle.encode(prompt)]), output_hidden_states=True).hidden_states]


def assert_same_states(lm, model, layers, prompts=oracle.PROMPTS):
    whole = [torch.stack([states[at] for at in layers]) for states in (hidden_states(model, each) for each in prompts)]
    for pooling, pool in {None: lambda x: x, "mean": lambda x: x.mean(1), "last": lambda x: x[:, -1]}.items():
        found = list(lm.hidden_states(prompts, layers=layers, pooling=pooling))
        torch.testing.assert_close(found, list(map(pool, whole)), atol=2e-4, rtol=1e-4)


def against_the_past(input_ids, scores):
    """Depends on a row's own history, and does not commute with the temperature."""
    favourites = (input_ids.sum(1, keepdim=True) + torch.arange(3, device=scores.device)) % 200 + 2
    return scores.scatter_add(1, favourites, torch.full_like(scores[:, :3], 2.0))


def processors(num_beams=1):
    """The second divides its rows among prompts by their number of beams."""
    allowed = PrefixConstrainedLogitsProcessor(lambda _, ids: [0, *range(2 + len(ids) % 2, 258, 2)], num_beams)
    return [against_the_past, allowed]


def focal(logits, labels):
    """Every logit has a gradient that is not the cross-entropy's."""
    surprisal = nn.functional.cross_entropy(logits, labels, reduction="none")
    return (1 - (-surprisal).exp()) ** 2 * surprisal + 0.1 * logits.square().mean(1)


def with_loss(model, loss=focal):
    """Makes a transformers model give the mean of this loss."""

    def replace(_model, _args, kwargs, output):
        logits, labels = output.logits[0], kwargs["labels"][0]
        logits, labels = (logits, labels) if model.config.is_encoder_decoder else (logits[:-1], labels[1:])
        output.loss = loss(logits[labels != -100], labels[labels != -100]).mean()

    model.register_forward_hook(replace, with_kwargs=True)
    return model


def frozen(model, patterns):
    for name, weight in model.named_parameters(remove_duplicate=False):
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            weight.requires_grad_(False)
    return model


def lowest_parts(folder):
    """Patterns for the embedding and for the first block of each stack."""
    model = models.reference(folder)
    embedding = next(name for name, each in model.named_parameters() if each is model.get_input_embeddings().weight)
    return [embedding, *(f"{name}.*" for name in block_names(model) if name.endswith(".0"))]
