"""GGUF models in every layout and command, against plain transformers with the same weights dequantised."""

import functools
import json
import shutil
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import shardwise
from shardwise import ShardwiseError
from tests.support import gguf_files, layouts, models, oracle
from tests.support.forecasts import held_to_forecast
from tests.support.patches import forbidden
from tests.support.remembering import remembered

BEAMS = {"num_beams": 2, "max_new_tokens": 5}
LORA = {"lora_rank": 4, "lora_alpha": 32}
_WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
# As in llama-quantize's mixtures, the type depends on the tensor. Q4_1 and Q5_1 have no kernel.
_K_TYPES = {"token_embd": "Q6_K", "attn_v": "Q5_K", "attn_k": "Q4_1", "ffn_gate": "Q5_0", "ffn_up": "MXFP4"}
CASES = {
    "llama": ("llama", lambda key: _K_TYPES.get(key.split(".")[-2], "Q4_K"), _WIDE),
    "granitemoe": ("granitemoe", "Q4_0", {}),
    "gpt2": ("gpt2", "Q8_0", {}),
    "gptneox": ("gptneox", "Q5_1", {}),
    "half": ("llama", "F16", {}),
    **{name: (name, "Q8_0", {}) for name in ("qwen35", "qwen3moe", "gemma4-shared-caches", "phi3", "flan-t5")},
    **{name: (name, "Q8_0", {}) for name in ("deepseek-v3", "qwen3next", "granitehybrid", "nemotron_h_moe")},
    "gpt-oss": ("gpt-oss", lambda key: "MXFP4" if "exps" in key else "Q8_0", {}),
}
USUAL = ["llama", "granitemoe", "gpt2"]
FAMILIES = [name if name in USUAL else pytest.param(name, marks=pytest.mark.slow) for name in CASES]


@dataclass(frozen=True)
class Case:
    file: Path
    plain: Path
    """The same weights, dequantised by gguf and saved by transformers."""


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @functools.cache
    def made(name):
        architecture, kind, changes = CASES[name]
        model, metadata, tensors = gguf_files.contents(architecture, kind, **changes)
        file = gguf_files.write(tmp_path_factory.mktemp(name) / "model.gguf", metadata, tensors)
        return Case(file, models.save(model, tmp_path_factory.mktemp(name)))

    return made


@remembered
def expected(folder):
    model = models.reference(folder)
    examples = oracle.uneven_examples(model.config.is_encoder_decoder, (14, 6))
    answers = [oracle.logprob(model, *pair) for pair in oracle.PAIRS], oracle.generations(model, **BEAMS)
    return *answers, examples, oracle.trained(oracle.with_starting_adapter(model, folder, **LORA), examples)


def training(case, **options):
    return {"model": case.file, "data": expected(case.plain)[2], "merge": True, **LORA, **oracle.SGD} | options


def assert_layout_matches(case, layout, scratch, *devices):
    logprobs, generated, _, trained = expected(case.plain)
    options = layouts.options_for(layout, case.plain, *devices)
    with held_to_forecast() if "sim:0" in devices else nullcontext():
        lm = shardwise.load(case.file, **options)
        assert [score.logprob for score in lm.score(oracle.PAIRS)] == oracle.within_rounding(logprobs)
        oracle.assert_same_completions(lm.generate(oracle.PROMPTS, **BEAMS), generated, oracle.ROUNDING)
    run = shardwise.train(**training(case, save_steps=0, output_dir=scratch / "run"), **options)
    oracle.assert_same_training(run, *trained, rounded=True)


@pytest.mark.parametrize("layout", ["resident", "disk"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.covering
def test_on_the_host(case, family, layout, tmp_path):
    assert_layout_matches(case(family), layout, tmp_path)


@pytest.mark.parametrize("layout", ["mixed", pytest.param("split", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in [*CASES][1:6])])
def test_on_simulated_devices(simulator, case, family, layout, tmp_path):
    simulator(assert_layout_matches, case(family), layout, tmp_path, "sim:0", "sim:1")


@pytest.mark.gpu
@pytest.mark.parametrize("layout", layouts.DEVICE_LAYOUTS)
@pytest.mark.parametrize("family", USUAL)
def test_on_cuda(case, family, layout, tmp_path):
    assert_layout_matches(case(family), layout, tmp_path, "cuda:0", f"cuda:{torch.cuda.device_count() - 1}")


def test_under_ddp(two, case, tmp_path):
    run = two(shardwise.train, **training(case("gpt2"), strategy="ddp", output_dir=tmp_path / "run"))
    oracle.assert_same_training(run, *expected(case("gpt2").plain)[3])
    with pytest.raises(ShardwiseError, match="ddp"):
        two(shardwise.train, **training(case("gpt2"), strategy="fsdp", output_dir=tmp_path / "sharded"))


def test_a_run_resumes_and_its_adapter_finds_its_base(case, tmp_path, monkeypatch, command):
    gpt2, (*_, (history, weights)) = case("gpt2"), expected(case("gpt2").plain)
    shutil.copytree(gpt2.plain, tmp_path / "both")
    shutil.copy(gpt2.file, tmp_path / "both")
    monkeypatch.chdir(tmp_path)
    options = training(gpt2, model="both", gguf_file="model.gguf", output_dir=tmp_path / "run", save_steps=1)
    shardwise.train(**options | {"max_steps": 1})
    oracle.assert_same_training(shardwise.train(**options, resume=True), history, weights)

    monkeypatch.chdir(tmp_path / "run")
    base = json.loads(Path("adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    assert base == str(tmp_path / "both/model.gguf")
    oracle.assert_scores_alike(shardwise.load("adapter"), models.reference("model"))
    status, _, notes = command("export", "adapter", tmp_path / "merged")
    assert status == 0 and "dequantised weights of its Q8_0 base" in notes
    oracle.assert_same_weights(models.reference(tmp_path / "merged").state_dict(), weights)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.covering
def test_export_dequantises(case, family, tmp_path, command):
    assert command("export", case(family).file, tmp_path / "out")[0] == 0
    oracle.assert_same_weights(
        *(models.reference(each).state_dict() for each in (tmp_path / "out", case(family).plain))
    )


def test_a_plan_prices_the_packed_weights(case):
    llama = case("llama")
    held = shardwise.plan(llama.file, max_memory={"cpu": "64GiB"}).memory_by_use["cpu"]["weights"]
    assert held == pytest.approx(llama.file.stat().st_size, rel=0.03)


def test_verify(case, command):
    status, out, _ = command("verify", case("gpt2").file)
    assert status == 0 and out


def test_packed_weights_are_not_trained_or_quantised_again(case, tmp_path):
    with pytest.raises(ShardwiseError, match=r"(?s)Q8_0 weights cannot be trained.*--lora-rank"):
        shardwise.train(model=case("gpt2").file, data=[{"text": "The sky"}], output_dir=tmp_path / "run")
    with pytest.raises(ShardwiseError, match="Leave out --load-in-4bit"):
        shardwise.load(case("gpt2").file, load_in_4bit=True)


@pytest.mark.slow
def test_an_unquantised_file_is_trained_in_full(case, tmp_path):
    half, examples = case("half"), expected(case("half").plain)[2]
    run = shardwise.train(model=half.file, data=examples, **oracle.SGD, output_dir=tmp_path / "run")
    oracle.assert_run_matches(run, models.reference(half.plain), examples)


@pytest.mark.parametrize("options", [{}, {"device_map": {"": "disk"}}])
def test_decoding_multiplies_by_the_packed_halves_of_latent_attention(case, options, monkeypatch):
    deepseek = case("deepseek-v3")
    lm, wanted = shardwise.load(deepseek.file, **options), oracle.generations(models.reference(deepseek.plain), **BEAMS)
    lm.generate(oracle.PROMPTS[:1], max_new_tokens=1)  # the probe's miniature has plain weights
    monkeypatch.setattr("shardwise.runtime.layers.attention.latent._matrix", forbidden("it dequantises the matrix"))
    oracle.assert_same_completions(lm.generate(oracle.PROMPTS, **BEAMS), wanted)
