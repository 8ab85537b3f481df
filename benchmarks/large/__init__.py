"""Models at their true size, beside llama.cpp. `make bench-large` runs them."""
