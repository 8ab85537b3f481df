"""LoRA on bare parameters, such as stacked experts, which PEFT calls `target_parameters`."""
