"""Each protocol reads a body into a `Call`, and writes the reply in its own form. None of this needs FastAPI."""
