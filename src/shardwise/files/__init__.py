"""The formats on disk: model folders, safetensors, torch's files and training checkpoints."""
