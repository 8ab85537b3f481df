"""Prints the table of forecasts for large models in docs/memory.md. It needs no weights and no accelerator."""

import tempfile
from pathlib import Path

import transformers

import shardwise

_CEREBRAS = {"n_positions": 2048, "activation_function": "gelu", "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
# The published sizes. transformers' defaults for GPT-J and GPT-NeoX are the 6B and 20B models.
MODELS = {
    "GPT-J-6B": transformers.GPTJConfig(dtype="float16"),
    "Cerebras-GPT-6.7B": transformers.GPT2Config(n_embd=4096, n_layer=32, n_head=32, **_CEREBRAS),
    "Cerebras-GPT-13B": transformers.GPT2Config(n_embd=5120, n_layer=40, n_head=40, **_CEREBRAS),
    "GPT-NeoX-20B": transformers.GPTNeoXConfig(dtype="float16"),
    "T5-11B": transformers.T5Config(
        d_model=1024, d_kv=128, d_ff=65536, num_layers=24, num_heads=128, decoder_start_token_id=0
    ),
}
MACHINES = {"1x24GiB": "64GiB", "4x24GiB": "256GiB", "8x40GiB": "512GiB", "8x80GiB": "1024GiB"}
JOBS = {"generate": {"task": "generate"}, "LoRA": {"task": "train", "lora_rank": 16}, "full": {"task": "train"}}


def cell(folder, hardware, **job):
    try:
        plan = shardwise.plan(folder, hardware=hardware, max_memory={"cpu": MACHINES[hardware]}, **job)
    except shardwise.ShardwiseError:
        return "no"
    fullest = max(peak for device, peak in plan.peak_bytes.items() if device != "cpu")
    kind = plan.kind.replace(" with", ",").replace(" and", ",").replace("gradient checkpointing", "recompute")
    return f"{kind}, {fullest / 2**30:.0f}"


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
