"""`shardwise data`."""

import json
import sys
from itertools import groupby, islice

from rich.text import Text

from shardwise.api.data import example_builder_for, note_unused_in_reading
from shardwise.api.opening import open_model
from shardwise.cli.starting import Command
from shardwise.data.dataset import Dataset, read_datasets
from shardwise.data.example_builder import ExampleBuilder
from shardwise.data.readers.rows import IsPair
from shardwise.data.readers.split_files import TRAIN, split_of
from shardwise.errors import ShardwiseError, printable
from shardwise.machine.process import process_settings
from shardwise.options.data import ReadingOptions
from shardwise.options.evaluation import FileOptions
from shardwise.options.training import ObjectiveName, ObjectiveOptions
from shardwise.runtime.examples import IGNORED, Example, Preference, Question
from shardwise.terminal import Console

_SHOWN = 3
_OPEN, _CLOSE = "[[", "]]"


@process_settings()
def run(
    command: Command, files: FileOptions, reading: ReadingOptions, objective: ObjectiveName | None, limit: int | None
) -> None:
    chosen = [split_of(each, files.split or TRAIN) for each in files.data]
    opened, as_json = open_model(command.model, command.loading, weights=False), command.reporting.json

    def read(objective: ObjectiveName) -> tuple[ExampleBuilder, list[Dataset]]:
        builder = example_builder_for(opened, reading, ObjectiveOptions(objective=objective, max_completion_length=1))
        return builder, read_datasets(chosen, reading, builder, report=as_json)

    try:
        builder, sources = read(objective or "sft")
    except ShardwiseError as error:
        if objective or not isinstance(error.__cause__, IsPair):
            raise
        builder, sources = read("dpo")
    note_unused_in_reading(reading, sources, builder)
    for at, source in enumerate(sources):
        source.note_overlap(sources[:at])
    console = Console(sys.stdout)
    for source in sources:
        if as_json:
            for example in islice(source.examples, limit):
                sides = {side: {"input_ids": each.input_ids, "labels": each.labels} for side, each in _sides(example)}
                print(json.dumps(sides.get("", sides)))
            continue
        for number, example in enumerate(islice(source.examples, limit or _SHOWN), 1):
            encoder_decoder = builder.limits.encoder_decoder
            counts = f"{example.length(encoder_decoder)} tokens, {example.targets(encoder_decoder)} supervised"
            heading = f"{source.name}, example {number}: {counts}, between {_OPEN} and {_CLOSE}"
            console.print(heading, style="bold")
            for side, each in _sides(example):
                console.print(*[f"{side}:"] * bool(side), _marked(each, builder), end="\n\n")
        console.print(source.summary())


def _sides(example: Example) -> list[tuple[str, Example]]:
    if isinstance(example, Preference):
        return list(zip(("chosen", "rejected"), example.sequences, strict=True))
    return [("", example.answered([]) if isinstance(example, Question) else example)]


def _marked(example: Example, builder: ExampleBuilder) -> Text:
    if builder.limits.encoder_decoder:
        runs = [
            (False, list(example.input_ids)),
            (True, [label for label in example.labels if label != IGNORED]),
        ]
    else:
        pairs = groupby(zip(example.input_ids, example.labels, strict=True), lambda pair: pair[1] != IGNORED)
        runs = [(supervised, [token for token, _ in members]) for supervised, members in pairs]
    text = Text()
    for supervised, ids in runs:
        words = printable(builder.vocabulary.tokenizer.decode(ids))  # rich would drop a carriage return
        text.append(f"{_OPEN}{words}{_CLOSE}" if supervised else words, "green" if supervised else "dim")
    return text
