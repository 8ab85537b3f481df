"""LoRA: choosing its targets, adding it to a model, and reading and merging adapters."""
