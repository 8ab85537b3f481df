"""Each architecture's config and tensors, against the model that the file was written from."""

import numpy as np
import pytest
import torch
import transformers

from shardwise import ShardwiseError
from shardwise.cli.verify import reference_model
from shardwise.formats.folder import ModelFolder
from shardwise.formats.gguf.architectures import ARCHITECTURES
from shardwise.model.resolve import resolve
from tests.support import gguf_files

IDS = torch.randint(2, 258, (1, 40), generator=torch.Generator().manual_seed(0))


def spec_of(path):
    return resolve(ModelFolder(str(path)), trust_remote_code=False)[0]


def assert_same_logits(found, expected):
    for ids in (IDS[:, :12], IDS):  # LongRoPE has other factors for the longer
        more = {"decoder_input_ids": ids} if expected.config.is_encoder_decoder else {}
        with torch.no_grad():
            torch.testing.assert_close(found(ids, **more).logits, expected(ids, **more).logits, atol=2e-4, rtol=0)


def test_every_architecture_has_a_case():
    assert {architecture for architecture, _, _ in gguf_files.ARCHITECTURES.values()} == set(ARCHITECTURES)


@pytest.mark.parametrize("kind", ["Q4_0", "F16"])
@pytest.mark.parametrize("name", gguf_files.ARCHITECTURES)
@pytest.mark.covering
def test_the_model_is_the_one_that_was_converted(name, kind, tmp_path, caplog):
    model, metadata, tensors = gguf_files.contents(name, kind)
    spec = spec_of(gguf_files.write(tmp_path / "model.gguf", metadata, tensors))
    assert "has no effect" not in caplog.text
    assert spec.model_class is type(model) or name == "glm-flash"  # it is read as DeepSeek V3
    assert_same_logits(reference_model(spec, whole=True), model)


@pytest.mark.parametrize(
    ("name", "assumed"), [("llama", {}), ("qwen3", {"head_dim": 128}), ("gpt2", {"max_position_embeddings": 1024})]
)
def test_transformers_reads_the_same_model_from_the_file(name, assumed, tmp_path):
    """It takes the `assumed` settings from its defaults, and not from the file."""
    _, metadata, tensors = gguf_files.contents(name, "Q5_1", **assumed)
    path = gguf_files.write(tmp_path / "model.gguf", metadata, tensors)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32)
    assert_same_logits(reference_model(spec_of(path), whole=True), theirs)


@pytest.mark.parametrize(
    ("name", "fused", "parts"),
    [("llama-biases", "attn_qkv", "attn_q attn_k attn_v"), ("qwen35", "attn_qkv_gate", "attn_qkv attn_gate")],
)
def test_fused_tensors_are_taken_apart(name, fused, parts, tmp_path):
    model, metadata, tensors = gguf_files.contents(name)
    for role in ("weight", "bias") if "bias" in name else ("weight",):
        rows, kinds = zip(*(tensors.pop(f"blk.0.{part}.{role}") for part in parts.split()), strict=True)
        tensors[f"blk.0.{fused}.{role}"] = np.concatenate(rows), kinds[0]
    spec = spec_of(gguf_files.write(tmp_path / "model.gguf", metadata, tensors))
    assert_same_logits(reference_model(spec, whole=True), model)


@pytest.mark.parametrize("name", ["qwen35", "glm4moe", "nemotron_h_moe"])
def test_blocks_that_only_draft_are_left_out(name, tmp_path):
    model, metadata, tensors = gguf_files.contents(name)
    blocks = metadata[f"{name}.block_count"]
    lists = (
        f"{name}.{key}" for key in ("attention.recurrent_layers", "attention.head_count_kv", "feed_forward_length")
    )
    metadata |= {key: each + each[-1:] for key in lists if isinstance(each := metadata.get(key), list)}
    metadata |= {f"{name}.block_count": blocks + 1, f"{name}.nextn_predict_layers": 1}
    tensors[f"blk.{blocks}.nextn.eh_proj.weight"] = tensors[f"blk.{blocks}.attn_q.weight"] = tensors["output.weight"]
    spec = spec_of(gguf_files.write(tmp_path / "model.gguf", metadata, tensors))
    assert spec.sources.keys() == model.state_dict().keys()


@pytest.mark.parametrize("has_halves_too", [False, True])
def test_latent_attention_as_earlier_converters_stored_it(has_halves_too, tmp_path):
    model, metadata, tensors = gguf_files.contents("deepseek-v2-lite", "F32")
    for block, layer in enumerate(model.model.layers):
        tensors[f"blk.{block}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.detach().numpy(), "F32"
    tensors = {key: each for key, each in tensors.items() if has_halves_too or not ("_k_b" in key or "_v_b" in key)}
    sizes = {"head_count_kv": 4, "key_length": 40, "value_length": 16, "key_length_mla": None, "value_length_mla": None}
    metadata |= {f"deepseek2.attention.{key}": each for key, each in sizes.items()}
    spec = spec_of(gguf_files.write(tmp_path / "model.gguf", metadata, tensors))
    assert_same_logits(reference_model(spec, whole=True), model)


def test_qwen3_next_as_earlier_converters_stored_it(tmp_path):
    model, metadata, tensors = gguf_files.contents("qwen3next", "F32")
    del tensors["blk.0.attn_qkv.weight"], tensors["blk.0.attn_gate.weight"]
    tensors["blk.0.ssm_in.weight"] = model.model.layers[0].linear_attn.in_proj_qkvz.weight.detach().numpy(), "F32"
    spec = spec_of(gguf_files.write(tmp_path / "model.gguf", metadata, tensors))
    assert_same_logits(reference_model(spec, whole=True), model)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek-v3", "deepseek2.expert_gating_func", 1),
        ("granitehybrid", "granitehybrid.rope.scaling.finetuned", True),
    ],
)
def test_a_setting_that_transformers_cannot_follow_is_refused(name, key, value, tmp_path):
    _, metadata, tensors = gguf_files.contents(name)
    with pytest.raises(ShardwiseError, match=f"{key} is {value}, and a"):
        spec_of(gguf_files.write(tmp_path / "model.gguf", metadata | {key: value}, tensors))


@pytest.fixture(scope="module")
def llama():
    return gguf_files.contents("llama")[1:]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "rwkv7"}, r"(?s)architecture rwkv7.*made from.*qwen3"),
        ({"general.architecture": "clip"}, "projector"),
        ({"general.type": "adapter"}, "LoRA adapter in GGUF"),
        ({"llama.pooling_type": 1}, "embeddings"),
        ({"llama.embedding_length": None}, "llama.embedding_length is missing"),
        ({"llama.embedding_length": "wide"}, "llama.embedding_length is of type str"),
        ({"llama.attention.head_count": 0}, "head_count is 0"),
        ({"llama.attention.head_count_kv": [2, 1]}, r"head_count_kv is \[2, 1\]"),
        ({"llama.attention.head_count_kv": 4}, r"blk.0.attn_k.weight as \[32, 64\]"),
        ({"llama.block_count": 2**31}, "block_count is 2147483648"),
        ({"llama.block_count": 3}, "lacks blk.2"),
        ({"llama.block_count": 1}, "holds blk.1"),
        ({"llama.rope.dimension_count": 8}, "rope.dimension_count is 8"),
        ({"llama.rope.scaling.type": "spiral"}, "rope.scaling.type is spiral"),
        ({"tokenizer.ggml.token_type": [1]}, "1 values for 270 tokens"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(llama, changes, message, tmp_path):
    with pytest.raises(ShardwiseError, match=message):
        spec_of(gguf_files.write(tmp_path / "model.gguf", llama[0] | changes, llama[1]))


def test_a_setting_that_is_not_applied_is_named(llama, tmp_path, caplog):
    spec_of(gguf_files.write(tmp_path / "model.gguf", llama[0] | {"llama.attention.clamp_kqv": 8.0}, llama[1]))
    assert "llama.attention.clamp_kqv" in caplog.text


def test_end_tokens_and_sampling_settings_are_the_files(llama, tmp_path):
    changes = {"tokenizer.ggml.eot_token_id": 7, "general.sampling.temp": 0.7, "general.sampling.top_k": 20}
    settings = spec_of(gguf_files.write(tmp_path / "model.gguf", llama[0] | changes, llama[1])).generation_config
    assert (settings.eos_token_id, settings.temperature, settings.top_k) == ([1, 7], 0.7, 20)
    assert not settings.do_sample
