"""Runs a block on a long packed row a tile of tokens at a time, so that only attention's tensors are ever whole.

All of a block but its attention works on each token alone. So each tile first runs as far as attention, which then
runs once for the whole row. Each tile then runs through the block, and is handed its part of attention's output.
Backward recomputes one tile at a time.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from shardwise.compat.patching import attach
from shardwise.machine.process import setting
from shardwise.model.structure import Structure
from shardwise.runtime.layers.attention.interface import in_place_of_attention
from shardwise.runtime.layers.backward import recomputed, recomputing
from shardwise.runtime.layers.dropout import TileDropout


class _AtAttention(Exception):
    """Ends a tile's first run. Its arguments are attention, and the tile's queries, keys and values."""


def tile_blocks(model: nn.Module, structure: Structure) -> None:
    """From here on, a pass whose `PackedBatch` has a `tile` runs in tiles."""
    for block in {model.get_submodule(name) for unit in structure.blocks for name in unit.modules}:
        attach(block, forward=partial(_in_tiles, block, block.forward))
    holder = model.get_submodule(str(structure.blocks[0].stack).rpartition(".")[0])
    holder.register_forward_hook(_join_routers, with_kwargs=True)


def _in_tiles(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (packed := kwargs.get("packed_batch")) is None or not packed.tile:
        return forward(*args, **kwargs)
    tokens, size, seeds = len(packed.tokens), packed.tile, list[int]()
    arguments, tree = tree_flatten((args, kwargs))
    by_token = [at for at, each in enumerate(arguments) if isinstance(each, Tensor) and each.shape[:2] == (1, tokens)]
    tiles = list(zip(range(0, tokens, size), *(arguments[at].split(size, 1) for at in by_token), strict=True))
    for at in by_token:  # Backward holds these functions, so they must not hold the block's input.
        arguments[at] = None

    def run(attention: Callable[..., Tensor], start: int, *parts: Tensor) -> Any:
        own = dict(zip(by_token, parts, strict=True))
        args, kwargs = tree_unflatten([own.get(at, each) for at, each in enumerate(arguments)], tree)
        dropout = TileDropout(seeds, start, min(size, tokens - start)) if block.training else nullcontext()
        with setting(in_place_of_attention, attention), dropout:
            return forward(*args, **kwargs)

    def up_to_attention(*tile: Any) -> Any:
        try:
            run(_stop, *tile)
        except _AtAttention as reached:
            return reached.args
        raise NotImplementedError("a block has no attention")

    def through(attended: Tensor, *tile: Any) -> Any:
        return run(lambda *_: attended, *tile)

    attended = _attend_whole([recomputed(up_to_attention, *tile) for tile in tiles]).split(size, 1)
    # When backward recomputes the whole block, it needs only the tiles' inputs.
    finish = (lambda attended, *_: attended) if recomputing.get() else through
    outputs = [recomputed(finish, part, *tile) for part, tile in zip(attended, tiles, strict=True)]
    return tree_map(lambda *parts: torch.cat(parts, -2) if isinstance(parts[0], Tensor) else parts[0], *outputs)


def _stop(attention: object, *states: Tensor) -> Tensor:
    raise _AtAttention(attention, *(each.transpose(1, 2) for each in states))


def _attend_whole(tiles: list[Any]) -> Tensor:
    """It empties `tiles`, to free them. The joined states are laid out by token, as a whole pass's are."""
    attention: Callable[..., Tensor] = tiles[0][0]
    states = [torch.cat([tile[at] for tile in tiles], 1).transpose(1, 2) for at in (1, 2, 3)]
    tiles.clear()
    return attention(*states)


def _join_routers(_holder: nn.Module, _args: object, kwargs: dict[str, Any], output: Any) -> None:
    """transformers records a router's logits each time that it is called, which is once for each tile."""
    packed, routers = kwargs.get("packed_batch"), getattr(output, "router_logits", None)
    if packed and routers and (count := -(-len(packed.tokens) // routers[0].shape[-2])) > 1:
        output.router_logits = tuple(torch.cat(routers[at : at + count], -2) for at in range(0, len(routers), count))
