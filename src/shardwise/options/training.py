"""The options of training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt
from cyclopts import Parameter
from pydantic import BeforeValidator, FiniteFloat

from shardwise.options.base import Count, Dtype, Given, Location, Natural, Texts, Words, as_words
from shardwise.options.data import ReadingOptions, SourceOptions, Sources
from shardwise.options.model import ModelOptions

RECIPE_VERSION = 2

Fraction = Annotated[float, Ge(0), Lt(1)]
Amount = Annotated[FiniteFloat, Ge(0)]
Schedule = Literal["linear", "cosine", "constant", "constant_with_warmup", "inverse_sqrt", "polynomial"]

FrozenRole = Literal["teacher", "reference", "earlier reference"]
"""A teacher and a reference run in every step. An earlier reference scores the data and is gone before training."""


@dataclass(frozen=True)
class Needs:
    """Says what an objective needs of the options, the data and the plan."""

    learns_from: Literal["replies", "pairs", "prompts"]
    """An objective that learns from prompts samples their completions."""
    options: tuple[str, ...] = ()
    frozen: FrozenRole | None = None
    required: str | None = None
    """Names one of its options that must be given."""
    beta: float | None = None
    """This is the default, for an objective that learns nothing without one."""

    def frozen_at(self, beta: float | None) -> FrozenRole | None:
        """A reference that runs in every step is there for the KL term, so it is left out without `beta`."""
        return None if self.frozen == "reference" and not beta else self.frozen


_OF_SAMPLING = ("reward_funcs", "num_generations", "max_completion_length", "temperature")
ObjectiveName = Literal["sft", "dpo", "distill", "grpo"]
NEEDS: dict[str, Needs] = {
    "sft": Needs("replies", ("loss",)),
    "dpo": Needs("pairs", ("beta", "loss_type", "ref_model"), "earlier reference", beta=0.1),
    "distill": Needs("replies", ("teacher_model",), "teacher", required="teacher_model"),
    "grpo": Needs("prompts", ("beta", "ref_model", *_OF_SAMPLING), "reference", required="reward_funcs"),
}


@dataclass(frozen=True, kw_only=True)
class PlannedObjective(Given):
    """Holds the options of an objective that decide its memory, which `plan` takes too."""

    objective: ObjectiveName = "sft"
    """Learn replies (sft), preferences (dpo), a teacher's distribution (distill), or what earns rewards (grpo)."""
    beta: Annotated[FiniteFloat, Ge(0)] | None = None
    """How closely to keep to the reference. Default: 0.1 for dpo; 0, which is no KL term, for grpo."""
    ref_model: Annotated[Any, Parameter(metavar="MODEL")] = None
    """The reference. Default: the model as the run began."""
    teacher_model: Annotated[Any, Parameter(metavar="MODEL")] = None
    """For distill: a model of any size with the same tokenizer."""
    num_generations: Annotated[int, Ge(2)] = 8
    """For grpo: completions of each prompt."""
    max_completion_length: Count = 512
    """For grpo and --metric: the most tokens in a completion."""

    @property
    def needs(self) -> Needs:
        return NEEDS[self.objective]

    @property
    def samples(self) -> bool:
        return self.needs.learns_from == "prompts"

    @property
    def frozen_model(self) -> Any:
        """Returns the teacher or the reference that was given, if one was."""
        return self.teacher_model if self.needs.frozen == "teacher" else self.ref_model


@dataclass(frozen=True, kw_only=True)
class ObjectiveOptions(PlannedObjective):
    loss: Annotated[Any, Parameter(metavar="FILE.py:NAME")] = None
    """For sft: a function of logits and labels that gives each token's loss. In Python, also the function itself."""
    loss_type: Literal["sigmoid", "hinge", "ipo"] = "sigmoid"
    """For dpo, as in TRL."""
    reward_funcs: Annotated[Sources, Parameter(metavar="FILE.py:NAME")] = ()
    """For grpo: functions, or names that --metric takes, whose results are summed. In Python, also the functions."""
    temperature: Annotated[FiniteFloat, Gt(0)] = 1
    """For grpo's sampling."""


def _as_optimizer(name: object) -> object:
    return {"adamw_torch": "adamw", "adamw_torch_fused": "adamw"}.get(str(name), name)


def _as_trackers(value: Any) -> object:
    return () if value in ("none", ("none",), ["none"]) else as_words(value)


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(Given):
    freeze: Annotated[Texts, Parameter(metavar="PATTERN")] = ()
    """Do not train the weights whose names match this glob, such as 'model.layers.0.*'. Repeatable."""
    batch_size: Count = 8
    """Examples in one optimizer step, over all processes."""
    max_steps: Count | None = None
    """Train for this many steps. Default: as many as the epochs take."""
    num_train_epochs: Annotated[FiniteFloat, Gt(0)] = 1
    """Passes over the data."""
    learning_rate: Amount | None = None
    """Default: 5e-5, or 2e-4 with LoRA."""
    lr_scheduler_type: Schedule = "linear"
    """As in transformers."""
    warmup_steps: Natural = 0
    """Steps over which the learning rate rises from zero."""
    warmup_ratio: Annotated[float, Ge(0), Le(1)] = 0
    """The same, as a share of all steps."""
    optimizer: Annotated[
        Literal["adamw", "adafactor", "sgd"],
        BeforeValidator(_as_optimizer),
        Parameter(alias="--optim"),
    ] = "adamw"
    """sgd has no momentum."""
    adam_beta1: Fraction = 0.9
    """AdamW's decay of the mean gradient."""
    adam_beta2: Fraction = 0.999
    """AdamW's decay of the mean squared gradient."""
    weight_decay: Amount = 0
    """For matrices; biases and norms have none."""
    max_grad_norm: Amount = 1
    """Clip the gradient to this norm; 0 turns clipping off."""
    dropout: Fraction | None = None
    """Overrides every dropout rate of the model. Default: the model's own."""
    router_aux_loss_coef: Amount = 0
    """Add this much of the model's own loss for spreading tokens evenly over its experts."""
    seed: Annotated[int, Ge(0), Lt(2**63)] = 42
    """Decides the order of the data, dropout and new weights."""


@dataclass(frozen=True, kw_only=True)
class LoraOptions(Given):
    lora_rank: Annotated[Natural, Parameter(alias="--lora-r")] = 0
    """Train a LoRA adapter of this rank; 0 trains every weight."""
    lora_alpha: Annotated[FiniteFloat, Gt(0)] | None = None
    """The adapter is scaled by alpha / rank. Default: twice the rank."""
    lora_dropout: Fraction = 0
    """On the adapter's input."""
    lora_target_modules: Words = ()
    """The layers to adapt: q_proj,v_proj. Default: every linear layer in the text model's blocks."""
    lora_target_parameters: Words = ()
    """Stacked experts or routers to adapt as well: experts.gate_up_proj,experts.down_proj."""
    lora_modules_to_save: Words = ()
    """Modules to train in full beside the adapter."""
    lora_init: Location | None = None
    """Go on training this adapter, in a new run. Its rank, alpha and targets are taken from it."""


@dataclass(frozen=True, kw_only=True)
class SavingOptions(Given):
    save_dtype: Dtype = "auto"
    """Of the weights in model/. auto is exact: float32 for those that training changed, and the base's for the rest."""
    merge: bool | None = None
    """With LoRA, write the merged model as well as the adapter. Default: unless the base's files are quantised."""
    save_steps: Natural = 500
    """Save a checkpoint this often, and at the end; 0 saves one only when interrupted."""
    save_total_limit: Count = 2
    """Keep this many checkpoints, and the best if it is to be loaded."""


@dataclass(frozen=True, kw_only=True)
class RunOptions(SavingOptions):
    output_dir: Location | None = None
    """The folder for this run."""
    eval_steps: Count | None = None
    """Evaluate this often. Default: only at the end."""
    eval_on_start: bool = False
    """Also evaluate before the first step."""
    metric: Annotated[Sources, Parameter(metavar="METRIC")] = ()
    """At each evaluation, answer the held-out rows greedily and score them, as eval --metric does. Repeatable."""
    metric_for_best_model: str = "eval_loss"
    """What makes an evaluation better: a lower loss, or a higher score on one of --metric."""
    load_best_model_at_end: bool = False
    """Export the step with the best evaluation."""
    early_stopping_patience: Count | None = None
    """End the run once this many evaluations in a row have not been better."""
    overwrite_output_dir: bool = False
    """Replace a run that is in the folder."""
    resume: bool = False
    """Continue from the folder's latest checkpoint, if it has one."""
    resume_from_checkpoint: Location | None = None
    """Continue from this checkpoint."""
    report_to: Annotated[tuple[Literal["tensorboard", "wandb"], ...], BeforeValidator(_as_trackers)] = ()
    """Also send the metrics here."""
    run_name: str | None = None
    """For trackers. Default: the folder's name."""


@dataclass(frozen=True, kw_only=True)
class SpeedOptions(Given):
    gradient_checkpointing: Annotated[
        bool | Literal["auto", "on", "off"], Parameter(alias="--activation-checkpointing")
    ] = "auto"
    """Recompute activations instead of keeping them. auto does so if it is needed or faster."""
    micro_batch_tokens: Count | None = None
    """Tokens in one pass; an example is never cut. Default: planned."""
    tile_tokens: Count | None = None
    """Run each block on this many tokens at a time, to fit a long example. Default: only if it is needed."""
    offload_folder: Location | None = None
    """Where trained weights, gradients and optimizer state go when memory cannot hold them. Default: --output-dir."""
    processes: Count = 1
    """How many to start on this machine. Under torchrun or srun, the environment decides."""
    strategy: Literal["auto", "ddp", "fsdp", "deepspeed"] = "auto"
    """How the processes share the model. auto takes the fastest that fits."""
    deepspeed: Location | None = None
    """A DeepSpeed config file. Default, with --strategy deepspeed: ZeRO stage 2."""


@dataclass(frozen=True, kw_only=True)
class FamiliarOptions(Given):
    """Holds other tools' spellings, which become our options."""

    bf16: bool = False
    """The same as --dtype bfloat16."""
    fp16: bool = False
    """The same as --dtype float16."""
    per_device_train_batch_size: Count | None = None
    """Multiplied by the processes and accumulation steps, it gives --batch-size."""
    gradient_accumulation_steps: Count | None = None
    """See --per-device-train-batch-size."""


@dataclass(frozen=True, kw_only=True)
class TrainOptions(
    ModelOptions,
    SpeedOptions,
    RunOptions,
    LoraOptions,
    OptimizerOptions,
    ObjectiveOptions,
    ReadingOptions,
    SourceOptions,
):
    model: Any = None
    format_version: int = RECIPE_VERSION
    """That of the recipe which these options are from."""
    held_out_seed: Natural | None = None
    """Set only by resuming a run of release 0.1, whose held-out split followed its seed."""

    @property
    def working_folder(self) -> Path:
        return Path(self.offload_folder or self.output_dir or "").expanduser()

    @property
    def logs(self) -> Path:
        """Returns where each rank's log goes, when there are several."""
        return Path(self.output_dir or "").expanduser() / "logs"
