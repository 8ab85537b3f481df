"""Optional C kernels for the CPU, each behind one typed function that has a fallback in torch."""
