"""How llama.cpp's converter reorders a tensor. Row `i` of the model is row `order[i]` of the file.

Each function takes the config and the number of rows, and each table lists the functions by the tensors' keys.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from shardwise.compat import Config

Orders = Mapping[str, Callable[[Config, int], Tensor | None]]


def _paired(config: Config, count: int) -> Tensor:
    """The file has each rotated pair side by side, and the model has it in the two halves of a head."""
    return torch.arange(count).view(-1, config.head_dim // 2, 2).mT.flatten()


def _by_head(config: Config, count: int) -> Tensor:
    """The file has all queries, all keys and all values, and the model has the three of each head together."""
    return torch.arange(count).view(3, config.num_attention_heads, -1).transpose(0, 1).flatten()


def _by_key_head(config: Config, count: int) -> Tensor:
    """The file has all queries, keys, values and gates, and the model has the four of each key head together."""
    heads, keys = config.linear_num_key_heads, config.linear_num_key_heads * config.linear_key_head_dim
    parts = torch.arange(count).split([keys, keys, count // 2 - keys, count // 2 - keys])
    return torch.cat([part.view(heads, -1) for part in parts], 1).flatten()


def _dealt(config: Config, count: int) -> Tensor | None:
    """The file deals the value heads out to the key heads in turn, and the model has those of each together."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    return torch.arange(count).view(values // keys, keys, -1).transpose(0, 1).flatten() if values > keys else None


def _values_dealt(config: Config, count: int) -> Tensor | None:
    first = 2 * config.linear_num_key_heads * config.linear_key_head_dim  # the queries and keys
    values = _dealt(config, count - first)
    return None if values is None else torch.cat([torch.arange(first), first + values])


PAIRED: Orders = {"attn_q": _paired, "attn_k": _paired}
NEOX: Orders = {"attn_qkv": _by_head}
QWEN3_NEXT: Orders = {"attn_qkv": _by_key_head}
QWEN35: Orders = dict.fromkeys(("attn_qkv", "ssm_conv1d"), _values_dealt) | dict.fromkeys(
    ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt", "ssm_out"), _dealt
)
OF_COLUMNS = ("ssm_out",)
"""These tensors have their columns reordered, and not their rows."""
