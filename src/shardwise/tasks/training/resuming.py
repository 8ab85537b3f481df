"""Decides whether a run may go on from what an earlier one saved. Each difference is applied or refused."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise import migrations
from shardwise.errors import ShardwiseError
from shardwise.model.identity import ModelIdentity, difference
from shardwise.options.base import flag, names_of
from shardwise.options.data import ReadingOptions
from shardwise.options.training import LoraOptions, ObjectiveOptions, OptimizerOptions
from shardwise.weights.sources import TensorSource

# These decide what the saved weights, optimizer state and position in the data mean.
_FIXED = (
    *("optimizer", "batch_size", "seed", "max_length", "data_weights", "validation_split_percentage"),
    *("src_lang", "tgt_lang", "freeze"),
    *names_of(LoraOptions),
    *("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "llm_int8_skip_modules"),
    "quantize_experts",
    *("objective", "teacher_model", "ref_model"),
)
_APPLIED = (
    *(name for name in (*names_of(OptimizerOptions), *names_of(ObjectiveOptions)) if name not in _FIXED),
    *("dtype", "early_stopping_patience", "save_dtype", "merge", "load_best_model_at_end", "metric_for_best_model"),
)
# These change the examples by themselves. Those left out are what a stricter reader may ask the user to add.
_OF_THE_EXAMPLES = (
    *(name for name in names_of(ReadingOptions) if name not in ("skip_bad_rows", "encoding")),
    "tokenizer",
    "dataset_config",
)

READER_VERSION = 4
"""Raised whenever a release makes the same files give other examples."""


@dataclass(frozen=True)
class Identity:
    """What makes two runs the same run. It is stored in run.json and in each checkpoint."""

    settings: Mapping[str, Any]
    model: ModelIdentity
    frozen_model: ModelIdentity | None
    """The teacher or the reference."""
    data: Mapping[str, str]
    """A hash of each source's examples, so a change of tokenizer or template shows too."""
    held_out: Sequence[str]
    tokens: int
    """The size of the vocabulary, with any new tokens."""
    rendering: Mapping[str, Any]
    """Holds the `time` that the chat template printed, if it prints one."""
    reader_version: int = READER_VERSION


@dataclass(frozen=True)
class Continuation:
    """How a run goes on from a stored one."""

    changes: Sequence[str]
    """The changed settings, which apply from here on."""
    notes: Sequence[str]
    examples_corrected: bool
    """If so, an epoch may have fewer or more steps than it had."""
    best_loss_holds: bool


@dataclass(frozen=True)
class ResumeCheck:
    """The run that a command describes, with what is needed to compare it with a stored one."""

    identity: Identity
    sources: Mapping[str, TensorSource]
    frozen_sources: Mapping[str, TensorSource]
    files: Sequence[Path]
    """The files that its examples come from."""
    ignored: Collection[str]
    """The options that have no effect on it."""
    corrections: Sequence[str]
    """The reasons why an earlier release may have made other examples of its files."""

    def continuing(self, stored: Mapping[str, Any], record: Path) -> Continuation:
        """`stored` is the identity in the file `record`. A change that cannot be applied is refused."""
        now = self.identity
        earlier = Identity(
            **migrations.run_identity(stored, now.model, self.sources, now.frozen_model, self.frozen_sources)
        )
        if refused := self._differences(earlier, _FIXED) or list(self._other_inputs(earlier, record)):
            raise ShardwiseError(
                f"This run cannot be resumed: {'; '.join(refused)}.\n"
                "Restore that, or start a new --output-dir with this run's folder as --model."
            )
        pairs = zip(now.data.items(), earlier.data.values(), strict=True)
        corrected, notes = [name for (name, digest), old in pairs if digest != old], []
        if corrected:
            reasons = "; ".join(self.corrections) or "CHANGELOG.md lists the corrections"
            notes.append(
                f"An earlier shardwise read {', '.join(corrected)} differently: {reasons}.\n"
                "The run goes on with today's examples, so their order and the steps in an epoch may change."
            )
        other_measure = self._differences(earlier, ["loss", "metric_for_best_model"])
        holds = not other_measure and list(now.held_out) == list(earlier.held_out)
        if earlier.reader_version < now.reader_version and earlier.held_out:
            holds = holds and migrations.same_evaluation_loss(earlier.settings)
            if not holds:
                notes.append("The evaluation is corrected, so earlier losses are not compared with later ones.")
        return Continuation(self._differences(earlier, _APPLIED), notes, bool(corrected), holds)

    def _other_inputs(self, earlier: Identity, record: Path) -> Iterator[str]:
        now, frozen = self.identity, earlier.frozen_model
        if other := difference(earlier.model, now.model):
            yield f"--model has {other} than {earlier.settings['model']} had"
        elif now.frozen_model and frozen and (other := difference(frozen, now.frozen_model)):
            yield f"the teacher or the reference has {other} than it had"
        elif doubt := self._doubt(earlier, record, list(now.data.values()), list(earlier.data.values())):
            names = [name for name, digest in now.data.items() if digest not in earlier.data.values()]
            yield f"--data ({', '.join(names or now.data)}) gives other examples, {doubt}"
        if now.tokens != earlier.tokens:
            yield (
                f"the vocabulary had {earlier.tokens} tokens, and the template and special tokens now make {now.tokens}"
            )
        if now.settings["load_best_model_at_end"] and self._doubt(earlier, record, now.held_out, earlier.held_out):
            yield "--eval-data gives other examples, so the best loss so far cannot be compared"

    def _doubt(self, earlier: Identity, record: Path, digests: Sequence[str], before: Sequence[str]) -> str | None:
        """Why these examples cannot follow the earlier ones. An earlier release's may differ, if its files do not."""
        if list(digests) == list(before):
            return None
        if changed := self._differences(earlier, _OF_THE_EXAMPLES, defaults_too=True):
            return f"as {changed[0]}"
        reordered = len(digests) != len(before) or any(
            new != old and new in before for new, old in zip(digests, before, strict=True)
        )
        if reordered or earlier.reader_version == self.identity.reader_version:
            return "so it, the tokenizer or the template changed"
        if edited := migrations.written_after(self.files, record):
            return f"and {edited} was written after {record}. If it was only copied, touch {record.name}"
        return None

    def _differences(self, earlier: Identity, names: Iterable[str], *, defaults_too: bool = False) -> list[str]:
        """A default length is compared only if `defaults_too`, as the examples show it. --freeze has no order."""
        before, now = earlier.settings, self.identity.settings
        skipped = {*self.ignored} | ({"freeze"} if set(before["freeze"]) == set(now["freeze"]) else set())
        if not defaults_too and None in (before.get("max_length"), now.get("max_length")):
            skipped.add("max_length")
        changed = [name for name in names if name in before and name not in skipped and before[name] != now[name]]
        return [f"{flag(name)} was {before[name]} and is now {now[name]}" for name in changed]
