"""The transformers model and tokenizer that a GGUF file describes."""
