"""Every process holds the whole model, laid out as it would be alone, and gradients are summed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from shardwise.layouts.training.sharded import with_zero_gradient
from shardwise.runtime.examples import Scores
from shardwise.runtime.root import Root
from shardwise.runtime.trainer import Trainer


class DdpTrainer(Trainer):
    def _set_up(self) -> None:
        root = self._root
        # DDP's initial broadcast is off: every process reads the same files, and a streamed weight cannot be sent.
        untouched = [
            name for name, parameter in root.named_parameters(remove_duplicate=False) if not parameter.requires_grad
        ]
        untouched += [name for name, _ in root.named_buffers(remove_duplicate=False)]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(root, untouched)
        # DDP moves an existing gradient into its bucket. It would leave a weight that no process uses without one.
        for parameter in root.parameters():
            if parameter.requires_grad:
                parameter.grad = parameter.new_zeros(()).expand(parameter.shape)
        root.register_forward_hook(self._with_backward)
        self._wrapper = DistributedDataParallel(
            root, init_sync=False, find_unused_parameters=True, gradient_as_bucket_view=True
        )

    def _call(self, work: Callable[[Root], Any]) -> Any:
        return self._wrapper(work)

    def _with_backward(self, _root: object, _inputs: object, output: object) -> Scores | None:
        """A pass that used no trained weight must still run backward, where the processes exchange gradients."""
        if not isinstance(output, Scores) or output.loss.requires_grad or not torch.is_grad_enabled():
            return None
        return output._replace(loss=with_zero_gradient(output.loss, next(iter(self._parameters.values()))))

    def _accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last else self._wrapper.no_sync()

    def _backward(self, loss: Tensor) -> None:
        if self._wrapper.require_backward_grad_sync:
            self._group.barrier()  # a process with less to do must not spend a whole step in the all-reduce's timeout
        super()._backward(loss)
