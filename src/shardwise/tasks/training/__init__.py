"""The training loop and what it records, for any layout."""
