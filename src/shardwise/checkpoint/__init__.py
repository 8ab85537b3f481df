"""Reads tensors lazily from the files that they came in, and writes new files tile by tile."""
