"""Every line of `interface.txt` is a promise. Lines may be added, with `python -m tests.released.test_interface`."""

import dataclasses
import inspect
from pathlib import Path

import shardwise
from shardwise.api.load import LanguageModel
from shardwise.api.train import Run
from shardwise.evaluation.likelihood import Score
from shardwise.evaluation.perplexity import TextPerplexity
from shardwise.generation.completions import Completion
from shardwise.options.base import names_of
from shardwise.options.generation import GenerationOptions
from shardwise.options.model import ModelOptions
from shardwise.options.planning import PlanOptions
from shardwise.options.training import FamiliarOptions, TrainOptions
from shardwise.planning.plan import Plan
from tests.docs.reference import arguments, commands

PINNED = Path(__file__).with_name("interface.txt")


def interface():
    yield from (f"shardwise.{name}" for name in shardwise.__all__)
    methods = [LanguageModel.generate, LanguageModel.stream, LanguageModel.score, LanguageModel.perplexity]
    for function in (shardwise.load, shardwise.train, shardwise.plan, shardwise.harness.ShardwiseLM, *methods):
        for at, each in enumerate(inspect.signature(function).parameters.values()):
            place = f"{at}: " * (each.kind is each.POSITIONAL_OR_KEYWORD)
            yield f"{function.__qualname__}({place}{each.replace(annotation=each.empty)})"
    keywords = {"load": [ModelOptions], "generate": [GenerationOptions], "plan": [PlanOptions]}
    for function, groups in (keywords | {"train": [TrainOptions, FamiliarOptions]}).items():
        yield from (f"{function} takes {name}" for group in groups for name in names_of(group))
    for result in (Completion, Score, TextPerplexity, Run):
        yield from (f"{result.__name__}.{field.name}" for field in dataclasses.fields(result))
    yield from (f"LanguageModel.{name}" for name in vars(LanguageModel) if not name.startswith("_"))
    plan = {*vars(Plan), *names_of(Plan)} & {"fits", "parameters", "strategy", "peak_bytes", "device_map"}
    yield from (f"Plan.{name}" for name in sorted(plan))
    for command in commands():
        for argument in arguments(command):
            default = argument.field_info.default
            shown = "" if default is inspect.Parameter.empty else f" = {default}"
            yield from (f"shardwise {command} {name}{shown}" for name in argument.parameter.name)
            yield from (f"shardwise {command} {argument.name} {choice}" for choice in argument.get_choices() or ())


def test_nothing_that_was_released_is_gone_or_changed():
    assert not set(PINNED.read_text().splitlines()) - set(interface())


def test_nothing_becomes_public_unnoticed():
    assert not set(interface()) - set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("\n".join(sorted({*interface(), *PINNED.read_text().splitlines()})) + "\n")
