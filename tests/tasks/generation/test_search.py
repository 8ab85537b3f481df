import itertools
import json
import shutil

import pytest
import torch
import transformers

import shardwise
from shardwise import ShardwiseError
from shardwise.options.generation import GenerationOptions
from shardwise.tasks.generation.picking import Picker, top
from shardwise.tasks.generation.search import Search
from tests.support import models, oracle

pytestmark = pytest.mark.shallow

ENDS = list(range(1, 60, 3))  # many, so that rows end at different times


def with_settings(folder, scratch, **settings):
    copy = shutil.copytree(folder, scratch / "model")
    path = copy / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings | {"_from_model_config": False}))
    return shardwise.load(copy, device="cpu"), models.reference(copy)


@pytest.mark.parametrize("family", ["gpt2", "t5", "bloom"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2, "min_new_tokens": 4, "batch_size": 2},
        {"num_beams": 4, "num_return_sequences": 4},
        {"num_beams": 3, "early_stopping": True, "length_penalty": 2.0},
        {"num_beams": 3, "early_stopping": "never", "length_penalty": 0.7, "num_return_sequences": 2},
        {
            "num_beams": 2,
            "length_penalty": -1.0,
            "repetition_penalty": 1.3,
            "no_repeat_ngram_size": 1,
            "min_new_tokens": 3,
        },
        {
            "do_sample": True,
            "seed": 5,
            "temperature": 0.7,
            "top_k": 20,
            "top_p": 0.9,
            "num_return_sequences": 3,
        },
        {"do_sample": True, "seed": 6, "num_beams": 2, "top_k": 0},
    ],
)
@pytest.mark.covering
def test_a_batch_gives_what_transformers_gives_for_each_prompt_alone(checkpoint, tmp_path, family, options):
    if {"do_sample", "num_beams"} <= options.keys() and transformers.__version__.startswith("5.17"):
        pytest.skip("this version leaves sampled beams unsorted, which later ones correct")
    lm, model = with_settings(checkpoint(family), tmp_path, eos_token_id=ENDS)
    oracle.assert_generates_alike(lm, model, [*oracle.PROMPTS, "Ho"], max_new_tokens=14, **options)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_length": 40, "num_beams": 2},
        {
            "max_new_tokens": 5,
            "forced_eos_token_id": 1,
            "suppress_tokens": list(range(100, 270)),
            "begin_suppress_tokens": [*range(2, 80)],
        },
    ],
)
def test_the_models_own_settings_are_the_defaults(checkpoint, tmp_path, settings):
    oracle.assert_generates_alike(*with_settings(checkpoint("llama"), tmp_path, **settings))


def test_any_end_token_stops_a_row(checkpoint, tmp_path):
    lm, _ = with_settings(checkpoint("gpt2"), tmp_path, eos_token_id=ENDS)
    completions = lm.generate("Hi", do_sample=True, top_k=0, seed=0, num_return_sequences=20, max_new_tokens=8)[0]
    assert len({each.token_ids[-1] for each in completions if each.finish_reason == "stop"}) > 2
    assert all((each.finish_reason == "stop") == (each.token_ids[-1] in ENDS) for each in completions)
    assert not any(token in ENDS for each in completions for token in each.token_ids[:-1])


@pytest.mark.parametrize("penalty", [0.0, 0.6, 2.0])
def test_an_exhaustive_beam_equals_brute_force(penalty):
    model = models.build("gpt2", vocab_size=4)
    endings = [(*start, 1) for size in range(3) for start in itertools.product([0, 2, 3], repeat=size)]
    endings += list(itertools.product([0, 2, 3], repeat=3))
    scores = {ending: oracle.logprob(model, [2, 3], ending) / len(ending) ** penalty for ending in endings}
    lm = shardwise.load(model, tokenizer=models.byte_tokenizer(), device="cpu")
    options = {"num_beams": 40, "num_return_sequences": 40, "early_stopping": "never", "max_new_tokens": 3}
    found = lm.generate([[2, 3]], length_penalty=penalty, **options)[0]
    assert [tuple(each.token_ids) for each in found] == sorted(scores, key=scores.get, reverse=True)
    assert [each.score for each in found] == pytest.approx(sorted(scores.values(), reverse=True), abs=1e-4)


def test_a_greedy_score_is_the_log_probability(checkpoint):
    found = shardwise.load(checkpoint("neox"), device="cpu").generate("Hi", max_new_tokens=5)[0][0]
    assert found.score == pytest.approx(
        oracle.logprob(models.reference(checkpoint("neox")), "Hi", found.token_ids), abs=1e-4
    )


def test_a_repeated_prompt_gets_new_samples(checkpoint):
    first, second = shardwise.load(checkpoint("gpt2")).generate(["Hi", "Hi"], do_sample=True, seed=1)
    assert first != second


@pytest.mark.parametrize("length", [5, 128 * 9, 5000])
def test_top_equals_topk(length):
    values = torch.randn(length, generator=torch.Generator().manual_seed(0))
    values[-1] = 9
    assert top(values[None], 5)[0].tolist() == values.topk(5).indices.tolist()


@pytest.mark.parametrize("step", [1e-6, 0.02, 1.0])
@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1.0), (30, 1.0), (30, 0.8), (0, 0.8), (0, 1e-9), (9000, 0.5)])
def test_a_seed_draws_as_transformers_from_many_logits_with_ties(checkpoint, step, top_k, top_p):
    session = shardwise.load(checkpoint("gpt2"))._session
    options = GenerationOptions(temperature=2.0, top_k=top_k, top_p=top_p, seed=3, num_return_sequences=4)
    request = session.request([5], session.settings(options))
    for logits in (torch.randn(8, 1, 8000, generator=torch.Generator().manual_seed(0)) / step).round() * step:
        search = Search(request, lambda _: False)
        Picker(repeatable=False).advance([search], logits.clone())
        chances = search.processors(logits.device).warped(logits).softmax(1).expand(4, -1)
        expected = torch.multinomial(chances, 1, generator=torch.Generator().manual_seed(3))
        assert [list(each.tokens) for each in search.results()] == expected.tolist()


def test_an_empty_prompt_starts_from_the_start_token(checkpoint):
    lm = shardwise.load(checkpoint("gpt2"))
    assert lm.generate([""], max_new_tokens=4) == lm.generate([[models.END]], max_new_tokens=4)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (
            "a" * 90,
            {"max_new_tokens": 10},
            "90 prompt tokens and 10 new ones make 100, and the model's context holds 96",
        ),
        ("a" * 200, {}, "200 tokens.* 96"),
        ([5, 999], {}, "999 is outside"),
        ([{"role": "user", "content": "Hi"}], {}, "no chat template"),
        ("Hi", {"num_beam": 2}, "Did you mean num_beams"),
        ("Hi", {"num_beams": 0}, "num_beams .*cannot be 0"),
        ("Hi", {"num_return_sequences": 2}, "--do-sample"),
    ],
)
def test_a_bad_request_is_refused_with_the_cause(checkpoint, prompt, options, message):
    with pytest.raises(ShardwiseError, match=message):
        shardwise.load(checkpoint("gpt2")).generate([prompt], **options)
