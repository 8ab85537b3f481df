"""The quantised formats that models are published in: what a config says of them, and how their tensors are read."""
