"""Turns an adapter, a checkpoint or any other model into a plain model folder."""

import gc
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from shardwise.api.opening import Opened, open_model
from shardwise.api.session import Session
from shardwise.data.tokens import encode_prompt
from shardwise.errors import ShardwiseError
from shardwise.formats.checkpoint import RUN_FILE
from shardwise.formats.folder import ModelFolder
from shardwise.machine.group import Group
from shardwise.model.export import folder as export_folder
from shardwise.model.export.rounding import report_rounding
from shardwise.model.export.side_files import SideFiles
from shardwise.model.export.writing import write_model
from shardwise.model.lora.files import merged, read_adapter, training_quantisation
from shardwise.model.quantise import format_in, quantised, scheme_in, scheme_of
from shardwise.model.save_dtypes import declared_dtype, save_dtype_named
from shardwise.model.spec import ModelSpec, from_folder
from shardwise.options.model import ModelOptions
from shardwise.options.unused import note_unused
from shardwise.planning.export import check_room, plan_export
from shardwise.planning.site import Site
from shardwise.runtime.examples import Example

logger = logging.getLogger(__name__)

SAMPLE_TEXT = "The keeper of the lighthouse climbed the stair at dusk, and lit the lamp."


class Export:
    """Making one checks and plans it, and writes nothing."""

    def __init__(self, model: str, output: Path, save_dtype: str, options: ModelOptions, *, dry_run: bool) -> None:
        export_folder.check_free(output)
        self._output, self._dtype, self._options = output, save_dtype_named(save_dtype), options
        # With --load-in-4bit or 8bit, an adapter is merged first, and the sum is quantised.
        self._opened = opened = open_model(model, options, quantise=not scheme_of(options), dry_run=dry_run)
        self._result = quantised(opened.spec, options, with_adapter=True)
        self.scheme = scheme_in(self._result) if scheme_of(options) else None
        """How the written weights are quantised."""
        rounds = self.scheme or self._dtype not in (None, torch.float32)
        self._earlier_merge = _earlier_merge(opened) if rounds else None
        self._unmerged = _quantised_base_with_adapter(opened, options)
        self._side_files = SideFiles(opened.spec, opened.tokenizer, options.trust_remote_code)
        self.plan = plan_export(self._result, options)
        check_room(self._result, self._dtype, output, packed=self.scheme is not None, merges=len(opened.folders) > 1)
        if self._unmerged is not None:
            note = "Comparing the losses afterwards is planned by itself, inside the same budget."
            self.plan = replace(self.plan, notes=(note,), traced=False)
        elif options.dtype not in ("auto", self.precision) and save_dtype == "auto" and not self.scheme:
            raise ShardwiseError("--dtype has no effect on what an export writes. Give --save-dtype instead.")
        else:
            unused = ["dtype", "bnb_4bit_compute_dtype", "device_map", *["device"] * (options.device != "cpu")]
            note_unused(options, unused, "on an export that runs no model; --save-dtype sets the dtype that is written")

    @property
    def precision(self) -> str:
        """What the weights are written in, such as "bfloat16" or "4 bits"."""
        if self.scheme:
            return f"{self.scheme.bits} bits"
        return str(declared_dtype(self._result, self._dtype, packed=False)).removeprefix("torch.")

    def write(self) -> None:
        opened, packed = self._opened, self.scheme is not None
        with export_folder.filling(self._output) as staged:
            write_model(staged, self._result, self._side_files, self._dtype, packed=packed)
        report_rounding(opened.spec, self._result, self._dtype, packed=packed, adapted=self._earlier_merge)
        if self._unmerged is not None:
            self._compare_losses(self._unmerged)

    def _compare_losses(self, unmerged: ModelSpec) -> None:
        opened, stored = self._opened, format_in(self._opened.spec)
        into = f"the dequantised weights of its {stored} base" if stored else "its base's unquantised weights"
        into += f", and the sum is quantised to {self.scheme.bits} bits" if self.scheme else ""
        ids = encode_prompt(opened.tokenizer, SAMPLE_TEXT)[: getattr(unmerged.config, "max_position_embeddings", None)]
        sample = [Example(ids, ids)]
        report_merge(replace(opened, spec=unmerged), into, self._output, sample, "a sample sentence", self._options)


def _quantised_base_with_adapter(opened: Opened, options: ModelOptions) -> ModelSpec | None:
    """Returns the model to compare a merged one with. Without quantisation a merge is exact, so there is none."""
    if len(opened.folders) == 1:
        return None
    trained = training_quantisation(opened.folders[0]) or options
    spec = opened.spec if format_in(opened.spec) else quantised(opened.spec, trained)
    return spec if format_in(spec) else None


def _earlier_merge(opened: Opened) -> ModelSpec | None:
    """A run's model/ has its adapter merged already. The adapter/ beside it tells how large the update was."""
    folder = Path(opened.folders[0].name).resolve()
    if folder.name == "model" and (folder.parent / RUN_FILE).is_file() and (folder.parent / "adapter").is_dir():
        with suppress(ShardwiseError):  # the model is whole without it, and the error is then given for the weights
            adapter = read_adapter(ModelFolder(str(folder.parent / "adapter")))
            return None if adapter is None else merged(opened.spec, adapter)
    return None


def report_merge(
    adapted: Opened, into: str, folder: Path, examples: Sequence[Example], where: str, options: ModelOptions
) -> None:
    """`adapted` is the quantised base with its adapter, and `folder` holds the merged model."""
    logger.warning("The adapter is merged into %s.", into)
    gc.collect()
    # Each model runs once, so both are streamed from disk, which leaves room for what the caller still holds.
    site = Site.of(adapted.spec, replace(options, device_map=None), Group())
    streamed = replace(options, device=site.survey().compute[0], device_map={"": "disk"})

    def loss(spec: ModelSpec) -> float:
        session = Session(replace(adapted, spec=spec), streamed)
        targets = sum(example.targets(session.root.structure.is_encoder_decoder) for example in examples)
        return -sum(score.logprob for _, score in session.score(examples)) / targets

    try:
        apart = loss(adapted.spec)
        together = loss(from_folder(ModelFolder(str(folder)), options.trust_remote_code))
    except ShardwiseError as error:  # the merged model is written, whatever this finds
        logger.warning("Its loss cannot be compared with the unmerged one's. %s", error)
        return
    logger.warning(
        "On %s the merged model's loss is %.4f, and that of the %s base with its adapter %.4f: %+.4f apart.",
        *(where, together, format_in(adapted.spec), apart, together - apart),
    )
