"""Reads the prompts of `generate`, with their own settings, from files, standard input or dicts."""

import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

from shardwise.data.forms.messages import Fields, last_turn, reference_of, role_of
from shardwise.data.forms.values import list_of, refuse_media, text_of
from shardwise.data.readers.containers import TextFile, apparent_kind, first_lines, read_file
from shardwise.data.readers.json_rows import unwrapped
from shardwise.data.readers.json_values import loads
from shardwise.data.readers.rows import ROW_LIMIT, BadRow
from shardwise.data.readers.text_files import line_rows, open_text
from shardwise.data.remarks import Remarks, is_empty, plain
from shardwise.data.tokens import Messages, Prompt, as_chat, is_chat
from shardwise.errors import ShardwiseError
from shardwise.machine.atomic import writing
from shardwise.options.base import names_of, parse
from shardwise.options.generation import GenerationOptions
from shardwise.runtime.examples import IGNORED

STANDARD_INPUT = "standard input"
_CHAT_KEYS = ("messages", "conversations", "conversation")
_KEYS = (*_CHAT_KEYS, "prompt", "input_ids", "text")  # as in training, a chat comes before a copy of its first turn
_OF_THE_TEMPLATE = {"functions": "tools", "tools": "tools", "chat_template_kwargs": "chat_template_kwargs"}
_SYSTEM_KEYS = ("system", "system_prompt")
# None of these can name a file, and a row can have no others.
_SETTINGS = (
    *("max_new_tokens", "min_new_tokens", "stop", "seed", "json_schema", "adapter", "logprobs", "top_logprobs"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "logit_bias", "tool_choice", "parallel_tool_calls"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size"),
    *("num_beams", "num_return_sequences", "length_penalty", "early_stopping"),
)
_SPELLINGS = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens"}


@dataclass(frozen=True)
class PromptRow:
    prompt: Prompt
    reference: Any = None
    """Holds the row's own answer, which the model is not shown."""
    whole: "PromptRow | None" = None
    """If the prompt's last turn was held back, this is the row with that turn in place."""
    bare: "PromptRow | None" = None
    """If the row has a `prompt` beside its messages, this is that prompt, which is what release 0.1 answered."""
    id: Any = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Holds the fields of `GenerationOptions` that the row sets. They are not checked yet."""
    batch: Mapping[str, Any] | None = None
    """If the row has OpenAI's batch form, this is all of it, and there is no prompt."""
    error: str | None = None
    """Says why the row cannot be used as it is."""

    @property
    def continued(self) -> "PromptRow":
        """The row with its last turn in the prompt."""
        return replace(self.whole, id=self.id, settings=self.settings) if self.whole else self

    def options(self) -> dict[str, Any]:
        """Returns its settings once they are checked. A bad row is refused."""
        if self.error:
            raise ShardwiseError(f"The row cannot be used: {self.error}.")
        if not isinstance(self.settings.get("json_schema", {}), Mapping):
            raise ShardwiseError("A row's json_schema cannot name a file. Give the schema itself, as a JSON object.")
        options = parse(GenerationOptions, self.settings) if self.settings else None
        return {name: getattr(options, name) for name in self.settings}


def is_row(value: Any) -> bool:
    """Tells a row from a message, as both are mappings."""
    return isinstance(value, Mapping) and any(map(_knows, value)) and role_of(value) is None


def given_rows(prompts: Iterable[Any]) -> Iterator[PromptRow]:
    """Reads the prompts that were given in Python, where no turn is held back."""
    remarks = Remarks()
    yield from (_row(each, remarks).continued if isinstance(each, Mapping) else PromptRow(each) for each in prompts)
    remarks.log("Prompts")


def row_to_score(columns: Mapping[str, Any]) -> PromptRow:
    """Makes a row of the columns that a metric gets."""
    own = {key: columns[key] for key in columns if plain(key) in ("id", *_OF_THE_TEMPLATE, *_SETTINGS, *_SPELLINGS)}
    return replace(_row({**own, "prompt": columns["prompts"]}, Remarks()), reference=columns["reference"])


def whole_file(path: Path, encoding: str) -> PromptRow:
    if str(path) == "-":
        raise ShardwiseError("--prompt-file cannot read standard input. Save it to a file, or give rows to --input -.")
    with open_text(path, encoding) as stream:
        if len(text := stream.read(ROW_LIMIT + 1)) > ROW_LIMIT:
            raise ShardwiseError(f"{path} has over {ROW_LIMIT:,} characters, which is the limit. Shorten it.")
    return PromptRow(text)


def read_prompts(path: Path, encoding: str, skips: bool = False) -> Iterator[PromptRow]:
    """If it `skips`, a bad row comes with its `error` instead of being refused."""
    remarks, piped = Remarks(), str(path) == "-"
    yield from _from_standard_input(encoding, remarks, skips) if piped else _from_file(path, encoding, remarks, skips)
    remarks.log(STANDARD_INPUT if piped else str(path))


def _from_standard_input(encoding: str, remarks: Remarks, skips: bool) -> Iterator[PromptRow]:
    """It is copied to a file, so that it is decoded and checked exactly as a named file is."""
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, STANDARD_INPUT)
        with path.open("wb") as copy:
            shutil.copyfileobj(sys.stdin.buffer, copy)
        try:
            if apparent_kind(first_lines(path, encoding), _knows) == ".jsonl":
                path = path.rename(path.with_suffix(".jsonl"))
            yield from _from_file(path, encoding, remarks, skips)
        except ShardwiseError as error:
            raise ShardwiseError(str(error).replace(str(path), STANDARD_INPUT)) from error


def _knows(key: str) -> bool:
    return plain(key) in (*_KEYS, *_SYSTEM_KEYS, "custom_id")


def _from_file(path: Path, encoding: str, remarks: Remarks, skips: bool) -> Iterator[PromptRow]:
    part = read_file(path, encoding, _knows, remarks)
    rows = line_rows(path, encoding, str) if isinstance(part, TextFile) else unwrapped(part, _knows, remarks)
    for where, value in rows:
        if (row := _row(value, remarks)).error and not (skips or row.batch):
            remedy = "Correct it, give --skip-bad-rows, or put one prompt on each line of a .txt file."
            raise ShardwiseError(f"{where}: {row.error}.\n{remedy}")
        yield row


def _row(value: Any, remarks: Remarks) -> PromptRow:
    """Reads one row. If it is bad, the result has its `error`."""
    if isinstance(value, str):
        return PromptRow(value)
    given = value if isinstance(value, Mapping) else {}
    cells = {plain(key): item for key, item in given.items() if not is_empty(item)}
    if "custom_id" in cells and cells.keys().isdisjoint(_KEYS):
        batch = cells | {"body": _from_cell(cells.get("body"), dict)}
        return PromptRow("", batch=batch, error="it has OpenAI's batch form, which only --input takes")
    try:
        row = _prompt(value, remarks)
    except BadRow as error:
        row = PromptRow("", error=str(error))
    settings = {_SPELLINGS.get(key, key): cells[key] for key in (*_SPELLINGS, *_SETTINGS) if key in cells}
    if other := next((key for key in _SPELLINGS if key in cells and cells[key] != settings[_SPELLINGS[key]]), None):
        row = replace(row, error=f"its {other} and {_SPELLINGS[other]} are one setting, and they differ")
    for name, kind in (("json_schema", dict), ("logit_bias", dict), ("stop", list)):
        if name in settings:
            settings[name] = _from_cell(settings[name], kind)
    return replace(row, id=cells.get("id"), settings=settings)


def _from_cell(value: Any, kind: type) -> Any:
    """A table holds a list or an object as JSON text. Any other value stays as it is."""
    with suppress(BadRow):
        if isinstance(value, str) and isinstance(found := loads(value), kind):
            return found
    return value


def _prompt(value: Any, remarks: Remarks) -> PromptRow:
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, list):
        return _without_last_turn(value)
    cells = {plain(key): item for key, item in value.items() if item is not None} if isinstance(value, Mapping) else {}
    if not (present := [name for name in _KEYS if name in cells]):
        raise BadRow("it has none of the keys prompt, messages, input_ids, text")
    refuse_media(value.items(), "it")
    fields = Fields({key: item for key, item in value.items() if not is_empty(item)})  # a table has empty cells
    name, take = next((name for name in present if name in fields.left), present[-1]), fields.take
    given = take(name) if name in fields.left else cells[name]
    is_list = name not in ("prompt", "text") or isinstance(given, list)
    prompt: Any = list_of(given, name) if is_list else text_of(given, name, remarks)
    if isinstance(prompt, str) or is_chat(prompt):
        if (system := take(*_SYSTEM_KEYS)) is not None:
            prompt = [{"role": "system", "content": text_of(system, "system", remarks)}, *as_chat(prompt)]
        if own := {name: found for key, name in _OF_THE_TEMPLATE.items() if (found := take(key)) is not None}:
            prompt = Messages(as_chat(prompt), own)
    if name == "input_ids":
        row = _without_last_labels(prompt, take("labels"), take("attention_mask"))
    else:
        row = _without_last_turn(prompt)
    if (completion := take("completion", "response")) is not None:
        reference = reference_of(completion, remarks)
        if name == "prompt" and reference != row.reference:  # the assistant's turn only begins the answer
            row = row.whole or row
        row = PromptRow(row.prompt, reference, row.whole and PromptRow(row.whole.prompt, reference))
    fields.left = {key: pair for key, pair in fields.left.items() if key not in ("id", *_SETTINGS, *_SPELLINGS)}
    for setting in (key for key in names_of(GenerationOptions) if key != "tools" and take(key) is not None):
        remarks.note(setting, f"A row cannot have its own {setting!r}. Give that option for all rows.")
    remarks.unused([*fields.left.values(), *fields.repeated])
    if name in _CHAT_KEYS and isinstance(cells.get("prompt"), str):
        row = replace(row, bare=_prompt({key: value[key] for key in value if plain(key) not in _CHAT_KEYS}, Remarks()))
    return row


def _without_last_turn(prompt: Any) -> PromptRow:
    if (end := last_turn(prompt)) == len(prompt):
        return PromptRow(prompt)
    if not end:
        raise BadRow("it has only the assistant's turn, and nothing to answer")
    asked = Messages(prompt[:end], getattr(prompt, "row", {}))
    return PromptRow(asked, reference_of(prompt[end:], Remarks()), PromptRow(prompt))


def _without_last_labels(given: list[Any], labels: Any, mask: Any) -> PromptRow:
    """In an example that is tokenized already, the answer is the last run of tokens that have labels."""
    mask = [1] * len(given) if mask is None else list_of(mask, "attention_mask")
    if len(mask) != len(given):
        raise BadRow("its attention_mask is not as long as its input_ids")
    ids = list(compress(given, mask))
    if labels is None or isinstance(labels, int | float):  # a number is a class
        return PromptRow(ids, labels)
    labels = list_of(labels, "labels")
    if len(labels) != len(given) or any(label not in (IGNORED, own) for label, own in zip(labels, given, strict=True)):
        return PromptRow(ids, [label for label in labels if label != IGNORED])  # an encoder-decoder model's target
    labels = list(compress(labels, mask))
    start = max((at for at in range(1, len(ids)) if labels[at - 1] == IGNORED != labels[at]), default=0)
    answer = [label for label in labels[start:] if label != IGNORED]
    return PromptRow(ids[:start], answer, PromptRow(ids)) if start else PromptRow(ids)
