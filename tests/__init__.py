import gc

# Here, it reaches every process that runs the tests' code. Imports and tiny models are mostly Python's allocations.
gc.set_threshold(100_000, 20, 20)
