"""What plain transformers answers, and comparisons with it that fail on NaN and on nothing compared."""

import copy

import pytest
import torch

from tests.support.models import byte_tokenizer

PROMPTS = ["The sky above the port", "Hi", "A longer prompt, to need padding"]
PAIRS = [("The sky is", " blue"), ("The sky is", " grey and low"), ("A", "n other beginning altogether")]


def encode(text):
    return byte_tokenizer().encode(text) if isinstance(text, str) else list(text)


def generate(model, prompt, seed=None, **options):
    """The new tokens and the score (None unless beams) of each completion of one prompt."""
    model, ids = copy.deepcopy(model), torch.tensor([encode(prompt)])  # dynamic rotary scaling has a memory
    if seed is not None:
        torch.manual_seed(seed)
    out = model.generate(
        ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, output_scores=True, **options
    )
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    results = []
    for row, sequence in enumerate(
        out.sequences[:, 1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist()
    ):
        length = next((at + 1 for at, token in enumerate(sequence) if token in ends), len(sequence))
        results.append(
            (sequence[:length], out.sequences_scores[row].item() if "sequences_scores" in out else None)
        )
    return results


def assert_generates_alike(lm, model, prompts=PROMPTS, **options):
    found = lm.generate(prompts, **options)
    options.pop("batch_size", None)
    assert len(found) == len(prompts) > 0
    for prompt, completions in zip(prompts, found, strict=True):
        expected = generate(model, prompt, **options)
        assert [each.token_ids for each in completions] == [tokens for tokens, _ in expected]
        if expected[0][1] is not None:
            assert [each.score for each in completions] == pytest.approx(
                [score for _, score in expected], abs=1e-4
            )


def logprob(model, context, continuation):
    context, target = encode(context), encode(continuation)
    ids, labels = (context, target) if model.config.is_encoder_decoder else (context + target, None)
    with torch.no_grad():
        logits = copy.deepcopy(model)(torch.tensor([ids]), labels=labels and torch.tensor([labels])).logits[0]
    logits = logits if labels else logits[len(context) - 1 : -1]
    return logits.double().log_softmax(-1)[range(len(target)), target].sum().item()


def assert_scores_alike(lm, model, pairs=PAIRS, tolerance=5e-4):
    expected = [logprob(model, *pair) for pair in pairs]
    assert expected
    assert [score.logprob for score in lm.score(pairs)] == pytest.approx(expected, abs=tolerance)


def assert_same_weights(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys() and found
    for name, tensor in found.items():
        torch.testing.assert_close(
            tensor, expected[name], atol=tolerance, rtol=0, msg=lambda m, n=name: f"{n}: {m}"
        )
