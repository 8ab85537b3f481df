"""Starts the processes of a job, and joins them into a group."""
