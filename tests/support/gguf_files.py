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
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_shared_experts": 2}
_ROUTED |= {"routed_scaling_factor": 1.5, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
_LATENT = _GROUPED | _ROUTED | {"num_key_value_heads": 4, "q_lora_rank": 96, "kv_lora_rank": 64}
_LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 16}
_LLAMA4 = _EXPERTS | {"intermediate_size": 32, "intermediate_size_mlp": 96, "head_dim": 16, "num_experts_per_tok": 1}
_MAMBA = _GRANITE | {"layer_types": ["mamba", "attention"], "mamba_n_heads": 2, "mamba_d_state": 8, "mamba_d_conv": 3}
_MAMBA |= {"shared_intermediate_size": 32, "mamba_chunk_size": 8}
_NEMOTRON = _GROUPED | {"head_dim": 8, "mamba_num_heads": 12, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2}
_NEMOTRON |= {"num_hidden_layers": 3, "layer_norm_epsilon": 1e-3, "conv_kernel": 3, "chunk_size": 8}
_LFM2 = _GROUPED | {"layer_types": ["conv", "full_attention"], "norm_eps": 1e-3, "conv_L_cache": 4}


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
    "deepseek-v2": (
        "deepseek2",
        "deepseek_v2",
        _LATENT | _rope(**_YARN, mscale=0.707, mscale_all_dim=0.707) | {"topk_method": "group_limited_greedy"},
    ),
    "deepseek-v2-lite": ("deepseek2", "deepseek_v2", _LATENT | {"q_lora_rank": None, "n_group": 1, "topk_group": 1}),
    "deepseek-v3": ("deepseek2", "deepseek_v3", _LATENT | _rope(**_YARN, mscale=1.0, mscale_all_dim=1.0)),
    "glm-flash": (
        "deepseek2",
        "glm4_moe_lite",
        _LATENT | _rope() | {"num_attention_heads": 6, "num_key_value_heads": 6},
    ),
    "glm4moe": (
        "glm4moe",
        "glm4_moe",
        _GROUPED | _ROUTED | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    ),
    "qwen3next": ("qwen3next", "qwen3_next", _GROUPED | _HYBRID | _SHARED_EXPERT | _rope()),
    "llama4": (
        "llama4",
        "llama4_text",
        _LLAMA4
        | _rope(5e5, **_LLAMA3 | {"high_freq_factor": 1.0})
        | {"num_hidden_layers": 4, "interleave_moe_layer_step": 2, "max_position_embeddings": 16384},
    ),
    "minimax-m2": ("minimax-m2", "minimax_m2", _EXPERTS | _rope(partial_rotary_factor=0.5) | {"head_dim": 16}),
    "granitehybrid": ("granitehybrid", "granitemoehybrid", _EXPERTS | _MAMBA),
    "granitehybrid-dense": (
        "granitehybrid",
        "granitemoehybrid",
        _GROUPED | _MAMBA | {"num_local_experts": 0, "num_experts_per_tok": 0},
    ),
    "nemotron_h": ("nemotron_h", "nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M*-"}),
    "nemotron_h_moe": (
        "nemotron_h_moe",
        "nemotron_h",
        _NEMOTRON
        | _ROUTED
        | {"hybrid_override_pattern": "ME*", "moe_shared_expert_intermediate_size": 64, "moe_latent_size": 32},
    ),
    "lfm2": ("lfm2", "lfm2", _LFM2 | _rope() | {"block_multiple_of": 32}),
    "lfm2moe": (
        "lfm2moe",
        "lfm2_moe",
        _LFM2
        | _rope()
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_dense_layers": 1},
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
    "attention.layer_norm_rms_epsilon": "norm_eps rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.relative_buckets_count": "relative_attention_num_buckets",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size shared_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "leading_dense_block_count": "first_k_dense_replace num_dense_layers",
    "interleave_moe_layer_step": "interleave_moe_layer_step",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "shortconv.l_cache": "conv_L_cache",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "ssm.conv_kernel": "linear_conv_kernel_dim mamba_d_conv",
    "ssm.state_size": "linear_key_head_dim mamba_d_state",
    "ssm.group_count": "linear_num_key_heads mamba_n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_n_heads",
    "expert_feed_forward_length": "moe_intermediate_size",
    **{key: key for key in ("attn_logit_softcapping", "final_logit_softcapping", "use_parallel_residual")},
}
_ENDINGS = {
    "sinks": "attn_sinks.weight",
    "moe.router.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
    "dt_bias": "ssm_dt.bias",
    "correction_bias": "exp_probs_b.bias",
    "expert_bias": "exp_probs_b.bias",
    "input_linear.weight": "ffn_down_shexp.weight",
    "layer_scalar": "layer_output_scale.weight",
}


def _stored(model):
    buffers = (each for each in model.named_buffers() if each[0].endswith(("layer_scalar", "_bias")))
    return [*model.named_parameters(), *buffers]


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
    kinds = getattr(config, "layer_types", None) or []
    attending = (
        [getattr(config, "num_key_value_heads", 0) * (each in ("attention", "full_attention")) for each in kinds]
        if architecture != "gemma4"
        else []
    )
    if architecture == "deepseek2":
        return {
            "attention.head_count_kv": 1,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.value_length_mla": config.v_head_dim,
            "rope.dimension_count": config.qk_rope_head_dim,
            "rope.scaling.yarn_log_multiplier": 0.1 * config.rope_parameters.get("mscale_all_dim", 0) or None,
            "expert_weights_norm": config.norm_topk_prob,
        }
    if architecture == "glm4moe":
        return {"rope.dimension_count": config.head_dim // 2, "expert_weights_norm": True, "expert_gating_func": 2}
    if architecture == "llama4":
        return {
            "feed_forward_length": config.intermediate_size_mlp,
            "expert_feed_forward_length": config.intermediate_size,
        }
    if architecture.startswith("lfm2"):
        width = model.model.layers[0].feed_forward.w1.out_features
        return {"attention.head_count_kv": attending, "feed_forward_length": width, "expert_weights_scale": None}
    if architecture == "granitehybrid":
        return {"attention.head_count_kv": attending, "ssm.inner_size": 128, "rope.scaling.finetuned": False}
    if architecture.startswith("nemotron_h"):
        widths = {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
        found = {"attention.head_count_kv": attending, "feed_forward_length": [widths.get(each, 0) for each in kinds]}
        found |= {"ssm.conv_kernel": 3, "ssm.state_size": 8, "ssm.group_count": 2, "ssm.time_step_rank": 12}
        found |= {"ssm.inner_size": 192, "leading_dense_block_count": None}
        if "moe" not in kinds:
            return found | {key: None for key in _KEYS if key.startswith("expert")}
        return found | {"expert_shared_feed_forward_length": 64, "moe_latent_size": 32, "expert_weights_norm": True}
    if architecture.startswith(("qwen35", "qwen3next")):
        sections = config.rope_parameters.get("mrope_section")
        return {
            "attention.recurrent_layers": [each == "linear_attention" for each in config.layer_types],
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            "rope.dimension_count": config.head_dim // 4,
            "rope.dimension_sections": sections and [*sections, 0],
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
    found["expert_count"] = found["expert_count"] or getattr(first, "n_routed_experts", None)
    found |= _by_block(model, architecture) | {
        "gpt2": {"feed_forward_length": 4 * config.hidden_size},
        "gpt-oss": {"expert_feed_forward_length": found["feed_forward_length"]},
        "t5": {"context_length": 512, "attention.layer_norm_rms_epsilon": 1e-6},
    }.get(architecture, {})
    return {f"{architecture}.{key}": value for key, value in found.items() if value is not None}


def byte_vocabulary(size=models.VOCABULARY):
    """`models.byte_tokenizer`, with the converter's padding."""
    tokens = models.byte_tokenizer().convert_ids_to_tokens(range(258))
    spare = range(258, size)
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
    if "in_proj_qkvz" in name:
        keys, values = (
            config.linear_key_head_dim,
            len(rows) // config.linear_num_key_heads // 2 - config.linear_key_head_dim,
        )
        parts = np.split(
            rows.reshape(config.linear_num_key_heads, -1, rows.shape[1]), np.cumsum([keys, keys, values]), 1
        )
        *first, gates = (part.reshape(-1, rows.shape[1]) for part in parts)
        return {key.replace("ssm_in", "attn_qkv"): np.concatenate(first), key.replace("ssm_in", "attn_gate"): gates}
    if ".linear_attn." in name and architecture != "qwen3next":
        return {key: _linear_attention(config, name, rows)}
    if "A_log" in name or "conv1d" in name or "shortconv.conv" in key:
        return {key: -np.exp(rows) if "A_log" in name else rows.squeeze()}
    if "ssm_norm" in key:
        return {key: rows.reshape(getattr(config, "n_groups", 1), -1).squeeze()}
    if "shared_mlp" in name and not config.num_local_experts:
        key = key.replace("_shexp", "")
    if "input_linear" in name:
        return {key.replace("down", part): half for part, half in zip(("gate", "up"), np.split(rows, 2), strict=True)}
    if name.endswith("experts.up_proj"):
        return {key.replace("down", "up"): rows}
    if "gate_up_proj" in name and architecture == "gemma4":
        return {key.replace("down", "gate_up"): rows}
    if "gate_up_proj" in name and ".experts." in name:
        halves = (rows[:, ::2], rows[:, 1::2]) if architecture == "gpt-oss" else np.split(rows, 2, 1)
        return {key.replace("down", part): half for part, half in zip(("gate", "up"), halves, strict=True)}
    is_paired = (
        architecture.startswith(("llama", "mistral", "smollm", "granite", "nemotron")) and architecture != "llama4"
    )
    if is_paired and key.split(".")[-2] in ("attn_q", "attn_k"):
        heads = config.num_attention_heads if "attn_q" in key else config.num_key_value_heads
        return {key: rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)}
    if architecture == "gptneox" and "attn_qkv" in key:
        return {key: rows.reshape(4, 3, -1, *rows.shape[1:]).swapaxes(0, 1).reshape(rows.shape)}
    is_shifted = (
        architecture.startswith(("gemma", "qwen35", "qwen3next")) and architecture != "gemma4" and "norm" in key
    )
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
    keys = (table.get_name(each, (".weight", ".bias")) for each in (name, name.replace("model", "backbone")))
    return next(filter(None, (*own, *keys)))


def tensors_of(model, architecture, kind):
    """Rounds the model's matrices to `kind`, which may be a function of the file's key. Gives (bytes, type) by key."""
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    table = gguf.get_tensor_name_map(known, model.config.num_hidden_layers)
    tensors = {key: (values, "F32") for key, values in _rope_tensors(model)}
    for name, parameter in _stored(model):
        key, weight = _key(table, name), parameter.data
        is_conv = isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D) and weight.ndim == 2
        weight = weight.mT if is_conv or (architecture in ("gpt-oss", "llama4") and weight.ndim == 3) else weight
        stays = weight.ndim == 1 or any(part in key for part in ("bias", "gate_inp", "position", "rel_b", "conv"))
        own = "F32" if stays else kind(key) if callable(kind) else kind
        if "attn_kv_b" in key:  # the keys are transposed before they are quantised
            heads, size = (
                weight.view(model.config.num_attention_heads, -1, weight.shape[1]),
                model.config.qk_nope_head_dim,
            )
            tensors[key.replace("kv_b", "k_b")] = _round(heads[:, :size].mT, own), own
            tensors[key.replace("kv_b", "v_b")] = _round(heads[:, size:], own), own
            continue
        if "ssm_out" in key and architecture.startswith("qwen35"):  # its columns move before it is quantised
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
