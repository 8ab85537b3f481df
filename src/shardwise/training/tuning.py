"""What a run trains, and how its trained weights become a model or an adapter."""

import copy
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from shardwise.data.vocabulary import Vocabulary
from shardwise.errors import ShardwiseError
from shardwise.files.folder import ModelFolder
from shardwise.hf_internals import balancing_loss_of
from shardwise.model import edits
from shardwise.model.adapter_files import Adapter, merged, read_adapter
from shardwise.model.edits import token_matrices
from shardwise.model.export import write_adapter, write_model, write_settings
from shardwise.model.exporting.side_files import SideFiles
from shardwise.model.key_matching import match_tensors
from shardwise.model.lora import Lora, add_lora
from shardwise.model.lora_init import started_from
from shardwise.model.quantise import format_in, is_stored_quantised, quantised_part, refuse_full_training
from shardwise.model.spec import ModelSpec
from shardwise.options.training import TrainOptions
from shardwise.options.unused import note_unused
from shardwise.weights.quantised import Quantising
from shardwise.weights.sources import TensorSource

logger = logging.getLogger(__name__)

_ALIKE = 0.99  # the cosine of two rows
Weights = Mapping[str, TensorSource]


class Tuning:
    def __init__(
        self,
        base: ModelSpec,
        folders: Sequence[ModelFolder],
        vocabulary: Vocabulary,
        options: TrainOptions,
        first: Adapter | None = None,
    ) -> None:
        """LoRA goes on from the `first` adapter, if there is one."""
        self._dropout = 0.0 if options.dropout is None and options.objective in ("dpo", "grpo") else options.dropout
        self.has_dropout = self._dropout != 0 or options.lora_dropout > 0
        self.first_adapter: Weights = first.tensors if first else {}
        self.side_files = SideFiles(base, vocabulary.tokenizer, options.trust_remote_code)
        self._base = _with_end_tokens(edits.with_tokens(base, vocabulary.new_ids, options.seed), vocabulary, options)
        self._lora, self._quantisation = (
            None,
            options if any(isinstance(quantised_part(each), Quantising) for each in base.sources.values()) else None,
        )
        self.writes_model = writes_model(base, options)
        if not self.writes_model and options.merge is None:
            logger.info("The base is %s, so only the adapter is saved. --merge adds a float32 model.", format_in(base))
            note_unused(options, ["save_dtype"], "without --merge, as an adapter is always float32")
        self._router_aux_loss_coef = options.router_aux_loss_coef
        if options.router_aux_loss_coef and balancing_loss_of(base.model_class) is None:
            raise ShardwiseError(
                f"transformers has no load-balancing loss that we can add for {base.name} ({base.config.model_type}).\n"
                "Leave out --router-aux-loss-coef."
            )
        if not options.lora_rank:
            refuse_full_training(base)
        if options.lora_rank:
            if len(folders) > 1:
                raise ShardwiseError(
                    f"{base.name} is an adapter, and PEFT could not load another on top of it.\n"
                    "Merge it first with `shardwise export`, and train on the result."
                )
            name = _lasting_name(base.name)
            self._lora = add_lora(self._base, options, vocabulary.new_ids, options.seed, name, options.revision)
            self._lora = replace(self._lora, spec=started_from(first, self._lora)) if first else self._lora
            _note_untrained_ends(base, self._lora, vocabulary)

    @property
    def generation_config(self) -> Any:
        return self._base.generation_config

    @property
    def initial(self) -> ModelSpec:
        """The model as the run began, frozen."""
        if self._lora is None or not self.first_adapter:
            return self._base
        start = self._lora.spec
        return merged(self._base, self._lora.adapter({name: start.sources[name] for name in start.trained}))

    def spec(self, checkpoint: Path | None) -> ModelSpec:
        """The model to train, with a checkpoint's weights if there is one."""
        if self._lora is not None:
            start = self._lora.resumed(self._adapter_in(checkpoint)) if checkpoint else self._lora.spec
        else:
            start = self._model_in(checkpoint) if checkpoint else self._base
            start = replace(start, trained=start.trainable())
        start = replace(start, router_aux_loss_coef=self._router_aux_loss_coef)
        return start if self._dropout is None else edits.with_dropout(start, self._dropout)

    def save(self, folder: Path, trained: Weights) -> None:
        """At full precision, as an adapter if that is what is trained."""
        if self._lora is not None:
            write_adapter(
                folder, self._noted(self._lora.adapter(trained)), self._base.generation_config, self.side_files
            )
        else:
            write_model(folder, self._with(trained), self.side_files, torch.float32)

    def save_all_but(self, folder: Path, trained: Collection[str]) -> Weights:
        """For a full fine-tune whose processes save their own rows. Returns the other tensors, which are not saved."""
        write_settings(folder, self._base, self.side_files, torch.float32, packed=False)
        learned = {self._base.sources[name] for name in trained}
        return {name: source for name, source in self._base.sources.items() if source not in learned}

    def result(self, trained: Weights | Path) -> tuple[ModelSpec, Adapter | None]:
        """The finished model, and its adapter, from the weights in training or from a checkpoint."""
        if self._lora is None:
            return self._model_in(trained) if isinstance(trained, Path) else self._with(trained), None
        adapter = self._adapter_in(trained) if isinstance(trained, Path) else self._lora.adapter(trained)
        return merged(self._base, adapter, read_once=True), self._noted(adapter)

    def _noted(self, adapter: Adapter) -> Adapter:
        return replace(adapter, quantisation=self._quantisation)

    def _with(self, trained: Weights) -> ModelSpec:
        learned = {self._base.sources[name]: source for name, source in trained.items()}
        return replace(self._base, sources={name: learned.get(old, old) for name, old in self._base.sources.items()})

    def _model_in(self, checkpoint: Path) -> ModelSpec:
        stored = ModelFolder(str(checkpoint)).tensors()
        return replace(
            self._base, sources=match_tensors(self._base.skeleton(), stored, str(checkpoint), own_head=False)
        )

    @staticmethod
    def _adapter_in(checkpoint: Path) -> Adapter:
        adapter = read_adapter(ModelFolder(str(checkpoint)))
        assert adapter is not None, "the settings of a LoRA run were checked against the checkpoint's"
        return adapter


def writes_model(spec: ModelSpec, options: TrainOptions) -> bool:
    """Whether the run ends with model/. Merging into a base that was published packed makes it many times larger."""
    if not options.lora_rank:
        return True
    return not is_stored_quantised(spec) if options.merge is None else options.merge


def _note_untrained_ends(base: ModelSpec, lora: Lora, vocabulary: Vocabulary) -> None:
    """A base model's spare tokens have almost equal rows in its head, which LoRA on the blocks cannot tell apart."""
    head = token_matrices(base.skeleton())[-1]
    source = base.sources[head]
    if not (vocabulary.has_chats and source.has_numbers) or head in lora.spec.trained:
        return
    added = [index for index in vocabulary.tokenizer.added_tokens_decoder if index < vocabulary.new_ids.start][:256]
    rows = torch.nn.functional.normalize(source.gather(added).float(), dim=1) if added else torch.empty(0)
    own = base.generation_config.eos_token_id
    for end in {*vocabulary.reply_end_ids} & {*added} - {
        *(own if isinstance(own, list) else [own])
    }:  # it stops at those
        if (rows @ rows[added.index(end)] > _ALIKE).sum() > 1:
            logger.warning(
                "Replies end with %s, which this model seems never to have been trained on. With LoRA alone it may "
                "not learn to stop. Add --lora-modules-to-save %s.",
                *(vocabulary.tokenizer.convert_ids_to_tokens(end), head.rpartition(".")[0]),
            )


def _lasting_name(name: str) -> str:
    """It holds in any working folder. A GGUF file keeps its own name, by which its other parts are found."""
    path = Path(name)
    if path.is_file():
        return str(path.parent.resolve() / path.name)
    return str(path.resolve()) if path.exists() else name


def _with_end_tokens(spec: ModelSpec, vocabulary: Vocabulary, options: TrainOptions) -> ModelSpec:
    """So that the trained model stops by itself wherever it is loaded."""
    config, generation = copy.deepcopy((spec.config, spec.generation_config))
    own = generation.eos_token_id
    ends = list(dict.fromkeys([*vocabulary.end_ids, *([own] if isinstance(own, int) else own or ())]))
    generation.eos_token_id = ends if len(ends) > 1 else ends[0]
    if options.eos_token:
        config.eos_token_id = ends[0]
    if options.pad_token:
        generation.pad_token_id = vocabulary.tokenizer.pad_token_id
    return replace(spec, config=config, generation_config=generation)
