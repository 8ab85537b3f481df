"""The settings that vLLM has, against their definitions as transformers' processors, and the likeliest tokens."""

import pytest
import torch

import shardwise
from shardwise import ShardwiseError
from tests.support import models, oracle
from tests.tasks.generation.test_defaults import saved, tokens

PROMPT = [5, 6, 7, 7]


def as_processors(options, start):
    """Returns transformers' options for these of ours. The new tokens follow the first `start`."""
    options = dict(options)
    presence, frequency = options.pop("presence_penalty", 0), options.pop("frequency_penalty", 0)
    if biases := options.pop("logit_bias", None):
        options["sequence_bias"] = [[[int(token)], float(bias)] for token, bias in biases.items()]

    def penalised(ids, scores):
        counts = torch.stack([row[start:].bincount(minlength=scores.shape[1]) for row in ids])
        return scores - frequency * counts - presence * (counts > 0)

    return options | {"logits_processor": [penalised]}


@pytest.fixture(scope="module")
def lm(checkpoint):
    return shardwise.load(checkpoint("llama"))


@pytest.mark.parametrize(
    "options",
    [
        {"presence_penalty": -2.0},
        {"frequency_penalty": -1.5, "presence_penalty": 0.5, "num_beams": 2},
        {"logit_bias": {7: 6}, "frequency_penalty": 1.0, "repetition_penalty": 1.2, "do_sample": True, "seed": 1},
        {"logit_bias": {7: 8}, "frequency_penalty": 2.0, "temperature": 0.3, "do_sample": True, "seed": 1},
        {"min_p": 0.5, "do_sample": True, "seed": 1},
    ],
)
def test_they_change_the_logits_as_defined(lm, checkpoint, options):
    model, options = models.reference(checkpoint("llama")), options | {"max_new_tokens": 16}
    found = lm.generate([PROMPT], **options)
    oracle.assert_same_completions(found, [oracle.generate(model, PROMPT, **as_processors(options, len(PROMPT)))])
    plain = {name: value for name, value in options.items() if not name.endswith(("e_penalty", "y_penalty", "s", "_p"))}
    plain |= {name: options[name] for name in ("num_beams", "max_new_tokens") if name in options}
    assert tokens(found) != tokens(lm.generate([PROMPT], **plain))


def test_a_model_may_have_them_as_its_own(lm, tmp_path):
    own = {"presence_penalty": -1.0, "frequency_penalty": 0.5, "logit_bias": {"7": 5}, "min_p": 0.3, "do_sample": True}
    found = shardwise.load(saved(tmp_path, **own)).generate([PROMPT], seed=1)
    assert tokens(found) == tokens(lm.generate([PROMPT], seed=1, **own))
    assert tokens(found) != tokens(lm.generate([PROMPT], seed=1, do_sample=True))


@pytest.mark.parametrize("biases", ['{"270": 1}', '{"a": 1}', "[1]", {3: 101}, {-1: 1}, "{"])
def test_a_wrong_bias_is_refused(lm, biases):
    with pytest.raises(ShardwiseError, match="--logit-bias"):
        lm.generate("Hi", logit_bias=biases)


@pytest.mark.parametrize("search", [{}, {"num_beams": 2}, {"temperature": 2, "num_return_sequences": 2}])
def test_the_likeliest_tokens_are_the_models_own(lm, checkpoint, search):
    for each in lm.generate([PROMPT], top_logprobs=270, min_new_tokens=4, max_new_tokens=4, **search)[0]:
        logits = models.reference(checkpoint("llama"))(torch.tensor([PROMPT + each.token_ids])).logits[0, 3:-1]
        for found, expected in zip(each.top_logprobs, logits.log_softmax(1), strict=True):
            assert [one["token_id"] for one in found[:3]] == expected.topk(3).indices.tolist()
            assert [one["logprob"] for one in found] == pytest.approx(sorted(expected.tolist())[::-1], abs=1e-4)
