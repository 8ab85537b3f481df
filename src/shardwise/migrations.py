"""All that is needed only to open what earlier releases stored.

Recipes are read before torch is imported, so this module imports neither it nor any package that does.
"""

import hashlib
import json
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

Sources = Mapping[str, Any]
"""Holds a `TensorSource` for each of a model's tensors."""

# What a run did if it was saved before these options existed.
_BEFORE_THEY_EXISTED: dict[str, Any] = {
    "lora_target_parameters": [],
    "router_aux_loss_coef": 0,
    "objective": "sft",
    "warmup_ratio": 0,
    "lora_init": None,
    "tools": None,
    "chat_template_kwargs": None,
    "early_stopping_patience": None,
    "metric_for_best_model": "eval_loss",
    "freeze": [],
    "loss": None,
}
_COPYING_SECONDS = 0.5


def recipe(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a recipe of version 1, with its defaults spelt out where they have an effect, and only there."""
    adapts = values.get("lora_rank") or values.get("lora_init")
    defaults = {
        "quantize_experts": (False, values.get("load_in_4bit") or values.get("load_in_8bit")),
        "merge": (True, adapts),
        "save_dtype": ("float32", not adapts or values.get("merge", True)),
    }
    migrated = {name: value for name, value in values.items() if name != "bnb_4bit_quant_storage"}
    for name, (default, has_effect) in defaults.items():
        if has_effect:
            migrated.setdefault(name, default)
        elif migrated.get(name) == default:
            del migrated[name]
    return migrated | {"format_version": 1}


def with_stored_split(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A run of release 0.1 keeps its split for as long as it is resumed.

    It held out examples by its seed, and could both train and evaluate on the whole of one file.
    """
    trained, evaluated = ({Path(each).resolve() for each in settings.get(name, ())} for name in ("data", "eval_data"))
    if settings.get("validation_split_percentage") or any(path.exists() for path in trained & evaluated):
        return {**settings, "held_out_seed": settings.get("seed", 42)}
    return dict(settings)


def run_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings in a run.json or checkpoint.json of any version, as today's options."""
    settings = dict(stored)
    if settings.get("format_version") == 1:
        settings = with_stored_split(recipe(_BEFORE_THEY_EXISTED | settings))
    settings.pop("format_version", None)
    return settings


def run_identity(
    stored: Mapping[str, Any],
    model: Mapping[str, Any],
    sources: Sources,
    frozen_model: Mapping[str, Any] | None,
    frozen_sources: Sources,
) -> dict[str, Any]:
    """Returns the identity in a run.json or checkpoint.json of any version, in today's form.

    Release 0.1 knew a model by one hash. It is taken to be today's `model` if today's `sources` give that hash.
    """

    def known(earlier: Any, now: Mapping[str, Any] | None, sources: Sources) -> Any:
        if not isinstance(earlier, str):
            return earlier
        return now if now is None or earlier == _run_weights_hash(sources) else {**now, "weights": earlier}

    return {
        "settings": _BEFORE_THEY_EXISTED | run_settings(stored["settings"]),
        "model": known(stored["model"], model, sources),
        "frozen_model": known(stored.get("frozen_model"), frozen_model, _as_in_files(frozen_sources)),
        "rendering": rendering(stored),
        "reader_version": stored.get("reader_version", 1),
        **{name: stored[name] for name in ("data", "held_out", "tokens")},
    }


def _as_in_files(sources: Sources) -> Sources:
    """Release 0.1 did not quantise the base of a teacher or a reference that is a QLoRA adapter."""

    def wide(source: Any) -> Any:
        if hasattr(getattr(source, "stored", None), "wide"):
            return source.stored.wide.transposed()
        return getattr(source, "wide", source)

    return {name: wide(source) for name, source in sources.items()}


def rendering(identity: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in identity.get("rendering", {}).items() if name != "lenient"}


def written_after(files: Iterable[Path], record: Path) -> Path | None:
    """Release 0.1 stored no hash of its data files, so only their times can show that one was edited since."""
    saved = record.stat().st_mtime + _COPYING_SECONDS
    return next((file for file in files if file.stat().st_mtime > saved), None)


def same_evaluation_loss(settings: Mapping[str, Any]) -> bool:
    """Release 0.1 left --data-weights out of eval_loss."""
    return not settings.get("data_weights")


def exported_step(metrics: Sequence[Mapping[str, Any]], *, best: bool) -> int:
    """Release 0.1 did not record which step it had exported, so its metrics must tell."""
    evaluated = [line for line in metrics if best and line["step"] and "eval_loss" in line]
    last = metrics[-1] if metrics else {"step": 0}
    return int(min(evaluated, key=lambda line: line["eval_loss"], default=last)["step"])


def corrected_examples(
    settings: Mapping[str, Any], files: Collection[Path], *, encoder_decoder: bool, start_token: bool
) -> list[str]:
    """Returns the corrections since release 0.1 that can change the examples of a run with these settings."""
    sources = [str(each) for each in settings["data"]]
    applies = {
        "each window and example of text has exactly one start token": start_token,
        "a target is tokenized as a target, and a cut input keeps its closing tokens": encoder_decoder,
        "held-out files are not trained on": any("*" in each or Path(each).is_dir() for each in sources)
        or len(set(files)) < len(files),
        "the nulls that pad a table's tool calls are left out": settings["dataset_name"]
        or any(file.suffix.lower() in (".parquet", ".arrow") for file in files)
        or any(each.endswith("in memory>") and "Dataset" in each for each in sources),
        "rows with images are bad rows": settings["skip_bad_rows"],
        "only the context cuts an example, and not 1,024 tokens": settings["max_length"] is None,
    }
    return [correction for correction, possible in applies.items() if possible]


def corrected_training(settings: Mapping[str, Any], *, multimodal: bool, trains_rows: bool, dropout: bool) -> list[str]:
    """Returns the other corrections that make a recipe of version 1 differ from its run."""
    frozen = Path(str(settings["teacher_model"] or settings["ref_model"]))
    applies = {
        "a multimodal model's LoRA starts from other values": multimodal
        and settings["lora_rank"]
        and not settings["lora_init"],
        "LoRA trains the rows of chat tokens that the base has not learned": trains_rows,
        "a teacher or reference that is a QLoRA adapter has its base quantised": not (frozen / "model").is_dir()
        and any((frozen / inner / "base_quantization.json").is_file() for inner in ("", "adapter")),
        "the plan may choose another size of pass, which changes dropout's masks": dropout
        and not settings["micro_batch_tokens"],
        "the held-out split does not follow --seed": settings["validation_split_percentage"],
        "eval_loss follows --data-weights": not same_evaluation_loss(settings)
        and (settings["eval_data"] or settings["validation_split_percentage"]),
    }
    return [correction for correction, possible in applies.items() if possible]


def _run_weights_hash(sources: Sources) -> str:
    """Returns the hash by which version 1 of run.json knew a model: every shape, and plain tensors' first numbers."""
    tensors = [source for _, source in sorted(sources.items())]
    digest = hashlib.blake2b(repr([source.shape for source in tensors]).encode(), digest_size=16)
    for source in tensors:
        is_stacked = len(source.shape) == 3 and hasattr(source, "members")
        if source.length and not source.overhead and not is_stacked:
            digest.update(source.rows(0, 1).flatten()[:64].cpu().float().numpy().tobytes())
    return digest.hexdigest()


def job_record(stored: Mapping[str, Any], file: Path) -> dict[str, Any]:
    """Gives version 1 of FILE.job.json the parts of version 2. It held the settings, but not which were options."""
    idle = [] if stored.get("do_sample") else ["temperature", "top_k", "top_p"]
    idle += ["length_penalty", "early_stopping"] if stored.get("num_beams") == 1 else []
    settings = {
        key: value for key, value in stored.items() if key not in ("format_version", "weights", "prompts", *idle)
    }
    return {
        "format_version": 1,
        "began": datetime.fromtimestamp(file.stat().st_mtime).isoformat(),
        "model": {"weights": stored.get("weights")},
        "prompts": stored.get("prompts"),
        "settings": settings | {"longest_answer": 20},
        "options": {key: value for key, value in settings.items() if key != "json_schema"},  # that is only a hash
    }


def job_quantisation(given: Mapping[str, Any]) -> dict[str, bool]:
    """A job of version 1 quantised only what its command named: no experts, and no adapter's base."""
    return {"quantize_experts" if given.get("load_in_4bit") or given.get("load_in_8bit") else "load_in_4bit": False}


def checked_job(
    stored: Mapping[str, Any],
    now: Mapping[str, Any],
    sources: Sources,
    tokenizer: Any,
    count: int,
    tokenized: Callable[[bool], Iterator[tuple[bool, Sequence[int], Sequence[int]]]],
) -> tuple[dict[str, Any], dict[str, Iterable[int]]]:
    """Checks a job of version 1 as that version did, and gives its record today's value of each part that passes.

    Also returns each correction, with the places of the prompts whose answers it can change. `tokenized` yields, for
    each prompt, whether it is text, its ids then, and its ids today. Its argument says whether text got special tokens,
    which it did not from a Gemma 4 GGUF file.
    """
    before, after, job = stored["settings"], now["settings"], dict(stored)
    is_same_model = stored["model"]["weights"] == _job_weights_hash(sources)
    job["model"] = now["model"] | ({} if is_same_model else {"weights": None})
    job["settings"] = before | {name: after.get(name) for name in ("forced_bos_token_id", "decoder_start_token_id")}
    corrections: dict[str, Iterable[int]] = {}
    if "seed" in before:
        corrections["each prompt is sampled with a seed of its own, mixed from --seed and its place"] = range(1, count)
    if any(before.get(name) != value for name, value in job["settings"].items()):
        corrections["a translation starts from the code of the target's language"] = range(count)
    if before.get("stop") and "<0x0A>" in tokenizer.get_vocab():
        corrections["a stop string is also found where byte tokens spell it"] = range(count)

    def digest(special: bool) -> str:
        found = hashlib.sha256()
        for _, ids, _ in tokenized(special):
            found.update((4 * len(ids)).to_bytes(8) + array("i", ids).tobytes())
        return found.hexdigest()

    def differing(special: bool, texts: bool) -> Iterator[int]:
        prompts = enumerate(tokenized(special))
        yield from (place for place, (is_text, then, today) in prompts if is_text == texts and then != today)

    for special in (True, False):
        if job["prompts"] != now["prompts"] and job["prompts"] == digest(special):
            job["prompts"] = now["prompts"]
            held_back = "a row's last assistant turn is held back as its reference, or continued if that is asked for"
            corrections[held_back] = differing(special, texts=False)
            corrections["a prompt has exactly one start token"] = differing(special, texts=True)
    return job, corrections


def _job_weights_hash(sources: Sources) -> str:
    """Hashes what version 1 of FILE.job.json did: each tensor's name, shape and last stored row, in bfloat16."""
    digest = hashlib.sha256()
    for name, source in sorted(sources.items()):
        digest.update(f"{name}{source.shape}".encode())
        is_transposed = hasattr(source, "stored") and not hasattr(source, "members")
        source = source.stored if is_transposed else source
        if source.nbytes and source.has_numbers:
            source = source.expert(source.length - 1) if len(source.shape) == 3 else source
            rows = source.rows(source.length - 1 if len(source.shape) > 1 else 0, source.length)
            digest.update(_bytes_of(rows.cpu().bfloat16()))
    return digest.hexdigest()


def answers_table(tables: Collection[str], spec: Any, tokenizer: Any, settings: object) -> str | None:
    """Returns this model's table in a harness cache of release 0.1, which is named by a hash of every weight.

    That release scored an encoder-decoder model's targets as source text, so such a table is never taken.
    """
    if spec.config.is_encoder_decoder or not any(name.startswith("answers_") for name in tables):
        return None
    skipped = ("_name_or_path", "transformers_version", "_commit_hash")
    configs = [
        {key: value for key, value in config.to_dict().items() if key not in skipped}
        for config in (spec.config, spec.generation_config)
    ]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    tokens = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    digest = hashlib.sha256(json.dumps([settings, configs, tokens, tokenizer.special_tokens_map], default=str).encode())
    for source in dict.fromkeys(spec.sources.values()):
        for _, tile in source.tiles():
            digest.update(_bytes_of(tile.cpu()))
    name = f"answers_{digest.hexdigest()[:32]}"
    return name if name in tables else None


def _bytes_of(tensor: Any) -> Any:
    flat = tensor.contiguous().view(-1)
    return flat.view(flat[:0].byte().dtype).numpy().data


def seeded_split(
    percentage: float, seed: int, shuffled: Callable[[int, int, object], int], groups: int
) -> Callable[[int, int], bool]:
    """Release 0.1 held out rows and blocks of text by their place among those that gave examples, and by the seed."""
    held = min(max(round(groups * percentage / 100), 1), groups - 1)
    return lambda group, _: shuffled(group, groups, (seed, "held out")) < held


def text_blocks(ids: Iterable[int], length: int, starts: int) -> Iterator[list[int]]:
    """Yields the blocks of a text file that `seeded_split` counts. Only the first left room for the start tokens."""
    stream = iter(ids)
    while len(block := list(islice(stream, length - starts))) + starts > 1:
        yield block
        starts = 0
