# Teaches Cerebras-GPT-590M to chat, on Open-Assistant's conversations. Needs the datasets extra.
format_version: 2
model: cerebras/Cerebras-GPT-590M
dataset_name: OpenAssistant/oasst1
output_dir: runs/cerebras-gpt-590m-oasst
chat_template: oasst
oasst_top_k: 2
max_length: 1024
validation_split_percentage: 2
batch_size: 32
num_train_epochs: 3
learning_rate: 5e-5
lr_scheduler_type: cosine
warmup_steps: 50
adam_beta2: 0.95
weight_decay: 0.01
eval_steps: 200
save_steps: 200
load_best_model_at_end: true
# For one machine with 1 x 16 GiB, or more.
