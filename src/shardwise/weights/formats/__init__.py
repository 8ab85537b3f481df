"""The quantised formats that models are published in, one in each file."""
