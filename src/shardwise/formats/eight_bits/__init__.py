"""FP8 and int8 codes with scales."""
