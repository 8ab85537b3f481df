# The first of two stages, for a CPU with 8 GiB. Give Open-Assistant's trees with --data.
format_version: 2
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_length: 512
batch_size: 4
validation_split_percentage: 10
warmup_ratio: 0.05
save_steps: 50
output_dir: runs/oasst-sft
learning_rate: 3e-4
lora_rank: 16
