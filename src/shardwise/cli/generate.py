"""`shardwise generate`."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from shardwise.api.generating import Results
from shardwise.api.session import Session
from shardwise.cli.announce import job, open_for
from shardwise.cli.prompt_spool import PromptSpool
from shardwise.cli.starting import Reporting
from shardwise.data.tokens import Prompt
from shardwise.files.result_lines import ResultLines, began
from shardwise.generation.completions import Completion
from shardwise.generation.identity import job_identity
from shardwise.generation.settings import Settings
from shardwise.group import Group
from shardwise.options.generation import GenerationOptions
from shardwise.options.model import ModelOptions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    """The prompts, and where their results go."""

    prompts: PromptSpool
    chat: bool
    output: Path | None
    resume: bool

    def for_model(self) -> Iterator[Prompt]:
        for each in self.prompts or [""]:  # a dry run needs no prompt
            yield [{"role": "user", "content": each}] if self.chat and isinstance(each, str) else each


def run(
    group: Group, model: str, batch: Batch, options: GenerationOptions, loading: ModelOptions, reporting: Reporting
) -> None:
    with job(reporting, group) as announce:
        session = open_for(model, loading, announce, group, reporting)
        settings = session.settings(options)
        as_json = reporting.json or batch.output is not None or options.logprobs
        if len(batch.prompts) == settings.rows == group.size == 1 and not as_json:
            for piece in session.stream(session.request(next(batch.for_model()), settings), settings):
                print(piece, end="", flush=True)
            print(flush=True)
            logger.info("Generated %s.", session.generation.tally)
        else:
            _complete(session, batch, settings, as_json)


def _complete(session: Session, batch: Batch, settings: Settings, as_json: bool) -> None:
    group, count = session.group, len(batch.prompts)
    with ExitStack() as stack:
        session.generation.now = began(batch.output) if batch.output and batch.resume else None
        requests = stack.enter_context(closing(session.requests(batch.for_model(), settings, count)))
        lines, done = None, 0
        if batch.output and group.leads:
            identity = job_identity(session.spec, session.dtype, settings, requests)
            lines = stack.enter_context(ResultLines(batch.output, identity))
            done = _finished(lines, batch) if batch.resume else 0
        done = group.from_leader(done)
        prompts = islice(batch.prompts, done, None)
        labelled = count > 1 or settings.config.num_return_sequences > 1
        for completions in _in_order(session.generation.answer(requests, settings, done, results_kept=False), done):
            if lines is not None:
                lines.write(_as_json(next(prompts), completions))
            elif group.leads:
                prompt = next(prompts)
                print(_as_json(prompt, completions) if as_json else _as_text(prompt, completions, labelled), flush=True)


def _finished(lines: ResultLines, batch: Batch) -> int:
    expected = (json.loads(json.dumps(prompt, default=str)) for prompt in batch.prompts)

    def is_next(line: Any) -> bool:
        return isinstance(line, dict) and "completions" in line and line.get("prompt", ...) == next(expected, None)

    if done := lines.resume(is_next):
        logger.info("%s has %s of the %s results already.", batch.output, f"{done:,}", f"{len(batch.prompts):,}")
    return done


def _as_json(prompt: Prompt, completions: Sequence[Completion]) -> str:
    fields = [{key: value for key, value in vars(each).items() if value is not None} for each in completions]
    return json.dumps({"prompt": prompt, "completions": fields}, default=str)


def _as_text(prompt: Prompt, completions: Sequence[Completion], labelled: bool) -> str:
    texts = [each.text for each in completions]
    return "\n".join([f">>> {prompt}", *texts, ""] if labelled else texts)


def _in_order(results: Results, due: int) -> Iterator[list[Completion]]:
    waiting = {}
    for index, completions in results:
        waiting[index] = completions
        while due in waiting:
            yield waiting.pop(due)
            due += 1
