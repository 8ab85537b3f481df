"""Carries out a plan: puts weights where it says, and knows nothing of the task."""
