"""Each format's sources give the numbers that its own library does, and take the room that its config says."""

import json

import pytest
import torch
import transformers

import shardwise
from shardwise.formats.folder import ModelFolder
from shardwise.kernels.library import variant
from shardwise.kernels.linear import reads_in_place
from shardwise.model.quantise import quantised_part
from shardwise.model.spec import from_folder
from tests.support import formats, models, oracle
from tests.support.formats import FORMATS, rewritten, tensors_in
from tests.support.quantised import SCHEMES, quantised


def sources_in(folder):
    return from_folder(ModelFolder(str(folder))).sources


def without_weights(folder, target):
    target.mkdir()
    (target / "config.json").write_bytes((folder / "config.json").read_bytes())
    return target


def assert_same_numbers(packed, plain):
    found, expected = sources_in(packed), sources_in(plain)
    assert found.keys() == expected.keys()
    for name, source in found.items():
        numbers = expected[name].read()
        torch.testing.assert_close(source.read(), numbers, atol=0, rtol=1e-6)
        if source.packed_bytes and ".1." in name:
            assert torch.equal(source.held("cpu").read(), source.read())
            torch.testing.assert_close(source.rows(1, 3), numbers[1:3], atol=0, rtol=1e-6)
    return found


def assert_priced_alike(folder, scratch):
    declared = from_folder(ModelFolder(str(without_weights(folder, scratch / "config"))), weights=False)
    sizes = [
        {name: (each.shape, each.packed_bytes) for name, each in sources.items()}
        for sources in (declared.sources, sources_in(folder))
    ]
    assert not declared.has_numbers and sizes[0] == sizes[1]


@pytest.mark.parametrize("name", [*FORMATS, "mxfp4"])
def test_the_numbers_and_their_size(published, name, monkeypatch, tmp_path):
    monkeypatch.setattr("shardwise.weights.sources.TILE_BYTES", 8 * 64 * 36)  # several tiles, of no round size
    packed, plain = published(name)
    matrices = [each for each in assert_same_numbers(packed, plain).values() if each.packed_bytes]
    assert len(matrices) == (4 if name == "mxfp4" else 14)
    assert all(each.packed_bytes < 0.3 * each.nbytes for each in matrices)
    if name != "ct-int4-tensor":  # its one scale is priced as one for each row
        assert_priced_alike(packed, tmp_path)


@pytest.mark.parametrize("name", ["fp8-block", "ct-int4-zeros", "ct-nvfp4", "gptq-4-act-order", "awq"])
def test_experts_that_have_keys_of_their_own_stay_packed(published, name, tmp_path):
    packed, plain = published(name, "mixtral")
    assert "model.layers.0.block_sparse_moe.experts.3.w1.weight" in tensors_in(plain)
    stacks = [each for each in assert_same_numbers(packed, plain).values() if len(each.shape) == 3]
    assert len(stacks) == 4 and all(each.packed_bytes < 0.3 * each.nbytes for each in stacks)
    assert_priced_alike(packed, tmp_path)


def test_experts_that_are_stacked_in_fp8(published, tmp_path):
    plain = published("mxfp4")[1]
    stored, numbers = tensors_in(plain), tensors_in(plain)
    for key in [key for key in stored if key.endswith("_proj")]:
        parts, numbers[key] = formats.fp8(stored[key])
        stored |= {key: parts["weight"], f"{key}_scale_inv": parts["weight_scale_inv"]}
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    packed = rewritten(plain, tmp_path / "packed", stored, quantization_config=settings)
    assert_same_numbers(packed, rewritten(plain, tmp_path / "plain", numbers))


def test_fp4_among_fp8(published, tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    (packed, plain), key = published("fp8-block"), "model.layers.1.mlp.up_proj.weight"
    codes, exponents = torch.randint(-128, 128, (96, 32)).char(), torch.randint(120, 125, (96, 2)).byte()
    parts = {key: codes, f"{key}_scale_inv": exponents.view(torch.float8_e8m0fnu)}
    numbers = {key: Fp8Dequantize(None)._dequantize_one(codes, exponents.view(torch.float8_e8m0fnu), torch.float32)}
    assert_same_numbers(
        rewritten(packed, tmp_path / "packed", tensors_in(packed) | parts),
        rewritten(plain, tmp_path / "plain", tensors_in(plain) | numbers),
    )


def test_layers_that_store_their_weight_the_other_way_round(published, tmp_path):
    assert_same_numbers(*published("gptq-4", "gpt2"))
    assert_priced_alike(published("gptq-4", "gpt2")[0], tmp_path)


def test_awq_scales_an_activation_that_has_no_gate(published, tmp_path):
    packed, plain = published("awq", "neox")
    scales, mlp = torch.rand(96) + 0.5, "gpt_neox.layers.1.mlp"
    folder = rewritten(packed, tmp_path / "packed", tensors_in(packed) | {f"{mlp}.act.scales": scales})
    model = models.reference(plain)
    model.get_submodule(f"{mlp}.dense_4h_to_h").register_forward_pre_hook(lambda _, inputs: inputs[0] / scales)
    expected = model.get_submodule(f"{mlp}.dense_4h_to_h")(x := torch.randn(3, 96))
    weight, bias = (sources_in(folder)[f"{mlp}.dense_4h_to_h.{name}"].held("cpu").read() for name in ("weight", "bias"))
    torch.testing.assert_close(x @ weight.T + bias, expected)


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def mixed(published, first, second, settings, root):
    """Attention in one format and the rest in another."""
    return [
        rewritten(
            one,
            root / name,
            {key: each for key, each in tensors_in(one).items() if "attn" in key}
            | {key: each for key, each in tensors_in(other).items() if "attn" not in key},
            quantization_config=settings if name == "packed" else None,
        )
        for name, one, other in zip(("packed", "plain"), published(first), published(second), strict=True)
    ]


def test_compressed_tensors_with_two_schemes(published, tmp_path):
    one, other = (settings_of(published(name)[0]) for name in ("ct-fp8-block", "ct-int4"))
    groups = {"rest": other["config_groups"]["group_0"], "attention": one["config_groups"]["group_0"]}
    groups["attention"]["targets"] = ["re:.*self_attn.*"]
    settings = one | {"config_groups": groups, "format": "mixed-precision"}
    packed, plain = mixed(published, "ct-fp8-block", "ct-int4", settings, tmp_path)
    assert_same_numbers(packed, plain)
    assert_priced_alike(packed, tmp_path)


def test_gptq_with_other_bits_for_some_layers(published, tmp_path):
    settings = settings_of(published("gptq-4")[0]) | {"dynamic": {r"+:.*self_attn.*": {"bits": 8, "group_size": -1}}}
    packed, plain = mixed(published, "gptq-8-channel", "gptq-4", settings, tmp_path)
    assert_same_numbers(packed, plain)
    assert_priced_alike(packed, tmp_path)


def test_compressed_tensors_in_the_order_of_the_activations(published, tmp_path):
    from compressed_tensors.compressors.pack_quantized import unpack_from_int32

    packed, plain = published("ct-int4")
    stored, numbers, key = tensors_in(packed), tensors_in(plain), "model.layers.1.mlp.down_proj.weight"
    groups = stored[f"{key}_g_idx"] = torch.randperm(96).int() // 32
    numbers[key] = unpack_from_int32(stored[f"{key}_packed"], 4, (64, 96)) * stored[f"{key}_scale"][:, groups]
    assert_same_numbers(rewritten(packed, tmp_path / "packed", stored), rewritten(plain, tmp_path / "plain", numbers))


@pytest.mark.parametrize(
    ("name", "family"),
    [("fp8-block", "mixtral"), pytest.param("ct-int4", "llama", marks=pytest.mark.slow)],
)
def test_transformers_reads_these_checkpoints_as_the_tests_do(published, name, family):
    packed, plain = published(name, family)
    dequantising = transformers.FineGrainedFP8Config if name.startswith("fp8") else transformers.CompressedTensorsConfig
    found = formats.loaded_by_transformers(packed, dequantising(dequantize=True))
    assert oracle.logprob(found, *oracle.PAIRS[1]) == pytest.approx(
        oracle.logprob(models.reference(plain), *oracle.PAIRS[1]), abs=1e-4
    )


@pytest.mark.parametrize(
    "name", ["fp8-block", "fp8-tensor", "ct-int8", "ct-mxfp4", "ct-int4", "gptq-4", "awq", "mxfp4"]
)
def test_decoding_on_a_cpu_reads_them_in_place(published, name):
    source = next(filter(None, map(quantised_part, sources_in(published(name)[0]).values())))
    x = torch.ones(1, source.shape[1])
    for operand in (source.held("cpu").operand, *(tile for _, tile in source.operands(lambda tile: tile))):
        assert reads_in_place(x, operand) == bool(variant())


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.covering
def test_bitsandbytes_checkpoints_are_priced_from_their_config(checkpoint, scheme, tmp_path):
    assert_priced_alike(models.save(quantised(checkpoint("gpt2"), **SCHEMES[scheme]), tmp_path / "packed"), tmp_path)


def test_a_plan_counts_packed_weights_with_or_without_their_files(published, tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "head_dim": 128}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 16}
    peaks = []
    for name, folder in zip(("packed", "plain"), published("gptq-4"), strict=True):
        config = without_weights(rewritten(folder, tmp_path / name, **sizes), tmp_path / f"{name}-config")
        peaks.append(shardwise.plan(config, hardware="1x24GiB", max_length=32).peak_bytes["cuda:0"])
    saved = 2**30 * (2 - (4 + 40 / 32) / 8)  # bfloat16, against 4 bits with a scale and a zero point for each 32
    assert peaks[1] - peaks[0] == pytest.approx(saved, rel=0.06)
    assert from_folder(ModelFolder(str(published("gptq-4")[0])), weights=False).has_numbers
