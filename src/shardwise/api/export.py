"""Turns an adapter, a checkpoint or any other model into a plain model folder or a GGUF file."""

import gc
import logging
import shlex
from collections.abc import Callable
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
from shardwise.formats.gguf.writing import file_bytes, write_gguf
from shardwise.machine import atomic
from shardwise.machine.group import Group
from shardwise.model.export import folder as export_folder
from shardwise.model.export.gguf import GGUF_TYPES, adapter_as_gguf, model_as_gguf, read_back
from shardwise.model.export.keys import stored_tensors
from shardwise.model.export.rounding import report_merge, report_rounding
from shardwise.model.export.side_files import SideFiles
from shardwise.model.export.writing import write_model
from shardwise.model.lora.files import adapter_in, merged, training_quantisation
from shardwise.model.quantise import format_in, quantised, scheme_in, scheme_of
from shardwise.model.save_dtypes import declared_dtype, save_dtype_named
from shardwise.model.spec import ModelSpec, from_folder
from shardwise.options.model import ModelOptions
from shardwise.options.unused import note_unused, refuse_unused
from shardwise.planning.export import check_room, plan_export
from shardwise.planning.plan import Plan
from shardwise.planning.site import Site
from shardwise.runtime.examples import Example

logger = logging.getLogger(__name__)

OnPlan = Callable[[Plan], None]
SAMPLE_TEXT = "The keeper of the lighthouse climbed the stair at dusk, and lit the lamp."


def export_as_folder(
    model: str, output: Path, save_dtype: str, options: ModelOptions, on_plan: OnPlan, dry_run: bool
) -> str:
    """Returns the precision that it wrote. Nothing is written before `on_plan` returns."""
    export_folder.check_free(output)
    dtype, packed = save_dtype_named(save_dtype), bool(scheme_of(options))
    # With --load-in-4bit or 8bit, an adapter is merged first, and the sum is quantised.
    opened = open_model(model, options, quantise=not packed, dry_run=dry_run)
    result = quantised(opened.spec, options, with_adapter=True)
    scheme = scheme_in(result) if packed else None
    declared = str(declared_dtype(result, dtype, packed=False)).removeprefix("torch.")
    precision = f"{scheme.bits} bits" if scheme else declared
    earlier_merge = _earlier_merge(opened) if scheme or dtype not in (None, torch.float32) else None
    unmerged = _quantised_base_with_adapter(opened, options)
    side_files = SideFiles(opened.spec, opened.tokenizer, options.trust_remote_code)
    plan = plan_export(result, stored_tensors(result, torch.float32, packed=False), options)
    written = (stored_tensors(result, each, packed=bool(scheme)) for each in (dtype, torch.float16))
    needed, halved = (sum(each.packed_bytes or each.nbytes for each in tensors.values()) for tensors in written)
    check_room(output, needed, "--save-dtype float16", halved, merges=len(opened.folders) > 1)
    if unmerged is not None:
        note = "Comparing the losses afterwards is planned by itself, inside the same budget."
        plan = replace(plan, notes=(note,), traced=False)
    elif options.dtype not in ("auto", precision) and save_dtype == "auto" and not scheme:
        raise ShardwiseError("--dtype has no effect on what an export writes. Give --save-dtype instead.")
    else:
        _note_unused(options, "--save-dtype sets the dtype that is written")
    on_plan(plan)
    with export_folder.filling(output) as staged:
        write_model(staged, result, side_files, dtype, packed=bool(scheme))
    quantised_to = (precision, "--save-dtype auto without quantising") if scheme else ()
    report_rounding(opened.spec, result, dtype, earlier_merge, quantised_to)
    if unmerged is not None:
        _compare_losses(opened, unmerged, output, options, precision if scheme else None)
    return precision


def _compare_losses(opened: Opened, unmerged: ModelSpec, output: Path, options: ModelOptions, bits: str | None) -> None:
    stored = format_in(opened.spec)
    into = f"the dequantised weights of its {stored} base" if stored else "its base's unquantised weights"
    into += f", and the sum is quantised to {bits}" if bits else ""
    ids = encode_prompt(opened.tokenizer, SAMPLE_TEXT)[: getattr(unmerged.config, "max_position_embeddings", None)]
    gc.collect()
    # Each model runs once, so both are streamed from disk.
    site = Site.of(unmerged, replace(options, device_map=None), Group())
    streamed = replace(options, device=site.survey().compute[0], device_map={"": "disk"})

    def loss(spec: ModelSpec) -> float:
        session, example = Session(replace(opened, spec=spec), streamed), Example(ids, ids)
        [(_, score)] = session.score([example])
        return -score.logprob / example.targets(session.root.structure.is_encoder_decoder)

    try:
        together = loss(from_folder(ModelFolder(str(output)), options.trust_remote_code))
        report_merge(into, "a sample sentence", format_in(unmerged), together, loss(unmerged))
    except ShardwiseError as error:  # the merged model is written, whatever this finds
        logger.warning("The adapter is merged into %s. The losses cannot be compared. %s", into, error)


def export_as_gguf(
    model: str, file: Path, kind: str, merge: bool, options: ModelOptions, on_plan: OnPlan, dry_run: bool
) -> str:
    """Writes a model, or without `merge` its adapter alone, once `on_plan` returns. Returns the type that it wrote."""
    precision = kind if kind != "auto" else "f16" if merge else "f32"
    if precision not in GGUF_TYPES:
        raise ShardwiseError(
            f"--gguf-type {kind} is not one of {', '.join(GGUF_TYPES)}.\n"
            f"For llama.cpp's others, leave it out, and then run: {quantising(file, kind.upper())}"
        )
    if file.exists():
        raise ShardwiseError(f"{file} exists already. Remove it, or name a new file.")
    export_folder.check_free(file)
    refuse_unused(options, ["load_in_4bit", "load_in_8bit"], "on a GGUF file, which --gguf-type quantises")
    _note_unused(options, "--gguf-type sets what is written")
    opened = open_model(model, options, quantise=merge, dry_run=dry_run)
    if not merge and (adapter := _adapter_beside(opened)):
        opened = open_model(adapter, options, quantise=False, dry_run=dry_run)
    spec, earlier_merge = opened.spec, _earlier_merge(opened)
    metadata, tensors = model_as_gguf(spec, opened.tokenizer) if merge else adapter_as_gguf(spec, opened.folders)
    plan = plan_export(spec, tensors, options)
    del opened  # its tokenizer is no longer needed
    needed, smaller = (file_bytes(tensors, each) for each in (precision.upper(), "Q8_0"))
    check_room(file.parent, needed, "--gguf-type q8_0", smaller, merges=False)
    on_plan(plan)
    file.parent.mkdir(parents=True, exist_ok=True)
    with atomic.new_file(file) as partial:
        try:
            write_gguf(partial, metadata, tensors, precision.upper())
        except OverflowError as error:
            if kind != "auto":
                raise ShardwiseError(f"{error} is too large for float16. Use --gguf-type bf16.") from None
            precision = "bf16"
            write_gguf(partial, metadata, tensors, "BF16")
        if merge:
            written = read_back(spec, partial, precision)
            report_rounding(spec, written, None, earlier_merge, (precision, "--gguf-type f32"))
    return precision


def quantising(file: Path, kind: str) -> str:
    """Returns the command that makes another of llama.cpp's types from this file."""
    return shlex.join(["llama-quantize", str(file), str(file.with_stem(f"{file.stem}-{kind}")), kind])


def _note_unused(options: ModelOptions, instead: str) -> None:
    of_running = ["dtype", "bnb_4bit_compute_dtype", "device_map", *["device"] * (options.device != "cpu")]
    note_unused(options, of_running, f"on an export that runs no model; {instead}")


def _quantised_base_with_adapter(opened: Opened, options: ModelOptions) -> ModelSpec | None:
    """Returns the model to compare a merged one with. Without quantisation a merge is exact, so there is none."""
    if len(opened.folders) == 1:
        return None
    trained = training_quantisation(opened.folders[0]) or options
    spec = opened.spec if format_in(opened.spec) else quantised(opened.spec, trained)
    return spec if format_in(spec) else None


def _earlier_merge(opened: Opened) -> ModelSpec | None:
    """A run's model/ has its adapter merged already. The adapter/ beside it tells how large the update was."""
    if folder := _adapter_beside(opened):
        with suppress(ShardwiseError):  # the model is whole without it, and the error is then given for the weights
            return merged(opened.spec, adapter_in(ModelFolder(str(folder))))
    return None


def _adapter_beside(opened: Opened) -> Path | None:
    folder = Path(opened.folders[0].name).resolve()
    is_of_a_run = folder.name == "model" and (folder.parent / RUN_FILE).is_file()
    return adapter if is_of_a_run and (adapter := folder.parent / "adapter").is_dir() else None
