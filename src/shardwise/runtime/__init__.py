"""Runs a model that has been laid out: scoring passes and decoding steps."""
