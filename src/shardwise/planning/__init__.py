"""Decides where each weight lives and how large each batch is. It allocates nothing."""
