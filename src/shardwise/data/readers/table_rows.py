"""Rows from CSV, TSV and Parquet files. Cells of text stay text."""

import csv
import gzip
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

from shardwise.data.readers.json_values import VALUE_LIMIT, as_mapping
from shardwise.data.readers.rows import ROW_LIMIT, BadRow, Row
from shardwise.data.readers.text_files import bounded_lines, open_text
from shardwise.data.remarks import Remarks
from shardwise.errors import ShardwiseError, explaining

ROWS_BEFORE_HEADER = 20
_SEPARATORS = ",;\t|"
_FENCE = "```"  # around a table that was copied from Markdown
_RAISING_LIMIT = threading.Lock()
_QUOTED = re.compile(r'"((?:[^"]++|"")*+)("?)')  # a quoted cell's text, and its closing quote if it has one
_PARQUET_BATCH_BYTES = 1 << 22


def delimited_rows(
    path: Path, encoding: str, usual: str, known: Callable[[str], bool], remarks: Remarks
) -> Iterator[Row]:
    """The header is the first row with the most `known` column names, under the separator that shows them."""
    with open_text(path, encoding) as stream:
        beginning = [line[: 1 << 16] for line in islice(bounded_lines(stream, path), ROWS_BEFORE_HEADER)]
        if not beginning:
            return
        delimiter, skipped, _ = find_header(beginning, usual, known)
        if any(line.strip(f"{_SEPARATORS} \n") for line in beginning[:skipped]):
            remarks.note("title", f"Line {skipped + 1} of {path.name} is the header. What is above it is not used.")
        as_typed = delimiter == "\t" and _quotes_are_text(_lines_after(skipped, stream, path, delimiter))
        if as_typed:
            remarks.note("quotes", f"Each line of {path.name} is a row, so the quotes in its cells are kept as text.")
        spaced = _space_is_separator(beginning[skipped], delimiter)
        if spaced:
            remarks.note("spaces", f"As in the header of {path.name}, spaces after a separator are not part of a cell.")
        reader = csv.reader(
            _lines_after(skipped, stream, path, delimiter),
            delimiter=delimiter,
            strict=True,
            skipinitialspace=spaced,
            quoting=csv.QUOTE_NONE if as_typed else csv.QUOTE_MINIMAL,
        )
        fenced = any(line.startswith(_FENCE) for line in beginning[:skipped])
        header: list[str] | None = None
        while True:
            first = skipped + reader.line_num + 1
            where = f"{path}, line {first}"
            try:
                cells = _next_cells(reader)
            except csv.Error as error:  # later rows may be inside the broken cell, so none can be trusted
                raise ShardwiseError(
                    f"{where}: a quoted cell is malformed or over {ROW_LIMIT:,} characters ({error}).\n"
                    "Put the whole cell in quotes, and double any quote inside it."
                ) from error
            if cells is None:
                return
            if (last := skipped + reader.line_num) > first and _may_be_several_rows(cells, delimiter, header):
                remarks.note(
                    "merged",
                    f"A cell in {path.name} starts with a quote, so lines {first} to {last} are one row, as later "
                    "ones may be. If that quote is text, put the cell in quotes and double the quotes inside it.",
                )
            if header is None:
                header = _names(cells)
                names = [name.lower() for name in header if known(name)]
                if repeated := next((name for name in names if names.count(name) > 1), None):
                    raise ShardwiseError(f"{where}: two columns are called {repeated}. Rename one.")
            elif len(cells) == len(header) > 1 and _names(cells) == header:  # as in files that were joined
                remarks.note("header", f"Line {first} of {path.name} repeats the header, and is not used.")
            elif len(header) == 1 and delimiter == "," and any(cells[1:]):  # Excel, where semicolons separate
                remarks.note("column", f"{path.name} has one column, so the comma in line {first} is text.")
                yield Row(where, {header[0]: delimiter.join(cells)})
            elif any(cell.strip() for cell in cells) and not (fenced and cells == [_FENCE]):
                if any(header[len(cells) :]):
                    remarks.note("short", f"Line {first} of {path.name} has fewer cells than the header has names.")
                yield Row(where, _named(header, cells))


def _lines_after(count: int, stream: IO[str], path: Path, delimiter: str) -> Iterator[str]:
    """Separators are counted before a line is split, because each cell becomes an object."""
    stream.seek(0)
    for number, line in islice(enumerate(bounded_lines(stream, path), 1), count, None):
        if len(line) > VALUE_LIMIT and line.count(delimiter) > VALUE_LIMIT:
            raise ShardwiseError(
                f"{path}, line {number} has over {VALUE_LIMIT:,} separators, which is the limit. Remove columns."
            )
        yield line


def _quotes_are_text(lines: Iterable[str]) -> bool:
    """Says whether a tab-separated file has cells that start with a quote, and was written without quoting.

    Spreadsheets and pandas quote the cells that need it, and other programs never quote. A file is of the second
    kind if each line is a whole row, and its quotes are not what the first kind would write.
    """
    lines = iter(lines)
    header = next(lines)
    if '"' in header:
        return False
    tabs, quoted, needed, malformed = header.count("\t"), False, False, False
    for line in filter(str.strip, lines):
        if line.count("\t") != tabs:
            return False
        for cell in line.rstrip("\n").split("\t") if '"' in line else ():
            if match := _QUOTED.match(cell):
                if not (tabs or match[2]):  # with one column, a cell of several lines also looks like whole rows
                    return False
                quoted, needed = True, needed or '"' in match[1] or "," in match[1]
                malformed = malformed or not match[2] or match.end() < len(cell)
    return malformed or (quoted and not needed)


def _may_be_several_rows(cells: Sequence[str], delimiter: str, header: Sequence[str] | None) -> bool:
    """A row of several lines is usual in a CSV file, unless each of its lines could be a row of its own."""
    if delimiter == "\t" or header is None:
        return True
    text = delimiter.join(cells)
    return len(header) > 1 and text.count(delimiter) == (text.count("\n") + 1) * (len(header) - 1)


def _space_is_separator(header: str, delimiter: str) -> bool:
    """A header such as `prompt, completion` shows that the space belongs to the separator."""
    later = [name for name in _QUOTED.sub("name", header).split(delimiter)[1:] if name.strip()]
    return bool(later) and all(name.startswith(" ") for name in later)


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.lstrip("\N{BYTE ORDER MARK}").strip() for cell in cells]


def _next_cells(reader: Iterator[list[str]]) -> list[str] | None:
    """The csv module's limit on a cell's size is process-wide, so it is raised only while a row is read."""
    with _RAISING_LIMIT:
        usual = csv.field_size_limit(ROW_LIMIT)
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(usual)


def find_header(lines: Sequence[str], usual: str, known: Callable[[str], bool]) -> tuple[str, int, int]:
    """Returns the separator, the number of lines above the header, and how many known names the header has.

    `csv.Sniffer` cannot do this: it fails on a title row or one column, and prefers a comma inside a column's name.
    """
    candidates = []
    for number, line in enumerate(lines):
        for delimiter in (usual, *_SEPARATORS):
            with suppress(csv.Error):
                cells = list(filter(None, _names(_next_cells(csv.reader([line], delimiter=delimiter)) or [])))
                names = len({cell.lower() for cell in cells if known(cell)})
                candidates.append(((names, bool(cells), -number, len(cells)), (delimiter, number, names)))
        if line.count('"') % 2 or any(rank[0] > 1 for rank, _ in candidates):
            break  # what follows is inside a cell, or under the header
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else (usual, 0, 0)


def _named(header: list[str], cells: list[str]) -> dict[str, str] | BadRow:
    if any(cells[len(header) :]):
        return BadRow(f"it has {len(cells)} cells under {len(header)} columns, so a cell may lack its quotes")
    return as_mapping(list(zip(header, cells, strict=False)))


def parquet_rows(path: Path) -> Iterator[Any]:
    import pyarrow
    from pyarrow import parquet

    failures = (OSError, EOFError, pyarrow.ArrowException)
    with (
        explaining(f"{path} cannot be read as Parquet", "Fetch or save it again.", *failures),
        gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream,
    ):
        file = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        rows = min(_PARQUET_BATCH_BYTES // (row_bytes + 1) + 1, 256)
        for batch in file.iter_batches(batch_size=rows, use_threads=False):
            yield from map(unpadded, batch.to_pylist())


def unpadded(value: Any, feature: Any = None) -> Any:
    """Removes the nulls with which Arrow gives each object in a column the keys of all the others.

    `feature` is the value's type in `datasets`, if known. A value that is stored as JSON keeps its own nulls.
    """
    if type(feature).__name__ == "Json":
        return value
    value = value.tolist() if getattr(value, "dtype", None) == "O" else value  # how pandas holds Arrow's lists
    if isinstance(value, dict):
        features = feature if isinstance(feature, Mapping) else {}
        return {key: unpadded(item, features.get(key)) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [unpadded(item, getattr(feature, "feature", None)) for item in value]
    return value
