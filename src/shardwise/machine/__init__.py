"""This machine: its devices, what they can do, its memory, and the settings of the whole process."""
