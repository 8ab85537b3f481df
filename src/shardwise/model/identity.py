"""Tells one model from another, for training runs, generation jobs and the harness's cache.

A tensor is hashed from its stored bytes, so that its hash does not depend on any machine's arithmetic.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from shardwise.compat import Tokenizer
from shardwise.formats.bitsandbytes.source import Quantising
from shardwise.formats.integers.source import Repacked
from shardwise.model.edits import token_matrices
from shardwise.model.spec import ModelSpec
from shardwise.weights.derived import PlusProduct
from shardwise.weights.experts import Concatenated, Reordered, experts_of
from shardwise.weights.open_file import check_mapped_files
from shardwise.weights.packed import PackedSource
from shardwise.weights.sources import TensorSource, Transposed

ModelIdentity = Mapping[str, Any]
"""Plain JSON, which names no path. Compare two with `difference`."""

_ROWS_IN_ALL, _FEWEST_ROWS = 8192, 4
_NOT_ABOUT_ANSWERS = {"_name_or_path", "transformers_version", "architectures", "dtype", "torch_dtype", "use_cache"}
_SAMPLE = "The Café's  12345 tokenizers aren't\tALIKE:\n\n    ﬁve x² ≠ 東京, Привет! 🙂 "
_LONGEST_VECTOR = 1 << 16  # a longer one holds a packed matrix, and is sampled in runs
_RUN = 256


def model_identity(spec: ModelSpec, tokenizer: Tokenizer | None) -> ModelIdentity:
    """Covers the config, the tokenizer, adapters, embeddings and the head whole, and some rows of every other matrix.

    The number of rows falls as the matrices multiply, so the largest models take seconds.
    """
    return {
        "weights": _weights(spec),
        "tokenizer": None if tokenizer is None else _tokenizer(tokenizer),
        "config": _settings(json.loads(spec.config.to_json_string(use_diff=False))),
        "transformers": transformers.__version__,
    }


def adapter_identity(tensors: Mapping[str, TensorSource]) -> ModelIdentity:
    """For an adapter whose base and settings are compared elsewhere."""
    digest = hashlib.sha256(b"".join(digest_of(tensors[name], None) for name in sorted(tensors)))
    return {"weights": digest.hexdigest(), "tokenizer": None, "config": {}, "transformers": transformers.__version__}


def difference(earlier: ModelIdentity, now: ModelIdentity) -> str | None:
    """What the model has now, as in "other weights", or None if it is the same model."""
    before, after = earlier["config"], now["config"]
    # Another release of transformers adds and removes settings of its own.
    names = {*before, *after} if earlier["transformers"] == now["transformers"] else before.keys() & after.keys()
    if earlier["weights"] != now["weights"]:
        return "other weights"
    if changed := sorted(name for name in names if before.get(name) != after.get(name)):
        name = changed[0]
        return f"another config ({name} was {json.dumps(before.get(name))} and is {json.dumps(after.get(name))})"
    return "another tokenizer" if earlier["tokenizer"] != now["tokenizer"] else None


def _settings(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The settings of nested configs come out flat, as "text_config.vocab_size"."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, dict) and name.endswith("config"):
            flat |= _settings(value, f"{prefix}{name}.")
        elif name not in _NOT_ABOUT_ANSWERS:
            flat[prefix + name] = value
    return flat


def _weights(spec: ModelSpec) -> str:
    model = spec.skeleton()
    embeddings = [f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Embedding)]
    whole = {spec.sources.get(name) for name in (*embeddings, *token_matrices(model), *spec.from_adapter)}
    distinct = set(spec.sources.values())
    matrices = sum(source.length if len(source.shape) == 3 else 1 for source in distinct if len(source.shape) > 1)
    rows = max(_ROWS_IN_ALL // matrices, _FEWEST_ROWS)
    digests: dict[TensorSource, bytes] = {each: digest_of(each, None if each in whole else rows) for each in distinct}
    check_mapped_files()
    return hashlib.sha256(b"".join(digests[spec.sources[name]] for name in sorted(spec.sources))).hexdigest()


def _tokenizer(tokenizer: Tokenizer) -> str:
    """Hashes the tokens and what is done with a sample, as the serialised form changes with the libraries."""
    ids = tokenizer.encode(_SAMPLE, add_special_tokens=False)
    roles = [tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id]
    described = [sorted(tokenizer.get_vocab().items()), roles, ids, tokenizer.decode(ids)]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()


def digest_of(source: TensorSource, rows: int | None) -> bytes:
    """Reads this many evenly spaced rows of each matrix in the tensor, or all. An adapter's update is read whole."""
    digest = hashlib.sha256(repr(source.shape).encode())
    if source.has_numbers:
        for piece in _pieces(source, rows):
            digest.update(piece.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def _pieces(source: TensorSource, rows: int | None) -> Iterator[Tensor]:
    if not source.nbytes:
        return
    if isinstance(source, PlusProduct):
        yield from (source.left, source.right)
        yield from _pieces(source.base, rows)
    elif isinstance(source, Quantising):
        scheme = source.scheme
        yield torch.tensor([*scheme.kind.encode(), scheme.block, scheme.nested_block])
        yield from _pieces(source.wide, rows)
    elif isinstance(source, PackedSource):
        for name in sorted(source.parts):
            yield from _pieces(source.parts[name].source, rows)
    elif len(source.shape) == 3 and min(source.shape) > 1:
        for expert in experts_of(source):
            yield from _pieces(expert, rows)
    elif isinstance(source, Transposed | Reordered | Repacked):  # one of their rows needs all stored ones
        yield from _pieces(source.inner[0], rows)
    elif rows and len(source.shape) == 1 and source.length > _LONGEST_VECTOR:
        run = math.gcd(source.length, _RUN)
        yield from _pieces(source.viewed((source.length // run, run)), rows)
    elif rows and len(source.shape) == 2 and source.length > rows:
        yield from _rows(source, [(source.length - 1) * at // (rows - 1) for at in range(rows)])
    elif isinstance(source, Concatenated):
        for member in source.members:
            yield from _pieces(member, rows)
    else:
        yield from (tile for _, tile in source.tiles())


def _rows(matrix: TensorSource, indices: Sequence[int]) -> Iterator[Tensor]:
    """Matrices that are stored apart give the bytes that they would give if joined, as they are in a built model."""
    if not isinstance(matrix, Concatenated):
        yield matrix.gather(indices)
        return
    for first, member in matrix.placed:
        if member.packed_bytes or member.overhead:
            yield from _pieces(member, len(indices))
        elif inside := [index - first for index in indices if 0 <= index - first < member.length]:
            yield member.gather(inside)
