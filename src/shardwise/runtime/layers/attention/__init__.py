"""Our attention function: over whole sequences, packed rows, or the shared cache in a decoding step."""
