"""Reads data for a model, in the one way that training, evaluation and `shardwise data` share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shardwise.api.opening import Opened
from shardwise.data.dataset import Dataset, read_datasets
from shardwise.data.example_builder import ExampleBuilder, Limits
from shardwise.data.formats.kinds import Wanted
from shardwise.data.mixing import Mixture, hold_out
from shardwise.data.readers.containers import HubDataset
from shardwise.data.vocabulary import Rendering, Vocabulary
from shardwise.errors import ShardwiseError
from shardwise.model.edits import with_tokens
from shardwise.model.structure import find_structure, length_limit
from shardwise.options.data import ReadingOptions
from shardwise.options.objective import ObjectiveOptions
from shardwise.options.training import TrainOptions
from shardwise.options.unused import note_unused

_USUAL_LENGTH = 1024


WANTED: dict[str, Wanted] = {"sft": "replies", "distill": "replies", "dpo": "pairs", "grpo": "prompts"}


def example_builder_for(
    opened: Opened,
    options: ReadingOptions,
    objective: ObjectiveOptions | None = None,
    rendering: Rendering | None = None,
    *,
    borrowed: bool = False,
    known: int | None = None,
) -> ExampleBuilder:
    structure = find_structure(opened.spec.skeleton(), opened.spec.sources)
    objective = objective or ObjectiveOptions()
    length, wanted = length_limit(structure, options.max_length, _USUAL_LENGTH), WANTED[objective.objective]
    if wanted == "prompts" and structure.context is not None:
        room = structure.context - objective.max_completion_length
        if room < 1:
            raise ShardwiseError(
                f"--max-completion-length {objective.max_completion_length} leaves no room for a prompt in the "
                f"model's context of {structure.context}. Lower it."
            )
        length = length if structure.is_encoder_decoder else min(length, room)
    ends = opened.spec.generation_config.eos_token_id
    stops = [ends] if isinstance(ends, int) else ends or []
    vocabulary = Vocabulary(opened.tokenizer, options, stops, rendering or Rendering(), borrowed=borrowed, known=known)
    limits = Limits(length, structure.is_encoder_decoder, structure.vocabulary, wanted)
    return ExampleBuilder(vocabulary, limits, options.encoding)


def with_new_tokens(opened: Opened, vocabulary: Vocabulary) -> Opened:
    """For evaluation: a template's new tokens get the rows that training would start them with."""
    return replace(opened, spec=with_tokens(opened.spec, vocabulary.new_ids, TrainOptions().seed))


@dataclass(frozen=True)
class TrainingData:
    mixture: Mixture
    held_out: Sequence[Dataset]


def training_data(builder: ExampleBuilder, options: TrainOptions, scratch: Path | None) -> TrainingData:
    given = [
        *options.data,
        *([HubDataset(options.dataset_name, options.dataset_config)] if options.dataset_name else []),
    ]
    if options.data_weights and len(options.data_weights) != len(given):
        raise ShardwiseError(
            f"--data-weights has {len(options.data_weights)} weights for {len(given)} sources. Give one for each."
        )
    sources = read_datasets(given, options, builder, scratch)
    held_out: Sequence[Dataset] = ()
    if options.validation_split_percentage:
        sides = [hold_out(source, options.validation_split_percentage, options.seed) for source in sources]
        sources, held_out = [side[0] for side in sides], [side[1] for side in sides]
    held_out = [
        *held_out,
        *read_datasets(options.eval_data, options, builder, scratch, [source.name for source in held_out]),
    ]
    note_unused_in_reading(options, [*sources, *held_out], builder)
    return TrainingData(Mixture(sources, options.data_weights, options.batch_size, options.seed), held_out)


def note_unused_in_reading(options: ReadingOptions, sources: Sequence[Dataset], builder: ExampleBuilder) -> None:
    if not builder.vocabulary.has_chats:
        note_unused(options, ["tools", "chat_template_kwargs"], "on data that has no chats")
    if builder.limits.wanted == "pairs":
        note_unused(options, ["oasst_top_k"], "on pairs, which take the best reply and the worst")
    if not any(source.tally.trees for source in sources):
        note_unused(options, ["oasst_top_k", "oasst_lang"], "on data that has no Open-Assistant trees")
