"""DeepSpeed's ZeRO stages. DeepSpeed shards and communicates; precision, schedule and format stay ours."""

import math
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import import_extra
from shardwise.layouts.apply import LoadedModel
from shardwise.layouts.stream import assign
from shardwise.layouts.training.sharded import ShardedTrainer, blocks_with_separate_experts, reach_every_expert
from shardwise.machine.group import Group
from shardwise.machine.process import set_environment
from shardwise.options.deepspeed import ZeroSection
from shardwise.options.training import TrainOptions
from shardwise.planning.plan import Plan
from shardwise.planning.strategies import zero_settings
from shardwise.planning.workloads.training_costs import MOMENTS
from shardwise.runtime.criterion import CROSS_ENTROPY
from shardwise.runtime.root import Root
from shardwise.runtime.trainer import IDLE
from shardwise.weights.sources import MemoryTensor, TensorSource


def _import_deepspeed(device: torch.device, group: Group) -> Any:
    places = {
        "RANK": group.rank,
        "WORLD_SIZE": group.size,
        "LOCAL_RANK": device.index or 0,
        "LOCAL_SIZE": group.local_size,
    }
    set_environment({name: str(value) for name, value in places.items()} | {"DS_ACCELERATOR": device.type})
    with redirect_stdout(sys.__stderr__):  # its logger binds to whatever standard output is at import
        deepspeed = import_extra("deepspeed", "deepspeed")
    # Turn off its shared-memory all-reduce, which takes a minute to compile and leaves files in /dev/shm.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed()
    return deepspeed


def _zero_config(zero: ZeroSection, root: Root, tile: int | None) -> dict[str, Any]:
    config: dict[str, Any] = {
        "stage": zero.stage,
        "max_reuse_distance": 0,  # release a gathered weight as soon as its module has run
        "memory_efficient_linear": False,  # it would replace torch's linear function for the rest of the process
    }
    has_leaves = zero.stage == 3 and bool(tile or blocks_with_separate_experts(root))
    for key, value in zero.passed.items():
        section, _, name = key.rpartition(".")
        if not section:
            config[name] = value
        elif section == "leaf_module":
            has_leaves = True
        elif value != "none":
            config[section] = {"device": "cpu", "pin_memory": False}
    if has_leaves:
        # A leaf is gathered and reduced whole, whichever experts and however many tiles a rank runs. Each block is one,
        # as a larger leaf is not billed, and DeepSpeed releases one that is called by keyword too early in backward.
        config["leaf_module"] = {"names": [f"model.{name}" for unit in root.structure.blocks for name in unit.modules]}
    return config


def _with_input_gradient(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """DeepSpeed releases a leaf once its input has a gradient, or at once if none is wanted, as under LoRA."""
    is_lowest = args and not args[0].requires_grad and any(each.requires_grad for each in block.parameters())
    return (args[0].detach().requires_grad_(), *args[1:]) if is_lowest else None


class ZeroTrainer(ShardedTrainer):
    def __init__(self, model: LoadedModel, plan: Plan, options: TrainOptions, group: Group) -> None:
        root, zero = model.root, zero_settings(options, model.root.structure)
        self._group, device = group, torch.device(plan.first_device)
        self._deepspeed = _import_deepspeed(device, group)
        self._stage, self._linked = zero.stage, False
        config: dict[str, Any] = {
            "zero_optimization": _zero_config(zero, root, plan.settings.limit.tile),
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": options.max_grad_norm,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
        model.settle(dict.fromkeys(plan.places, device))
        self._load(root, model.spec.sources, config, device)
        for name in config["zero_optimization"].get("leaf_module", {}).get("names", ()):
            root.get_submodule(name).register_forward_pre_hook(_with_input_gradient)
        if zero.stage < 3:
            reach_every_expert(root)
        super().__init__(root, model.context, plan.settings.limit, options, group)
        self._shapes = {weight.names[0]: weight.shape for weight in root.structure.weights}
        group.barrier()  # reading may be slow, and DeepSpeed begins with collectives, which have a timeout
        self._engine = self._deepspeed.initialize(model=root, optimizer=self._optimizer, config=config)[0]

    def _load(
        self, root: Root, sources: Mapping[str, TensorSource], config: Mapping[str, Any], device: torch.device
    ) -> None:
        offload = config["zero_optimization"].get("offload_param", {}).get("device")
        first = None
        for weight in root.structure.weights:
            source = sources[weight.names[0]]
            if self._stage < 3:
                assign(root.model, weight, nn.Parameter(source.read(torch.float32, device), weight.trained))
                continue
            parameter: Any = nn.Parameter(torch.empty(weight.shape, device=device), weight.trained)
            self._group.barrier()  # for the last tensor's read, because partitioning begins with a broadcast
            if first is None:
                first, holder = parameter, nn.ParameterList([parameter])
                self._deepspeed.zero.Init(
                    holder, config_dict_or_path=config, dtype=torch.float32, remote_device=offload
                )
            first.convert_to_zero_parameters([parameter])
            parameter.ds_tensor.copy_(self._own_part(source, len(parameter.ds_tensor)))
            assign(root.model, weight, parameter)
        for parameter in root.model.get_output_embeddings().parameters() if self._stage == 3 else ():
            self._deepspeed.zero.register_external_parameter(root, parameter)  # the loss uses it outside the head

    def _own_part(self, source: TensorSource, size: int) -> Tensor:
        """Under stage 3, this process's slice of the flattened tensor, padded to `size`."""
        width, start = math.prod(source.shape[1:]), self._group.rank * size
        first, stop = min(start // width, source.length), min(math.ceil((start + size) / width), source.length)
        numbers = source.part(first, stop).read(torch.float32).flatten()[start - first * width :][:size]
        return nn.functional.pad(numbers, (0, size - len(numbers)))

    def _call(self, work: Callable[[Root], Any]) -> Any:
        return self._engine(work)

    def _accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        self._engine.set_gradient_accumulation_boundary(last)
        self._engine.optimizer.override_loss_scale(self._scale)
        return nullcontext()

    def _backward(self, loss: Tensor) -> None:
        if self._stage < 3:
            self._group.barrier()  # forward had no collectives, so a process with less to do may be far ahead
        self._engine.backward(loss / self._scale)  # DeepSpeed applies the loss scale itself
        if not self._engine.is_gradient_accumulation_boundary():
            self._engine.step()

    def _apply(self, learning_rate: float) -> float:
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._engine.step()
        zero = self._engine.optimizer
        if self._stage < 3 and not (self._linked or zero.overflow):
            # DeepSpeed maps parameters to optimizer state too early, when only the first group has state. Redo it.
            zero._hp_optimizer_states_linked, self._linked = False, True
            zero._lazy_init_hp_params_optimizer_state()
        return math.inf if zero.overflow else float(self._engine.get_global_grad_norm())

    def _discard_gradients(self) -> None:
        """DeepSpeed has done so. An offloaded optimizer's gradients are its lasting buffers, which must stay."""

    def weights(self) -> dict[str, TensorSource]:
        read = self._deepspeed.utils.safe_get_full_fp32_param
        return {
            name: self._gathered(name, self._shapes[name], partial(read, each))
            for name, each in self._parameters.items()
        }

    def _optimizer_state(self) -> dict[str, TensorSource]:
        flat = next(iter(self._optimizer.state.values()), None)
        state: dict[str, TensorSource] = {}
        for name, parameter in self._parameters.items() if flat else ():
            state[f"{name}/step"] = MemoryTensor(flat["step"])  # type: ignore[index]
            for kind in MOMENTS["adamw"]:
                read = partial(self._deepspeed.utils.safe_get_full_optimizer_state, parameter, kind)
                state[f"{name}/{kind}"] = self._gathered(f"{name}/{kind}", self._shapes[name], read)
        return state

    def _restore_optimizer(self, state: Mapping[str, TensorSource]) -> None:
        if not state:
            return
        self._root.train()
        self._accumulate(IDLE, 0.0, CROSS_ENTROPY)  # DeepSpeed has no state to overwrite until it has taken a step
        self._apply(learning_rate=0.0)
        self._root.eval()
        utils = self._deepspeed.utils
        steps = max(float(source.read()) for key, source in state.items() if key.endswith("/step"))
        for flat in self._optimizer.state.values():  # ZeRO keeps one count for many weights
            flat["step"].fill_(steps)
        for key, source in state.items():
            name, _, kind = key.rpartition("/")
            parameter: Any = self._parameters[name]
            if kind == "step":
                continue
            if self._stage == 3:
                utils.safe_set_local_optimizer_state(parameter, self._own_part(source, len(parameter.ds_tensor)), kind)
            else:
                utils.safe_set_full_optimizer_state(parameter, source.read(), kind)
