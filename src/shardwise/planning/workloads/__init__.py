"""The kinds of job. Each lists the ways to run it, prices them, and offers smaller versions of itself."""
