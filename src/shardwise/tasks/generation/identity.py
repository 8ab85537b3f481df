"""What decides a job's completions, so that a file of them is resumed only by the same job."""

import hashlib
import json
from typing import Any

import torch

from shardwise.tasks.generation.settings import Settings

_WITHOUT_EFFECT = ("transformers_version", "_from_model_config", "_commit_hash", "use_cache", "cache_implementation")


def deciding_settings(settings: Settings, dtype: torch.dtype) -> dict[str, Any]:
    """The layout, the batch size, the processes and any draft are left out, as they change only the rounding."""
    schema = settings.schema and hashlib.sha256(json.dumps(settings.schema.source, default=str).encode()).hexdigest()
    found = {"dtype": str(dtype).removeprefix("torch."), **settings.config.to_dict(), "json_schema": schema}
    found |= {"stop": list(settings.stop), "seed": settings.seed, "logprobs": settings.options.logprobs}
    found["longest_answer"] = settings.longest_answer
    skipped = (*_WITHOUT_EFFECT, *settings.idle)
    return {key: value for key, value in found.items() if value is not None and key not in skipped}
