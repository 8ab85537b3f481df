"""Reads the prompts of `generate --input`, from a file or from standard input."""

import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardwise.data.formats.values import list_of, text_of
from shardwise.data.readers.containers import TextFile, apparent_kind, read_file
from shardwise.data.readers.json_rows import unwrapped
from shardwise.data.readers.rows import BadRow, Row
from shardwise.data.readers.text_files import bounded_lines, open_text
from shardwise.data.remarks import Remarks, is_empty, plain
from shardwise.data.tokens import Messages, Prompt
from shardwise.errors import ShardwiseError
from shardwise.files.atomic import writing

STANDARD_INPUT = "standard input"
_KEYS = ("prompt", "messages", "input_ids", "text")
_OF_THE_TEMPLATE = {"functions": "tools", "tools": "tools", "chat_template_kwargs": "chat_template_kwargs"}
_SYSTEM_KEYS = ("system", "system_prompt")


def read_prompts(path: Path, encoding: str) -> Iterator[Prompt]:
    remarks, piped = Remarks(), str(path) == "-"
    yield from _from_standard_input(encoding, remarks) if piped else _from_file(path, encoding, remarks)
    remarks.log(STANDARD_INPUT if piped else str(path))


def _from_standard_input(encoding: str, remarks: Remarks) -> Iterator[Prompt]:
    """It is copied to a file, so that it is decoded and checked exactly as a named file is."""
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, STANDARD_INPUT)
        with path.open("wb") as copy:
            shutil.copyfileobj(sys.stdin.buffer, copy)
        try:
            if apparent_kind(path, encoding, _knows) == ".jsonl":
                path = path.rename(path.with_suffix(".jsonl"))
            yield from _from_file(path, encoding, remarks)
        except ShardwiseError as error:
            raise ShardwiseError(str(error).replace(str(path), STANDARD_INPUT)) from error


def _knows(key: str) -> bool:
    return plain(key) in (*_KEYS, *_SYSTEM_KEYS)


def _from_file(path: Path, encoding: str, remarks: Remarks) -> Iterator[Prompt]:
    part = read_file(path, encoding, _knows, remarks)
    if not isinstance(part, TextFile):
        yield from (_prompt_at(row, remarks) for row in unwrapped(part, _knows, _is_prompt, remarks))
        return
    with open_text(path, encoding) as stream:
        lines = (line.lstrip("\N{BYTE ORDER MARK}") for line in bounded_lines(stream, path))  # of joined files
        yield from (line.removesuffix("\n") for line in lines if line.strip())


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str | list) or (isinstance(value, Mapping) and any(map(_knows, value)))


def _prompt_at(row: Row, remarks: Remarks) -> Prompt:
    try:
        return _prompt(row.value, remarks)
    except BadRow as error:
        raise ShardwiseError(
            f"{row.where}: {error}.\nCorrect it, or put one prompt on each line of a .txt file."
        ) from None


def _prompt(value: Any, remarks: Remarks) -> Prompt:
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, str | list):
        return value
    keys = {plain(key): key for key in value if value[key] is not None} if isinstance(value, Mapping) else {}
    present = [name for name in _KEYS if name in keys]
    if not present:
        raise BadRow(f"it has none of the keys {', '.join(_KEYS)}")
    name = next((name for name in present if value[keys[name]] != ""), present[0])  # a table has empty cells
    given, used = value[keys[name]], [keys[name]]
    is_list = name in ("messages", "input_ids") or isinstance(given, list)
    prompt: Any = list_of(given, name) if is_list else text_of(given, name, remarks)
    system = next((keys[key] for key in _SYSTEM_KEYS if key in keys and value[keys[key]] != ""), None)
    if system is not None and (not is_list or all(isinstance(item, Mapping) for item in prompt)):
        turns = prompt if is_list else [{"role": "user", "content": prompt}]
        prompt = [{"role": "system", "content": text_of(value[system], "system", remarks)}, *turns]
        used.append(system)
    own = {name: key for key, name in _OF_THE_TEMPLATE.items() if key in keys and not is_empty(value[keys[key]])}
    if own and (isinstance(prompt, str) or all(isinstance(item, Mapping) for item in prompt)):
        prompt = Messages([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        prompt.row = {name: value[keys[key]] for name, key in own.items()}
        used += [keys[key] for key in own.values()]
    remarks.unused(pair for pair in value.items() if pair[0] not in used)
    return prompt  # type: ignore[no-any-return]
