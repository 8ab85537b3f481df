"""The record of a `generate` job: what it stores, and how a resumed job is held to it."""

import copy
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardwise import migrations
from shardwise.api.requests import Requests
from shardwise.api.session import Session
from shardwise.cli.result_lines import START_AGAIN
from shardwise.data.prompt_files import PromptRow
from shardwise.data.tokens import encode_text
from shardwise.errors import ShardwiseError
from shardwise.model.identity import difference, model_identity
from shardwise.options.base import Options, names_of, parse
from shardwise.options.model import LoadOptions, ModelOptions
from shardwise.options.quantisation import QuantisationOptions
from shardwise.options.unused import all_but, changed
from shardwise.tasks.generation.identity import deciding_settings
from shardwise.tasks.generation.settings import Settings

logger = logging.getLogger(__name__)

Record = Mapping[str, Any]
_Rows = Callable[[], Iterable[PromptRow]]
_OF_THE_MODEL = (*names_of(QuantisationOptions), "src_lang", "tgt_lang")


def record_of(session: Session, settings: Settings, requests: Requests, loading: ModelOptions, chat: bool) -> Record:
    """`settings` holds what a resumed job must match, and `options` what it need not be given again."""
    search, deciding = settings.options, deciding_settings(settings, session.dtype)
    kept = changed(search, all_but(search, "batch_size", "speculate", "assistant_model"))
    options = {name: getattr(search, name) for name in kept}
    options |= {name: value for name, value in loading.given().items() if name in _OF_THE_MODEL}
    record = {
        "began": session.now,
        "model": model_identity(session.spec, session.tokenizer),
        "prompts": requests.digest.hexdigest(),
        "settings": deciding,
        "options": options | {"dtype": deciding["dtype"], "chat": chat},
    }
    return dict(json.loads(json.dumps(record, default=str)))


def with_stored(group: type[Options], given: Mapping[str, Any], stored: Record) -> Options:
    """Each option of this group that is not given takes the value that the job had."""
    own = {name: value for name, value in stored["options"].items() if name in names_of(group)}
    if stored["format_version"] == 1 and group is LoadOptions:
        own |= migrations.job_quantisation(given)
    return parse(group, own | dict(given))


def check_same_job(output: Path, stored: Record, record: Record) -> None:
    if change := _difference(stored, record):
        raise ShardwiseError(f"{output} was made with {change}.\nGive the same command as then, {START_AGAIN}")


def _difference(stored: Record, now: Record) -> str | None:
    """Returns what the stored job had that this one has not, as in "other prompts", or None for the same job."""
    if change := difference(stored["model"], now["model"]):
        return f"another model: this one has {change}"
    before, after = stored["settings"], now["settings"]
    for name in {**before, **after}:
        if before.get(name) != after.get(name):
            values = f"{json.dumps(before.get(name))} then, {json.dumps(after.get(name))} now"
            return "another schema" if name == "json_schema" else f"another {name} ({values})"
    return "other prompts" if stored["prompts"] != now["prompts"] else None


def from_version_1(
    stored: Record, record: Record, session: Session, settings: Settings, requests: Requests, whole: _Rows
) -> tuple[Record, Mapping[str, Iterable[int]]]:
    """Gives `migrations.checked_job` the `whole` prompts as release 0.1 tokenized them, and as today's does."""
    closed = copy.copy(settings)
    closed.options = replace(settings.options, continue_final_message=False)

    def tokenized(special: bool) -> Iterator[tuple[bool, Sequence[int], Sequence[int]]]:
        for prompt, request in zip((row.prompt for row in whole()), requests.read(), strict=False):
            if isinstance(prompt, str):
                ids = encode_text(session.tokenizer, prompt, session.root.structure.context, special=special)
            else:
                ids = session.encode(prompt, settings=closed)
            yield isinstance(prompt, str), ids or request.prompt, request.prompt

    return migrations.checked_job(stored, record, session.spec.sources, session.tokenizer, requests.count, tokenized)


def note_corrections(corrections: Mapping[str, Iterable[int]], done: int) -> None:
    for correction, places in corrections.items():
        if (first := next((place for place in places if place >= done), None)) is not None:
            logger.warning("An earlier release began this job. From line %d on, %s.", first + 1, correction)
