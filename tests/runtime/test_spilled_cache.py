"""A KV cache on the host or the disk gives transformers' tokens, and one in 8 bits gives those of its rounding."""

import errno
import json
import os
from contextlib import contextmanager
from unittest import mock

import psutil
import pytest
import torch
import transformers

import shardwise
from benchmarks.plans import LLAMA_8B
from shardwise import ShardwiseError
from shardwise.kernels.int8_cache import quantised, restored
from shardwise.machine import disks
from shardwise.planning import search
from shardwise.planning.workloads import generating
from shardwise.runtime.layers.attention import softmax
from tests.runtime import test_paged_cache as paged
from tests.support import layouts, models, oracle, patches
from tests.support.forecasts import held_to_forecast, offered_budgets
from tests.support.quantised import NF4
from tests.support.simulated import memory, streams

pytestmark = pytest.mark.shallow
slow = pytest.mark.slow

LONG = "the cat sat on the mat; the cat sat on the hat; the cat"
SEARCHES = [{"max_new_tokens": 6}, {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 5}]
EIGHT_BITS = {"kv_cache_dtype": "int8"}


def some_slow(names, quick):
    return [pytest.param(each, marks=[slow] * (each not in quick)) for each in names]


@contextmanager
def spilling(*folders):
    """Every plan spills the layers to these folders in turn, of which None is the host, and reads prompts in parts."""
    real = generating.Generating.candidates

    def candidates(work, facts, footprint, _spilled=None):
        layers = [each.layer for each in facts.caches.values() if each.per_token] if folders else []
        most = max(16, facts.scan_chunk)
        ways = real(work, facts, footprint, {layer: folders[at % len(folders)] for at, layer in enumerate(layers)})
        return (each for each in ways if each.settings.limit.tokens <= most or facts.structure.is_encoder_decoder)

    with (
        mock.patch.object(generating.Generating, "candidates", candidates),
        mock.patch.object(search, "spilling_least", lambda costs, *_: costs),
        patches.optional(),
        mock.patch.object(generating, "_SEEN_AT_ONCE", 7),
        mock.patch.object(softmax, "QUERY_BLOCK", 5),
    ):
        yield


def pools_of(lm):
    return lm._session.model.context.cache.pools


def assert_has_spilled(lm):
    assert any(pool.files for pool in pools_of(lm))
    assert all(each.is_cpu for pool in pools_of(lm) for each in pool.tensors.values())


def used_at_random(folder, scratch, options):
    """The first layer is on disk, the second on the host, and any others on their devices."""
    shape = paged.SMALL._replace(spilled={0: scratch, 1: None, 3: scratch}, seen=100 if "t5" in str(folder) else 9)
    return paged.use_at_random(folder, 20, shape, **options)[0]


PAGED = [each for each in paged.KINDS if each not in ("bloom", "mamba", "mamba2", "bart", "jamba")]


@pytest.mark.parametrize("family", some_slow(PAGED, ["gpt-oss"]))
def test_rows_that_come_and_go_get_their_own_logits(checkpoint, family, tmp_path):
    assert used_at_random(checkpoint(family), tmp_path, {})["checked"] > 15


def assert_generates_alike(folder, scratch, options):
    model = models.reference(folder)
    with spilling(scratch, None), shardwise.load(folder, **options) as lm:
        for each in SEARCHES:
            oracle.assert_generates_alike(lm, model, [LONG, "Hi"], **each)
        assert_has_spilled(lm)
        if lm._session.root.fast.trees and lm._session.root.structure.rope_rescale_from > 99:
            oracle.assert_same_completions(
                lm.generate([LONG + " sat"], max_new_tokens=6, speculate="lookup"),
                oracle.generations(model, [LONG + " sat"], max_new_tokens=6),
            )
            assert lm._session.model.plan.settings.limit.draft


@pytest.mark.parametrize("layout", layouts.HOST_LAYOUTS)
@pytest.mark.parametrize("family", ["llama", "t5", "gemma4", "deepseek-v3", "qwen3.5", "llama4"])
@slow
def test_beams_and_speculation_on_the_host(checkpoint, family, layout, tmp_path):
    assert_generates_alike(checkpoint(family), tmp_path, layouts.options_for(layout, checkpoint(family)))


@pytest.mark.parametrize(
    ("family", "layout"),
    [("llama", "split")]
    + [
        pytest.param(family, layout, marks=slow)
        for family in ("gpt-oss", "gemma2-soft-caps", "gemma4", "deepseek-v2", "t5", "falcon-h1")
        for layout in layouts.DEVICE_LAYOUTS
    ],
)
def test_beams_and_speculation_on_simulated_devices(simulator, checkpoint, family, layout, tmp_path):
    options = layouts.options_for(layout, checkpoint(family), "sim:0", "sim:1")
    simulator(assert_generates_alike, checkpoint(family), tmp_path, options)


@pytest.mark.parametrize("draft", some_slow(["self", "assistant"], []))
def test_a_draft_model_speculates_over_it(checkpoint, tmp_path, draft):
    folder = checkpoint("llama")
    drafting = {"speculate": "self"} if draft == "self" else {"assistant_model": checkpoint("gpt2")}
    with spilling(tmp_path), shardwise.load(folder, **layouts.options_for("disk", folder)) as lm:
        found = lm.generate([LONG], max_new_tokens=8, **drafting)
        assert lm._session.model.plan.settings.limit.draft.kind == draft
        assert_has_spilled(lm)
    oracle.assert_same_completions(found, oracle.generations(models.reference(folder), [LONG], max_new_tokens=8))


def test_prefixes_move_between_memory_the_disk_and_their_folder(checkpoint, tmp_path):
    folder, text, options = checkpoint("llama"), LONG + LONG[:20], {"prefix_cache_folder": tmp_path / "prefixes"}

    def cached(lm, prompt):
        found = lm.generate([prompt], max_new_tokens=3)
        oracle.assert_same_completions(found, oracle.generations(models.reference(folder), [prompt], max_new_tokens=3))
        return found[0][0].cached_tokens

    with shardwise.load(folder, device="cpu", **options) as lm:
        assert not cached(lm, text[:40])
        with spilling(tmp_path):
            assert cached(lm, text) == 40
            assert_has_spilled(lm)
        assert cached(lm, text + "s" * 9) == len(text)
        assert not pools_of(lm)[0].files
    with spilling(tmp_path):
        assert cached(shardwise.load(folder, device="cpu", **options), text) == 64
    assert not shardwise.load(folder, device="cpu", **options, **EIGHT_BITS).generate([text])[0][0].cached_tokens
    assert [each.name for each in tmp_path.iterdir()] == ["prefixes"]


@slow
def test_it_serves_quantised_weights(checkpoint, tmp_path):
    def tokens():
        lm = shardwise.load(checkpoint("llama"), device="cpu", **NF4)
        return lm.generate([LONG], max_new_tokens=6)[0][0].token_ids

    with spilling(tmp_path):
        found = tokens()
    assert found == tokens()


@pytest.mark.parametrize("failing", ["posix_fallocate", "pwrite"])
def test_a_full_disk_is_a_clear_error_and_the_model_works_afterwards(checkpoint, tmp_path, failing):
    full = mock.patch.object(os, failing, side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    with spilling(tmp_path), shardwise.load(checkpoint("llama"), device="cpu") as lm:
        with full, pytest.raises(ShardwiseError, match=f"(?s)in {tmp_path}: .*No space left.*--offload-folder"):
            lm.generate([LONG], max_new_tokens=3)
        oracle.assert_generates_alike(lm, models.reference(checkpoint("llama")), [LONG], max_new_tokens=3)


class RoundingCache(transformers.DynamicCache):
    """Rounds keys and values as the 8-bit cache does."""

    def update(self, keys, values, *arguments, **options):
        both = restored(quantised(torch.cat([keys, values], 3)), keys.dtype)
        return super().update(*both.split([keys.shape[3], values.shape[3]], 3), *arguments, **options)


def assert_is_rounded_as_in_transformers(folder, folders, options):
    with spilling(*folders), shardwise.load(folder, **options, **EIGHT_BITS) as lm:
        found = lm.generate([LONG], max_new_tokens=8, min_new_tokens=8, logprobs=True)[0][0]
        assert {each.dtype for pool in pools_of(lm) for each in pool.tensors.values()} == {torch.int8}
    model, errors = models.reference(folder), []
    for cache in (RoundingCache(config=model.config), None):
        with torch.no_grad():
            logits = model(torch.tensor([oracle.encode(LONG) + found.token_ids]), past_key_values=cache).logits
        expected = logits[0, len(LONG) - 1 : -1].log_softmax(1)[range(8), found.token_ids]
        errors.append((expected - torch.tensor(found.token_logprobs)).abs().mean())
    assert errors[0] < 0.1 * errors[1]


@pytest.mark.parametrize("spills", [False, True])
@pytest.mark.parametrize("family", some_slow(["llama", "gpt-oss", "gemma2-soft-caps", "deepseek-v3"], ["llama"]))
def test_8_bits_change_only_the_rounding_of_keys_and_values(checkpoint, family, spills, tmp_path):
    assert_is_rounded_as_in_transformers(checkpoint(family), [tmp_path] * spills, {"device": "cpu"})


@pytest.mark.parametrize("spills", some_slow([False, True], [False]))
def test_8_bits_on_a_simulated_device(simulator, checkpoint, spills, tmp_path):
    options = {"device": "sim:0", "dtype": "float32"}
    simulator(assert_is_rounded_as_in_transformers, checkpoint("llama"), [tmp_path, None] * spills, options)


@pytest.mark.parametrize("family", some_slow(["t5", "gemma4", "falcon-h1"], []))
def test_8_bits_serve_beams_of_other_kinds_of_cache(checkpoint, family):
    exact, rounded = (
        shardwise.load(checkpoint(family), device="cpu", **each).generate([LONG], **SEARCHES[1])[0][0].score
        for each in ({}, EIGHT_BITS)
    )
    assert 0 < abs(rounded - exact) < 0.05


@pytest.mark.parametrize("family", ["bloom", pytest.param("mamba", marks=slow)])
def test_8_bits_are_refused_where_our_cache_holds_no_keys(checkpoint, family):
    with pytest.raises(ShardwiseError, match="--kv-cache-dtype has no effect"):
        shardwise.load(checkpoint(family), **EIGHT_BITS)


def test_a_job_resumes_only_with_the_cache_that_it_began_with(command, checkpoint, tmp_path):
    (tmp_path / "prompt.txt").write_text("One\n\nprompt")
    job = "generate", checkpoint("llama"), "--prompt-file", tmp_path / "prompt.txt", "--output", tmp_path / "out.jsonl"
    assert command(*job, "--max-new-tokens", 2, "--kv-cache-dtype", "int8")[0] == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["prompt"] == "One\n\nprompt"
    assert command(*job, "--resume")[0] == 0
    status, _, errors = command(*job, "--resume", "--kv-cache-dtype", "auto")
    assert status and "another kv_cache_dtype" in errors


def in_half_precision(folder):
    """Returns the last log-probability of a prompt that is read whole and in parts, and the latter's fused calls."""

    def logprob():
        lm = shardwise.load(folder, device="sim:0", dtype="float16")
        return lm.generate([LONG], max_new_tokens=1, logprobs=True)[0][0].token_logprobs[0]

    whole, before = logprob(), streams.counts.attention_calls
    with spilling(), mock.patch.object(softmax, "_scores", patches.forbidden("attention was not fused")):
        return whole, logprob(), streams.counts.attention_calls - before


def test_an_accelerator_attends_to_each_part_with_a_fused_kernel(simulator, checkpoint):
    whole, in_parts, calls = simulator(in_half_precision, checkpoint("llama"))
    assert in_parts == pytest.approx(whole, abs=0.02) and calls > 2 * len(LONG) // 16


def peaks_of_reading(folder, lengths):
    """Reads prompts of these lengths into one cache, which exists before the first is measured."""
    shape, peaks = paged.SMALL._replace(slots=420, length=420, seen=48), []
    decoding = paged.open_decoding(shardwise.load(folder, device="sim:0"), shape, tokens=48)
    for length in (2, *lengths):
        with memory.limited({}) as found:
            row, _ = paged.read(decoding, [2 + at % 250 for at in range(length)])
        decoding.free(row, keep=False)
        peaks.append(found()["sim:0"])
    return peaks[1:]


@pytest.mark.parametrize("family", some_slow(["llama", "gpt-oss", "deepseek-v3"], ["llama"]))
def test_a_longer_prompt_takes_only_its_lists_of_slots_besides_its_cache(simulator, checkpoint, family):
    short, long = simulator(peaks_of_reading, checkpoint(family), [192, 384])
    assert 0 <= long - short <= 192 * 24


def spilled_by_the_planner(folder, cache_bytes, options):
    """The budget has room for half of the cache, beside the least that a refusal offers."""
    ids, options = [2 + at % 250 for at in range(300)], options | {"device": "sim:0", "dtype": "float32"}
    with mock.patch.multiple(generating, _WORTH_SPILLING=0, _SEEN_AT_ONCE=128, _FEWEST_TOKENS=64, MOST_TOKENS=64):
        with pytest.raises(ShardwiseError) as refusal:
            shardwise.plan(folder, max_length=303, max_new_tokens=3, max_memory={"sim:0": 1000}, **options)
        with held_to_forecast(traced=True):
            budget = offered_budgets(refusal.value)["sim:0"] + cache_bytes // 2
            lm = shardwise.load(folder, max_memory={"sim:0": budget}, **options)
            found = lm.generate([ids], max_new_tokens=3)
    if "kv_cache_dtype" not in options:
        oracle.assert_same_completions(found, oracle.generations(models.reference(folder), [ids], max_new_tokens=3))
    return [each.device.type for each in pools_of(lm)[0].tensors.values()]


@slow
@pytest.mark.parametrize(("number_bytes", "options"), [(4, {}), (1, EIGHT_BITS)])
def test_the_planner_spills_only_what_does_not_fit_and_its_forecast_holds(simulator, tmp_path, number_bytes, options):
    model = models.build("llama", hidden_size=4, num_hidden_layers=8, head_dim=64, max_position_embeddings=320)
    places = simulator(spilled_by_the_planner, models.save(model, tmp_path), 8 * 300 * 256 * number_bytes, options)
    assert places == sorted(places) and set(places) == {"cpu", "sim"}


@pytest.mark.parametrize(
    ("length", "host_multiplies", "kind"),
    [
        (131072, False, "resident with a spilled cache"),
        (131072, True, "streamed"),
        pytest.param(49152, False, "streamed", marks=slow),
    ],
)
def test_spilling_is_weighed_against_streaming_and_either_offers_8_bits(
    tmp_path, monkeypatch, length, host_multiplies, kind
):
    """Streamed weights cost less where the host multiplies by them than where they cross the link."""
    if not host_multiplies:
        monkeypatch.setattr("shardwise.planning.passes.Passes.best_host_rows", lambda *_: 0)
    LLAMA_8B.save_pretrained(tmp_path)
    job = {"max_length": length, "max_new_tokens": 1024}
    plan = shardwise.plan(tmp_path, hardware="1xRTX4090", max_memory={"cpu": "64GiB"}, **job)
    assert plan.kind == kind and any("times as slow" in reason for reason in plan.rejected)
    assert any("--kv-cache-dtype int8" in note and "changes the answers" in note for note in plan.notes)


def test_a_disk_without_room_is_refused_with_the_remedies(tmp_path):
    folder = models.save(models.build("llama", head_dim=2048, max_position_embeddings=9000), tmp_path / "model")
    with (
        mock.patch.object(disks, "free_disk_space", lambda _: 0),
        pytest.raises(ShardwiseError, match=r"int8 \(which changes the answers a little\) or --offload-folder DIR"),
    ):
        budget = {"cpu": psutil.Process().memory_info().rss + 2**30}
        shardwise.plan(folder, device="cpu", max_length=8192, max_memory=budget, offload_folder=tmp_path)
    with pytest.raises(ShardwiseError, match="not a writable folder"):
        shardwise.load(folder, offload_folder=folder / "config.json")
