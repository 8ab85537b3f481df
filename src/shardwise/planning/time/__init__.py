"""How long a plan will take."""
