"""Compares a layout with transformers' own model, block by block."""
