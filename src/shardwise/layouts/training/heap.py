"""Keeps the holes in malloc's heap from taking a training run on the host above its forecast."""

from typing import Any

import psutil

from shardwise.machine.allocator import release_memory
from shardwise.machine.devices import HOST
from shardwise.machine.group import Group
from shardwise.planning.plan import Plan
from shardwise.runtime.root import Root


def trim_heap_between_blocks(root: Root, plan: Plan, group: Group) -> None:
    """In forward and in backward, give the holes back whenever the process nears its forecast.

    Saved activations pin the freed temporaries between them, and how much of that malloc reuses varies by model.
    """
    uses, process = plan.memory_by_use[HOST], psutil.Process()
    between_checks = uses.get("logits", 0) + uses.get("allocator", 0) // 2
    ceiling = (plan.peak_bytes[HOST] - group.launcher_bytes - between_checks) // group.local_size

    def trim(*_: Any) -> None:
        if process.memory_info().rss > ceiling:
            release_memory()

    def after_block(_block: Any, _inputs: Any, output: Any) -> None:
        trim()
        hidden = output[0] if isinstance(output, tuple | list) else output
        if getattr(hidden, "requires_grad", False):
            hidden.register_hook(trim)

    for block in {root.model.get_submodule(name) for unit in root.structure.blocks for name in unit.modules}:
        block.register_forward_hook(after_block)
