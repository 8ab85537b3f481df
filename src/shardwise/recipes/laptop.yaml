# A LoRA adapter for a small chat model, for a CPU with 8 GiB. Give chats, pairs or text with --data.
format_version: 2
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/laptop
max_length: 512
batch_size: 4
num_train_epochs: 1
learning_rate: 3e-4
lora_rank: 16
save_steps: 50
