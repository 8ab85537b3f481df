"""The quantised formats that products take without a dequantised copy, one in each file."""
