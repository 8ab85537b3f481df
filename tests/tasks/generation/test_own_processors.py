"""The caller's logits processors. The matrix has them in each search, family and layout."""

import pytest
import torch
from transformers import LogitsProcessorList, MinLengthLogitsProcessor, RepetitionPenaltyLogitsProcessor

import shardwise
from shardwise import ShardwiseError
from tests.support import models, oracle, own_code

pytestmark = pytest.mark.shallow


@pytest.fixture(scope="module")
def lm(checkpoint):
    return shardwise.load(checkpoint("gpt2"), device="cpu")


@pytest.fixture(scope="module")
def model(checkpoint):
    return models.reference(checkpoint("gpt2"))


def ending(_ids, scores):
    return scores.index_add(1, torch.tensor([models.END]), torch.full_like(scores[:, :1], 50))


@pytest.mark.parametrize(
    ("given", "options"),
    [
        ([RepetitionPenaltyLogitsProcessor(0.5)], {"repetition_penalty": 9.0}),  # it replaces the model's own
        ([ending, MinLengthLogitsProcessor(26, models.END)], {}),
        (own_code.processors(3), {"do_sample": True, "num_return_sequences": 3, "temperature": 0.5, "seed": 1}),
        (own_code.processors(), {"speculate": "lookup"}),
    ],
)
def test_processors_meet_the_other_settings_as_in_transformers(lm, model, given, options):
    options = options | {"logits_processor": LogitsProcessorList(given), "max_new_tokens": 6}
    expected = oracle.generations(model, **{name: value for name, value in options.items() if name != "speculate"})
    oracle.assert_same_completions(lm.generate(oracle.PROMPTS, **options), expected)


def test_streams_and_rows_with_their_own_settings_are_processed(lm):
    weight = torch.nn.Parameter(torch.eye(models.VOCABULARY)[lm.tokenizer.encode("x")] * 99)
    options = {"logits_processor": [lambda _, scores: scores + weight], "max_new_tokens": 3}
    assert "".join(lm.stream("Hi", **options)) == "xxx"
    found = lm.generate([{"prompt": "Hi", "max_new_tokens": 2}, {"prompt": "Ho"}], **options)
    assert [each[0].text for each in found] == ["xx", "xxx"]
    assert lm.generate("Hi", max_new_tokens=3)[0][0].text != "xxx"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([lambda ids, scores: 1 / 0], r"The logits processor <lambda> raised ZeroDivisionError.*processors.py, line"),
        ([lambda ids, scores: None], r"gave NoneType, and must give a tensor of \[1, 270\]"),
        ([lambda ids, scores: scores * torch.inf * 0], "The logits processor <lambda> gave NaN"),
        (ending, "must be a list"),
        (["ending"], "must be a list"),
    ],
)
def test_a_bad_processor_is_named_and_leaves_the_model_usable(lm, model, given, message):
    with pytest.raises(ShardwiseError, match=message):
        lm.generate("Hi", logits_processor=given)
    oracle.assert_generates_alike(lm, model, ["Hi"], max_new_tokens=3)
