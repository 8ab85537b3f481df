"""Quantised models in every layout, against plain transformers with the same weights dequantised."""

import sys

import pytest
import torch

import shardwise
from shardwise.formats.bitsandbytes import source as sources
from shardwise.formats.bitsandbytes.source import Scheme
from shardwise.kernels.linear import linear
from shardwise.runtime.layers.lazy_weight import LazyWeight
from shardwise.runtime.layers.linear import multiply
from shardwise.weights.sources import MemoryTensor
from tests.support import layouts, oracle
from tests.support.quantised import NF4, SCHEMES, dequantised, quantised
from tests.support.remembering import remembered

FAMILIES = ["gpt2", "neox", "llama", "t5"]


BEAMS = {"num_beams": 3, "max_new_tokens": 6}
LORA = {"lora_rank": 4, "lora_alpha": 32}


@remembered
def expected_in_four_bits(folder):
    model = dequantised(folder, quantised(folder, **NF4))
    examples = oracle.uneven_examples(model.config.is_encoder_decoder, (17, 6))
    answers = [oracle.logprob(model, *pair) for pair in oracle.PAIRS], oracle.generations(model, **BEAMS)
    return *answers, examples, oracle.trained(oracle.with_starting_adapter(model, folder, **LORA), examples)


def assert_layout_matches(folder, layout, scratch, *devices):
    logprobs, generated, examples, trained = expected_in_four_bits(folder)
    options = layouts.options_for(layout, folder, *devices) | {"load_in_4bit": True}
    lm = shardwise.load(folder, **options)
    assert [score.logprob for score in lm.score(oracle.PAIRS)] == pytest.approx(logprobs, abs=5e-4)
    oracle.assert_same_completions(lm.generate(oracle.PROMPTS, **BEAMS), generated)
    options |= {"model": folder, "data": examples, "gradient_checkpointing": "on", "save_steps": 0}
    oracle.assert_same_training(shardwise.train(**options, **LORA, **oracle.SGD, output_dir=scratch / "run"), *trained)


@pytest.mark.parametrize("layout", ["resident", "disk"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.covering
def test_on_the_host(checkpoint, family, layout, tmp_path):
    assert_layout_matches(checkpoint(family, shallow=True), layout, tmp_path)


@pytest.mark.parametrize("layout", ["split", "mixed"])
@pytest.mark.parametrize(
    "family", ["gpt2", "t5", *(pytest.param(each, marks=pytest.mark.slow) for each in ("neox", "llama"))]
)
@pytest.mark.covering
def test_on_simulated_devices(simulator, checkpoint, family, layout, tmp_path):
    simulator(assert_layout_matches, checkpoint(family), layout, tmp_path, "sim:0", "sim:1")


@pytest.mark.gpu
@pytest.mark.parametrize("layout", layouts.DEVICE_LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_on_cuda(checkpoint, family, layout, tmp_path):
    assert_layout_matches(checkpoint(family), layout, tmp_path, "cuda:0", f"cuda:{torch.cuda.device_count() - 1}")


@pytest.mark.parametrize("scheme", ["fp4-double", "int8"])
def test_other_schemes(checkpoint, scheme):
    folder, settings = checkpoint("gpt2"), SCHEMES[scheme]
    lm, model = shardwise.load(folder, device="cpu", **settings), dequantised(folder, quantised(folder, **settings))
    oracle.assert_scores_alike(lm, model)
    oracle.assert_generates_alike(lm, model, max_new_tokens=6)


@pytest.mark.parametrize("shape", [(700, 80), (333, 67), (5, 3)])
@pytest.mark.parametrize("nested_block", [0, 256])
def test_quantising_in_tiles_equals_quantising_the_whole(shape, nested_block, monkeypatch):
    import bitsandbytes.functional as theirs

    monkeypatch.setattr(sources.Quantising, "tile_numbers", 1000)
    monkeypatch.setattr("shardwise.weights.sources.TILE_BYTES", 8000)
    torch.manual_seed(0)
    weight, x = torch.randn(shape), torch.randn(3, shape[1])
    expected = theirs.dequantize_4bit(*theirs.quantize_4bit(weight, quant_type="nf4", compress_statistics=nested_block))
    source = sources.Quantising(MemoryTensor(weight), Scheme("nf4", nested_block=nested_block))
    for each in (source, source.held("cpu")):
        torch.testing.assert_close(each.read(), expected)
        torch.testing.assert_close(each.rows(1, 4), expected[1:4])
        found = torch.cat([linear(x, tile) for _, tile in each.operands(lambda tile: tile)], 1)
        torch.testing.assert_close(found, x @ expected.T, atol=1e-4, rtol=1e-5)


def assert_a_device_needs_no_bitsandbytes(device):
    source, x = sources.Quantising(MemoryTensor(torch.randn(8, 64)), Scheme("nf4")), torch.randn(2, 64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "find_spec", lambda _: None)
        patch.setitem(sys.modules, "bitsandbytes.functional", None)
        weight = LazyWeight(source.held(device), torch.float32, device)
        found = multiply(x.to(device), weight, None, inputs_first=False)
    torch.testing.assert_close(found.cpu(), x @ source.read().T)


def test_a_device_multiplies_by_four_bits_without_bitsandbytes(simulator):
    simulator(assert_a_device_needs_no_bitsandbytes, "sim:0")


def test_layers_can_be_left_as_they_are(checkpoint):
    import transformers

    folder, settings = checkpoint("llama"), NF4 | {"llm_int8_skip_modules": ["lm_head", "down_proj"]}
    lm = shardwise.load(folder, quantization_config=transformers.BitsAndBytesConfig(**settings), device="cpu")
    oracle.assert_scores_alike(lm, dequantised(folder, quantised(folder, **settings)))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [Scheme("nf4"), Scheme("fp4", nested_block=256), Scheme("int8")])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("rows", [1, 4, 300])
def test_products_on_cuda(scheme, dtype, tolerance, rows):
    torch.manual_seed(0)
    source = sources.Quantising(MemoryTensor(torch.randn(384, 256)), scheme).held("cuda:0")
    weight, numbers = LazyWeight(source, dtype, "cuda:0"), source.read(device="cuda:0")
    for inputs_first, matrix in ((False, numbers.T), (True, numbers)):
        x, bias = (torch.randn(shape, device="cuda:0", dtype=dtype) for shape in ((rows, len(matrix)), matrix.shape[1]))
        expected = x.float() @ matrix + bias
        assert (multiply(x, weight, bias, inputs_first=inputs_first) - expected).norm() < tolerance * expected.norm()
