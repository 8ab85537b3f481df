# The second of two stages, for a CPU with 8 GiB. Give the same trees with --data.
format_version: 2
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_length: 512
batch_size: 4
validation_split_percentage: 10
warmup_ratio: 0.05
save_steps: 50
output_dir: runs/oasst-dpo
learning_rate: 5e-5
objective: dpo
lora_init: runs/oasst-sft/adapter
