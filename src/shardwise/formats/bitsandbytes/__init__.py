"""bitsandbytes' 4-bit and 8-bit formats, which are also those that we quantise to."""
