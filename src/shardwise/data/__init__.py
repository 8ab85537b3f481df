"""Turns users' files into examples and batches."""
