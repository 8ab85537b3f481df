"""Decides whether a run may go on from what an earlier one saved. Each difference is applied or refused."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardwise.data.vocabulary import Rendering
from shardwise.errors import ShardwiseError
from shardwise.options.base import flag, names_of
from shardwise.options.data import ReadingOptions
from shardwise.options.objective import ObjectiveOptions
from shardwise.options.training import LoraOptions, OptimizerOptions

# These decide what the saved weights, optimizer state and position in the data mean.
_FIXED = (
    "optimizer",
    "batch_size",
    "seed",
    "max_length",
    "data_weights",
    "validation_split_percentage",
    *names_of(LoraOptions),
    *("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "llm_int8_skip_modules"),
    "quantize_experts",
    *("objective", "teacher_model", "ref_model"),
)
# What a run did if it was saved before these options existed.
_BEFORE_THEY_EXISTED = {
    "quantize_experts": False,
    "lora_target_parameters": [],
    "router_aux_loss_coef": 0,
    "objective": "sft",
    "warmup_ratio": 0,
    "lora_init": None,
    "tools": None,
    "chat_template_kwargs": None,
    "early_stopping_patience": None,
}
_APPLIED = (
    *(name for name in (*names_of(OptimizerOptions), *names_of(ObjectiveOptions)) if name not in _FIXED),
    "dtype",
    "early_stopping_patience",
)
_OF_THE_RESULT = ("save_dtype", "merge", "load_best_model_at_end")
# These change the examples by themselves. The two left out are what a stricter reader may ask the user to add.
_OF_THE_EXAMPLES = (
    *(name for name in names_of(ReadingOptions) if name not in ("skip_bad_rows", "encoding")),
    "tokenizer",
    "dataset_config",
)

READER_VERSION = 3
"""Raised whenever a fix makes the same files give other examples."""


@dataclass(frozen=True)
class Identity:
    """What makes two runs the same run."""

    settings: Mapping[str, Any]
    model: str
    data: Mapping[str, str]
    """A hash of each source's examples, so a change of tokenizer or template shows too."""
    held_out: Sequence[str]
    tokens: int
    """The size of the vocabulary, with any new tokens."""
    reader_version: int = 1
    corrections: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By a source's hash, the fixes since version 1 of the readers that applied to it."""
    rendering: Mapping[str, Any] = field(default_factory=dict)
    """The fields of a `Rendering`."""
    frozen_model: str | None = None
    """A hash of the teacher or the reference."""

    def kept_rendering(self) -> Rendering:
        """For a run that goes on from this one."""
        return Rendering(self.rendering.get("time"))

    def changes_from(self, earlier: "Identity") -> list[str]:
        """The changed settings that will be applied. A change that cannot be is refused."""
        refused = self._differences(earlier, _FIXED)
        if self.model != earlier.model and not refused:
            refused.append(f"--model has other weights than {earlier.settings['model']} had")
        if self.frozen_model and earlier.frozen_model not in (None, self.frozen_model) and not refused:
            refused.append("the teacher or the reference has other weights than it had")
        if not (refused or self._follows(earlier, list(self.data.values()), list(earlier.data.values()))):
            names = [name for name, digest in self.data.items() if digest not in earlier.data.values()]
            refused.append(
                f"--data ({', '.join(names or self.data)}) gives other examples, so it, the tokenizer or the "
                "template changed"
            )
        if self.tokens != earlier.tokens:
            refused.append(
                f"the vocabulary had {earlier.tokens} tokens, and the template and special tokens now make "
                f"{self.tokens}"
            )
        if self.settings["load_best_model_at_end"] and not self._follows(earlier, self.held_out, earlier.held_out):
            refused.append("--eval-data gives other examples, so the best loss so far cannot be compared")
        if refused:
            raise ShardwiseError(
                f"This run cannot be resumed: {'; '.join(refused)}.\n"
                "Restore that, or start a new --output-dir with this run's folder as --model."
            )
        return self._differences(earlier, _APPLIED + _OF_THE_RESULT)

    def _follows(self, earlier: "Identity", digests: Sequence[str], before: Sequence[str]) -> bool:
        """Whether each source gives the same examples as before, or a fix to the readers can be why it does not."""
        fixed = earlier.reader_version < self.reader_version and not self._differences(earlier, _OF_THE_EXAMPLES)
        return len(digests) == len(before) and all(
            new == old or (fixed and bool(self._reasons(new, earlier)) and new not in before)
            for new, old in zip(digests, before, strict=True)
        )

    def _reasons(self, digest: str, earlier: "Identity") -> list[str]:
        before, now = (codecs.lookup(each.settings.get("encoding", "utf-8")).name for each in (earlier, self))
        was_misread = before == "utf-8" and now.endswith(("-le", "-be"))  # UTF-16 with no mark, which is now refused
        return [*self.corrections.get(digest, ()), *[f"it is read as {now}"] * was_misread]

    def examples_corrected(self, earlier: "Identity") -> bool:
        """For a run that `changes_from` accepts. Its epochs may now have fewer or more steps."""
        return list(self.data.values()) != list(earlier.data.values())

    def best_loss_holds(self, earlier: "Identity") -> bool:
        return list(self.held_out) == list(earlier.held_out)

    def notes_on_corrections(self, earlier: "Identity") -> list[str]:
        """For a run that `changes_from` accepts."""
        notes = [
            f"An earlier shardwise read {name} differently. Now {', and '.join(self._reasons(digest, earlier))}.\n"
            "The run goes on with the corrected examples, so their order, the steps in an epoch and any held-out "
            "part may change. An edit to this source's files would look the same, and is not detected this time."
            for (name, digest), old in zip(self.data.items(), earlier.data.values(), strict=True)
            if digest != old
        ]
        corrected = self.corrections.keys() & (set(self.held_out) - set(earlier.held_out))
        if corrected and earlier.reader_version < self.reader_version:
            notes.append("The evaluation examples are corrected, so earlier losses are not compared with later ones.")
        return notes

    def _differences(self, earlier: "Identity", names: tuple[str, ...]) -> list[str]:
        before, now = ({**_BEFORE_THEY_EXISTED, **each.settings} for each in (earlier, self))
        pairs = ((name, before[name], now[name]) for name in names if name in before)
        return [f"{flag(name)} was {old} and is now {new}" for name, old, new in pairs if old != new]
