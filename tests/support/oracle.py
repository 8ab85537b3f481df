"""What plain transformers answers, and comparisons with it that fail on NaN and on nothing compared."""

import copy

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from shardwise.formats.folder import ModelFolder
from shardwise.model.lora.adding import add_lora
from shardwise.model.spec import from_folder
from shardwise.options.training import TrainOptions
from shardwise.tasks.generation.settings import seed_at
from tests.support.layouts import block_names
from tests.support.models import byte_tokenizer, reference

PROMPTS = ["The sky above the port", "Hi", "A longer prompt, to need padding"]
PAIRS = [("The sky is", " blue"), ("The sky is", " grey and low"), ("A", "n other beginning altogether")]
ROUNDING = 0.002
"""The docs' bound on how far a packed model's log-probability of a token is from the dequantised one's, on average."""


def encode(text):
    return byte_tokenizer().encode(text) if isinstance(text, str) else list(text)


def _unused(model):
    """Dynamic rotary scaling remembers earlier lengths, so such a model is only ever run as a copy."""
    rescales = any(getattr(each, "rope_type", None) not in (None, "default") for each in model.modules())
    return copy.deepcopy(model) if rescales else model


def generate(model, prompt, seed=None, **options):
    """The new tokens and the score (None unless beams) of each completion of one prompt."""
    model, ids = _unused(model), torch.tensor([encode(prompt)])
    if seed is not None:
        torch.manual_seed(seed)
    out = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, output_scores=True, **options
    )
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    results = []
    for row, sequence in enumerate(out.sequences[:, 1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist()):
        length = next((at + 1 for at, token in enumerate(sequence) if token in ends), len(sequence))
        results.append((sequence[:length], out.sequences_scores[row].item() if "sequences_scores" in out else None))
    return results


def generations(model, prompts=PROMPTS, batch_size=None, seed=None, **options):
    seeds = [None if seed is None else seed_at(seed, place) for place in range(len(prompts))]
    return [generate(model, prompt, own, **options) for prompt, own in zip(prompts, seeds, strict=True)]


def assert_same_completions(found, generated, tolerance=1e-4):
    assert len(found) == len(generated) > 0
    for completions, expected in zip(found, generated, strict=True):
        assert [each.token_ids for each in completions] == [tokens for tokens, _ in expected]
        if expected[0][1] is not None:
            scores = [score for _, score in expected]
            assert [each.score for each in completions] == pytest.approx(scores, abs=tolerance, rel=1e-6)


def assert_generates_alike(lm, model, prompts=PROMPTS, **options):
    assert_same_completions(lm.generate(prompts, **options), generations(model, prompts, **options))


def token_logprobs(model, context, continuation):
    context, target = encode(context), encode(continuation)
    ids, labels = (context, target) if model.config.is_encoder_decoder else (context + target, None)
    with torch.no_grad():
        logits = _unused(model)(torch.tensor([ids]), labels=labels and torch.tensor([labels])).logits[0]
    logits = logits if labels else logits[len(context) - 1 : -1]
    return logits.double().log_softmax(-1)[range(len(target)), target]


def logprob(model, context, continuation):
    return token_logprobs(model, context, continuation).sum().item()


def assert_scores_alike(lm, model, pairs=PAIRS, tolerance=5e-4):
    expected = [logprob(model, *pair) for pair in pairs]
    assert expected
    assert [score.logprob for score in lm.score(pairs)] == pytest.approx(expected, abs=tolerance)


def within_rounding(logprobs, pairs=PAIRS):
    """These pairs' log-probabilities, as a packed model may give them: its products round their inputs to 16 bits."""
    tokens = [len(encode(continuation)) for _, continuation in pairs]
    return [pytest.approx(each, abs=ROUNDING * count) for each, count in zip(logprobs, tokens, strict=True)]


def assert_scores_within_rounding(lm, model, pairs=PAIRS):
    expected = within_rounding([logprob(model, *pair) for pair in pairs], pairs)
    assert [score.logprob for score in lm.score(pairs)] == expected


def assert_same_weights(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys() and found
    for name, tensor in found.items():
        torch.testing.assert_close(tensor, expected[name], atol=tolerance, rtol=0, msg=lambda m, n=name: f"{n}: {m}")


def sgd_steps(model, examples, steps, learning_rate, max_grad_norm=0.0):
    """A hand-written loop on the model's own loss, with every example in each step. Returns losses and norms."""
    model.eval()
    skip = 0 if model.config.is_encoder_decoder else 1
    counts = [sum(label != -100 for label in example["labels"][skip:]) for example in examples]
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=learning_rate)
    history = []
    for _ in range(steps):
        total = 0.0
        for example, count in zip(examples, counts, strict=True):
            loss = model(**{key: torch.tensor([ids]) for key, ids in example.items()}).loss * count / sum(counts)
            loss.backward()
            total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm or float("inf"))
        optimizer.step()
        optimizer.zero_grad()
        history.append((total, norm.item()))
    return history


def uneven_examples(encoder_decoder, lengths=(5, 40, 9, 23, 3)):
    generator = torch.Generator().manual_seed(1)
    examples = []
    for length in lengths:
        ids, other = torch.randint(2, 258, (2, length), generator=generator).tolist()
        labels = other[: length // 2 + 1] if encoder_decoder else [-100] * (length // 3) + ids[length // 3 :]
        examples.append({"input_ids": ids, "labels": labels})
    return examples


SGD = {
    "optimizer": "sgd",
    "learning_rate": 0.05,
    "lr_scheduler_type": "constant",
    "dropout": 0.0,
    "max_steps": 2,
}


MAMBAS = ("falcon_h1", "mamba", "mamba2", "falcon_mamba", "nemotron_h")  # PEFT refuses their out_proj


def with_starting_adapter(model, folder, lora_rank, lora_alpha, lora_target_modules=None):
    """A PEFT model, set up here. It takes only the random numbers that a run on this folder starts from."""
    import peft

    blocks = tuple(f"{name}." for name in block_names(model))
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)]
    targets = [name for name in linear if name.startswith(blocks) and name.endswith(lora_target_modules or "")]
    targets = [
        name
        for name in targets
        if not name.endswith(("mamba.out_proj", "mixer.out_proj")) or model.config.model_type not in MAMBAS
    ]
    flipped = isinstance(model.get_submodule(targets[0]), Conv1D)
    config = peft.LoraConfig(r=lora_rank, lora_alpha=lora_alpha, target_modules=targets, fan_in_fan_out=flipped)
    adapted = peft.get_peft_model(model, config)
    options = TrainOptions(
        lora_rank=lora_rank, lora_alpha=1, lora_target_modules=(lora_target_modules,) if lora_target_modules else ()
    )
    ours = add_lora(from_folder(ModelFolder(str(folder))), options).spec.sources
    for name, parameter in model.named_parameters():
        if ".lora_A." in name:
            values, bound = ours[name].read(), parameter.shape[1] ** -0.5
            # PEFT draws uniformly. The largest draw misses this lower limit once in a million runs.
            assert 1e-6 ** (1 / values.numel()) * bound < values.abs().max() <= bound
            parameter.data.copy_(values)
    return adapted


def trained(model, examples, max_grad_norm=1.0):
    """The losses, norms and final weights of the SGD settings' steps, taken here on a plain or PEFT model."""
    before = copy.deepcopy(model.state_dict())
    history = sgd_steps(model, examples, SGD["max_steps"], SGD["learning_rate"], max_grad_norm)
    assert max((tensor - before[name]).abs().max() for name, tensor in model.state_dict().items()) > 1e-3
    return history, (model.merge_and_unload() if hasattr(model, "merge_and_unload") else model).state_dict()


def assert_same_training(run, history, weights, *, rounded=False):
    """`rounded` allows for a packed base, whose products round their inputs to 16 bits in the forward pass."""
    found = [(line["loss"], line["grad_norm"]) for line in run.metrics]
    assert found == [pytest.approx(each, rel=ROUNDING if rounded else 2e-4) for each in history]
    assert_same_weights(reference(run.output_dir / "model").state_dict(), weights, 5e-5 if rounded else 1e-5)


def assert_run_matches(run, model, examples, max_grad_norm=1.0):
    assert_same_training(run, *trained(model, examples, max_grad_norm))
