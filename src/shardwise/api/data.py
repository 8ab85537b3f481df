"""Reads data for a model, in the one way that training, evaluation and `shardwise data` share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from shardwise import migrations
from shardwise.api.opening import Opened
from shardwise.compat import Config, Model
from shardwise.data.dataset import Dataset, read_datasets
from shardwise.data.example_builder import ExampleBuilder, Limits
from shardwise.data.mixing import Mixture, shuffled
from shardwise.data.readers.containers import HubDataset
from shardwise.data.readers.split_files import TRAIN, split_of, without
from shardwise.data.tokens import MOST_TOKENS
from shardwise.data.vocabulary import Vocabulary
from shardwise.errors import ShardwiseError
from shardwise.model.edits import with_tokens
from shardwise.model.structure import find_structure, length_limit, prompt_limit
from shardwise.options.data import ReadingOptions
from shardwise.options.training import ObjectiveOptions, TrainOptions
from shardwise.options.unused import note_unused

_TEXT_BLOCK = 1024


def example_builder_for(
    opened: Opened,
    options: ReadingOptions,
    objective: ObjectiveOptions | None = None,
    time: str | None = None,
    known: int | None = None,
) -> ExampleBuilder:
    skeleton = opened.spec.skeleton()
    structure = find_structure(skeleton, opened.spec.sources)
    objective = objective or ObjectiveOptions()
    length = length_limit(
        structure, options.max_length, (structure.context or MOST_TOKENS) - _unused_positions(skeleton)
    )
    wanted = objective.needs.learns_from
    if objective.samples:
        length = prompt_limit(structure, length, objective.max_completion_length)
    ends = opened.spec.generation_config.eos_token_id
    stops = [ends] if isinstance(ends, int) else ends or []
    vocabulary = Vocabulary(opened.tokenizer, options, stops, time, known)
    inputs, targets = (min(length, _context_of(opened.spec.config, side) or length) for side in ("encoder", "decoder"))
    block = options.max_length or _TEXT_BLOCK
    limits = Limits(inputs, structure.is_encoder_decoder, structure.vocabulary, wanted, block, targets)
    return ExampleBuilder(vocabulary, limits, options.encoding)


def _unused_positions(model: Model) -> int:
    """RoBERTa and its kin count positions from after their padding index, so the first rows hold no token's."""
    tables = (module for name, module in model.named_modules() if name.endswith("embeddings.position_embeddings"))
    return max((each.padding_idx + 1 for each in tables if getattr(each, "padding_idx", None) is not None), default=0)


def _context_of(config: Config, side: str) -> int | None:
    """The encoder and the decoder each have a context of their own in LED, and in a pair of joined models."""
    own = getattr(config, f"max_{side}_position_embeddings", None)
    return own or getattr(getattr(config, side, None), "max_position_embeddings", None)


def with_new_tokens(opened: Opened, vocabulary: Vocabulary) -> Opened:
    """Gives a template's new tokens the rows that training would start them with, for evaluation."""
    return replace(opened, spec=with_tokens(opened.spec, vocabulary.new_ids, TrainOptions().seed))


@dataclass(frozen=True)
class TrainingData:
    mixture: Mixture
    held_out: Sequence[Dataset]
    questions: Sequence[Dataset]


def training_data(builder: ExampleBuilder, options: TrainOptions, scratch: Path | None) -> TrainingData:
    percentage = options.validation_split_percentage
    given = [*options.data]
    if options.dataset_name:
        given.append(HubDataset(options.dataset_name, options.dataset_config))
    if options.data_weights and len(options.data_weights) != len(given):
        raise ShardwiseError(
            f"--data-weights has {len(options.data_weights)} weights for {len(given)} sources. Give one for each."
        )
    evaluated, weights = [split_of(each, None) for each in options.eval_data], options.data_weights
    if options.held_out_seed is not None:  # a stored run that release 0.1 began keeps the split that it had
        sources, held_out = _sides_as_stored(given, options, builder, scratch, options.held_out_seed)
    else:
        rest = without([split_of(each, TRAIN) for each in given], evaluated)
        given = [each for each in rest if each is not None]
        weights = tuple(weight for weight, each in zip(weights, rest, strict=False) if each is not None)
        if not given:
            raise ShardwiseError(
                "--eval-data holds out every file of --data, which leaves nothing to train on.\n"
                "Evaluate on other files, or use --validation-split-percentage instead."
            )
        sources, held_out = _sides(read_datasets(given, options, builder, scratch, percentage=percentage))
    held_out += read_datasets(evaluated, options, builder, scratch, [source.name for source in held_out])
    note_unused_in_reading(options, [*sources, *held_out], builder)
    for source in held_out:
        source.note_overlap(sources)
    questions = [_questions(source, options, builder, scratch) for source in held_out if options.metric]
    return TrainingData(Mixture(sources, weights, options.batch_size, options.seed), held_out, questions)


def _questions(held_out: Dataset, options: TrainOptions, builder: ExampleBuilder, scratch: Path | None) -> Dataset:
    """Reads a source again. If it was split, the first reading's rule picks the rows, so none was trained on."""
    if isinstance(held_out.given, Iterator):
        raise ShardwiseError("--metric reads the held-out rows again, which a generator does not allow. Give a list.")
    percentage = options.validation_split_percentage if held_out.split else 0
    (found,) = read_datasets(
        [held_out.given], options, builder.within(wanted="answers"), scratch, percentage=percentage
    )
    return found.sides(held_out.split.is_held_out)[1] if held_out.split else found


def evaluation_data(
    builder: ExampleBuilder, given: Sequence[Any], options: ReadingOptions, split: str | None, percentage: float
) -> list[Dataset]:
    """With a `percentage`, these are the examples that training holds out of the same sources."""
    chosen = [split_of(each, split or (TRAIN if percentage else None)) for each in given]
    sources = read_datasets(chosen, options, builder, percentage=percentage)
    note_unused_in_reading(options, sources, builder)
    return _sides(sources)[1] if percentage else sources


def _sides(sources: Sequence[Dataset]) -> tuple[list[Dataset], list[Dataset]]:
    """Returns the parts to train on, and the held-out parts if the sources were read with a percentage."""
    sides = [source.sides(source.split.is_held_out) for source in sources if source.split]
    return [each[0] for each in sides] or list(sources), [each[1] for each in sides]


def _sides_as_stored(
    given: Sequence[Any], options: TrainOptions, builder: ExampleBuilder, scratch: Path | None, seed: int
) -> tuple[list[Dataset], list[Dataset]]:
    whole = [split_of(each, TRAIN) if isinstance(each, Mapping) else each for each in given]
    sources = read_datasets(whole, options, builder.within(divide_file=migrations.text_blocks), scratch)
    if not options.validation_split_percentage:
        return sources, []
    rule = partial(migrations.seeded_split, options.validation_split_percentage, seed, shuffled)
    sides = [source.sides(rule(len(source.examples.hashes))) for source in sources]
    return [each[0] for each in sides], [each[1] for each in sides]


def note_unused_in_reading(options: ReadingOptions, sources: Sequence[Dataset], builder: ExampleBuilder) -> None:
    if not builder.vocabulary.has_chats:
        note_unused(options, ["tools", "chat_template_kwargs"], "on data that has no chats")
    if builder.limits.wanted == "pairs":
        note_unused(options, ["oasst_top_k"], "on pairs, which take the best reply and the worst")
    if not any(source.tally.trees for source in sources):
        note_unused(options, ["oasst_top_k", "oasst_lang"], "on data that has no Open-Assistant trees")
