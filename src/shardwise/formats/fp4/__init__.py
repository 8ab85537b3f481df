"""4-bit floats: MXFP4 and NVFP4."""
