"""`shardwise generate`."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

from shardwise.api.session import Session
from shardwise.cli.announce import session_for
from shardwise.cli.job_record import Record, check_same_job, from_version_1, note_corrections, record_of, with_stored
from shardwise.cli.prompt_spool import PromptSpool
from shardwise.cli.result_lines import ResultLines, stored_job
from shardwise.cli.starting import Command
from shardwise.data.prompt_files import PromptRow
from shardwise.data.tokens import Prompt, as_chat
from shardwise.machine.group import Group, in_order
from shardwise.options.base import names_of
from shardwise.options.generation import GenerationOptions
from shardwise.options.model import ModelOptions
from shardwise.options.unused import changed
from shardwise.tasks.generation.completions import Completion
from shardwise.tasks.generation.settings import Settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromptJob:
    """Holds all prompts, and the output file."""

    prompts: PromptSpool
    chat: bool
    output: Path | None
    resume: bool
    overwrite: bool
    continued: bool = False
    """Says whether a row's last turn stays in its prompt, instead of being held back."""
    is_of_version_1: bool = False

    def read(self) -> Iterator[PromptRow]:
        return (row.bare if self.is_of_version_1 and row.bare else row for row in self.prompts)

    def rows(self) -> Iterator[PromptRow]:
        return (row.whole if self.continued and row.whole else row for row in self.read())

    def __iter__(self) -> Iterator[Prompt]:
        """Yields what the model is given."""
        for row in self.rows() if self.prompts else [PromptRow("")]:  # a dry run needs no prompt
            yield as_chat(row.prompt) if self.chat else row.prompt


def run(group: Group, command: Command, batch: PromptJob, options: GenerationOptions) -> None:
    stored = group.broadcast(stored_job(batch.output) if batch.output and batch.resume and group.leads else None)
    if stored:
        given = {name: getattr(options, name) for name in changed(options, names_of(options))}
        options = with_stored(GenerationOptions, given, stored)
        command = replace(command, loading=with_stored(ModelOptions, command.loading.given(), stored))
        chat = batch.chat or stored["options"].get("chat", False)
        batch = replace(batch, chat=chat, is_of_version_1=stored["format_version"] == 1)
    batch = replace(batch, continued=bool(options.continue_final_message))
    with session_for(group, command) as session:
        # A template that prints the date must give the same prompts on every rank, and when the job is resumed.
        session.now = datetime.fromisoformat(stored["began"]) if stored else group.broadcast(datetime.now())
        settings = session.settings(options)
        if stored:
            settings.longest_answer = stored["settings"].get("longest_answer", settings.longest_answer)
        as_json = command.reporting.json or batch.output is not None or options.logprobs or bool(options.top_logprobs)
        if len(batch.prompts) == settings.rows == group.size == 1 and not as_json:
            for delta in session.stream(session.request(next(iter(batch)), settings)):
                print(delta.text, end="", flush=True)
            print(flush=True)
            logger.info("Generated %s.", session.stats)
        else:
            _complete(session, batch, settings, command.loading, stored, as_json)


def _complete(
    session: Session, batch: PromptJob, settings: Settings, loading: ModelOptions, stored: Record | None, as_json: bool
) -> None:
    group, count = session.group, len(batch.prompts)
    with ExitStack() as stack:
        requests = stack.enter_context(closing(session.requests(batch, settings, count)))
        lines, done = None, 0
        if batch.output and group.leads:
            record = record_of(session, settings, requests, loading, batch.chat)
            lines = stack.enter_context(ResultLines(batch.output, batch.overwrite, record))
            corrections: Any = {}
            if stored and batch.is_of_version_1:
                whole = replace(batch, continued=True)
                stored, corrections = from_version_1(stored, record, session, settings, requests, whole)
            if stored:
                check_same_job(batch.output, stored, record)
                done = _finished(lines, batch)
                note_corrections(corrections, done)
        done = group.broadcast(done)
        rows = islice(batch.rows(), done, None)
        labelled = count > 1 or settings.config.num_return_sequences > 1
        results = session.answer(requests.numbered(done), requests.capacity, first=done, results_kept=False)
        for completions in in_order(results, done):
            assert not isinstance(completions, Exception)
            if lines is not None:
                lines.write(_as_json(next(rows), completions))
            elif group.leads:
                row = next(rows)
                print(_as_json(row, completions) if as_json else _as_text(row, completions, labelled), flush=True)


def _finished(lines: ResultLines, batch: PromptJob) -> int:
    """Counts the finished lines. Each has its row's prompt, with or without the turn that can be held back."""
    spellings = ([row.prompt, (row.whole or row).prompt] for row in batch.read())
    expected = (json.loads(json.dumps(each, default=str)) for each in spellings)

    def is_next(line: Any) -> bool:
        return isinstance(line, dict) and "completions" in line and line.get("prompt") in next(expected, ())

    if done := lines.resume(is_next):
        logger.info("%s has %s of the %s results already.", batch.output, f"{done:,}", f"{len(batch.prompts):,}")
    return done


def _as_json(row: PromptRow, completions: Sequence[Completion]) -> str:
    fields = [{key: value for key, value in vars(each).items() if value is not None} for each in completions]
    reference = {} if row.reference is None else {"reference": row.reference}
    return json.dumps({"prompt": row.prompt, **reference, "completions": fields}, default=str)


def _as_text(row: PromptRow, completions: Sequence[Completion], labelled: bool) -> str:
    texts = [each.text for each in completions]
    return "\n".join([f">>> {row.prompt}", *texts, ""] if labelled else texts)
