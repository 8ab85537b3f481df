"""Records a decoding step once and runs it again without its Python, on a CPU or as a CUDA graph."""
