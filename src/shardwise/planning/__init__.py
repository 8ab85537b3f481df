"""Decides where each weight lives and how large each limit of work is. It allocates nothing."""
