"""An `--output` file of JSON lines, and the record beside it that lets an interrupted job go on."""

import copy
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Self

from shardwise import migrations
from shardwise.api.requests import Requests
from shardwise.api.session import Session
from shardwise.data.prompt_files import PromptRow
from shardwise.data.tokens import encode_text
from shardwise.errors import ShardwiseError, explaining
from shardwise.machine.atomic import lock, write_text, writing
from shardwise.model.identity import difference, model_identity
from shardwise.options.base import Options, names_of, parse
from shardwise.options.model import LoadOptions, ModelOptions, QuantisationOptions
from shardwise.options.unused import all_but, changed
from shardwise.tasks.generation.identity import deciding_settings
from shardwise.tasks.generation.settings import Settings

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3
_OF_A_MODEL = ("*config.json", "tokenizer.*", "*.index.json", "*.safetensors", "*.bin", "*.gguf", "*.jinja")
START_AGAIN = "name another --output, or start again with --overwrite in place of --resume."
_PARTS = {"began": str, "model": dict, "prompts": str, "settings": dict, "options": dict}
Record = Mapping[str, Any]
_Rows = Callable[[], Iterable[PromptRow]]
_OF_THE_MODEL = (*names_of(QuantisationOptions), "src_lang", "tgt_lang", "kv_cache_dtype")


def _record_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.job.json")


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.absolute().is_relative_to("/dev/fd") and path.parent != Path("/dev")


def _has_results(path: Path) -> bool:
    return _is_plain_file(path) and path.stat().st_size > 0


def stored_job(path: Path) -> dict[str, Any] | None:
    """Returns the record of the job that wrote these lines, or None if there are no lines."""
    if not _has_results(path):
        return None
    file = _record_of(path)
    record: Any = None
    with suppress(OSError):
        record = _parsed(file.read_bytes())
    version = record.get("format_version") if isinstance(record, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ShardwiseError(f"{file} has format version {version}, which is newer than this shardwise. Upgrade it.")
    if version == 1:
        record = migrations.job_record(record, file)
    if not (version and all(isinstance(record.get(name), kind) for name, kind in _PARTS.items())):
        raise ShardwiseError(
            f"{path} cannot be resumed, because {file.name}, which says what made it, is missing or damaged.\n"
            f"Put that file back, {START_AGAIN}"
        )
    return dict(record)


def files_named(model: str, *option_groups: object) -> list[Path]:
    """Returns the files that a job reads besides its data: the model's, and those that options name."""
    named = [value for group in option_groups for value in vars(group).values() if isinstance(value, str | Path)]
    paths = []
    for each in (model, *named):
        with suppress(OSError, RuntimeError, ValueError):  # a value may be any text
            path = Path(each).expanduser()
            paths += [path] * path.exists()
    return paths + [file for path in paths for pattern in _OF_A_MODEL for file in path.glob(pattern)]


def _refuse_to_replace(output: Path) -> None:
    if _has_results(output):
        resume = " --resume to go on with its job," if _record_of(output).exists() else ""
        raise ShardwiseError(
            f"{output} exists, and its contents would be lost.\n"
            f"Give{resume} --overwrite to replace it, or another --output."
        )


def check_writable(output: Path, inputs: Iterable[Path], may_exist: bool) -> None:
    if str(output) == "-":
        raise ShardwiseError("--output takes the name of a file. For standard output, give /dev/stdout.")
    if output.is_file() and any(each.exists() and output.samefile(each) for each in inputs):
        raise ShardwiseError(f"--output would replace the input in {output}. Name another file.")
    if not may_exist:
        _refuse_to_replace(output)
    with explaining(f"{output} cannot be written", "Name another --output.", OSError):
        if not (existed := output.exists()) or not output.is_fifo():
            output.open("a").close()
        if not existed:
            output.unlink()


class ResultLines(ExitStack):
    """Nothing is changed before the first line is written, so a refused job leaves an earlier file as it was."""

    def __init__(self, path: Path, overwrite: bool, job: Mapping[str, Any] | None = None) -> None:
        """`job` is all that decides the lines. Without it they cannot be resumed."""
        super().__init__()
        self._path, self._record = path, _record_of(path)
        self._job, self._may_change = job, overwrite
        self._stream: IO[bytes] | None = None
        self._kept_bytes, self._begun = 0, False

    def __enter__(self) -> Self:
        if self._path.is_file():
            self._open()
        return self

    def _open(self) -> IO[bytes]:
        with writing(self._path):
            self._stream = self.enter_context(self._path.open("ab", buffering=0))
        if _is_plain_file(self._path):
            lock(self._stream.fileno(), f"Another job is writing to {self._path}. Stop it, or name another --output.")
        return self._stream

    def resume(self, is_line: Callable[[Any], bool]) -> int:
        """Returns the number of finished lines, which are kept. `is_line` is asked about each in turn."""
        count, self._may_change = 0, True
        with self._path.open("rb") as stream:
            for line in stream:
                if not line.endswith(b"\n"):  # the kill came while it was being written
                    break
                if not is_line(_parsed(line)):
                    raise ShardwiseError(
                        f"Line {count + 1} of {self._path} is not the result of prompt {count + 1}.\n"
                        f"Delete that line and those after it, {START_AGAIN}"
                    )
                count, self._kept_bytes = count + 1, self._kept_bytes + len(line)
        return count

    def write(self, line: str) -> None:
        stream, data = self._stream or self._open(), f"{line}\n".encode()
        with writing(self._path):
            if not self._begun and _is_plain_file(self._path):
                self._begin(stream)
            self._begun = True
            while data:
                data = data[stream.write(data) :]

    def _begin(self, stream: IO[bytes]) -> None:
        """The old lines go before the new record comes, so that a kill cannot leave the two together."""
        if not self._may_change:  # another job may have written it since this one started
            _refuse_to_replace(self._path)
        stream.truncate(self._kept_bytes)
        os.fsync(stream.fileno())
        if self._job is None:
            self._record.unlink(missing_ok=True)
        elif not self._kept_bytes:
            try:
                write_text(self._record, json.dumps({"format_version": FORMAT_VERSION, **self._job}, indent=2) + "\n")
            except ShardwiseError:
                logger.warning("%s cannot be written, so this job cannot be resumed.", self._record)


def _parsed(text: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def record_of(session: Session, settings: Settings, requests: Requests, loading: ModelOptions, chat: bool) -> Record:
    """`settings` holds what a resumed job must match, and `options` what it need not be given again."""
    search, deciding = settings.options, deciding_settings(settings, session.dtype)
    deciding |= {name: getattr(loading, name) for name in changed(loading, ["kv_cache_dtype"])}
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
