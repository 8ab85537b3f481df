"""Prints the table of forecasts for large models in docs/memory.md. It needs no weights and no accelerator."""

import tempfile
from pathlib import Path

import transformers

import shardwise
from shardwise.sizes import format_duration

_CEREBRAS = {"n_positions": 2048, "activation_function": "gelu", "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
_CEREBRAS_SIZES = {  # width, blocks and heads
    "111M": (768, 10, 12),
    "256M": (1088, 14, 17),
    "590M": (1536, 18, 12),
    "1.3B": (2048, 24, 16),
    "2.7B": (2560, 32, 32),
    "6.7B": (4096, 32, 32),
    "13B": (5120, 40, 40),
}
# Configs of the published sizes, by hub name. transformers' defaults for GPT-J and GPT-NeoX are the 6B and 20B models.
PUBLISHED = {
    "EleutherAI/gpt-j-6b": transformers.GPTJConfig(dtype="float16"),
    "EleutherAI/gpt-neox-20b": transformers.GPTNeoXConfig(dtype="float16"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.LlamaConfig(
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=49152,
        tie_word_embeddings=True,
        dtype="bfloat16",
    ),
} | {
    f"cerebras/Cerebras-GPT-{size}": transformers.GPT2Config(n_embd=width, n_layer=blocks, n_head=heads, **_CEREBRAS)
    for size, (width, blocks, heads) in _CEREBRAS_SIZES.items()
}
LLAMA_8B = transformers.LlamaConfig(
    intermediate_size=14336, num_key_value_heads=8, vocab_size=128256, max_position_embeddings=131072, dtype="bfloat16"
)
MODELS = {
    "GPT-J-6B": PUBLISHED["EleutherAI/gpt-j-6b"],
    "Cerebras-GPT-6.7B": PUBLISHED["cerebras/Cerebras-GPT-6.7B"],
    "Cerebras-GPT-13B": PUBLISHED["cerebras/Cerebras-GPT-13B"],
    "GPT-NeoX-20B": PUBLISHED["EleutherAI/gpt-neox-20b"],
    "T5-11B": transformers.T5Config(
        d_model=1024, d_kv=128, d_ff=65536, num_layers=24, num_heads=128, decoder_start_token_id=0
    ),
}
MACHINES = {"1xRTX4090": "64GiB", "4xRTX4090": "256GiB", "8xA100-40GB": "512GiB", "8xH100": "1024GiB"}
JOBS = {"generate": {"task": "generate"}, "LoRA": {"task": "train", "lora_rank": 16}, "full": {"task": "train"}}


def cell(folder, hardware, **job):
    try:
        plan = shardwise.plan(folder, hardware=hardware, max_memory={"cpu": MACHINES[hardware]}, **job)
    except shardwise.ShardwiseError:
        return "no"
    fullest = max(peak for device, peak in plan.peak_bytes.items() if device != "cpu")
    kind = plan.kind.replace(" with", ",").replace(" and", ",").replace("gradient checkpointing", "recompute")
    kind = kind.replace(" to cpu", "").replace(" to disk", "")
    return f"{kind}, {fullest / 2**30:.0f}, {format_duration(plan.seconds)}"


def main():
    print("| Model | Job |", " | ".join(MACHINES), "|\n|---|---|" + "---|" * len(MACHINES))
    for name, config in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            config.save_pretrained(scratch)
            length = 512 if config.is_encoder_decoder else 2048
            for label, job in JOBS.items():
                cells = [cell(Path(scratch), hardware, max_length=length, **job) for hardware in MACHINES]
                print("|", " | ".join([name, label, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
