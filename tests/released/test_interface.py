"""`interface.txt` has the names that the user docs of a release showed. Each keeps working in later releases."""

import inspect
from pathlib import Path

import shardwise
from shardwise.api.load import LanguageModel
from shardwise.api.train import Run
from shardwise.options.base import names_of
from shardwise.options.generation import GenerationOptions
from shardwise.options.model import ModelOptions
from shardwise.options.planning import PlanOptions
from shardwise.options.training import FamiliarOptions, TrainOptions
from shardwise.planning.plan import Plan
from shardwise.tasks.evaluation.likelihood import Score
from shardwise.tasks.evaluation.perplexity import TextPerplexity
from shardwise.tasks.generation.completions import Completion
from tests.docs.reference import arguments, commands


def interface():
    results = (Completion, Score, TextPerplexity, Run, Plan)
    return {
        "shardwise": shardwise.__all__,
        "load()": names_of(ModelOptions),
        "generate()": names_of(GenerationOptions),
        "plan()": names_of(PlanOptions),
        "train()": names_of(TrainOptions) + names_of(FamiliarOptions),
        "perplexity()": inspect.signature(LanguageModel.perplexity).parameters,
        "ShardwiseLM()": inspect.signature(shardwise.harness.ShardwiseLM).parameters,
        "LanguageModel": dir(LanguageModel),
        **{result.__name__: [*dir(result), *names_of(result)] for result in results},
        **{
            f"shardwise {command}": [name for each in arguments(command) for name in each.parameter.name]
            for command in commands()
        },
    }


def test_no_documented_name_is_gone():
    today = interface()
    lines = (line.split(": ") for line in Path(__file__).with_name("interface.txt").read_text().splitlines())
    assert [(owner, name) for owner, names in lines for name in names.split() if name not in today[owner]] == []
