"""Every option, declared once for the command line, recipes and Python. Nothing here imports torch."""
