import pytest

from shardwise.data.encoding import Encoder, Shape
from shardwise.data.sources import read_sources
from shardwise.data.vocabulary import Vocabulary
from shardwise.options.base import parse
from shardwise.options.data import ReadingOptions
from tests.support import models


@pytest.fixture
def read():
    """Reads a source. The result's `shown` has each example as text, with the supervised parts in braces."""

    def call(source, tokenizer=None, paired=False, **values):
        options = parse(ReadingOptions, values)
        vocabulary = Vocabulary(tokenizer or models.byte_tokenizer(), options)
        encoder = Encoder(
            vocabulary,
            Shape(options.max_length or 400, paired, max(models.VOCABULARY, len(vocabulary.tokenizer))),
            options.encoding,
        )
        (found,) = read_sources([source], options, encoder)
        assert found.tally.read == found.tally.used + found.tally.dropped.total()
        vars(found)["shown"] = [_show(vocabulary.tokenizer, example, paired) for example in found.examples]
        return found

    return call


def _show(tokenizer, example, paired):
    if paired:
        return tokenizer.decode(example.input_ids), tokenizer.decode(example.labels)
    text, run = "", []
    for at, label in enumerate(example.labels):
        run.append(example.input_ids[at])
        if at + 1 == len(example.labels) or (label == -100) != (example.labels[at + 1] == -100):
            text += tokenizer.decode(run) if label == -100 else "{" + tokenizer.decode(run) + "}"
            run = []
    return text.replace("<|endoftext|>", "$")
