"""`make gpu-check`: the tests and the benchmarks that need a GPU, with no network, in one table."""
