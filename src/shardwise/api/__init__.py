"""Puts a plan, a layout and a task together."""
