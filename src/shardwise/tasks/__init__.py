"""The tasks: generation, evaluation and training. None of them knows how the model is laid out."""
