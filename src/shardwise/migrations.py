"""All that is needed only to open what earlier releases stored.

Recipes are read before torch is imported, so this module imports neither it nor any package that does.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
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
            digest.update(_bytes_of(rows.cpu().bfloat16()))
    return digest.hexdigest()


def answers_table(tables: Collection[str], spec: Any, tokenizer: Any, settings: object) -> str | None:
    """This model's table in a harness cache of release 0.1, which is named by a hash of every weight.

    That release scored an encoder-decoder model's targets as source text, so such a table is never taken.
    """
    if spec.config.is_encoder_decoder or not any(name.startswith("answers_") for name in tables):
        return None
    skipped = ("_name_or_path", "transformers_version", "_commit_hash")
    configs = [
        {key: value for key, value in config.to_dict().items() if key not in skipped}
        for config in (spec.config, spec.generation_config)
    ]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    tokens = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    digest = hashlib.sha256(json.dumps([settings, configs, tokens, tokenizer.special_tokens_map], default=str).encode())
    for source in dict.fromkeys(spec.sources.values()):
        for _, tile in source.tiles():
            digest.update(_bytes_of(tile.cpu()))
    name = f"answers_{digest.hexdigest()[:32]}"
    return name if name in tables else None


def _bytes_of(tensor: Any) -> Any:
    flat = tensor.contiguous().view(-1)
    return flat.view(flat[:0].byte().dtype).numpy().data
