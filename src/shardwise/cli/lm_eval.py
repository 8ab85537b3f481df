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
from shardwise.api.opening import open_model
from shardwise.api.session import Session
from shardwise.cli.announce import job, open_for
from shardwise.cli.starting import Reporting
from shardwise.data.chat.template import Template
from shardwise.data.vocabulary import Vocabulary
from shardwise.errors import ShardwiseError, did_you_mean, first_line, import_extra
from shardwise.machine.atomic import writing
from shardwise.machine.group import Group
from shardwise.options.data import ReadingOptions
from shardwise.options.evaluation import TaskOptions
from shardwise.options.model import ModelOptions


def run(
    group: Group,
    model: str,
    options: TaskOptions,
    reading: ReadingOptions,
    loading: ModelOptions,
    reporting: Reporting,
) -> None:
    """The first process runs the harness, and the others only take their share of its requests."""
    with job(reporting, group) as announce:

        def open_session() -> Session:
            opened = open_model(model, loading, dry_run=reporting.dry_run)
            if options.apply_chat_template and reading != ReadingOptions(max_length=reading.max_length):
                opened = with_new_tokens(opened, Vocabulary(opened.tokenizer, reading))
            return open_for(opened, loading, announce, group, reporting)

        if not group.leads:
            open_session().serve()
            return
        manager = _task_manager(options)
        from shardwise.harness import ShardwiseLM

        session = open_session()
        if reporting.dry_run:  # cached answers would leave nothing to plan, and a dry run writes no file
            options = replace(options, use_cache=None)
        templated = options.apply_chat_template and session.tokenizer.chat_template
        given = Template(session.tokenizer, reading).arguments() if templated else None
        with redirect_stdout(sys.stderr):  # the harness prints as it works
            results = _evaluate(
                ShardwiseLM(
                    session, batch_size=options.batch_size, max_length=reading.max_length, chat_template_args=given
                ),
                model,
                manager,
                options,
            )
        group.broadcast(None)
        utils = import_extra("lm_eval.utils", "harness")
        if reporting.json:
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
    try:
        results = import_extra("lm_eval.evaluator", "harness").simple_evaluate(
            model=lm,
            model_args={"pretrained": model},
            tasks=list(dict.fromkeys(names)),
            task_manager=manager,
            evaluation_tracker=tracker,
            num_fewshot=options.num_fewshot,
            limit=options.limit,
            batch_size=options.batch_size,
            apply_chat_template=options.apply_chat_template,
            fewshot_as_multiturn=options.fewshot_as_multiturn,
            system_instruction=options.system_instruction,
            gen_kwargs=json.loads(options.gen_kwargs)
            if options.gen_kwargs.startswith("{")
            else options.gen_kwargs or None,
            log_samples=options.log_samples,
            use_cache=options.use_cache,
            bootstrap_iters=options.bootstrap_iters,
            confirm_run_unsafe_code=options.confirm_run_unsafe_code,
        )
    except (OSError, ValueError, jinja2.TemplateError) as error:
        raise ShardwiseError(
            f"The harness could not run a task: {first_line(error)}.\nCheck the task's data and options."
        ) from error
    if options.output_path:
        samples = results.pop("samples", None)
        tracker.save_results_aggregated(results=results, samples=samples)
        for task in samples or ():
            tracker.save_results_samples(task_name=task, samples=samples[task])
    return results
