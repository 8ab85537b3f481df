"""Decides whether a run may go on from what an earlier one saved. Each difference is applied or refused."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.options.base import flag, names_of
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
)
_APPLIED = (*(name for name in names_of(OptimizerOptions) if name not in _FIXED), "dtype")
_OF_THE_RESULT = ("save_dtype", "merge", "load_best_model_at_end")


@dataclass(frozen=True)
class Identity:
    """What makes two runs the same run."""

    settings: Mapping[str, Any]
    model: str
    data: Mapping[str, str]
    """A hash of each source's examples, so a change of tokenizer or template shows too."""
    held_out: Sequence[str]
    tokens: int
    """In the vocabulary, with any new ones."""

    def changes_from(self, earlier: "Identity") -> list[str]:
        """The changes that will be applied."""
        refused = self._differences(earlier, _FIXED)
        if self.model != earlier.model and not refused:
            refused.append(f"--model has other weights than {earlier.settings['model']} had")
        if list(self.data.values()) != list(earlier.data.values()) and not refused:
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
        if self.settings["load_best_model_at_end"] and list(self.held_out) != list(earlier.held_out):
            refused.append("--eval-data gives other examples, so the best loss so far cannot be compared")
        if refused:
            raise ShardwiseError(
                f"This run cannot be resumed: {'; '.join(refused)}.\n"
                "Restore that, or start a new --output-dir with this run's folder as --model."
            )
        return self._differences(earlier, _APPLIED + _OF_THE_RESULT)

    def _differences(self, earlier: "Identity", names: tuple[str, ...]) -> list[str]:
        pairs = ((name, earlier.settings[name], self.settings[name]) for name in names if name in earlier.settings)
        return [f"{flag(name)} was {old} and is now {new}" for name, old, new in pairs if old != new]
