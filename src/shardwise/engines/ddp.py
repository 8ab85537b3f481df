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
        # DDP's initial broadcast is off: every process reads the same files, and a streamed weight cannot be sent.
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
        if self._wrapper.require_backward_grad_sync:
            self._group.wait()  # a process with less to do must not spend a whole step in the all-reduce's timeout
        super()._backward(loss * self._group.size)  # DDP averages gradients, and we want their sum
