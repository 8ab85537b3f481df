"""Greedy search, sampling and beam search, for any layout."""
