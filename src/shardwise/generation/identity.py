"""What decides a job's completions, so that a file of them is resumed only by the same job."""

import hashlib
import json
from typing import Any

import torch

from shardwise.generation.requests import Requests
from shardwise.generation.settings import Settings
from shardwise.model.spec import ModelSpec
from shardwise.weights.sources import Transposed

_WITHOUT_EFFECT = ("transformers_version", "_from_model_config", "_commit_hash", "use_cache", "cache_implementation")


def job_identity(spec: ModelSpec, dtype: torch.dtype, settings: Settings, requests: Requests) -> dict[str, Any]:
    """The layout, the batch size, the processes and any draft are left out, as they change only the rounding."""
    config = {key: value for key, value in settings.config.to_dict().items() if key not in _WITHOUT_EFFECT}
    schema = settings.schema and hashlib.sha256(json.dumps(settings.schema.source, default=str).encode()).hexdigest()
    seed = settings.seed if settings.config.do_sample else None
    found = {"weights": _fingerprint(spec), "dtype": str(dtype).removeprefix("torch."), **config}
    found |= {"stop": list(settings.stop), "seed": seed, "logprobs": settings.options.logprobs, "json_schema": schema}
    return {key: value for key, value in found.items() if value is not None} | {"prompts": requests.digest.hexdigest()}


def _fingerprint(spec: ModelSpec) -> str:
    """Of the last row of each tensor, as it is after any adapter and quantisation. It is far quicker than all rows."""
    digest = hashlib.sha256()
    for name, source in sorted(spec.sources.items()):
        digest.update(f"{name}{source.shape}".encode())
        source = source.stored if isinstance(source, Transposed) else source
        if source.nbytes and source.has_numbers:
            source = source.expert(source.length - 1) if len(source.shape) == 3 else source
            rows = source.rows(source.length - 1 if len(source.shape) > 1 else 0, source.length)
            digest.update(rows.to("cpu", torch.bfloat16).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
