"""`shardwise eval --text` and `--data`, with or without `--metric`."""

import json
from contextlib import nullcontext
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path

from shardwise.api.data import evaluation_data, example_builder_for, with_new_tokens
from shardwise.api.opening import open_model
from shardwise.cli import generate
from shardwise.cli.announce import open_for, session_for
from shardwise.cli.result_lines import ResultLines, check_writable, files_named
from shardwise.cli.scores import Scores, report
from shardwise.cli.starting import Command
from shardwise.data.dataset import rows_in
from shardwise.data.prompt_files import row_to_score
from shardwise.data.readers.containers import TextFile, files_of
from shardwise.errors import ShardwiseError
from shardwise.machine.group import Group
from shardwise.machine.spool import Spool
from shardwise.options.data import ReadingOptions
from shardwise.options.evaluation import FileOptions, WindowOptions
from shardwise.options.generation import GenerationOptions
from shardwise.planning.workloads.scoring import Scoring
from shardwise.tasks.evaluation.perplexity import TOKENS_AT_HAND, Perplexity, dataset_losses
from shardwise.tasks.training.objectives.rewards import Rewards


def _line(found: Perplexity) -> str:
    return f"perplexity {found.perplexity:.3f}, loss {found.loss:.4f}, {found.tokens:,} tokens"


def on_text(group: Group, command: Command, text: Path, encoding: str, options: WindowOptions) -> None:
    next(TextFile(text).chunks(encoding), None)  # a bad file is refused before the model is fetched
    with session_for(group, command) as session:
        found = session.perplexity(TextFile(text).chunks(encoding), options)
        line = f"{_line(found)}, {found.bits_per_byte:.4f} bits per byte"
        print(json.dumps(asdict(found)) if command.reporting.json else line)


def on_data(group: Group, command: Command, files: FileOptions, reading: ReadingOptions, batch: int | None) -> None:
    output, overwrite = files.output, files.overwrite
    _check_output(group, output, files, files_named(command.model, reading, command.loading))
    opened = open_for(command)
    builder = example_builder_for(opened, reading)
    sources = evaluation_data(builder, files.data, reading, files.split, files.validation_split_percentage)
    opened = with_new_tokens(opened, builder.vocabulary)
    longest = max(max(each.examples.longest_input, each.examples.longest_target) for each in sources)
    work = Scoring(longest, sum(each.examples.tokens for each in sources), batch)
    with session_for(group, command, opened) as session:
        runner = session.runner(work, 96 * TOKENS_AT_HAND)
        with ResultLines(output, overwrite) if output and group.leads else nullcontext() as lines:

            def write(logprob: float, tokens: int) -> None:
                if lines is not None:
                    lines.write(json.dumps({"logprob": logprob, "tokens": tokens}))

            overall, each = dataset_losses(runner, sources, group, write if output else None)
        if command.reporting.json:
            print(json.dumps(asdict(overall) | {"sources": {name: asdict(found) for name, found in each.items()}}))
        else:
            print(_line(overall), *(f"  {name}: {_line(found)}" for name, found in each.items()), sep="\n")


def on_metrics(
    group: Group, command: Command, files: FileOptions, reading: ReadingOptions, search: GenerationOptions
) -> None:
    """Runs a job of `generate` for each model in turn, on the same rows."""
    jobs = [(command.model, files.output)]
    if files.compare:
        jobs.append((files.compare, files.output and files.output.with_stem(f"{files.output.stem}.compare")))
    lacking = []
    for model, output in reversed(jobs):  # both are checked before any work, and the first then reads the rows
        _check_output(group, output, files, files_named(model, reading, search, command.loading))
        opened = open_model(model, command.loading, weights=False)
        lacking += [] if opened.tokenizer.chat_template or reading.chat_template != "auto" else [model]
    builder = example_builder_for(opened, reading).within(wanted="answers")
    sources = evaluation_data(builder, files.data, reading, files.split, files.validation_split_percentage)
    if lacking and (builder.vocabulary.has_chats or search.system):
        raise ShardwiseError(f"{lacking[0]} has no chat template. Give oasst or a Jinja file as --chat-template.")
    del opened, builder  # their tokenizer would take from the budget
    metrics, rows = Rewards(files.metric, "--metric", sources), Spool(map(row_to_score, rows_in(sources)))
    scores = [Scores(metrics, sources) for _ in jobs]
    for (model, output), each in zip(jobs, scores, strict=True):
        job = generate.PromptJob(rows, False, output, files.resume, files.overwrite, reading.skip_bad_rows, each)
        generate.run(group, replace(command, model=model), job, search)
    if group.leads and not command.reporting.dry_run:
        report(scores, command.reporting.json)


def _check_output(group: Group, output: Path | None, files: FileOptions, others: list[Path]) -> None:
    if output and group.leads:
        check_writable(output, chain(*map(files_of, files.data), others), files.overwrite or files.resume)
