"""Rows that join as others end, the lasting cache and every draft give transformers' tokens."""

import logging
import random

import pytest

import shardwise
from shardwise.machine.rates import TYPICAL, MeasuredRates, Resource
from shardwise.planning.workloads import speculating
from tests.support import layouts, models, oracle

DRAFTS = ["off", "lookup", "self", "assistant"]
FAMILIES = ["gpt2", "llama", "mistral-window", "neox", "gemma4", "deepseek-v2", "gptj", "opt"]


def random_prompts(chance, earlier):
    """Some repeat themselves, which lookup needs, and some begin as an earlier one did."""
    prompts = []
    for _ in range(chance.randint(1, 5)):
        own = [chance.randrange(2, 30) for _ in range(chance.randint(1, 9))] * chance.randint(1, 3)
        start = chance.choice([[], *earlier, *prompts])
        prompts.append((start[: chance.choice([len(start), 17])] + own)[:50])
    return prompts


def assert_random_calls_match(seed, folder, assistant, draft, layout, devices=()):
    chance, model = random.Random(seed), models.reference(folder)
    lm, earlier = shardwise.load(folder, **layouts.options_for(layout, folder, *devices)), []
    ends = [models.END, *chance.sample(range(2, 258), chance.choice([0, 25]))]
    model.generation_config.eos_token_id = lm._session.spec.generation_config.eos_token_id = ends
    drafting = {"assistant_model": assistant} if draft == "assistant" else {"speculate": draft}
    for _ in range(3):
        options = {"max_new_tokens": chance.randint(1, 14), "batch_size": chance.choice([None, 1, 2])}
        options |= chance.choice(
            [{}, {"do_sample": True, "seed": seed}, {"do_sample": True, "seed": 1, "top_p": 0.7, "temperature": 0.5}]
        )
        options |= chance.choice([{}, {"repetition_penalty": 1.3}, {"no_repeat_ngram_size": 2, "min_new_tokens": 1}])
        prompts = list(map(list, dict.fromkeys(map(tuple, random_prompts(chance, earlier)))))
        found = lm.generate(prompts, **options, **drafting)
        oracle.assert_same_completions(found, oracle.generations(model, prompts, **options))
        earlier = [*prompts, *(prompt + each[0].token_ids for prompt, each in zip(prompts, found, strict=True))]
    return lm.plan.settings.limit.draft and lm.plan.settings.limit.draft.kind


@pytest.mark.parametrize("layout", ["resident", "disk", "half-on-disk"])
@pytest.mark.parametrize("draft", DRAFTS)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.covering
def test_random_calls_on_the_host(checkpoint, family, draft, layout):
    used = assert_random_calls_match(len(family + draft + layout), checkpoint(family), checkpoint("opt"), draft, layout)
    assert used == (None if draft == "off" or (draft, layout) == ("self", "resident") else draft)


@pytest.mark.parametrize("layout", ["split", "mixed"])
@pytest.mark.parametrize("draft", DRAFTS)
@pytest.mark.covering
def test_random_calls_on_simulated_devices(simulator, checkpoint, draft, layout):
    simulator(
        assert_random_calls_match,
        len(draft + layout),
        checkpoint("llama"),
        checkpoint("opt"),
        draft,
        layout,
        ("sim:0", "sim:1"),
    )


def test_a_self_draft_gives_several_tokens_a_pass(checkpoint):
    lm = shardwise.load(checkpoint("llama"), device_map={"": "disk"})
    options = {"min_new_tokens": 24, "max_new_tokens": 24}
    oracle.assert_same_completions(
        lm.generate(["Hi"], speculate="self", **options),
        oracle.generations(models.reference(checkpoint("llama")), ["Hi"], **options),
    )
    assert lm._session.stats.passes <= 12


def test_a_later_call_reads_only_what_is_new(checkpoint):
    lm, read = shardwise.load(checkpoint("llama")), []
    lm._session.root.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    prompt = list(range(2, 42))
    reply = lm.generate([prompt], min_new_tokens=4, max_new_tokens=4)[0][0].token_ids
    read.clear()
    lm.generate([[*prompt, *reply, 7, 8]], max_new_tokens=1)
    assert read == [3]


@pytest.mark.parametrize(("family", "options"), [("t5", {}), ("qwen3.5", {}), ("gpt2", {"num_beams": 2})])
def test_a_job_that_cannot_speculate_says_so_and_decodes_plainly(checkpoint, caplog, family, options):
    with caplog.at_level(logging.WARNING):
        found = shardwise.load(checkpoint(family)).generate(["Hi"], max_new_tokens=4, speculate="lookup", **options)
    oracle.assert_same_completions(
        found, oracle.generations(models.reference(checkpoint(family)), ["Hi"], max_new_tokens=4, **options)
    )
    assert "--speculate lookup has no effect, because" in caplog.text


def test_calls_that_are_too_short_to_repay_a_self_draft_share_its_making(checkpoint, monkeypatch):
    """The disk is so slow that only reading counts, and making the draft takes about three plain calls."""
    disk, tokens = 1e5, 32
    monkeypatch.setattr(MeasuredRates, "of", lambda _, each: disk if each.kind == "weight files" else TYPICAL.of(each))
    monkeypatch.setattr(MeasuredRates, "is_cached", lambda *_: False)
    monkeypatch.setattr(speculating, "_LEAST_STREAMED", 0)
    monkeypatch.setattr(speculating, "QUANTISING", 3 * tokens * 4 / disk * TYPICAL.of(Resource("arithmetic")))
    lm = shardwise.load(checkpoint("llama"), device="cpu", device_map={"": "disk"})

    def drafts_for_itself(way="auto"):
        lm.generate(["Hi"], max_new_tokens=tokens, speculate=way)
        return getattr(lm.plan.settings.limit.draft, "kind", None) == "self"

    drafted = [drafts_for_itself() for _ in range(8)]
    assert drafted == sorted(drafted) and not drafted[0] and drafted[-1]
    assert [drafts_for_itself("off"), drafts_for_itself()] == [False, False]
