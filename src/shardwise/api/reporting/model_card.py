"""The README.md of a trained model or adapter. It may be published, so it holds no path of this machine."""

import re
from pathlib import Path
from typing import Any

import yaml

from shardwise import __version__
from shardwise.api.reporting.report import Report
from shardwise.machine import atomic

_PRIVATE = ("offload_folder",)
_LIBRARIES = {"model": "transformers", "adapter": "peft"}


def write_cards(run: Report) -> None:
    for name, library in _LIBRARIES.items():
        if (run.folder / name).is_dir():
            atomic.write_text(run.folder / name / "README.md", _card(run, library))


def _card(run: Report, library: str) -> str:
    exported = run.exported
    settings = {name: _without_folders(value) for name, value in run.settings.items() if name not in _PRIVATE}
    if isinstance(settings.get("tools"), list):
        settings["tools"] = f"<{len(settings['tools'])} tools in memory>"
    settings["output_dir"] = Path(settings["output_dir"]).name
    header: dict[str, Any] = {"library_name": library, "tags": ["shardwise"]}
    if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", run.settings["model"]):
        header["base_model"] = run.settings["model"]
    if settings["dataset_name"] == run.settings["dataset_name"] is not None:
        header["datasets"] = [settings["dataset_name"]]
    how = f"with LoRA of rank {settings['lora_rank']}" if settings["lora_rank"] else "in full"
    data = {
        use: {source.name: {"examples": len(source.examples), "tokens": source.examples.tokens} for source in sources}
        for use, sources in (("training", run.sources), ("evaluation", run.held_out))
        if sources
    }
    losses = {name: round(value, 4) for name, value in exported.items() if name == "loss" or name.startswith("eval_")}
    base = {"model": settings["model"], "revision": settings["revision"] or "main"}
    base |= {"gguf_file": settings["gguf_file"]} if settings.get("gguf_file") else {}
    step = exported["step"]
    best = ", which had the best evaluation" if settings["load_best_model_at_end"] else ""
    sections = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# A fine-tuned {'adapter' if library == 'peft' else 'model'}",
        f"Trained {how} by shardwise {__version__}. These are the weights after step {step:,} of {run.steps:,}{best}. "
        "The base model's licence applies.",
        f"## Base model\n\n{_block(base)}",
        f"## Data\n\n{_block(data)}",
        f"## Losses at step {step:,}\n\n{_block(losses)}",
        f"## Recipe\n\n{_block(settings)}",
    ]
    return "\n\n".join(sections) + "\n"


def _without_folders(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_folders(each) for each in value]
    return Path(value).name if isinstance(value, str) and value.startswith(("/", "~/", "./", "../")) else value


def _block(value: object) -> str:
    """Returns a fenced code block. All text from users goes through here, and the fence is one that it cannot close."""
    text = yaml.safe_dump(value, sort_keys=False, allow_unicode=True)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"
