"""What a model's name stands for: a model, an adapter on another, or the folder of a training run."""

from dataclasses import replace
from pathlib import Path

from shardwise.errors import ShardwiseError
from shardwise.files.checkpoint import RUN_FILE, checkpoints_in
from shardwise.files.folder import ModelFolder
from shardwise.model.adapter_files import merged, read_adapter
from shardwise.model.quantise import quantised
from shardwise.model.spec import ModelSpec, from_folder, read_generation_config, read_json
from shardwise.options.quantisation import known_settings


def resolve(
    folder: ModelFolder, trust_remote_code: bool, weights: bool = True, seen: tuple[str, ...] = ()
) -> tuple[ModelSpec, list[ModelFolder]]:
    """The spec, and the folders that it is read from, an adapter's before its base's."""
    folder = _inside_run(folder)
    adapter = read_adapter(folder) if Path(folder.name).is_dir() or not folder.find("config.json") else None
    if adapter is None:
        spec = from_folder(folder, trust_remote_code, weights=weights)
        return spec if weights else _as_declared(spec, folder), [folder]
    base_name = adapter.config.get("base_model_name_or_path")
    if not base_name or base_name in seen:
        raise ShardwiseError(
            f"{folder.name} is an adapter that names no base. Set base_model_name_or_path in its adapter_config.json."
        )
    try:
        base, folders = resolve(
            ModelFolder(base_name, adapter.config.get("revision")),
            trust_remote_code,
            weights,
            (*seen, base_name),
        )
    except ShardwiseError as error:
        raise ShardwiseError(
            f"{folder.name} is an adapter, and its adapter_config.json names {base_name} as the base.\n{error}"
        ) from error
    generation_config = read_generation_config(folder) or base.generation_config
    return replace(merged(base, adapter), generation_config=generation_config), [folder, *folders]


def _as_declared(spec: ModelSpec, folder: ModelFolder) -> ModelSpec:
    """With no weights to look at, the config says what is quantised."""
    settings = (read_json(folder, "config.json") or {}).get("quantization_config") or {}
    return quantised(spec, known_settings(settings))


def _inside_run(folder: ModelFolder) -> ModelFolder:
    run = Path(folder.name)
    if not (run / RUN_FILE).is_file():
        return folder
    results = (run / "model", run / "adapter", *reversed(checkpoints_in(run / "checkpoints").values()))
    result = next((path for path in results if path.is_dir()), None)
    if result is None:
        raise ShardwiseError(f"The run in {run} has saved no model or checkpoint yet. Finish it with --resume.")
    return ModelFolder(str(result))
