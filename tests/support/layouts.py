"""Device maps for each layout, for any model."""

import torch

from tests.support.models import reference
from tests.support.remembering import remembered

HOST_LAYOUTS = ["resident", "disk", "half-on-disk"]
DEVICE_LAYOUTS = ["split", "from-host", "mixed"]


def block_names(model):
    lists = [name for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)]
    stacks = [name for name in lists if not any(name.startswith(f"{other}.") for other in lists)]
    return [f"{stack}.{index}" for stack in stacks for index in range(len(model.get_submodule(stack)))]


@remembered
def blocks_in(folder):
    return block_names(reference(folder))


def options_for(layout, folder, first=None, second=None):
    """What to pass to `load` or `train`. The last three layouts need one or two accelerators."""
    around, cycle = {
        "resident": ("cpu", ["cpu"]),
        "disk": ("disk", ["disk"]),
        "half-on-disk": ("cpu", ["disk", "cpu"]),
        "split": (first, [first, second, second]),
        "from-host": ("cpu", ["cpu"]),
        "mixed": ("disk", [second, "disk", first, "cpu"]),
    }[layout]
    device_map = {"": around} | {name: cycle[at % len(cycle)] for at, name in enumerate(blocks_in(folder))}
    device = {"split": None, "mixed": None, "from-host": first}.get(layout, "cpu")
    return {"device_map": device_map, "device": device, "dtype": "float32"}
