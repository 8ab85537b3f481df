"""Tiny GGUF files, written with gguf's writer and arranged as llama.cpp's converter arranges them."""

import math

import gguf
import numpy as np
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from tests.support import models
from tests.support.packed import random_packed

_BASE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 96}
_GROUPED = _BASE | {"intermediate_size": 96, "num_key_value_heads": 2, "rms_norm_eps": 1e-3}
_EXPERTS = _GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2}
_GEMMA = _GROUPED | {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 5}
_GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
_T5 = {"d_model": 64, "num_layers": 2, "num_heads": 4, "d_kv": 8, "d_ff": 96, "decoder_start_token_id": 0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": 8192}
_LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0, 2.5, 3.0, 3.5], "long_factor": [4.0, 5, 6, 7, 8, 9]}
_SHARED_EXPERT = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED_EXPERT |= {"shared_expert_intermediate_size": 64}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_conv_kernel_dim": 3}
_HYBRID |= {
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 8,
    "linear_num_value_heads": 6,
    "linear_value_head_dim": 16,
}
_GEMMA4 = _GROUPED | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 4.0}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0}


def _rope(theta=500.0, **scaling):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta} | scaling}


# GGUF's architecture, transformers' model type, and its settings.
ARCHITECTURES = {
    "llama": ("llama", "llama", _GROUPED | _rope() | {"tie_word_embeddings": True}),
    "llama-biases": ("llama", "llama", _GROUPED | _rope() | {"attention_bias": True, "mlp_bias": True, "head_dim": 8}),
    "llama3": ("llama", "llama", _GROUPED | _rope(5e5, **_LLAMA3) | {"max_position_embeddings": 16384}),
    "llama3-other-bands": (
        "llama",
        "llama",
        _GROUPED | _rope(5e5, **_LLAMA3 | {"high_freq_factor": 2000.0}) | {"max_position_embeddings": 16384},
    ),
    "llama-linear": ("llama", "llama", _GROUPED | _rope(rope_type="linear", factor=4.0)),
    "mixtral": ("llama", "mixtral", _EXPERTS | _rope()),
    "ministral3": (
        "mistral3",
        "ministral3",
        _GROUPED | _rope(**_YARN, mscale=1.0, mscale_all_dim=0.5, llama_4_scaling_beta=0.3) | {"head_dim": 16},
    ),
    "smollm3": ("smollm3", "smollm3", _GROUPED | _rope() | {"num_hidden_layers": 4}),
    "qwen2": ("qwen2", "qwen2", _GROUPED | _rope(**_YARN)),
    "qwen2moe": ("qwen2moe", "qwen2_moe", _GROUPED | _SHARED_EXPERT | _rope()),
    "qwen35": ("qwen35", "qwen3_5_text", _GROUPED | _HYBRID | _rope(mrope_section=[2, 1, 1])),
    "qwen35moe": (
        "qwen35moe",
        "qwen3_5_moe_text",
        _BASE | _SHARED_EXPERT | _HYBRID | _rope(mrope_section=[2, 1, 1]) | {"linear_num_value_heads": 2},
    ),
    "qwen3": ("qwen3", "qwen3", _GROUPED | _rope() | {"head_dim": 32}),
    "qwen3moe": ("qwen3moe", "qwen3_moe", _EXPERTS | _rope() | {"moe_intermediate_size": 32, "norm_topk_prob": True}),
    "olmoe": ("olmoe", "olmoe", _EXPERTS | _rope() | {"rms_norm_eps": 1e-5}),
    "gemma": ("gemma", "gemma", _GROUPED | {"head_dim": 8}),
    "gemma2": ("gemma2", "gemma2", _GEMMA | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 4.0}),
    "gemma3": (
        "gemma3",
        "gemma3_text",
        _GEMMA
        | {
            "num_hidden_layers": 6,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            },
        },
    ),
    "gemma4-shared-caches": (
        "gemma4",
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 4, "layer_types": 2 * _GEMMA4["layer_types"], "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 270, "use_double_wide_mlp": True},
    ),
    "gemma4-experts": (
        "gemma4",
        "gemma4_text",
        _GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "phi3": (
        "phi3",
        "phi3",
        _GROUPED
        | _rope(**_LONG, partial_rotary_factor=0.75)
        | {"original_max_position_embeddings": 16, "partial_rotary_factor": 0.75, "sliding_window": 20},
    ),
    "granite": ("granite", "granite", _GROUPED | _GRANITE | _rope()),
    "granitemoe": ("granitemoe", "granitemoe", _EXPERTS | _GRANITE | _rope() | {"tie_word_embeddings": True}),
    "gpt-oss": (
        "gpt-oss",
        "gpt_oss",
        _EXPERTS | _rope(**_YARN, truncate=False) | {"head_dim": 16, "sliding_window": 5},
    ),
    "gpt2": ("gpt2", "gpt2", _BASE),
    "gptneox": ("gptneox", "gpt_neox", _BASE | {"intermediate_size": 96}),
    "t5": ("t5", "t5", _T5),
    "flan-t5": ("t5", "t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size d_ff",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.relative_buckets_count": "relative_attention_num_buckets",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "expert_feed_forward_length": "moe_intermediate_size",
    **{key: key for key in ("attn_logit_softcapping", "final_logit_softcapping", "use_parallel_residual")},
}
_ENDINGS = {
    "sinks": "attn_sinks.weight",
    "moe.router.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
    "dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
}


def _stored(model):
    return [*model.named_parameters(), *(each for each in model.named_buffers() if each[0].endswith("layer_scalar"))]


def build(name, **changes):
    _, kind, settings = ARCHITECTURES[name]
    tokens = {"vocab_size": models.VOCABULARY, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **tokens | settings | changes)
    model = models.auto_class(config).from_config(config, attn_implementation="eager").eval()
    if name == "flan-t5":
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
    generator = torch.Generator().manual_seed(0)
    for key, parameter in _stored(model):
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data.copy_(0.15 * noise + (parameter.ndim == 1 and key.endswith(("weight", "scale", "scalar"))))
    return model


def _by_block(model, architecture):
    """The metadata of the architectures whose blocks differ."""
    config = model.config
    if architecture.startswith("qwen35"):
        return {
            "attention.recurrent_layers": [each == "linear_attention" for each in config.layer_types],
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            "rope.dimension_count": config.head_dim // 4,
            "rope.dimension_sections": [*config.rope_parameters["mrope_section"], 0],
        }
    if architecture != "gemma4":
        return {}
    return {
        "attention.sliding_window_pattern": [each == "sliding_attention" for each in config.layer_types],
        "attention.head_count_kv": [each.num_key_value_heads for each in config.per_layer_config],
        "feed_forward_length": [each.mlp.up_proj.out_features for each in model.model.layers],
        "attention.key_length": 16,
        "attention.value_length": 16,
        "attention.key_length_swa": 8,
        "rope.dimension_count": 16,
    }


def metadata_of(model, architecture):
    config = model.config
    first = config.per_layer_config[0] if architecture == "gemma4" else config
    found = {key: getattr(first, names.split()[0], None) for key, names in _KEYS.items()}
    found = {key: value or getattr(first, _KEYS[key].split()[-1], None) for key, value in found.items()}
    rope = getattr(config, "rope_parameters", None) or {}
    found["rope.freq_base_swa"] = rope.get("sliding_attention", {}).get("rope_theta")
    rope = rope.get("full_attention", rope)
    found["rope.freq_base"] = rope.get("rope_theta")
    if rope.get("rope_type") in ("linear", "yarn"):
        found |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope.get("rope_type") in ("longrope", "yarn"):
        found["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if rope.get("rope_type") == "longrope":
        found["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(96 / 16) / math.log(16))
    if share := rope.get("partial_rotary_factor"):
        found["rope.dimension_count"] = int(share * config.hidden_size / config.num_attention_heads)
    found["rope.scaling.yarn_log_multiplier"] = rope.get("mscale_all_dim")
    found["attention.temperature_scale"] = rope.get("llama_4_scaling_beta")
    found |= _by_block(model, architecture) | {
        "gpt2": {"feed_forward_length": 4 * config.hidden_size},
        "gpt-oss": {"expert_feed_forward_length": found["feed_forward_length"]},
        "t5": {"context_length": 512, "attention.layer_norm_rms_epsilon": 1e-6},
    }.get(architecture, {})
    return {f"{architecture}.{key}": value for key, value in found.items() if value is not None}


def byte_vocabulary():
    """`models.byte_tokenizer`, with the converter's padding."""
    tokens = models.byte_tokenizer().convert_ids_to_tokens(range(258))
    spare = range(258, models.VOCABULARY)
    found = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens + [f"[PAD{at}]" for at in spare]}
    found |= {"token_type": [3, 3] + [1] * 256 + [5] * len(spare), "eos_token_id": 1, "padding_token_id": 0}
    return {f"tokenizer.ggml.{key}": value for key, value in found.items()}


def _round(weight, kind):
    """Replaces the numbers by those of this type, and gives their bytes. gguf cannot quantise to the K types."""
    if kind.endswith("_K"):
        with torch.random.fork_rng():
            torch.manual_seed(weight.shape[0])
            codes = random_packed(kind, math.prod(weight.shape[:-1]), weight.shape[-1]).codes.numpy()
        codes = codes.reshape(*weight.shape[:-1], -1)
    else:
        codes = gguf.quantize(weight.contiguous().numpy(), gguf.GGMLQuantizationType[kind])
    weight.copy_(torch.from_numpy(gguf.dequantize(codes, gguf.GGMLQuantizationType[kind])))
    return codes.copy()


def _rope_tensors(model):
    rope = getattr(model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "llama3":
        size = model.config.head_dim
        plain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        yield "rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy()
    if rope.get("full_attention", {}).get("rope_type") == "proportional":
        yield "rope_freqs.weight", np.array([1] * 2 + [1e30] * 6, np.float32)
    for length in ("long", "short") if rope.get("rope_type") == "longrope" else ():
        yield f"rope_factors_{length}.weight", np.array(rope[f"{length}_factor"], np.float32)


def _arranged(config, architecture, name, key, rows):
    """The file's tensors for one of the model's. Only whole rows move."""
    if ".linear_attn." in name:
        return {key: _linear_attention(config, name, rows)}
    if "gate_up_proj" in name and architecture == "gemma4":
        return {key.replace("down", "gate_up"): rows}
    if "gate_up_proj" in name and ".experts." in name:
        halves = (rows[:, ::2], rows[:, 1::2]) if architecture == "gpt-oss" else np.split(rows, 2, 1)
        return {key.replace("down", part): half for part, half in zip(("gate", "up"), halves, strict=True)}
    if architecture.startswith(("llama", "mistral", "smollm", "granite")) and key.split(".")[-2] in (
        "attn_q",
        "attn_k",
    ):
        heads = config.num_attention_heads if "attn_q" in key else config.num_key_value_heads
        return {key: rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)}
    if architecture == "gptneox" and "attn_qkv" in key:
        return {key: rows.reshape(4, 3, -1, *rows.shape[1:]).swapaxes(0, 1).reshape(rows.shape)}
    is_shifted = architecture.startswith(("gemma", "qwen35")) and architecture != "gemma4" and "norm" in key
    return {key: rows + 1 if is_shifted else rows[0] if "inp_shexp" in key else rows}


def _dealt(config, rows):
    """The value heads of each key head in turn."""
    keys = config.linear_num_key_heads
    return rows.reshape(keys, config.linear_num_value_heads // keys, -1).swapaxes(0, 1).reshape(rows.shape)


def _linear_attention(config, name, rows):
    if "in_proj_qkv" in name or "conv1d" in name:
        first = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        return np.concatenate([rows[:first], _dealt(config, rows[first:])]).squeeze()
    if "norm" in name:
        return rows
    return _dealt(config, -np.exp(rows) if "A_log" in name else rows)


def _key(table, name):
    block = f"blk.{name.split('.')[2]}." if name.count(".") > 2 else ""
    if ".experts." in name:
        return f"{block}ffn_down_exps.{'bias' if name.endswith('bias') else 'weight'}"
    own = [block + key for ending, key in _ENDINGS.items() if name.endswith(ending)]
    return own[0] if own else table.get_name(name, try_suffixes=(".weight", ".bias"))


def tensors_of(model, architecture, kind):
    """Rounds the model's matrices to `kind`, which may be a function of the file's key. Gives (bytes, type) by key."""
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    table = gguf.get_tensor_name_map(known, model.config.num_hidden_layers)
    tensors = {key: (values, "F32") for key, values in _rope_tensors(model)}
    for name, parameter in _stored(model):
        key, weight = _key(table, name), parameter.data
        is_conv = isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D) and weight.ndim == 2
        weight = weight.mT if is_conv or (architecture == "gpt-oss" and weight.ndim == 3) else weight
        stays = weight.ndim == 1 or any(part in key for part in ("bias", "gate_inp", "position", "rel_b", "conv1d"))
        own = "F32" if stays else kind(key) if callable(kind) else kind
        if "ssm_out" in key:  # its columns move before it is quantised
            order = _dealt(model.config, np.arange(weight.shape[1]))
            moved = weight[:, order]
            tensors[key], weight[:, order] = (_round(moved, own), own), moved
            continue
        arranged = _arranged(model.config, architecture, name, key, _round(weight, own))
        tensors |= {key: (rows, own) for key, rows in arranged.items()}
    return tensors


def write(path, metadata, tensors, **options):
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            is_count = type(value) is int
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            )
    for key, (rows, kind) in tensors.items():
        writer.add_tensor(key, np.ascontiguousarray(rows), raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def contents(name, kind="Q8_0", **changes):
    """A model with the dequantised weights, and its file's metadata and tensors."""
    model, architecture = build(name, **changes), ARCHITECTURES[name][0]
    metadata = {"general.architecture": architecture} | metadata_of(model, architecture) | byte_vocabulary()
    return model, metadata, tensors_of(model, architecture, kind)
