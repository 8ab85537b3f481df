"""Lazy tensors: weights that are read, derived or dequantised a tile of rows at a time."""
