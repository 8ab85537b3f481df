"""`shardwise data`."""

import json
import sys
from collections.abc import Sequence
from itertools import groupby, islice

from rich.console import Console
from rich.text import Text

from shardwise.api.data import encoder_for
from shardwise.api.opening import open_model
from shardwise.cli.terminal import inert
from shardwise.data.encoding import Encoder
from shardwise.data.sources import read_sources
from shardwise.model.examples import IGNORED, Example
from shardwise.options.data import ReadingOptions
from shardwise.options.model import ModelOptions

_SHOWN = 3
_OPEN, _CLOSE = "[[", "]]"


def run(
    files: Sequence[str],
    model: str,
    reading: ReadingOptions,
    loading: ModelOptions,
    limit: int | None,
    as_json: bool,
) -> None:
    encoder = encoder_for(open_model(model, loading, weights=False), reading)
    sources = read_sources(files, reading, encoder, report=as_json)
    console = Console(file=sys.stdout, markup=False, highlight=False, emoji=False, soft_wrap=True)
    for source in sources:
        if as_json:
            for example in islice(source.examples, limit):
                print(json.dumps({"input_ids": example.input_ids, "labels": example.labels}))
            continue
        for number, example in enumerate(islice(source.examples, limit or _SHOWN), 1):
            paired = encoder.shape.encoder_decoder
            counts = f"{example.length(paired)} tokens, {example.targets(paired)} supervised"
            console.print(f"{source.name}, example {number}: {counts}, between {_OPEN} and {_CLOSE}", style="bold")
            console.print(_marked(example, encoder), end="\n\n")
        console.print(source.summary())


def _marked(example: Example, encoder: Encoder) -> Text:
    if encoder.shape.encoder_decoder:
        runs = [
            (False, list(example.input_ids)),
            (True, [label for label in example.labels if label != IGNORED]),
        ]
    else:
        pairs = groupby(zip(example.input_ids, example.labels, strict=True), lambda pair: pair[1] != IGNORED)
        runs = [(supervised, [token for token, _ in members]) for supervised, members in pairs]
    text = Text()
    for supervised, ids in runs:
        words = inert(encoder.vocabulary.tokenizer.decode(ids))
        text.append(f"{_OPEN}{words}{_CLOSE}" if supervised else words, "green" if supervised else "dim")
    return text
