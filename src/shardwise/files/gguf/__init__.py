"""llama.cpp's GGUF files: finding the one that is meant, and reading its header."""
