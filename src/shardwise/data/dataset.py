"""Reads a source into a store of examples, and reports what became of its rows."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy

from shardwise.data.example_builder import CutExample, ExampleBuilder, Limits
from shardwise.data.forms.records import Entry, RowCounts, read_entries
from shardwise.data.readers.containers import TextFile, name_of
from shardwise.data.readers.rows import BadRow, Pair
from shardwise.data.splitting import Split
from shardwise.data.store import ExampleStore
from shardwise.errors import ShardwiseError, printable, some_of
from shardwise.machine.atomic import writing
from shardwise.options.data import ReadingOptions
from shardwise.progress import progress
from shardwise.runtime.examples import Example, Preference, Question

logger = logging.getLogger(__name__)

_BATCH_CHARACTERS = 1 << 16
_NO_TARGET = "no reply or text to learn"
_CUT_AWAY = "truncation leaves no target"
_ALIKE = "chosen and rejected are the same"
_TOO_LONG = "the prompt is too long"
_OF_LENGTH = {_CUT_AWAY, _TOO_LONG}


@dataclass(frozen=True)
class Dataset:
    name: str
    examples: ExampleStore
    tally: RowCounts
    split: Split | None = None
    """Says which examples are held out, if the source was read with a percentage."""
    given: Any = None  # the source, for reading it again

    def sides(self, is_held_out: Callable[[int, int], bool]) -> tuple["Dataset", "Dataset"]:
        """Returns the part to train on, and the held-out part. The function gets each example's group and rank."""
        with writing(self.examples.folder):
            training = self.examples.part(lambda group, rank: not is_held_out(group, rank))
            held_out = self.examples.part(is_held_out)
        if not (len(training) and len(held_out)):
            advice = "Raise --max-length, add" if _OF_LENGTH & {*self.tally.dropped} else "Add"
            raise ShardwiseError(
                f"{self.name} is too small to hold any of it out.\n"
                f"{advice} data, or drop --validation-split-percentage."
            )
        return replace(self, examples=training), replace(self, examples=held_out)

    def note_overlap(self, others: Iterable["Dataset"]) -> None:
        """Warns of rows that are also in the `others`, where a model may have learned them by heart."""
        for other in others:
            if count := numpy.isin(self.examples.hashes, other.examples.hashes).sum():
                logger.warning("%s", printable(f"Rows of {self.name} that are also in {other.name}: {count:,}."))

    def summary(self) -> str:
        tally, examples = self.tally, self.examples
        noun = "prompts for --metric" if tally.wanted == "answers" else "examples"
        duplicates = len(examples.hashes) - len(numpy.unique(examples.hashes))
        dropped = "".join(f", {count:,} dropped ({reason})" for reason, count in tally.dropped.items())
        return printable(
            f"{self.name}: {tally.read:,} rows read, {tally.used:,} used{dropped}. "
            f"{len(examples):,} {noun}, {tally.cut:,} cut; {examples.tokens:,} tokens, {examples.targets:,} "
            "supervised; "
            f"mean length {examples.tokens / max(len(examples), 1):.0f}, longest {examples.longest}."
            + (f"\nRows that duplicate an earlier one: {duplicates:,}." if duplicates else "")
            + (f"\nThe first bad row is {tally.first_bad}" if tally.first_bad else "")
            + "".join(f"\n{line}" for line in tally.remarks.lines())
        )


def read_datasets(
    given: Sequence[Any],
    options: ReadingOptions,
    builder: ExampleBuilder,
    folder: Path | None = None,
    other_names: Sequence[str] = (),
    *,
    report: bool = True,
    percentage: float = 0,
) -> list[Dataset]:
    """Returns one data set for each source, with distinct names. The temporary files go in `folder`."""
    sources, folder = list[Dataset](), folder or Path(tempfile.gettempdir())
    for each in given:
        name, taken = name_of(each), {*other_names, *(source.name for source in sources)}
        name = next(n for n in (name, *(f"{name}_{i + 2}" for i in range(len(taken)))) if n not in taken)
        with writing(folder):
            store = ExampleStore(builder.limits.encoder_decoder, folder, sources[-1].examples if sources else None)
            split = Split(percentage, options.encoding) if percentage else None
            source = Dataset(name, store, RowCounts(options.skip_bad_rows, builder.limits.wanted), split, each)
            _fill(source, read_entries(each, options, source.tally), builder)
        if report:
            notable = source.tally.dropped or source.tally.cut or source.tally.remarks.lines()
            logger.log(logging.WARNING if notable else logging.INFO, "%s", source.summary())
        if lost := builder.lost_characters():
            characters = some_of(map(repr, lost), 20)
            logger.warning("%s: the tokenizer loses or changes these characters: %s.", printable(name), characters)
        sources.append(source)
    return sources


def rows_in(sources: Iterable[Dataset]) -> Iterator[Mapping[str, Any]]:
    """Yields the columns of each question."""
    return (each.row for source in sources for each in source.examples if isinstance(each, Question))


def _fill(source: Dataset, entries: Iterable[Entry], builder: ExampleBuilder) -> None:
    name = source.name
    with progress("Rows", None) as advance:
        for batch in _batches(source.split.ranked(entries) if source.split else entries):
            builder.prepare(record for entry in batch for record in entry.records)
            for entry in batch:
                try:
                    _store(entry, builder, source)
                except (BadRow, RecursionError) as error:
                    source.tally.bad(entry.where, error, entry.rows)
            advance(sum(entry.rows for entry in batch), printable(name))
        source.examples.flush()
    if not len(source.examples):
        remedy = "Raise --max-length." if _OF_LENGTH & {*source.tally.dropped} else "Check the file, or leave it out."
        raise ShardwiseError(f"{source.summary()}\nSo {name} has nothing to learn from. {remedy}")


def _batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch, size = [], 0
    for entry in entries:
        batch.append(entry)
        record = entry.records[0]
        if isinstance(record, Pair):
            size += 2 * len(record.prompt) + len(record.completion) + 64
        else:
            size += len(record) + 32 if isinstance(record, str) else _BATCH_CHARACTERS
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _store(entry: Entry, builder: ExampleBuilder, source: Dataset) -> None:
    tally, stored, reasons = source.tally, 0, list[str]()
    # A list, so that a bad record raises before any example of the entry is stored.
    for examples in [builder.examples(record, tally.remarks) for record in entry.records]:
        for whole in examples:
            example = builder.shortened(whole)
            if not (reason := _unusable(whole, example, builder.limits)):
                new_group = not stored or isinstance(entry.records[0], TextFile)
                source.examples.add(example, new_group=new_group, rank=entry.rank)
                stored += 1
                tally.cut += example is not whole or isinstance(whole, CutExample)
            elif reason != _NO_TARGET:
                reasons.append(reason)
    if stored:
        tally.used += entry.rows
        tally.cut += reasons.count(_CUT_AWAY)
    elif entry.rows:
        tally.dropped[reasons[0] if reasons else _NO_TARGET] += entry.rows


def _unusable(whole: Example, shortened: Example, limits: Limits) -> str | None:
    if isinstance(whole, Question):
        leaves_no_room = limits.wanted == "answers" and len(whole.input_ids) == limits.max_length
        if shortened is not whole or leaves_no_room:
            return _TOO_LONG
        return None if whole.input_ids else "the prompt is empty"
    if not all(each.targets(limits.encoder_decoder) for each in shortened.sequences):
        return _NO_TARGET if shortened is whole else _CUT_AWAY
    if isinstance(shortened, Preference) and shortened.sequences[0] == shortened.rejected:
        return _ALIKE if shortened is whole else _CUT_AWAY
    return None
