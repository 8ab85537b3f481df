"""Plants one fault at a time in a copy of the source, and checks that a test notices: `make planted-faults`."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FORECAST = "planning/test_forecasts.py -k each_item"
MATRIX = "test_matrix.py -k llama-resident"
PREFETCH = "layouts/test_prefetch.py -k in_order"
# By name: the file, its text, what replaces that, and the tests that must fail.
FAULTS = {
    "cache halved": ("planning/facts.py", "else self.dtype.itemsize", "else 2", FORECAST),
    "fallback's cache halved": ("planning/workloads/generating.py", "* self.facts.dtype.itemsize", "* 2", FORECAST),
    "weights understated": ("planning/costs.py", "        return total\n", "        return total * 3 // 4\n", FORECAST),
    "temporaries halved": (
        "planning/costs.py",
        "* self.footprint.passing +",
        "* self.footprint.passing // 2 +",
        FORECAST,
    ),
    "logits halved": ("planning/costs.py", "* row * 5) // 4", "* row * 5) // 8", FORECAST),
    "activations halved": (
        "planning/workloads/training_costs.py",
        "get(unit.stack, 0) +",
        "get(unit.stack, 0) // 2 +",
        FORECAST,
    ),
    "one moment": ("planning/workloads/training_costs.py", "len(MOMENTS[optimizer]) *", "1 *", FORECAST),
    "bias gradient of the last chunk": (
        "runtime/layers/loss.py",
        "to_bias += grad",
        "to_bias = grad",
        "runtime/layers/test_loss.py",
    ),
    "hidden states of the first chunk": (
        "runtime/layers/loss.py",
        "(to_weight, grad, hidden[chunk]",
        "(to_weight, grad, hidden[: len(grad)]",
        "runtime/layers/test_loss.py",
    ),
    "LoRA's alpha ignored": (
        "model/lora/adding.py",
        "lora_alpha=options.lora_alpha",
        "lora_alpha=8",
        "test_matrix.py -k llama-dynamic-rope-disk-training",
    ),
    "live slot reused": (
        "runtime/layers/slot_pool.py",
        "freed = slots[self._counts[slots] == 0]",
        "freed = slots[self._counts[slots] <= 1]",
        "runtime/test_paged_cache.py",
    ),
    "keys stored as values": (
        "runtime/layers/kv_cache.py",
        "key_states[:, :, 0], value_states[:, :, 0]",
        "key_states[:, :, 0], key_states[:, :, 0]",
        "runtime/test_fast_paths.py",
    ),
    "cache kept alive": (
        "runtime/layers/slot_pool.py",
        "        self.capacity = self.free = capacity\n",
        "        self.capacity = self.free = capacity\n        self.cycle = self\n",
        "kernels/replay/test_cpu_graph.py -k dropped_cache",
    ),
    "gradient not cleared": (
        "runtime/trainer.py",
        "torch._foreach_zero_(list(gradients.values()))",
        "pass",
        MATRIX,
    ),
    "DDP's mean": (
        "runtime/trainer.py",
        "scale * self._group.size",
        "scale",
        "layouts/training/test_distributed.py -k two-ddp",
    ),
    "one rank's norm": (
        "layouts/training/fsdp.py",
        "math.hypot(*",
        "max(*",
        "layouts/training/test_distributed.py -k two-fsdp",
    ),
    "no wait for the copy": ("layouts/prefetch.py", ".wait_event(self.filled)", "", PREFETCH),
    "no wait for the reader": (
        "layouts/prefetch.py",
        "self.inbound.wait_event(buffer.released)",
        "pass",
        PREFETCH,
    ),
    "no wait on the host": ("layouts/prefetch.py", "buffer.filled.synchronize()", "pass", PREFETCH),
    "graph never run": (
        "kernels/replay/cuda_graph.py",
        "steps[-1]()",
        "pass",
        "kernels/replay/test_simulated_graphs.py",
    ),
}
# A missing wait already fails the fast paths' own check, with which a simulated device starts.
_FAILED_CHECK = re.compile(r"^E +(assert |.*(AssertionError|MissingWait|NaN))|it raised MissingWait", re.MULTILINE)


def planted(name):
    """The text of the file, with the fault in it."""
    file, old, new, _ = FAULTS[name]
    text = (ROOT / "src/shardwise" / file).read_text()
    assert text.count(old) == 1, f"{file} no longer has one place for the fault '{name}'"
    return text.replace(old, new)


def is_noticed(name):
    file, *_, tests = FAULTS[name]
    with tempfile.TemporaryDirectory() as scratch:
        (shutil.copytree(ROOT / "src/shardwise", Path(scratch, "shardwise")) / file).write_text(planted(name))
        command = [sys.executable, "-m", "pytest", "-x", *f"tests/{tests}".split()]
        done = subprocess.run(
            command, cwd=ROOT, env=os.environ | {"PYTHONPATH": scratch}, capture_output=True, text=True
        )
    return done.returncode == 1 and bool(_FAILED_CHECK.search(done.stdout))


if __name__ == "__main__":
    missed = 0
    for fault in sys.argv[1:] or FAULTS:
        missed += not (noticed := is_noticed(fault))
        print("noticed" if noticed else "MISSED ", fault, flush=True)
    sys.exit(bool(missed))
