"""What each key of PEFT's adapter_config.json means for us: it is honoured, harmless or refused by name."""

import dataclasses
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, FiniteFloat, ValidationError

from shardwise.errors import ShardwiseError

CONFIG_FILE = "adapter_config.json"
KEYS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
TRAINING_STATE = re.compile(r"\.lora_(velora|monteclora)_")
"""The tensors that VeLoRA and MonteCLoRA save and use only in training."""

_MERGE = "Merge it with PEFT's merge_and_unload, and use the result."
_USE_PEFT = "It cannot be merged into its base, so run it with PEFT itself."


class LoraSettings(BaseModel):
    """The keys that are honoured, with PEFT's defaults. PEFT itself reads those that choose the targets."""

    peft_type: str
    base_model_name_or_path: str | None = None
    revision: str | None = None
    init_lora_weights: bool | str = True
    lora_alpha: FiniteFloat = 8
    alpha_pattern: dict[str, FiniteFloat] = {}
    use_rslora: bool = False
    use_qalora: bool = False
    modules_to_save: list[str] = []
    ensure_weight_tying: bool = False
    target_modules: str | list[str] | None = None
    target_parameters: list[str] = []
    exclude_modules: str | list[str] = []
    layers_to_transform: int | list[int] = []
    layers_pattern: str | list[str] = []

    def scale(self, module: str, rank: int) -> float:
        patterns = self.alpha_pattern.items()
        alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return float(next(alphas, self.lora_alpha) / (rank**0.5 if self.use_rslora else rank))

    def adapts(self, module: str) -> bool:
        """Whether PEFT would put a LoRA layer here. It passes over stored matrices for any other module."""
        from peft.tuners.tuners_utils import check_target_module_exists

        is_every = self.target_modules is None or str(self.target_modules).lower() == "all-linear"
        settings = self.model_copy(update={"target_modules": ".*"}) if is_every else self
        return bool(check_target_module_exists(settings, module))


def ending_in(names: Iterable[str], endings: Iterable[str]) -> list[str]:
    """The names that PEFT picks out when its config lists these endings."""
    return list(filter(LoraSettings(peft_type="LORA", target_modules=list(endings)).adapts, names))


def lora_settings(config: Mapping[str, Any], name: str) -> LoraSettings:
    """The settings of the adapter called `name`, unless it is more than plain LoRA."""
    try:
        settings = LoraSettings(**{key: value for key, value in config.items() if value is not None})
        settings.adapts(""), settings.scale("", 1)  # so that a bad regular expression is found here
    except ValidationError as error:
        problem = error.errors()[0]
        what = "no" if problem["type"] == "missing" else "a value that PEFT does not write for"
        raise ShardwiseError(
            f"{name} has {what} {problem['loc'][0]} in its {CONFIG_FILE}. Correct it, or save the adapter with PEFT."
        ) from error
    except re.error as error:
        raise ShardwiseError(f"{name} has a bad pattern in its {CONFIG_FILE}: {error}. Correct it.") from error
    if settings.peft_type != "LORA":
        raise refusal(name, settings.peft_type, "that is another method")
    if config.get("task_type") in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
        raise ShardwiseError(
            f"{name} is the adapter of a classifier or a reward model, which gives scores and not the next token.\n"
            "Run it with PEFT, or give an adapter that was trained for text generation."
        )
    if isinstance(start := settings.init_lora_weights, str) and start.lower() not in KEYS["plain_starts"]:
        known = start.lower().startswith(tuple(KEYS["base_changing_starts"]))
        reason = "that start changes the base's weights" if known else "that start is unknown here"
        raise refusal(name, f"init_lora_weights={start}", reason)
    for key, value in config.items():
        if key in KEYS["refused"] and (value or (value == {} and key != "trainable_token_indices")):  # {} is defaults
            raise refusal(name, key, KEYS["refused"][key], _USE_PEFT if key in KEYS["unmergeable"] else _MERGE)
        if value and not (key in KEYS["harmless"] or key in LoraSettings.model_fields or _is_peft_default(key, value)):
            raise refusal(name, key, "that setting is unknown here", f"{_MERGE} If it has no effect, remove the key.")
    return settings


def refusal(name: str, key: str, reason: str, remedy: str = _MERGE) -> ShardwiseError:
    return ShardwiseError(f"{name} is an adapter with {key}: {reason}, and only plain LoRA is supported.\n{remedy}")


def wrong_base(name: str, problem: str) -> ShardwiseError:
    return ShardwiseError(f"{name} {problem}. Use the base that it was trained on.")


def _is_peft_default(key: str, value: object) -> bool:
    """A newer PEFT writes its new keys into every adapter, ours included."""
    import peft

    return any(field.name == key and field.default == value for field in dataclasses.fields(peft.LoraConfig))
