"""The layout for training beyond memory: state that is written, as well as read, on the host or on disk."""
