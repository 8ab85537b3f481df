# Continues the pretraining of gpt-neox-20b on your own text. Give it with --data.
format_version: 2
model: EleutherAI/gpt-neox-20b
output_dir: runs/gpt-neox-20b-text
max_length: 2048
validation_split_percentage: 1
batch_size: 32
num_train_epochs: 1
learning_rate: 6e-6
lr_scheduler_type: cosine
warmup_steps: 50
adam_beta2: 0.95
weight_decay: 0.01
eval_steps: 100
save_steps: 100
save_dtype: float16
# For one machine with 8 x 80 GiB. Another number of processes gives the same result.
processes: 8
strategy: fsdp
