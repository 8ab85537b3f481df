"""Finds the files of a source, and reads each by its kind."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from shardwise.data.readers import parlai
from shardwise.data.readers.json_rows import has_known_key, json_rows
from shardwise.data.readers.rows import Row
from shardwise.data.readers.table_rows import ROWS_BEFORE_HEADER, delimited_rows, find_header, parquet_rows, unpadded
from shardwise.data.readers.text_files import line_rows, open_text
from shardwise.data.remarks import Remarks
from shardwise.errors import ShardwiseError, explaining, import_extra
from shardwise.formats.checkpoint import RUN_FILE

_CHUNK = 1 << 16
_JSON = (".json", ".jsonl", ".ndjson")
_DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_READ_IN_FOLDERS = (*_JSON, *_DELIMITERS, ".parquet", ".txt", ".text", ".md")
_NOT_TEXT = (
    ".xlsx",
    ".xls",
    ".ods",
    ".docx",
    ".pdf",
    ".zip",
    ".tar",
    ".bz2",
    ".xz",
    ".zst",
    ".arrow",
    ".pkl",
)
_JSON_START = re.compile(r'(?:\s*(?:```|//|#).*\n)?[\s\[]*\{\s*"|\s*\[\s*"')  # perhaps under a comment or a fence


@dataclass(frozen=True)
class HubDataset:
    name: str
    config: str | None


@dataclass(frozen=True)
class Files:
    """Holds the files that were chosen from a path, a folder or a glob."""

    name: str
    paths: Sequence[Path]


@dataclass(frozen=True)
class TextFile:
    """Marks a file that is one long text, rather than rows. `start` and `stop` count its characters."""

    path: Path
    start: int = 0
    stop: int | None = None

    def chunks(self, encoding: str) -> Iterator[str]:
        with open_text(self.path, encoding) as stream:
            for done, chunk in zip(count(0, _CHUNK), iter(partial(stream.read, _CHUNK), "")):
                yield chunk[max(self.start - done, 0) : None if self.stop is None else max(self.stop - done, 0)]


def kind_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def name_of(source: Any) -> str:
    """Returns a file's name without its ending."""
    if isinstance(source, Files | HubDataset):
        return Path(source.name).name
    if not isinstance(source, str | os.PathLike):
        return "data"
    if any(len(part) > 255 or "\n" in part for part in Path(source).parts):
        raise ShardwiseError(f"{source!r:.40} is not a path. Give texts as rows, such as [{{'text': ...}}].")
    path = Path(source)
    if not path.exists() and glob.has_magic(str(path)):
        path = next(parent for parent in path.parents if not glob.has_magic(str(parent)))
    if path.is_dir():
        return path.resolve().name
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def files_of(source: str | os.PathLike[str]) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_dir():
        if any(file.with_name("state.json").exists() for file in path.rglob("*.arrow")):
            raise ShardwiseError(
                f"{source} was written by `save_to_disk`, whose Arrow files cannot be read.\n"
                "Save it with `to_parquet`, or in Python give what `datasets.load_from_disk` returns."
            )
        files = [file for file in path.rglob("*") if _is_data(file, path)]
    else:
        files = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not (files := sorted(file for file in files if not file.is_dir())):
        raise ShardwiseError(
            f"There are no data files at {source}.\n"
            f"Give a file, a glob, or a folder with {', '.join(_READ_IN_FOLDERS)} files."
        )
    return files


def _is_data(file: Path, folder: Path) -> bool:
    """Leaves out hidden files, notices, and the files of a training run that was put in the folder."""
    inside = file.relative_to(folder)
    if kind_of(file) not in _READ_IN_FOLDERS or file.stem.lower() in ("readme", "license"):
        return False
    in_run = any((folder / parent / RUN_FILE).exists() for parent in inside.parents[:-1])
    return not in_run and not any(part.startswith(".") for part in inside.parts)


def parts_of(
    source: Any, encoding: str, known: Callable[[str], bool], remarks: Remarks
) -> Iterator[TextFile | Iterator[Row]]:
    """Yields one part for each file. `known` says whether a column's name means something."""
    if isinstance(source, str | os.PathLike | Files):
        paths = source.paths if isinstance(source, Files) else files_of(source)
        yield from (read_file(path, encoding, known, remarks) for path in paths)
    elif hasattr(source, "itertuples"):  # a pandas frame, which iterates over its column names
        yield _numbered("data", map(_from_pandas, source.to_dict("records")))
    elif isinstance(source, HubDataset) or hasattr(source, "features"):
        name, rows = (source.name, _from_hub(source)) if isinstance(source, HubDataset) else ("data", source)
        yield _numbered(name, map(partial(unpadded, feature=rows.features), rows))
    elif isinstance(source, Iterable) and not isinstance(source, Mapping):
        yield _numbered("data", source)
    else:
        raise ShardwiseError(f"A {type(source).__name__} is not data. Give paths, a list of rows or a datasets object.")


def read_file(path: Path, encoding: str, known: Callable[[str], bool], remarks: Remarks) -> TextFile | Iterator[Row]:
    kind = kind_of(path)
    if kind in _NOT_TEXT:
        raise ShardwiseError(f"{path} is a {kind} file, which cannot be read. Save it as text, CSV, JSON or Parquet.")
    if kind == ".parquet":
        return _numbered(str(path), parquet_rows(path))
    if kind in _JSON:
        return json_rows(path, encoding, known, remarks)
    lines = first_lines(path, encoding)
    if parlai.is_dialogue(lines[:8]):
        return line_rows(path, encoding, parlai.turn_of)
    if kind in _DELIMITERS:
        return delimited_rows(path, encoding, _DELIMITERS[kind], known, remarks)
    if kind != ".md" and (apparent := apparent_kind(lines, known)):
        remarks.note(
            "kind",
            f"{path.name} looks like {'a table' if apparent == '.csv' else 'JSON'}, and is read as plain text. "
            f"To have its rows read, give it as a file whose name ends in {apparent}.",
        )
    return TextFile(path)


def first_lines(path: Path, encoding: str) -> list[str]:
    """Returns the lines of a file's beginning that are not blank."""
    return list(filter(str.strip, next(TextFile(path).chunks(encoding), "").split("\n")))


def apparent_kind(lines: Sequence[str], known: Callable[[str], bool]) -> str | None:
    """Returns the ending that the content suggests: .jsonl for JSON with known keys, .json for other JSON, or .csv."""
    if _JSON_START.match(beginning := "\n".join(lines)):
        return ".jsonl" if has_known_key(beginning, lambda key: known(key) or key == "role") else ".json"
    _, above, names = find_header(lines[:ROWS_BEFORE_HEADER], ",", known)
    is_header = names > 1 or (names == 1 and above < 5)
    return ".csv" if is_header and len(lines) > 1 else None


def _numbered(name: str, values: Iterable[Any]) -> Iterator[Row]:
    return (Row(f"{name}, row {number}", value) for number, value in enumerate(values, 1))


def _from_pandas(row: dict[Any, Any]) -> dict[Any, Any]:
    """Only a cell that is an array has come from Arrow. The nulls in any other are the user's own."""
    return {key: unpadded(cell) if hasattr(cell, "dtype") else cell for key, cell in row.items()}


def _from_hub(source: HubDataset) -> Any:
    remedy = "Check --dataset-name and --dataset-config, or give a file with --data."
    with explaining(f"The data set {source.name} cannot be loaded", remedy, OSError, ValueError):
        datasets = import_extra("datasets", "datasets")
        return datasets.load_dataset(source.name, source.config, split="train", streaming=True)
