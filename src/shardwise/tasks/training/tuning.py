"""What a run trains, and how its trained weights become a model or an adapter."""

import copy
import json
import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from shardwise.compat import balancing_loss_of
from shardwise.data.vocabulary import Vocabulary
from shardwise.errors import ShardwiseError, some_of
from shardwise.formats.folder import ModelFolder
from shardwise.model import edits
from shardwise.model.edits import token_matrices
from shardwise.model.export.side_files import SideFiles
from shardwise.model.export.writing import write_adapter, write_model, write_settings
from shardwise.model.key_matching import match_tensors
from shardwise.model.lora.adding import Lora, add_lora
from shardwise.model.lora.base import adapter_base
from shardwise.model.lora.files import Adapter, adapter_in, merged
from shardwise.model.lora.starting import rows_learned_by, started_from
from shardwise.model.lora.targets import untrained_tokens
from shardwise.model.quantise import for_full_training, format_in, is_stored_quantised
from shardwise.model.spec import ModelSpec, read_json
from shardwise.options.training import TrainOptions
from shardwise.options.unused import note_unused
from shardwise.runtime.miniature import with_safe_dropout
from shardwise.weights.sources import TensorSource, same_numbers

logger = logging.getLogger(__name__)

_SPARE_ROWS = 16  # past the tokenizer's last, where an embedding has any
Weights = Mapping[str, TensorSource]
_SCOPE_FILE = "scope.json"


@dataclass(frozen=True)
class Scope:
    """What a run trains. A checkpoint records it, so that a resumed run trains the same.

    The file is part of the checkpoint, and has the format version of its manifest.
    """

    frozen: frozenset[str] = frozenset()
    """The weights that --freeze matches, or that the caller of a built model has frozen."""
    rows: frozenset[int] = frozenset()
    """The tokens, other than new ones, whose rows of the embedding and head LoRA trains."""

    @classmethod
    def read(cls, checkpoint: Path) -> "Scope":
        stored = read_json(ModelFolder(str(checkpoint)), _SCOPE_FILE) or {}
        return cls(frozenset(stored.get("frozen", ())), frozenset(stored.get("rows", ())))

    def write(self, checkpoint: Path) -> None:
        if self.frozen or self.rows:
            stored = {"frozen": sorted(self.frozen), "rows": sorted(self.rows)}
            (checkpoint / _SCOPE_FILE).write_text(json.dumps(stored))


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
        compares = options.needs.learns_from != "replies"  # dropout would blur the comparison of its sequences
        self._dropout = 0.0 if options.dropout is None and compares else options.dropout
        self.has_dropout = self._dropout != 0 or options.lora_dropout > 0
        self.first_adapter: Weights = first.tensors if first else {}
        self.side_files = SideFiles(base, vocabulary.tokenizer, options.trust_remote_code)
        self._base = _with_end_tokens(edits.with_tokens(base, vocabulary.new_ids, options.seed), vocabulary, options)
        self.writes_model = writes_model(base, options)
        if not self.writes_model and options.merge is None:
            logger.info("The base is %s, so only the adapter is saved. --merge adds a float32 model.", format_in(base))
            note_unused(options, ["save_dtype"], "without --merge, as an adapter is always float32")
        if options.router_aux_loss_coef and balancing_loss_of(base.model_class) is None:
            raise ShardwiseError(
                f"transformers has no load-balancing loss that we can add for {base.name} ({base.config.model_type}).\n"
                "Leave out --router-aux-loss-coef."
            )
        self._options, self._first, self._vocabulary = options, first, vocabulary
        self.scope = Scope(frozen := frozen_weights(base, options))
        self.frozen_since: Weights = {}
        """The weights that a resumed run trained once and are frozen now. It reads them from its checkpoint."""
        self._lora: Lora | None = None
        if not options.lora_rank:
            self._base = for_full_training(self._base)
            if frozen and vocabulary.new_ids and (fixed := frozen.intersection(token_matrices(base.skeleton()))):
                note = "%s is frozen, so its rows for new tokens such as %s keep their first values."
                logger.warning(note, min(fixed), vocabulary.tokenizer.convert_ids_to_tokens(vocabulary.new_ids.start))
            return
        if len(folders) > 1:
            raise ShardwiseError(
                f"{base.name} is an adapter, and PEFT could not load another on top of it.\n"
                "Merge it first with `shardwise export`, and train on the result."
            )
        self._files = adapter_base(base, folders[0] if folders else None, options)
        rows = _untrained_chat_tokens(base, vocabulary, frozen)
        rows |= rows_learned_by(first, base, options.lora_modules_to_save) if first else set()
        self.scope = Scope(frozen, frozenset(rows))
        self._lora = self._with_lora()

    def _with_lora(self) -> Lora:
        ids = sorted({*(new_ids := self._vocabulary.new_ids), *self.scope.rows})
        lora = replace(add_lora(self._base, self._options, self.scope.frozen, ids, bool(new_ids)), files=self._files)
        return started_from(self._first, lora) if self._first else lora

    def _go_on_with(self, stored: Scope) -> None:
        """An adapter keeps the layers and rows that it has. A full fine-tune can freeze more weights, but not fewer."""
        if self._base.built and (thawed := sorted(stored.frozen - self.scope.frozen)):
            raise ShardwiseError(
                f"This run was trained with {some_of(thawed)} frozen, and this model has not.\n"
                "Freeze the same weights, or start a new --output-dir with this run's folder as the model."
            )
        if self._lora is None:
            self.scope = Scope(stored.frozen | self.scope.frozen)
        elif stored != self.scope:
            logger.info("The run goes on training the layers and rows that its checkpoint did.")
            self.scope = stored
            self._lora = self._with_lora()

    @property
    def initial(self) -> ModelSpec:
        """The model as the run began, frozen."""
        return merged(self._base, self._lora.adapter()) if self._lora and self.first_adapter else self._base

    def spec(self, checkpoint: Path | None) -> ModelSpec:
        """Returns the model to train, with a checkpoint's weights if there is one."""
        if checkpoint:
            self._go_on_with(Scope.read(checkpoint))
        if self.scope.rows:
            tokens = some_of(self._vocabulary.tokenizer.convert_ids_to_tokens(sorted(self.scope.rows)))
            logger.info("LoRA also trains the rows of %s, which the base has not learned.", tokens)
        if self._lora is not None:
            start = self._lora.resumed(adapter_in(ModelFolder(str(checkpoint)))).spec if checkpoint else self._lora.spec
        else:
            start = self._resumed_model(checkpoint) if checkpoint else self._base
            start = replace(start, trained=start.trainable() - self.scope.frozen)
        start = replace(start, router_aux_loss_coef=self._options.router_aux_loss_coef)
        return start if self._dropout is None else with_safe_dropout(start, self._dropout)

    def save(self, folder: Path, trained: Weights) -> None:
        """Saves at full precision, as an adapter if that is what is trained."""
        self.scope.write(folder)
        if self._lora is not None:
            write_adapter(folder, self._lora.adapter(trained), self._base.generation_config, self.side_files)
        else:
            write_model(folder, self._with(trained), self.side_files, None)

    def save_all_but(self, folder: Path, trained: Collection[str]) -> Weights:
        """Saves the settings of a model whose processes save their own rows, and returns its untrained tensors."""
        self.scope.write(folder)
        write_settings(folder, self._base, self.side_files, torch.float32, packed=False)
        learned = {self._base.sources[name] for name in trained}
        return {name: source for name, source in self._with({}).sources.items() if source not in learned}

    def result(self, trained: Weights | Path) -> tuple[ModelSpec, Adapter | None]:
        """Returns the finished model, and its adapter, from the weights in training or from a checkpoint."""
        if self._lora is None:
            return self._model_in(trained) if isinstance(trained, Path) else self._with(trained), None
        if isinstance(trained, Path):
            adapter = self._lora.resumed(adapter_in(ModelFolder(str(trained)))).adapter()
        else:
            adapter = self._lora.adapter(trained)
        return merged(self._base, adapter, read_once=True), adapter

    def _with(self, trained: Weights) -> ModelSpec:
        learned = {self._base.sources[name]: source for name, source in {**self.frozen_since, **trained}.items()}
        return self._base.replacing(learned)

    def _resumed_model(self, checkpoint: Path) -> ModelSpec:
        """Untrained weights are read from the base, which outlives the checkpoint, unless they once were trained."""
        saved, base, frozen = self._model_in(checkpoint), self._base.sources, self.scope.frozen
        changed = [name for name in frozen if not same_numbers(saved.sources[name], base[name])]
        self.frozen_since = {name: saved.sources[name] for name in changed}
        return self._with({name: saved.sources[name] for name in saved.trainable() - frozen})

    def _model_in(self, checkpoint: Path) -> ModelSpec:
        stored = ModelFolder(str(checkpoint)).tensors()
        sources = match_tensors(self._base.skeleton(), stored, str(checkpoint), own_head=False)
        return replace(self._base, sources=sources)


def writes_model(spec: ModelSpec, options: TrainOptions) -> bool:
    """Whether the run ends with model/. Merging into a base that was published packed makes it many times larger."""
    if not options.lora_rank:
        return True
    if options.merge is not None:
        return options.merge
    if not (spec.has_numbers or options.load_in_4bit or options.load_in_8bit):
        return not format_in(spec)  # a plan from the config alone, which declares what the files hold
    return spec.built is not None or not is_stored_quantised(spec)  # no files may hold a built model's weights


def frozen_weights(spec: ModelSpec, options: TrainOptions) -> frozenset[str]:
    """Returns those that --freeze matches by any of their tied names, and those that a built model's caller froze."""
    frozen = spec.built.frozen if spec.built else frozenset()
    trainable = spec.trainable() if frozen or options.freeze else frozenset()
    if options.lora_rank and all(spec.sources[name].packed_bytes for name in trainable - frozen):
        frozen = frozenset()  # freezing the whole base is how it is prepared for PEFT
    for pattern in options.freeze:
        if not (matched := {source for name, source in spec.sources.items() if fnmatchcase(name, pattern)}):
            like = some_of(get_close_matches(pattern, trainable, cutoff=0))
            raise ShardwiseError(f"--freeze {pattern} matches no weight. Give a glob on whole names, such as {like}.")
        frozen |= {name for name in trainable if spec.sources[name] in matched}
    if frozen and frozen >= trainable and not options.lora_rank:
        raise ShardwiseError(
            "Every weight of this model has requires_grad=False or matches --freeze, so there is nothing to train.\n"
            "Unfreeze some. With lora_rank=16, a built model may be frozen whole."
        )
    return frozen


def _untrained_chat_tokens(base: ModelSpec, vocabulary: Vocabulary, frozen: frozenset[str]) -> set[int]:
    """The tokens of the chat template whose rows LoRA must train too, or the model would never learn to stop."""
    if not vocabulary.has_chats or (frozen and frozen.intersection(token_matrices(base.skeleton()))):
        return set()
    tokenizer, known = vocabulary.tokenizer, vocabulary.new_ids.start
    text = str(tokenizer.chat_template)
    with suppress(Exception):  # a template may put a role's token together, and may refuse this chat
        turns = [{"role": role, "content": "a"} for role in ("user", "assistant")]
        text += tokenizer.apply_chat_template(turns, tokenize=False)
    added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if index < known}
    used = {index for index, token in added.items() if token.strip() and token in text}
    ends, stops = {index for index in vocabulary.reply_end_ids if index in added}, base.generation_config.eos_token_id
    chats = not ends.isdisjoint(stops if isinstance(stops, list) else [stops])
    return untrained_tokens(base, used | ends, [*added, *range(known, known + _SPARE_ROWS)], chats=chats)


def _with_end_tokens(spec: ModelSpec, vocabulary: Vocabulary, options: TrainOptions) -> ModelSpec:
    """Records the end tokens, so that the trained model stops by itself wherever it is loaded."""
    config, generation = copy.deepcopy((spec.config, spec.generation_config))
    own, taught = generation.eos_token_id, [vocabulary.tokenizer.eos_token_id, *vocabulary.reply_end_ids]
    ends = list(dict.fromkeys([*taught, *([own] if isinstance(own, int) else own or ())]))
    generation.eos_token_id = ends if len(ends) > 1 else ends[0]
    if options.eos_token:
        config.eos_token_id = ends[0]
    if options.pad_token:
        generation.pad_token_id = vocabulary.tokenizer.pad_token_id
    return replace(spec, config=config, generation_config=generation)
