"""Rows from CSV, TSV and Parquet files. Cells of text stay text."""

import csv
import gzip
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from shardwise.data.readers.rows import ROW_LIMIT, BadRow, Row
from shardwise.data.readers.text_files import bounded_lines, open_text
from shardwise.errors import ShardwiseError, first_line

_ROWS_BEFORE_HEADER = 20
_RAISING_LIMIT = threading.Lock()


def delimited_rows(path: Path, encoding: str, usual: str, known: Callable[[str], bool]) -> Iterator[Row]:
    """The header is the first row with the most `known` column names, under the separator that shows them."""
    with open_text(path, encoding) as stream:
        beginning = list(islice(bounded_lines(stream, path), _ROWS_BEFORE_HEADER))
        delimiter, skipped = _find_header(beginning, usual, known)
        stream.seek(0)
        # A header such as `prompt, completion` shows that the space belongs to the separator.
        spaced = bool(beginning) and f"{delimiter} " in beginning[skipped]
        reader = csv.reader(
            islice(bounded_lines(stream, path), skipped, None),
            delimiter=delimiter,
            strict=True,
            skipinitialspace=spaced,
        )
        header: list[str] | None = None
        while True:
            where = f"{path}, line {skipped + reader.line_num + 1}"
            try:
                cells = _next_cells(reader)
            except csv.Error as error:  # later rows may be inside the broken cell, so none can be trusted
                raise ShardwiseError(
                    f"{where}: a quoted cell is malformed or over {ROW_LIMIT:,} characters ({error}).\n"
                    "Put the whole cell in quotes, and double any quote inside it."
                ) from error
            if cells is None:
                return
            if header is None:
                header = [cell.strip() for cell in cells]
                _check_header(header, where, known)
            elif any(cell.strip() for cell in cells):
                yield Row(where, _named(header, cells))


def _next_cells(reader: Iterator[list[str]]) -> list[str] | None:
    """The limit on a cell's size is the whole process's, so it is raised only while a row is read."""
    with _RAISING_LIMIT:
        usual = csv.field_size_limit(ROW_LIMIT)
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(usual)


def _find_header(lines: Sequence[str], usual: str, known: Callable[[str], bool]) -> tuple[str, int]:
    candidates = []
    for number, line in enumerate(lines):
        for delimiter in (usual, ",", ";", "\t", "|"):
            with suppress(csv.Error):
                cells = [
                    cell.strip() for cell in _next_cells(csv.reader([line], delimiter=delimiter)) or [] if cell.strip()
                ]
                names = len({cell.lower() for cell in cells if known(cell)})
                candidates.append(((names, bool(cells), -number, len(cells)), delimiter, number))
        if line.count('"') % 2 or any(rank[0] > 1 for rank, _, _ in candidates):
            break  # what follows is inside a cell, or under the header
    return max(candidates, key=lambda candidate: candidate[0])[1:] if candidates else (usual, 0)


def _check_header(header: list[str], where: str, known: Callable[[str], bool]) -> None:
    names = [name.lower() for name in header if known(name)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ShardwiseError(f"{where}: two columns are called {repeated[0]}. Rename one.")


def _named(header: list[str], cells: list[str]) -> dict[str, str] | BadRow:
    if any(cells[len(header) :]):
        return BadRow(f"it has {len(cells)} cells under {len(header)} columns, so a cell may lack its quotes")
    return dict(zip(header, cells, strict=False))


def parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    number = 0
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            file = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            for batch in file.iter_batches(batch_size=256, use_threads=False):
                for value in batch.to_pylist():
                    number += 1
                    yield Row(f"{path}, row {number}", value)
    except (OSError, EOFError, pyarrow.ArrowException) as error:
        raise ShardwiseError(
            f"{path} cannot be read as Parquet: {first_line(error)}.\nFetch or save it again."
        ) from error
