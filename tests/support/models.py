"""Tiny random checkpoints, in which every tensor, position and mask matters."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = 1
VOCABULARY = 270  # 258 tokens and some spare rows

_COMMON = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "max_position_embeddings": 96}
_GROUPED = _COMMON | {"intermediate_size": 48, "num_key_value_heads": 2}
_T5 = {"d_model": 32, "num_layers": 3, "num_heads": 4, "d_kv": 12, "d_ff": 48, "decoder_start_token_id": 0}
_BART = _COMMON | {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}

FAMILIES = {
    "gpt2": ("gpt2", _COMMON),
    "cerebras-gpt": ("gpt2", _COMMON | {"activation_function": "gelu", "n_inner": 48}),
    "gptj": ("gptj", _COMMON | {"rotary_dim": 4}),
    "neox": ("gpt_neox", _COMMON | {"intermediate_size": 48}),
    "opt": ("opt", _COMMON | {"ffn_dim": 48, "word_embed_proj_dim": 16}),
    "llama": ("llama", _GROUPED),
    "t5": ("t5", _T5),
    "flan-t5": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
}
OTHERS = {
    "gpt2-unscaled": ("gpt2", _COMMON | {"scale_attn_weights": False}),
    "gpt2-scaled-by-depth": ("gpt2", _COMMON | {"scale_attn_by_inverse_layer_idx": True}),
    "mistral-window": ("mistral", _GROUPED | {"sliding_window": 5}),
    "gemma2-soft-caps": (
        "gemma2",
        _GROUPED | {"head_dim": 8, "sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 4.0},
    ),
    "llama-dynamic-rope": (
        "llama",
        _GROUPED
        | {
            "max_position_embeddings": 16,
            "rope_parameters": {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0},
        },
    ),
    "cohere-logit-scale": ("cohere", _GROUPED | {"logit_scale": 0.5}),
    "mixtral": ("mixtral", _GROUPED | {"num_local_experts": 4}),
    "bloom": ("bloom", {"hidden_size": 32, "n_layer": 3, "n_head": 4}),
    "falcon-alibi": ("falcon", _COMMON | {"alibi": True}),
    "gpt-neo": ("gpt_neo", _COMMON | {"attention_types": [[["global", "local"], 2]], "window_size": 5}),
    "marian": ("marian", _BART | {"decoder_start_token_id": 0, "decoder_vocab_size": VOCABULARY}),
    "mamba": ("mamba", {"hidden_size": 32, "num_hidden_layers": 3, "state_size": 4}),
    "bart": ("bart", _BART),
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LATENT = _GROUPED | _EXPERTS | {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_LATENT |= {"kv_lora_rank": 12, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
_DELTA_NET = _GROUPED | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"] * 2}
_DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA_NET |= {"rms_norm_eps": 1e-2}  # or the gated norm magnifies the rounding of outputs that are nearly zero
_MAMBA_2 = _GROUPED | {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
# Attention with sinks, latents, another block's keys or a temperature, and logits that are capped or scaled.
VARIANTS = {
    "gemma4": (
        "gemma4_text",
        _GROUPED
        | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 4.0}
        | {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
        | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
    ),
    "granite": ("granite", _GROUPED | {"logits_scaling": 0.6, "attention_multiplier": 0.2}),
    "llama4": (
        "llama4_text",
        _GROUPED
        | {"head_dim": 8, "intermediate_size_mlp": 48, "moe_layers": [], "no_rope_layers": [1, 0, 1, 0]}
        | {"attention_chunk_size": 6, "floor_scale": 30, "attn_scale": 2.0},
    ),
    "gpt-oss": (
        "gpt_oss",
        _GROUPED | {"head_dim": 8, "sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "deepseek-v2": ("deepseek_v2", _LATENT | {"q_lora_rank": None, "first_k_dense_replace": 4}),
    "deepseek-v3": ("deepseek_v3", _LATENT | {"q_lora_rank": 10}),
}
HYBRIDS = {
    "qwen3.5": ("qwen3_5_text", _DELTA_NET),
    "qwen3-next": ("qwen3_next", _DELTA_NET | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}),
    "nemotron-h": (
        "nemotron_h",
        {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 48}
        | {"hybrid_override_pattern": "M-*M", "mamba_num_heads": 4, "mamba_head_dim": 16}
        | {"ssm_state_size": 8, "n_groups": 2, "chunk_size": 8},
    ),
    "jamba": (
        "jamba",
        _GROUPED | {"num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4},
    ),
    "lfm2": ("lfm2", _GROUPED | {"full_attn_idxs": [1, 3], "block_multiple_of": 8}),
    "falcon-h1": ("falcon_h1", _MAMBA_2 | {"mamba_d_ssm": 32, "num_hidden_layers": 3, "lm_head_multiplier": 0.7}),
    "granite-hybrid": (
        "granitemoehybrid",
        _MAMBA_2
        | {"layer_types": ["mamba", "attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 16}
        | {"logits_scaling": 0.6},
    ),
    "mamba2": (
        "mamba2",
        {"hidden_size": 32, "num_hidden_layers": 3, "num_heads": 4, "head_dim": 16}
        | {"state_size": 8, "n_groups": 2, "chunk_size": 8},
    ),
}


def byte_tokenizer():
    alphabet = ["<pad>", "<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", pad_token="<pad>")


def auto_class(config):
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def two_blocks(name):
    """The changes that give a model two blocks a stack. A model whose blocks differ keeps them all."""
    if name not in FAMILIES and name not in ("mixtral", "mamba"):
        return {}
    return {"num_layers" if "t5" in name else "num_hidden_layers": 2}


def build(name, **changes):
    kind, settings = (FAMILIES | OTHERS | VARIANTS | HYBRIDS)[name]
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": END, "eos_token_id": END, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **tokens | settings | changes)
    model = auto_class(config).from_config(config).eval()
    if name == "flan-t5":
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(0.2 * noise + (parameter.ndim == 1 and key.endswith("weight")))
            if kind == "t5" and key.endswith(".q.weight"):
                parameter *= config.d_kv**-0.5  # T5 has this scale in its weights, and not in its attention
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    byte_tokenizer().save_pretrained(folder)
    return folder


def reference(folder, dtype=torch.float32):
    """Plain transformers on one device."""
    auto = auto_class(transformers.AutoConfig.from_pretrained(folder))
    return auto.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
