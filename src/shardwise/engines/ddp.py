"""Every process holds the whole model, laid out as it would be alone, and gradients are summed."""

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from shardwise.engines.base import Engine
from shardwise.group import Group
from shardwise.options.training import OptimizerOptions
from shardwise.runtime.context import DeviceContext
from shardwise.runtime.root import Root
from shardwise.runtime.runner import BatchLimit


class DdpEngine(Engine):
    def __init__(
        self, root: Root, context: DeviceContext, limit: BatchLimit, options: OptimizerOptions, group: Group
    ) -> None:
        # All read the same files, so nothing is sent at the start, and a streamed weight could not be.
        untouched = [
            name for name, parameter in root.named_parameters(remove_duplicate=False) if not parameter.requires_grad
        ]
        untouched += [name for name, _ in root.named_buffers(remove_duplicate=False)]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(root, untouched)
        self._wrapper = DistributedDataParallel(
            root, init_sync=False, find_unused_parameters=True, gradient_as_bucket_view=True
        )
        super().__init__(root, context, limit, options, group, self._wrapper)

    def _accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last else self._wrapper.no_sync()

    def _backward(self, loss: Tensor) -> None:
        super()._backward(loss * self._group.size)  # DDP averages
