"""Likelihoods and perplexity, for any layout."""
