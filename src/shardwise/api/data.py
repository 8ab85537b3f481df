"""Reads data for a model, in the one way that training, evaluation and `shardwise data` share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shardwise.api.opening import Opened
from shardwise.data.containers import HubDataset
from shardwise.data.encoding import Encoder, Shape
from shardwise.data.mixing import Mixture, hold_out
from shardwise.data.sources import Source, read_sources
from shardwise.data.vocabulary import Vocabulary
from shardwise.errors import ShardwiseError
from shardwise.model.anatomy import Anatomy, find_anatomy
from shardwise.options.data import ReadingOptions
from shardwise.options.training import TrainOptions

_USUAL_LENGTH = 1024


def length_limit(anatomy: Anatomy, max_length: int | None, usual: int) -> int:
    if max_length is None:
        return min(anatomy.context or usual, usual)
    if anatomy.context is not None and max_length > anatomy.context:
        raise ShardwiseError(
            f"--max-length is {max_length}, and the model's context holds {anatomy.context}. Lower it."
        )
    return max_length


def encoder_for(opened: Opened, options: ReadingOptions, *, borrowed: bool = False) -> Encoder:
    anatomy = find_anatomy(opened.blueprint.skeleton(), opened.blueprint.sources)
    shape = Shape(
        length_limit(anatomy, options.max_length, _USUAL_LENGTH),
        anatomy.is_encoder_decoder,
        anatomy.vocabulary,
    )
    return Encoder(Vocabulary(opened.tokenizer, options, borrowed=borrowed), shape, options.encoding)


@dataclass(frozen=True)
class TrainingData:
    mixture: Mixture
    held_out: Sequence[Source]


def training_data(encoder: Encoder, options: TrainOptions, scratch: Path | None) -> TrainingData:
    given = [
        *options.data,
        *([HubDataset(options.dataset_name, options.dataset_config)] if options.dataset_name else []),
    ]
    if options.data_weights and len(options.data_weights) != len(given):
        raise ShardwiseError(
            f"--data-weights has {len(options.data_weights)} weights for {len(given)} sources. Give one for each."
        )
    sources = read_sources(given, options, encoder, scratch)
    held_out: Sequence[Source] = ()
    if options.validation_split_percentage:
        sides = [hold_out(source, options.validation_split_percentage, options.seed) for source in sources]
        sources, held_out = [side[0] for side in sides], [side[1] for side in sides]
    held_out = [
        *held_out,
        *read_sources(options.eval_data, options, encoder, scratch, [source.name for source in held_out]),
    ]
    return TrainingData(Mixture(sources, options.data_weights, options.batch_size, options.seed), held_out)
