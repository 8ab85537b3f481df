# Teaches Cerebras-GPT-6.7B to chat, on Open-Assistant's conversations. Needs the datasets extra.
# At this size the model memorises the replies within a few passes, so the rate is low, the batch large
# and the best step is kept. The second-moment decay is that of pretraining, which damps loss spikes.
format_version: 2
model: cerebras/Cerebras-GPT-6.7B
dataset_name: OpenAssistant/oasst1
output_dir: runs/cerebras-gpt-6.7b-oasst
chat_template: oasst
oasst_top_k: 2
max_length: 2048
validation_split_percentage: 2
batch_size: 128
num_train_epochs: 2
learning_rate: 1e-5
lr_scheduler_type: cosine
warmup_steps: 40
adam_beta2: 0.95
weight_decay: 0.1
eval_steps: 50
save_steps: 50
load_best_model_at_end: true
save_dtype: float16
# For one machine with 8 x 40 GiB. Another number of processes gives the same result.
processes: 8
strategy: fsdp
