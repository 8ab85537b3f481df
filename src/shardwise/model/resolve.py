"""What a model's name stands for: a model, a GGUF file, an adapter on either, or a training run."""

import logging
from dataclasses import replace
from pathlib import Path

from shardwise.errors import ShardwiseError
from shardwise.formats.checkpoint import RUN_FILE, checkpoints_in
from shardwise.formats.folder import WEIGHT_FILES, ModelFolder
from shardwise.formats.gguf.location import find_gguf, lacks_gguf
from shardwise.model.from_gguf import from_gguf
from shardwise.model.lora.config import CONFIG_FILE
from shardwise.model.lora.files import QUANTISATION_FILE, merged, read_adapter, refuse_changed_base
from shardwise.model.quantise import scheme_of
from shardwise.model.spec import ModelSpec, from_folder, read_generation_config, read_json
from shardwise.options.model import QuantisationOptions

logger = logging.getLogger(__name__)


def resolve(
    folder: ModelFolder,
    trust_remote_code: bool,
    weights: bool = True,
    gguf_file: str | None = None,
    seen: tuple[str, ...] = (),
) -> tuple[ModelSpec, list[ModelFolder]]:
    """The spec, and the folders that it is read from, an adapter's before its base's.

    `gguf_file` is a file of this folder or, for an adapter, of its base's.
    """
    is_run = Path(folder.name, RUN_FILE).is_file()
    if (gguf_file or not is_run) and (gguf := find_gguf(folder, gguf_file)):
        return from_gguf(gguf, weights=weights), [gguf]
    folder = _inside_run(folder)
    adapter = read_adapter(folder) if _may_be_adapter(folder) else None
    if adapter is None:
        if gguf_file and not is_run:
            raise lacks_gguf(folder, gguf_file)
        if gguf_file:
            logger.warning("--gguf-file has no effect on %s, which is a whole model.", folder.name)
        spec = from_folder(folder, trust_remote_code, weights=weights)
        if weights and not spec.has_numbers:
            logger.info("The weights of %s are not downloaded, so this plan is from its config alone.", folder.name)
        return spec, [folder]
    base_name = adapter.config.get("base_model_name_or_path")
    if not base_name or base_name in seen:
        raise ShardwiseError(
            f"{folder.name} is an adapter that names no base, as when it was trained on a model edited in memory.\n"
            "Use its run's model/, or save that base and set base_model_name_or_path in adapter_config.json."
        )
    base_folder = ModelFolder(base_name, adapter.config.get("revision"), folder.download_weights)
    try:
        base, folders = resolve(base_folder, trust_remote_code, weights, gguf_file, (*seen, base_name))
    except ShardwiseError as error:
        raise ShardwiseError(
            f"{folder.name} is an adapter, and its adapter_config.json names {base_name} as the base.\n{error}"
        ) from error
    refuse_changed_base(adapter, base)
    generation_config = read_generation_config(folder) or base.generation_config
    return replace(merged(base, adapter), generation_config=generation_config), [folder, *folders]


def to_quantise(folder: ModelFolder, options: QuantisationOptions) -> ModelFolder:
    """With 4 or 8 bits a QLoRA run stands for its adapter, as its model/ would be rounded back to the base."""
    if not scheme_of(options):
        return folder
    path = Path(folder.name).resolve()
    run = path if (path / RUN_FILE).is_file() else path.parent
    adapter, model = run / "adapter", run / "model"
    if path not in (run, model) or not (model.is_dir() and (adapter / QUANTISATION_FILE).is_file()):
        return folder
    settings = vars(options)
    is_base = bool(settings.get("lora_rank"))  # a new adapter needs a whole model
    loss = f"Quantising {model} can round its update away."
    if path == model or (is_base and (settings.get("resume") or settings.get("resume_from_checkpoint"))):
        logger.warning("%s Give %s as the model or as --lora-init.", loss, adapter)
        return folder
    if is_base:
        raise ShardwiseError(f"{loss}\nGive --lora-init {run} in place of --model, or --model {model} to do it anyway.")
    return replace(folder, name=str(adapter)) if _is_finished(folder) else folder


def _may_be_adapter(folder: ModelFolder) -> bool:
    """On the hub, adapters often come with their base's config.json, and merged models with their adapter's files."""
    if folder.is_local or not folder.find("config.json"):
        return True
    return folder.find(CONFIG_FILE) is not None and {*WEIGHT_FILES}.isdisjoint(folder.files())


def _inside_run(folder: ModelFolder) -> ModelFolder:
    """The newest weights of a training run, or the folder itself if it is not one."""
    run = Path(folder.name)
    if not (run / RUN_FILE).is_file():
        return folder
    results = [run / "model", run / "adapter"]
    latest = list(checkpoints_in(run / "checkpoints").values())[-1:]
    # A finished run that is extended keeps its earlier result until it finishes again.
    finished = _is_finished(folder)
    found = [path for path in ([*results, *latest] if finished else [*latest, *results]) if path.is_dir()]
    if not found:
        raise ShardwiseError(f"The run in {run} has saved no model or checkpoint yet. Finish it with --resume.")
    if not finished:
        earlier = f" Its earlier result is {found[1]}." if found[1:] else ""
        logger.warning("The run in %s is not finished, so its newest weights are used: %s.%s", run, found[0], earlier)
    return replace(folder, name=str(found[0]), revision=None)


def _is_finished(run: ModelFolder) -> bool:
    try:
        return bool((read_json(run, RUN_FILE) or {}).get("finished", True))
    except ShardwiseError:  # a damaged record is no reason to refuse the weights
        return True
