"""The formats on disk: model folders, checkpoints, and a folder or file for each quantised format."""
