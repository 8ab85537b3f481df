"""Runs a transformers model: its anatomy, its linear layers, attention, the cache and the loss."""
