"""llama.cpp's GGUF files: their header, architectures, tokenizers and block types."""
