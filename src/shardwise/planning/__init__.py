"""Decides where each weight lives and how large each piece of work is. It allocates nothing."""
