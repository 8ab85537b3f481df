"""FSDP2: each process keeps some rows of every weight, and a block is whole only while it computes."""

import math
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from shardwise.layouts.apply import LoadedModel
from shardwise.layouts.stream import assign
from shardwise.layouts.training.sharded import ShardedTrainer, reach_every_expert
from shardwise.machine.group import Group
from shardwise.options.training import OptimizerOptions
from shardwise.planning.plan import Plan
from shardwise.weights.sources import MemoryTensor, TensorSource


class FsdpTrainer(ShardedTrainer):
    def __init__(self, model: LoadedModel, plan: Plan, options: OptimizerOptions, group: Group) -> None:
        root, sources, offloaded = model.root, model.spec.sources, plan.settings.sharding.offloaded
        self._group, device = group, torch.device(plan.first_device)
        self.rounds_weights = root.autocast_dtype is not None
        model.settle(dict.fromkeys(plan.places, device))
        for weight in root.structure.weights:  # a frozen shard keeps its file's dtype, and is widened to gather
            empty = torch.empty(weight.shape, dtype=weight.held_dtype(widen=False), device="meta")
            assign(root.model, weight, nn.Parameter(empty, weight.trained))
        shard = partial(
            fully_shard,
            mesh=init_device_mesh(device.type, (group.size,)),
            mp_policy=MixedPrecisionPolicy(
                root.autocast_dtype or torch.float32, torch.float32, cast_forward_inputs=False
            ),
            # torch rounds each pinned block up to a power of two, which can double the shards' size on the host.
            offload_policy=CPUOffloadPolicy(pin_memory=False) if offloaded else OffloadPolicy(),
        )
        for unit in root.structure.units:
            if unit.gathered_alone:
                shard(root.model.get_submodule(unit.name))
        sharded = shard(root)  # the remaining weights, including the head, which the loss uses outside its forward
        reach_every_expert(root)
        if hasattr(sharded, "set_reduce_scatter_unused_params"):  # from torch 2.13, for any other unused weight
            sharded.set_reduce_scatter_unused_params(True)
        for weight in root.structure.weights:
            like = root.model.get_parameter(weight.names[0])
            rows = self._read_like(like, sources[weight.names[0]], "cpu" if offloaded else device)
            torch.utils.swap_tensors(like, nn.Parameter(rows, weight.trained))
        super().__init__(root, model.context, plan.settings.limit, options, group)

    def _read_like(self, like: Tensor, source: TensorSource, device: str | torch.device | None = None) -> Tensor:
        """Reads only this process's rows of a tensor, and wraps them as a shard like `like`."""
        assert isinstance(like, DTensor)
        size = math.ceil(source.length / self._group.size)
        start, stop = (min(rank * size, source.length) for rank in (self._group.rank, self._group.rank + 1))
        local = source.part(start, stop).read(like.dtype, device or like.device)
        return DTensor(local, like._spec, requires_grad=False)

    def own_rows(self) -> tuple[dict[str, TensorSource], dict[str, TensorSource]]:
        """The first process also has whatever is not divided."""
        shards: list[dict[str, TensorSource]] = [
            {key: MemoryTensor(_local(each)) for key, each in tensors.items() if isinstance(each, DTensor)}
            for tensors in (self._parameters, self._state_tensors())
        ]
        whole = {key: source for key, source in self.state().items() if key not in shards[1] and self._group.leads}
        return shards[0], shards[1] | whole

    def _gradients(self) -> dict[str, Tensor]:
        return {name: _local(gradient) for name, gradient in super()._gradients().items()}

    def _gradient_norm(self) -> float:
        return math.hypot(*self._group.all_gather(super()._gradient_norm()))

    def _discard_gradients(self) -> None:
        self._optimizer.zero_grad()

    def _update(self, learning_rate: float, factor: float) -> None:
        for parameter in self._parameters.values():
            if parameter.grad is None:  # before torch 2.13, if no process used it
                parameter.grad = torch.zeros_like(parameter)
        super()._update(learning_rate, factor)

    def _whole(self, key: str, tensor: Tensor) -> TensorSource:
        if not isinstance(tensor, DTensor):
            return MemoryTensor(tensor)
        device = self._context.input_device
        return self._gathered(key, tensor.shape, lambda: cast(DTensor, tensor.detach().to(device)).full_tensor())


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
