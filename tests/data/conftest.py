import pytest

from shardwise.data.dataset import read_datasets
from shardwise.data.example_builder import ExampleBuilder, Limits
from shardwise.data.vocabulary import Vocabulary
from shardwise.options.base import parse
from shardwise.options.data import ReadingOptions
from tests.support import models


@pytest.fixture
def read():
    """Reads a source. The result's `shown` has each example as text, with the supervised parts in braces."""

    def call(source, tokenizer=None, encoder_decoder=False, **values):
        options = parse(ReadingOptions, values)
        vocabulary = Vocabulary(tokenizer or models.byte_tokenizer(), options)
        builder = ExampleBuilder(
            vocabulary,
            Limits(options.max_length or 400, encoder_decoder, max(models.VOCABULARY, len(vocabulary.tokenizer))),
            options.encoding,
        )
        (found,) = read_datasets([source], options, builder)
        assert found.tally.read == found.tally.used + found.tally.dropped.total()
        vars(found)["shown"] = [_show(vocabulary.tokenizer, example, encoder_decoder) for example in found.examples]
        return found

    return call


def _show(tokenizer, example, encoder_decoder):
    if encoder_decoder:
        return tokenizer.decode(example.input_ids), tokenizer.decode(example.labels)
    text, run = "", []
    for at, label in enumerate(example.labels):
        run.append(example.input_ids[at])
        if at + 1 == len(example.labels) or (label == -100) != (example.labels[at + 1] == -100):
            text += tokenizer.decode(run) if label == -100 else "{" + tokenizer.decode(run) + "}"
            run = []
    return text.replace("<|endoftext|>", "$")
