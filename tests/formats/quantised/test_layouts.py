"""Published formats in every layout, against plain transformers with the same weights dequantised."""

import json
import re

import pytest
import safetensors.torch
import torch

import shardwise
from shardwise import ShardwiseError
from tests.support import layouts, models, oracle
from tests.support.formats import FORMATS, tensors_in
from tests.support.remembering import remembered

ALL = [*FORMATS, "mxfp4"]
LORA = {"lora_rank": 4, "lora_alpha": 32}
NEW = {"max_new_tokens": 6}
EXAMPLES = oracle.uneven_examples(False, (70, 6))  # too many tokens for the kernels that read in place


def cases(*usual, among):
    """These in `make test`, and every format in every layout in `make test-slow`."""
    every = [(name, "llama", layout) for name in ALL for layout in among]
    every += [(name, "mixtral", layout) for name in ("fp8-block", "ct-int4", "gptq-4", "awq") for layout in among]
    slow = [pytest.param(*case, marks=pytest.mark.slow) for case in every if case not in usual]
    return pytest.mark.parametrize(("name", "family", "layout"), [*usual, *slow])


@remembered
def expected_of(plain):
    model = models.reference(plain)
    answers = [oracle.logprob(model, *pair) for pair in oracle.PAIRS], oracle.generations(model, **NEW)
    return *answers, oracle.trained(oracle.with_starting_adapter(model, plain, **LORA), EXAMPLES)


def assert_layout_matches(packed, plain, layout, scratch, *devices):
    logprobs, generated, trained = expected_of(plain)
    options = layouts.options_for(layout, plain, *devices)
    lm = shardwise.load(packed, **options)
    assert [score.logprob for score in lm.score(oracle.PAIRS)] == oracle.within_rounding(logprobs)
    oracle.assert_same_completions(lm.generate(oracle.PROMPTS, **NEW), generated)
    options |= {"model": packed, "data": EXAMPLES, "save_steps": 0, "output_dir": scratch / "run", "merge": True}
    oracle.assert_same_training(shardwise.train(**options, **LORA, **oracle.SGD), *trained, rounded=True)


@cases(
    ("fp8-block", "mixtral", "disk"),
    ("mxfp4", "llama", "resident"),
    ("awq", "llama", "disk"),
    ("ct-nvfp4", "llama", "resident"),
    among=["resident", "disk"],
)
def test_on_the_host(published, name, family, layout, tmp_path):
    assert_layout_matches(*published(name, family), layout, tmp_path)


@cases(("gptq-3-act-order", "llama", "mixed"), ("fp8-block", "llama", "split"), among=layouts.DEVICE_LAYOUTS)
def test_on_simulated_devices(simulator, published, name, family, layout, tmp_path):
    simulator(assert_layout_matches, *published(name, family), layout, tmp_path, "sim:0", "sim:1")


@pytest.mark.gpu
@pytest.mark.parametrize("layout", layouts.DEVICE_LAYOUTS)
@pytest.mark.parametrize("name", ["fp8-block", "mxfp4", "gptq-3-act-order", "awq"])
def test_on_cuda(published, name, layout, tmp_path):
    assert_layout_matches(*published(name), layout, tmp_path, "cuda:0", f"cuda:{torch.cuda.device_count() - 1}")


def train_and_score(packed, folder):
    run = shardwise.train(
        model=packed, data=EXAMPLES, output_dir=folder, device="cpu", merge=True, **LORA, **oracle.SGD
    )
    return run, [score.logprob for score in shardwise.load(packed, device="cpu").score(oracle.PAIRS)]


@pytest.mark.parametrize(
    "name",
    ["awq", *(pytest.param(each, marks=pytest.mark.slow) for each in ("fp8-block", "mxfp4", "ct-nvfp4", "gptq-4"))],
)
def test_on_two_ranks(two, published, name, tmp_path):
    packed, plain = published(name)
    logprobs, _, trained = expected_of(plain)
    run, found = two(train_and_score, packed=packed, folder=tmp_path / "run")
    oracle.assert_same_training(run, *trained)
    assert found == oracle.within_rounding(logprobs)


@pytest.fixture(scope="module")
def job(published):
    return {"model": published("ct-fp8-tensor")[0], "data": EXAMPLES, "merge": True, **LORA, **oracle.SGD}


@pytest.fixture(scope="module")
def run(job, tmp_path_factory):
    return shardwise.train(**job, save_steps=1, output_dir=tmp_path_factory.mktemp("lora") / "run").output_dir


def test_resuming_gives_the_same_adapter(run, job, tmp_path, caplog):
    shardwise.train(**job, resume_from_checkpoint=min((run / "checkpoints").iterdir()), output_dir=tmp_path)
    found, expected = (
        safetensors.torch.load_file(each / "adapter/adapter_model.safetensors") for each in (tmp_path, run)
    )
    oracle.assert_same_weights(found, expected, tolerance=0)
    assert "merged into the dequantised weights of its FP8 base" in caplog.text
    assert caplog.text.count("quantises its activations as well") == 1
    assert not (run / "adapter/base_quantization.json").exists()  # it records options, and this base needs none


def test_the_adapter_runs_beside_the_packed_base_and_exports_as_a_plain_model(run, command, tmp_path):
    expected = models.reference(run / "model")
    oracle.assert_scores_alike(shardwise.load(run / "adapter"), expected)
    status, _, errors = command("export", run / "adapter", tmp_path / "out")
    assert status == 0 and abs(float(re.search(r"(\S+) apart", errors)[1])) < 1e-4
    oracle.assert_same_weights(models.reference(tmp_path / "out").state_dict(), expected.state_dict())


@pytest.mark.parametrize(("name", "family"), [("gptq-4", "mixtral"), ("mxfp4", "llama")])
def test_an_export_is_the_dequantised_checkpoint(published, command, name, family, tmp_path):
    packed, plain = published(name, family)
    assert command("export", packed, tmp_path / "out")[0] == 0
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    oracle.assert_same_weights(tensors_in(tmp_path / "out"), tensors_in(plain), tolerance=0)


def test_verify_passes(published, command):
    status, output, errors = command("verify", published("awq")[0])
    assert status == 0, output + errors


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora_rank": 0, "lora_alpha": None}, r"(?s)FP8 weights cannot be trained themselves.*--lora-rank.*export"),
        ({"load_in_4bit": True}, r"(?s)has FP8 weights.*Leave out --load-in-4bit"),
        ({"load_in_8bit": True}, r"(?s)has FP8 weights.*Leave out --load-in-8bit"),
        pytest.param({"strategy": "deepspeed"}, "cannot hold a quantised base", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_work_is_refused_before_training(job, changes, message, tmp_path):
    with pytest.raises(ShardwiseError, match=message):
        shardwise.train(**job | changes, output_dir=tmp_path / "run")
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_model_whose_experts_alone_are_packed_counts_as_quantised(published):
    with pytest.raises(ShardwiseError, match="MXFP4 weights cannot be trained themselves"):
        shardwise.plan(published("mxfp4")[0], task="train")
