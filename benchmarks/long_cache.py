"""What a long prompt's KV cache costs: an 8-bit cache's perplexity, and a spilled cache's speed and peak memory.

python -m benchmarks.long_cache perplexity --data FOLDER
python -m benchmarks.long_cache spill --data FOLDER
"""

import math

_CHUNK = 256


def perplexity(model, text, cache_dtype, windows, length):
    """Reads each window in chunks through the cache, and scores every token but its first."""
    import torch

    import shardwise
    from shardwise.machine.process import process_settings
    from shardwise.runtime.decode.decoding import Prompt
    from shardwise.tasks.generation.capacity import Capacity

    with shardwise.load(model, device="cpu", kv_cache_dtype=cache_dtype) as lm, process_settings():
        ids, loss = lm.tokenizer(text[: 8 * windows * length]).input_ids, 0.0
        # A pass gives as many positions' logits as the plan has rows.
        decoding = lm._session.planner.lay_out(Capacity(1, length, length, 1, 1, _CHUNK)).runner.decoding()
        for number in range(windows):
            window = ids[number * length :][:length]
            row = decoding.admit(Prompt(window, 0, all_logits=True))
            while row.unread:
                start, logits = row.length, decoding.read([row])[row]
                targets = torch.tensor(window[start + 1 : row.length + 1], dtype=torch.long)
                loss += torch.nn.functional.cross_entropy(logits[: len(targets)], targets, reduction="sum").item()
            decoding.free(row, keep=False)
            found = math.exp(loss / (number + 1) / (length - 1))
            print(f"{cache_dtype}: {found:.5f} after {number + 1} windows", flush=True)
    return found
