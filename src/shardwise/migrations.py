"""All that is needed only to open what earlier releases stored.

Recipes are read before torch is imported, so this module imports neither it nor any package that does.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

Sources = Mapping[str, Any]
"""A `TensorSource` for each of a model's tensors."""


def run_weights_hash(sources: Sources) -> str:
    """The hash by which version 1 of run.json knew a model: every shape, and the first numbers of plain tensors."""
    tensors = [source for _, source in sorted(sources.items())]
    digest = hashlib.blake2b(repr([source.shape for source in tensors]).encode(), digest_size=16)
    for source in tensors:
        is_stacked = len(source.shape) == 3 and hasattr(source, "members")
        if source.length and not source.overhead and not is_stacked:
            digest.update(source.rows(0, 1).flatten()[:64].cpu().float().numpy().tobytes())
    return digest.hexdigest()


def job_weights_hash(sources: Sources) -> str:
    """The "weights" of version 1 of FILE.job.json: each tensor's name, shape and last stored row, in bfloat16."""
    digest = hashlib.sha256()
    for name, source in sorted(sources.items()):
        digest.update(f"{name}{source.shape}".encode())
        is_transposed = hasattr(source, "stored") and not hasattr(source, "members")
        source = source.stored if is_transposed else source
        if source.nbytes and source.has_numbers:
            source = source.expert(source.length - 1) if len(source.shape) == 3 else source
            rows = source.rows(source.length - 1 if len(source.shape) > 1 else 0, source.length)
            widened = rows.cpu().bfloat16().float().contiguous().numpy()  # numpy has no bfloat16
            digest.update((widened.view("<u4") >> 16).astype("<u2").tobytes())
    return digest.hexdigest()
