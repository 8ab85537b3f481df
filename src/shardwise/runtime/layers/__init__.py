"""What we put into transformers' modules: the linear layer, attention, the key-value cache and the loss."""
