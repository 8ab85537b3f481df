"""Takes optimizer steps on a model that is laid out. Every trainer extends `Trainer`."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.optimization import Adafactor

from shardwise.errors import ShardwiseError
from shardwise.kernels.buffer_cache import reusing_buffers
from shardwise.machine.capabilities import capabilities
from shardwise.machine.group import Group
from shardwise.machine.random_state import seeded
from shardwise.options.training import OptimizerOptions
from shardwise.runtime.context import DeviceContext
from shardwise.runtime.criterion import CROSS_ENTROPY, Criterion
from shardwise.runtime.examples import Example, Scores
from shardwise.runtime.layers.trained_weight import TrainedWeight
from shardwise.runtime.root import Root
from shardwise.runtime.runner import BatchLimit, Runner
from shardwise.runtime.scoring import score_examples
from shardwise.weights.sources import MemoryTensor, TensorSource

# float16 gradients underflow unless the loss is scaled up, and overflow if it is scaled too far.
_FIRST_SCALE, _LEAST_SCALE, _STEPS_TO_DOUBLE = 2.0**16, 2.0**-4, 500
IDLE = [Example([0, 0], [0, 0])]
"""A process scores this when it has no examples for a pass that all must make."""


class Trainer:
    """A weight that a step does not use has a gradient of zero, so weight decay and momentum still move it."""

    _sums_in_place = False
    """Lets layers add to `.grad` directly. A trainer that hooks gradients must leave it off."""
    rounds_weights = False
    """If True, even `exact_loss` sees only half-precision weights."""
    balance = 0.0
    """Sums the load-balancing loss over this rank's passes in the last step."""
    reuses_buffers = False
    """Lets a step reuse large host buffers, which malloc would give back to the system."""

    def __init__(self, root: Root, context: DeviceContext, limit: BatchLimit, options: OptimizerOptions, group: Group):
        """The model's weights are in place."""
        self.runner = Runner(root, context, limit)
        """Scores without gradients."""
        self._root, self._context, self._options, self._group = root, context, options, group
        self._learner = Runner(root, context, limit, self._call)
        trained = [weight for weight in root.structure.weights if weight.trained]
        every = {weight.names[0]: root.model.get_parameter(weight.names[0]) for weight in trained}
        self._parameters = {name: each for name, each in every.items() if not isinstance(each, TrainedWeight)}
        matrices = {weight.names[0] for weight in trained if len(weight.shape) > 1}
        self._optimizer = build_optimizer(self._parameters, matrices, options)
        self._half = root.autocast_dtype == torch.float16
        self._scale, self._steady_steps = _FIRST_SCALE if self._half else 1.0, 0
        self._set_up()

    def step(
        self, examples: Sequence[Example], divisor: int, learning_rate: float, criterion: Criterion = CROSS_ENTROPY
    ) -> tuple[list[float], float]:
        """Trains on this rank's examples. The loss is summed over all processes, and divided by `divisor`.

        Returns each example's score, such as its log-probability, and the gradient's norm before clipping.
        """
        self._root.train()
        try:
            while True:
                with reusing_buffers() if self.reuses_buffers else nullcontext():
                    logprobs = self._accumulate(examples, self._scale / divisor, criterion)
                criterion.check()
                self._check_finite(examples, logprobs)
                if math.isfinite(norm := self._apply(learning_rate)):
                    break
                self._lower_scale()  # and run the step again, so that no example is skipped
        finally:
            self._root.eval()
        self._steady_steps += 1
        if self._half and self._steady_steps % _STEPS_TO_DOUBLE == 0:
            self._scale *= 2
        return logprobs, norm

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """Dropout inside this block follows the seed, and the caller's random state comes back after it."""
        return seeded(seed, {self._context.input_device, *(each.device for each in self._root.parameters())})

    def exact_loss(self, example: Example) -> float:
        """Returns the example's mean loss, in float32 whatever the precision of training. All ranks must call this.

        It raises an error if the weights do not give a finite loss.
        """
        device = self._context.input_device

        def score(root: Root) -> Scores:
            with torch.autocast(device.type, enabled=False):
                return score_examples([example], root, device, self._learner.limit.tile)

        with torch.no_grad():
            if self._half:  # float16 overflows where float32 does not
                self._check_finite([example], self._learner.score([example]).logprobs.tolist())
            logprob = float(self._call(score).logprobs[0])
        self._check_finite([example], [logprob])
        return -logprob / example.targets(self._root.structure.is_encoder_decoder)

    def weights(self) -> dict[str, TensorSource]:
        """Returns the trained weights. Read them only inside `while_gathering`."""
        return {name: self._whole(name, parameter) for name, parameter in self._parameters.items()}

    def state(self) -> dict[str, TensorSource]:
        """Returns the optimizer's state. Read it only inside `while_gathering`."""
        scale = torch.tensor([self._scale, self._steady_steps], dtype=torch.float64)
        return self._optimizer_state() | {"loss_scale": MemoryTensor(scale)}

    def own_rows(self) -> tuple[dict[str, TensorSource], dict[str, TensorSource]] | None:
        """Returns this process's rows of the `weights` and of the `state`, if the trainer divides tensors that way."""
        return None

    def restore(self, state: Mapping[str, TensorSource]) -> None:
        state = dict(state)
        scale, steady_steps = state.pop("loss_scale").read().tolist()
        self._scale, self._steady_steps = scale if self._half else 1.0, int(steady_steps)
        self._restore_optimizer(state)

    def _accumulate(self, examples: Sequence[Example], weight: float, criterion: Criterion) -> list[float]:
        groups = list(self._learner.passes(examples, criterion))
        count = max(self._group.all_gather(len(groups)))
        logprobs, self.balance, found, in_flight = [0.0] * len(examples), 0.0, [], []
        for number, group in enumerate(groups + [[]] * (count - len(groups))):
            with self._accumulating(last=number == count - 1):
                batch, scale = ([examples[index] for index in group], weight) if group else (IDLE, 0.0)
                loss = criterion.of_pass(group) if group else None
                scores = self._learner.score(batch, scale if self._sums_in_place else None, loss, criterion.share)
                in_flight.append(scores.loss * scale * self._group.size)  # the ranks' gradients are averaged
                while in_flight and ((number + 1) % self._learner.limit.in_flight == 0 or number == count - 1):
                    self._backward(in_flight.pop(0))
            if group:
                self.balance += scores.balance
            found.append(scores._replace(loss=scores.loss.detach()))
        # Read only now, so that the host queues every pass without waiting for the device.
        tokens = torch.cat([each.tokens for each in found], 1).cpu() if found else None
        on_host = () if tokens is None else tokens.split([len(each.owners) for each in found], 1)
        for group, scores, part in zip(groups, found, on_host, strict=False):
            for index, logprob in zip(group, scores._replace(tokens=part).logprobs.tolist(), strict=False):
                logprobs[index] = logprob
        return logprobs

    def _check_finite(self, examples: Sequence[Example], logprobs: Sequence[float]) -> None:
        bad = [example for example, logprob in zip(examples, logprobs, strict=True) if not math.isfinite(logprob)]
        if self._group.any(bool(bad)):
            explanation = str(self._learner.non_finite(bad[:1] or IDLE))
            explanations = self._group.all_gather(explanation if bad else None)
            raise ShardwiseError(f"the loss is not finite. {next(filter(None, explanations))}")

    def _lower_scale(self) -> None:
        if not self._half or self._scale <= _LEAST_SCALE:
            remedy = "Use --dtype bfloat16 or --dtype float32." if self._half else "Lower --learning-rate."
            # Backward runs from the last module to the first, so the fault began at the last bad one.
            worst = next((names[-1] for names in self._group.all_gather(self._not_finite()) if names), "the model")
            raise ShardwiseError(f"the gradient of {worst} is not finite.\n{remedy}")
        self._scale, self._steady_steps = self._scale / 4, 0
        self._discard_gradients()

    def _gradients(self) -> dict[str, Tensor]:
        return {name: parameter.grad for name, parameter in self._parameters.items() if parameter.grad is not None}

    def _not_finite(self) -> list[str]:
        """Names the weights whose gradients are not finite, in the model's order."""
        return [name for name, gradient in self._gradients().items() if not gradient.isfinite().all()]

    # What follows differs from one trainer to another.

    def _set_up(self) -> None:
        """Runs once the optimizer is built."""

    def while_gathering(self, write: Callable[[], Any]) -> Any:
        """The first rank calls `write`, and the others supply their parts of whatever it reads. All get its result."""
        return self._group.broadcast(write() if self._group.leads else None)

    def _call(self, work: Callable[[Root], Any]) -> Any:
        """Runs the root, inside the trainer's wrapper if it has one."""
        return self._root(work)

    def _accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        return nullcontext()

    def _backward(self, loss: Tensor) -> None:
        if loss.requires_grad:  # LayerDrop can skip every block that has an adapter
            loss.backward()

    def _gradient_norm(self) -> float:
        return float(nn.utils.get_total_norm(list(self._gradients().values())))

    def _discard_gradients(self) -> None:
        if gradients := self._gradients():
            torch._foreach_zero_(list(gradients.values()))  # fresh memory is slow to touch

    def _apply(self, learning_rate: float) -> float:
        """Returns the gradient's norm. If that is finite, it clips and updates first."""
        norm, limit = self._gradient_norm() / self._scale, self._options.max_grad_norm
        if math.isfinite(norm):
            self._update(learning_rate, (min(limit / (norm + 1e-6), 1.0) if limit else 1.0) / self._scale)
            self._discard_gradients()
        return norm

    def _update(self, learning_rate: float, factor: float) -> None:
        """`factor` clips the gradient and undoes the loss scale."""
        if factor != 1 and (gradients := self._gradients()):
            torch._foreach_mul_(list(gradients.values()), factor)
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()

    def _whole(self, key: str, tensor: Tensor) -> TensorSource:
        return MemoryTensor(tensor)

    def _state_tensors(self) -> dict[str, Tensor]:
        """Returns the optimizer's state, under keys such as `transformer.wte.weight/exp_avg`."""
        return {
            f"{name}/{kind}": value if isinstance(value, Tensor) else torch.tensor(float(value))
            for name, parameter in self._parameters.items()
            for kind, value in self._optimizer.state.get(parameter, {}).items()
            if value is not None
        }

    def _optimizer_state(self) -> dict[str, TensorSource]:
        return {key: self._whole(key, value) for key, value in self._state_tensors().items()}

    def _restore_optimizer(self, state: Mapping[str, TensorSource]) -> None:
        for key, source in state.items():
            name, _, kind = key.rpartition("/")
            parameter = self._parameters[name]
            if kind == "step":
                value = source.read(device=parameter.device if self._optimizer.defaults.get("fused") else "cpu")
            else:
                value = self._read_like(parameter, source)
            self._optimizer.state[parameter][kind] = value

    def _read_like(self, like: Tensor, source: TensorSource) -> Tensor:
        return source.read(device=like.device)


def build_optimizer(
    parameters: Mapping[str, nn.Parameter], matrices: set[str], options: OptimizerOptions
) -> torch.optim.Optimizer:
    """Weight decay applies only to `matrices`. The trainer sets the learning rate before each step."""
    groups = [
        {"params": members, "weight_decay": options.weight_decay * decays}
        for decays in (True, False)
        if (members := [parameter for name, parameter in parameters.items() if (name in matrices) == decays])
    ] or [{"params": []}]  # a model that offloads its matrices may have no other parameter
    if options.optimizer == "sgd":
        return torch.optim.SGD(groups, foreach=False)
    if options.optimizer == "adafactor":  # as transformers' Trainer sets it up
        adafactor: torch.optim.Optimizer = Adafactor(groups, lr=1e-3, scale_parameter=False, relative_step=False)
        return adafactor
    # foreach, torch's default on a GPU, would make a temporary copy of all the parameters at once.
    fused = all(capabilities(parameter.device).fused_optimizer for parameter in parameters.values())
    return torch.optim.AdamW(groups, betas=(options.adam_beta1, options.adam_beta2), fused=fused, foreach=False)
