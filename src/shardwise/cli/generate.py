"""`shardwise generate`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from shardwise.cli.announce import job, open_for
from shardwise.cli.starting import Reporting
from shardwise.data.readers.prompt_files import read_prompts
from shardwise.data.tokens import Prompt
from shardwise.errors import ShardwiseError, first_line
from shardwise.files.atomic import writing
from shardwise.generation.loop import Completion
from shardwise.group import Group
from shardwise.options.generation import GenerationOptions
from shardwise.options.model import ModelOptions
from shardwise.terminal import inert


def run(
    group: Group,
    model: str,
    prompts: Sequence[Prompt],
    chat: bool,
    output_file: Path | None,
    options: GenerationOptions,
    loading: ModelOptions,
    reporting: Reporting,
) -> None:
    with job(reporting, group) as announce:
        session = open_for(model, loading, announce, group, reporting)
        settings = session.settings(options)
        given = [[{"role": "user", "content": each}] if chat and isinstance(each, str) else each for each in prompts]
        one_text = len(prompts) == 1 and settings.config.num_return_sequences == 1
        if one_text and settings.rows == group.size == 1 and not (reporting.json or output_file):
            for piece in session.stream(session.request(given[0], settings), settings):
                print(inert(piece), end="", flush=True)
            print()
            return
        results = (each for each in _in_order(session.complete(given or [""], options)) if group.leads)
        if reporting.json or output_file:
            lines = (
                json.dumps({"prompt": prompts[index], "completions": [asdict(each) for each in completions]})
                for index, completions in results
            )
        else:
            lines = (_as_text(None if one_text else prompts[index], completions) for index, completions in results)
        if output_file:
            _write_lines(output_file, lines)
        else:
            for line in lines:
                print(line, flush=True)


def _as_text(prompt: Prompt | None, completions: Sequence[Completion]) -> str:
    texts = [each.text for each in completions]
    return inert("\n".join(texts if prompt is None else [f">>> {prompt}", *texts, ""]))


def _write_lines(path: Path, lines: Iterator[str]) -> None:
    """The file is opened at the first result, so a refused job leaves an earlier file as it was."""
    stream = None
    try:
        for line in lines:
            with writing(path):
                stream = stream or path.open("w", encoding="utf-8")
                print(line, file=stream, flush=True)
    finally:
        if stream:
            with writing(path):
                stream.close()


def gather_prompts(
    given: Sequence[str], input_file: Path | None, output_file: Path | None, encoding: str
) -> list[Prompt]:
    """Called before the ranks start, since only this process has standard input."""
    if output_file:
        _check_output(output_file, input_file)
    return [*given, *(read_prompts(input_file, encoding) if input_file else ())]


def _check_output(output: Path, input_file: Path | None) -> None:
    if input_file and input_file.exists() and output.exists() and output.samefile(input_file):
        raise ShardwiseError(f"--output would replace the prompts in {output}. Name another file.")
    try:
        existed = output.exists()
        output.open("a").close()
        if not existed:
            output.unlink()
    except OSError as error:
        raise ShardwiseError(f"{output} cannot be written: {first_line(error)}. Name another --output.") from error


def _in_order(results: Iterator[tuple[int, list[Completion]]]) -> Iterator[tuple[int, list[Completion]]]:
    waiting, due = {}, 0
    for index, completions in results:
        waiting[index] = completions
        while due in waiting:
            yield due, waiting.pop(due)
            due += 1
