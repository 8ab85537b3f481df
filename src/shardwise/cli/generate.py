"""`shardwise generate`."""

import json
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from shardwise.api.requests import Requests
from shardwise.api.session import Session
from shardwise.cli import result_lines
from shardwise.cli.announce import session_for
from shardwise.cli.batch_rows import batch_line, translated
from shardwise.cli.chat import printed
from shardwise.cli.result_lines import FORMAT_VERSION, Record, ResultLines, stored_job, with_stored
from shardwise.cli.scores import Scores
from shardwise.cli.starting import Command
from shardwise.data.prompt_files import PromptRow
from shardwise.data.tokens import Prompt, as_chat
from shardwise.errors import ShardwiseError
from shardwise.machine.group import Group
from shardwise.machine.spool import Spool
from shardwise.options.base import names_of
from shardwise.options.generation import GenerationOptions
from shardwise.options.model import LoadOptions
from shardwise.options.unused import changed
from shardwise.tasks.generation.completions import Completion
from shardwise.tasks.generation.settings import Settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromptJob:
    """Holds all prompts, and the output file."""

    prompts: Spool[PromptRow]
    chat: bool
    output: Path | None
    resume: bool
    overwrite: bool
    skip_bad_rows: bool
    scores: Scores | None = None
    """For `eval`, this takes each result in place of standard output."""
    continued: bool = False
    """Says whether a row's last turn stays in its prompt, instead of being held back."""
    version: int = FORMAT_VERSION
    """A job goes on as its record's version began it. Before version 3, a row's own settings had no effect."""

    def rows(self) -> Iterator[PromptRow]:
        rows = (row.bare if self.version == 1 and row.bare else row for row in self.prompts)
        return (row.continued if self.continued else row for row in rows)

    def asked(self, session: Session) -> Iterator[PromptRow]:
        """Yields the rows as the model is given them."""
        for given in self.rows() if self.prompts else [PromptRow("")]:  # a dry run needs no prompt
            row = translated(given, session) if self.version >= 3 else replace(given, settings={})
            yield replace(row, prompt=as_chat(row.prompt)) if self.chat else row


def run(group: Group, command: Command, batch: PromptJob, options: GenerationOptions) -> None:
    stored = group.broadcast(stored_job(batch.output) if batch.output and batch.resume and group.leads else None)
    if stored:
        given = {name: getattr(options, name) for name in changed(options, names_of(options))}
        options = with_stored(GenerationOptions, given, stored)
        command = replace(command, loading=with_stored(LoadOptions, command.loading.given(), stored))
        chat = batch.chat or stored["options"].get("chat", False)
        batch = replace(batch, chat=chat, version=stored["format_version"])
        if batch.version < 3 and any(row.settings for row in batch.prompts):
            logger.warning("An earlier release began this job, so the rows' own settings have no effect in it.")
    batch = replace(batch, continued=bool(options.continue_final_message))
    with session_for(group, command) as session:
        # A template that prints the date must give the same prompts on every rank, and when the job is resumed.
        session.now = datetime.fromisoformat(stored["began"]) if stored else group.broadcast(datetime.now())
        settings = session.settings(options)
        if stored:
            settings.longest_answer = stored["settings"].get("longest_answer", settings.longest_answer)
        if group.size == 1 and (prompt := _streamed(session, batch, settings, command)) is not None:
            deque(printed(session.stream(session.request(prompt, settings))), maxlen=0)
            print(flush=True)
            logger.info("Generated %s.", session.stats)
        else:
            _complete(session, batch, settings, command, stored)


def _streamed(session: Session, batch: PromptJob, settings: Settings, command: Command) -> Prompt | None:
    """Returns the job's one prompt, if nothing but its text is wanted."""
    options = settings.options
    needs_json = command.reporting.json or batch.output or options.logprobs or options.top_logprobs
    if len(batch.prompts) != 1 or settings.rows > 1 or needs_json or batch.skip_bad_rows or batch.scores:
        return None
    (given,), (row,) = batch.rows(), batch.asked(session)
    return None if given.settings or given.error else row.prompt


def _complete(session: Session, batch: PromptJob, settings: Settings, command: Command, stored: Record | None) -> None:
    group, count = session.group, len(batch.prompts)
    requests = Requests(session, batch.asked(session), count, settings, batch.skip_bad_rows)
    with closing(requests), ExitStack() as stack:
        lines, done = None, 0
        if batch.output and group.leads:
            record = result_lines.record_of(session, settings, requests, command.loading, batch.chat)
            record["settings"].update(batch.scores.identity if batch.scores else {})
            lines = stack.enter_context(ResultLines(batch.output, batch.overwrite, record))
            corrections: Any = {}
            if stored and batch.version == 1:
                whole = partial(replace(batch, continued=True).asked, session)
                stored, corrections = result_lines.from_version_1(stored, record, session, settings, requests, whole)
            done = _finished(lines, batch, stored, corrections) if stored else 0
        done = group.broadcast(done)
        rows, failed = islice(batch.rows(), done, None), 0
        for answer in requests.answers(done, results_kept=False):
            if command.reporting.dry_run:  # it gets here only if no row is good
                raise ShardwiseError(f"No row can be answered, so there is nothing to plan. The first says: {answer}")
            row = next(rows)
            if isinstance(answer, Exception):
                failed += 1
            line = _as_json(row, answer, session)
            line = json.dumps(batch.scores.add(json.loads(line))) if batch.scores and group.leads else line
            if lines is not None:
                lines.write(line)
            elif group.leads and not batch.scores:
                text = None if command.reporting.json else _as_text(row, answer, labelled=count > 1)
                print(line if text is None else text, flush=True)
        if failed:
            logger.warning("%s of the %s rows have an error in place of an answer.", f"{failed:,}", f"{count - done:,}")


def _finished(lines: ResultLines, batch: PromptJob, stored: Record, corrections: Mapping[str, Iterable[int]]) -> int:
    """Counts the finished lines. Each has its row's custom_id, or its prompt with or without the last turn."""
    names = ([row.batch["custom_id"]] if row.batch else [row.prompt, row.continued.prompt] for row in batch.rows())
    expected = (json.loads(json.dumps(each, default=str)) for each in names)

    def is_next(line: Any) -> bool:
        is_result = isinstance(line, dict) and not line.keys().isdisjoint(("completions", "error"))
        is_expected = is_result and line.get("custom_id", line.get("prompt")) in next(expected, ())
        if is_expected and batch.scores:
            batch.scores.add(line)
        return is_expected

    if done := lines.resume(stored, is_next):
        logger.info("%s has %s of the %s results already.", batch.output, f"{done:,}", f"{len(batch.prompts):,}")
    for correction, places in corrections.items():
        if (first := next((place for place in places if place >= done), None)) is not None:
            logger.warning("An earlier release began this job. From line %d on, %s.", first + 1, correction)
    return done


def _as_json(row: PromptRow, answer: list[Completion] | Exception, session: Session) -> str:
    if row.batch is not None:
        return batch_line(row.batch, answer, session)
    line = _present({"id": row.id, "prompt": row.prompt, "reference": row.reference})
    if isinstance(answer, Exception):
        return json.dumps(line | {"error": str(answer)}, default=str)
    return json.dumps(line | {"completions": list(map(_fields, answer))}, default=str)


def _fields(completion: Completion) -> dict[str, Any]:
    """A chat's completion, which has a list of calls, also has `reasoning` when there is none."""
    return _present(vars(completion)) | ({} if completion.tool_calls is None else {"reasoning": completion.reasoning})


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _as_text(row: PromptRow, answer: list[Completion] | Exception, labelled: bool) -> str | None:
    """Returns None for an answer that only JSON can show."""
    if row.batch or isinstance(answer, Exception):
        return None
    if any(each.token_logprobs or each.top_logprobs or each.tool_calls for each in answer):
        return None
    texts = [each.text for each in answer]
    return "\n".join([f">>> {row.prompt}", *texts, ""] if labelled or len(texts) > 1 else texts)
