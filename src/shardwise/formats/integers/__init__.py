"""Grouped integers: GPTQ and AWQ."""
