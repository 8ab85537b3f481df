"""`shardwise eval --tasks`: drives lm-evaluation-harness."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from shardwise.api.data import with_new_tokens
from shardwise.cli.announce import open_for, session_for
from shardwise.cli.starting import Command
from shardwise.data.chat.template import Template
from shardwise.data.vocabulary import Vocabulary
from shardwise.errors import ShardwiseError, did_you_mean, explaining, import_extra
from shardwise.machine.atomic import writing
from shardwise.machine.group import Group
from shardwise.options.data import ReadingOptions
from shardwise.options.evaluation import TaskOptions
from shardwise.options.unused import all_but

_OUR_OWN = ("tasks", "include_path", "output_path", "gen_kwargs")  # the harness takes the other options as they are


def run(group: Group, command: Command, options: TaskOptions, reading: ReadingOptions) -> None:
    """The first process runs the harness, and the others only take their share of its requests."""
    if group.leads:
        manager = _task_manager(options)
        from shardwise.harness import ShardwiseLM

    opened = open_for(command)
    if options.apply_chat_template and reading != ReadingOptions(max_length=reading.max_length):
        opened = with_new_tokens(opened, Vocabulary(opened.tokenizer, reading))
    with session_for(group, command, opened) as session:
        if not group.leads:
            session.serve()
            return
        if command.reporting.dry_run:  # cached answers would leave nothing to plan, and a dry run writes no file
            options = replace(options, use_cache=None)
        templated = options.apply_chat_template and session.tokenizer.chat_template
        given = Template(session.tokenizer, reading).arguments() if templated else None
        with redirect_stdout(sys.stderr):  # the harness prints as it works
            lm = ShardwiseLM(
                session, batch_size=options.batch_size, max_length=reading.max_length, chat_template_args=given
            )
            results = _evaluate(lm, command.model, manager, options)
        group.broadcast(None)
        utils = import_extra("lm_eval.utils", "harness")
        if command.reporting.json:
            print(json.dumps(results, default=utils.handle_non_serializable))
        else:
            print(*(utils.make_table(results, part) for part in ("results", "groups") if results.get(part)), sep="\n")


def _task_manager(options: TaskOptions) -> Any:
    if options.include_path and not Path(options.include_path).is_dir():
        raise ShardwiseError(f"--include-path {options.include_path} is not a folder. Give one that holds task files.")
    if options.output_path:
        path = Path(options.output_path)
        with writing(path):
            (path.parent if path.suffix == ".json" else path).mkdir(parents=True, exist_ok=True)
    index = partial(import_extra("lm_eval.tasks", "harness").TaskManager, include_path=options.include_path)
    # Indexing the harness's own thousands of tasks takes seconds.
    if options.include_path and set(options.tasks) <= set((own := index(include_defaults=False)).all_subtasks):
        return own
    manager = index()
    for task in options.tasks:
        if not (manager.match_tasks([task]) or Path(task).is_file()):
            raise ShardwiseError(
                f"The harness has no task {task}.{did_you_mean(task, manager.all_tasks)}\n"
                "List them with `lm_eval ls tasks`, or add your own with --include-path."
            )
    return manager


def _evaluate(lm: Any, model: str, manager: Any, options: TaskOptions) -> Any:
    tracker = import_extra("lm_eval.loggers", "harness").EvaluationTracker(output_path=options.output_path)
    names = [name for task in options.tasks for name in manager.match_tasks([task]) or [task]]
    remedy = "Check the task's data and options."
    with explaining("The harness could not run a task", remedy, OSError, ValueError, jinja2.TemplateError):
        gen_kwargs = json.loads(options.gen_kwargs) if options.gen_kwargs.startswith("{") else options.gen_kwargs
        results = import_extra("lm_eval.evaluator", "harness").simple_evaluate(
            model=lm,
            model_args={"pretrained": model},
            tasks=list(dict.fromkeys(names)),
            task_manager=manager,
            evaluation_tracker=tracker,
            gen_kwargs=gen_kwargs or None,
            **{name: getattr(options, name) for name in all_but(options, *_OUR_OWN)},
        )
    if options.output_path:
        samples = results.pop("samples", None)
        tracker.save_results_aggregated(results=results, samples=samples)
        for task in samples or ():
            tracker.save_results_samples(task_name=task, samples=samples[task])
    return results
