"""Decoding: the caches that last between steps, and the steps that use them."""
