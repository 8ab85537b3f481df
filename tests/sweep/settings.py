"""Where an architecture's default config is not one that runs, or hides a part that published models have."""

_DECODER = {"is_decoder": True}
_ENCODERS = (
    *("bert", "bert-generation", "big_bird", "camembert", "data2vec-text", "electra", "ernie", "megatron-bert"),
    *("reformer", "rembert", "roberta", "roberta-prelayernorm", "roc_bert", "roformer", "xlm-roberta"),
    *("xlm-roberta-xl", "xmod"),
)

BEFORE_SHRINKING = dict.fromkeys(_ENCODERS, _DECODER) | {
    "gemma4": {"vision_config": {}},
    "encoder-decoder": {
        "encoder": {"model_type": "bert"},
        "decoder": {"model_type": "bert", "is_decoder": True, "add_cross_attention": True},
        "decoder_start_token_id": 0,
        "pad_token_id": 0,
    },
}
"""The arguments of the config."""

AFTER_SHRINKING = {
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]]},
    # With few heads an indexer's scores tie at zero, and transformers' own choice then depends on the length.
    **{kind: {"index_n_heads": 32} for kind in ("deepseek_v32", "glm_moe_dsa", "hy_v4")},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "switch_transformers": {"router_jitter_noise": 0.0},
    "xlstm": {"qk_dim_factor": 1.0},
    "granite_docling_text": {"residual_multiplier": 1.5, "embedding_multiplier": 2.0},  # so that an adapter shows
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    "xmod": {"default_language": "en_XX"},
}
"""By the type of the config, which may be inside a wrapper's."""
