"""The KV cache: pools of counted slots, the rows and prefixes that hold them, and the recorded step that reads them."""
