"""An `--output` file of JSON lines, and the record beside it that lets an interrupted job go on."""

import fcntl
import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any, Self

from shardwise.errors import ShardwiseError, first_line
from shardwise.files.atomic import write_text, writing

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_HASHED = {"prompts": "other prompts", "weights": "another model", "json_schema": "another schema"}
_OF_A_MODEL = ("*config.json", "tokenizer.*", "*.index.json", "*.safetensors", "*.bin", "*.gguf", "*.jinja")
_START_AGAIN = "Give the same command as then, name another --output, or leave out --resume to start again."


def _record_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.job.json")


def began(path: Path) -> datetime | None:
    """When the job that wrote these lines did, so that a template that prints the date gives the same prompts."""
    return datetime.fromtimestamp(_record_of(path).stat().st_mtime) if _record_of(path).is_file() else None


def files_named(model: str, *option_groups: object) -> list[Path]:
    """The files that a job reads besides its data: the model's, and those that options name."""
    named = [value for group in option_groups for value in vars(group).values() if isinstance(value, str | Path)]
    paths = []
    for each in (model, *named):
        with suppress(OSError, RuntimeError, ValueError):  # a value may be any text
            path = Path(each).expanduser()
            paths += [path] * path.exists()
    return paths + [file for path in paths for pattern in _OF_A_MODEL for file in path.glob(pattern)]


def check_writable(output: Path, inputs: Iterable[Path]) -> None:
    if output.is_file() and any(each.exists() and output.samefile(each) for each in inputs):
        raise ShardwiseError(f"--output would replace the input in {output}. Name another file.")
    try:
        if not (existed := output.exists()) or not output.is_fifo():
            output.open("a").close()
        if not existed:
            output.unlink()
    except OSError as error:
        raise ShardwiseError(f"{output} cannot be written: {first_line(error)}. Name another --output.") from error


class ResultLines(ExitStack):
    """Nothing is changed before the first line is written, so a refused job leaves an earlier file as it was."""

    def __init__(self, path: Path, job: Mapping[str, Any] | None = None) -> None:
        """`job` is all that decides the lines. Without it they cannot be resumed."""
        super().__init__()
        self._path, self._record = path, _record_of(path)
        self._job = job and json.loads(json.dumps(job, default=str))
        self._stream: IO[bytes] | None = None
        self._kept_bytes, self._begun = 0, False

    def __enter__(self) -> Self:
        if self._path.is_file():
            self._open()
        return self

    def _open(self) -> IO[bytes]:
        with writing(self._path):
            self._stream = self.enter_context(self._path.open("ab", buffering=0))
        if self._is_plain_file:
            try:
                fcntl.flock(self._stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ShardwiseError(
                    f"Another job is writing to {self._path}. Stop it, or name another --output."
                ) from None
            except OSError:
                logger.debug("This file system has no locks.")
        return self._stream

    @property
    def _is_plain_file(self) -> bool:
        return (
            self._path.is_file()
            and not self._path.absolute().is_relative_to("/dev/fd")
            and self._path.parent != Path("/dev")
        )

    def resume(self, is_line: Callable[[Any], bool]) -> int:
        """The number of finished lines, which are kept. `is_line` is asked about each in turn."""
        if self._stream is None or not self._path.stat().st_size:
            return 0
        self._check_record()
        count = 0
        with self._path.open("rb") as stream:
            for line in stream:
                if not line.endswith(b"\n"):  # the kill came while it was being written
                    break
                if not is_line(_parsed(line)):
                    raise ShardwiseError(
                        f"Line {count + 1} of {self._path} is not the result of prompt {count + 1}.\n"
                        "Delete that line and those after it, or leave out --resume to start again."
                    )
                count, self._kept_bytes = count + 1, self._kept_bytes + len(line)
        return count

    def _check_record(self) -> None:
        record = None
        with suppress(OSError):
            record = _parsed(self._record.read_bytes())
        if not isinstance(record, dict):
            raise ShardwiseError(
                f"{self._path} cannot be resumed, because {self._record.name}, which says what made it, is missing or "
                "damaged.\nPut that file back, name another --output, or leave out --resume to start again."
            )
        if (version := record.pop("format_version", None)) != FORMAT_VERSION:
            raise ShardwiseError(
                f"{self._record} has format version {version}, which is newer than this shardwise. Upgrade it."
            )
        job = self._job or {}
        if changed := [name for name in {**record, **job} if record.get(name) != job.get(name)]:
            name = changed[0]
            values = (
                "" if name in _HASHED else f" ({json.dumps(record.get(name))} then, {json.dumps(job.get(name))} now)"
            )
            raise ShardwiseError(
                f"{self._path} was made with {_HASHED.get(name, f'another {name}')}{values}.\n{_START_AGAIN}"
            )

    def write(self, line: str) -> None:
        stream, data = self._stream or self._open(), f"{line}\n".encode()
        with writing(self._path):
            if not self._begun and self._is_plain_file:
                self._begin(stream)
            self._begun = True
            while data:
                data = data[stream.write(data) :]

    def _begin(self, stream: IO[bytes]) -> None:
        """The old lines go before the new record comes, so that a kill cannot leave the two together."""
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
