"""The commands and their help. Each imports its work only when run, so that --help needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Group, Parameter, validators

from shardwise import __version__
from shardwise.errors import ShardwiseError
from shardwise.options.base import checked, known_encoding
from shardwise.options.data import ReadingOptions, SourceOptions
from shardwise.options.evaluation import WindowOptions
from shardwise.options.generation import GenerationOptions
from shardwise.options.model import ModelOptions
from shardwise.options.recipes import train_options
from shardwise.options.training import (
    FamiliarOptions,
    LoraOptions,
    OptimizerOptions,
    RunOptions,
    SpeedOptions,
)

app = App(
    name="shardwise",
    help="Fine-tune, evaluate and generate with language models that do not fit on one device.",
    version=__version__,
    default_parameter=Parameter(negative_iterable=(), json_list=False, json_dict=False),
    help_format="plaintext",
    print_error=False,
    exit_on_error=False,
    suppress_keyboard_interrupt=False,
    result_action="return_value",
)


def _under(heading: str, order: int) -> Parameter:
    return Parameter(name="*", group=Group(heading, sort_key=order))


@Parameter(negative=())
@dataclass(frozen=True, kw_only=True)
class Reporting:
    dry_run: bool = False
    """Print the plan for this job and stop."""
    json: bool = False
    """Print results as JSON."""
    debug: bool = False
    """Show tracebacks and the libraries' warnings."""


_MODEL_HELP = "A hub name, a model folder, a PEFT adapter, or a training run's folder or checkpoint."
Model = Annotated[str, Parameter(help=_MODEL_HELP)]
Reading = Annotated[ReadingOptions, _under("Reading data", 2)]
Codec = Annotated[str, Parameter(validator=lambda _, name: known_encoding(name))]
Loading = Annotated[ModelOptions, _under("Model and memory", 8)]
Output = Annotated[Reporting, _under("Output", 9)]
_LOADING, _OUTPUT = ModelOptions(), Reporting()


@app.command
def generate(
    model: Model,
    *prompt: str,
    input: Annotated[Path | None, Parameter(allow_leading_hyphen=True)] = None,
    output: Path | None = None,
    encoding: Codec = "utf-8",
    search: Annotated[GenerationOptions, _under("Search", 1)] = GenerationOptions(),
    loading: Loading = _LOADING,
    reporting: Output = _OUTPUT,
) -> None:
    """Continue prompts by greedy search, sampling or beam search.

    Example: shardwise generate EleutherAI/pythia-410m "The sky" --num-beams 4 --max-memory cpu=1GiB

    Args:
        prompt: Text to continue.
        input: A file of prompts: one on each line, or records with a prompt or messages. - is standard input.
        output: Write the results to this file, as JSON Lines.
        encoding: Of the input file.
    """
    from shardwise.cli.generate import run

    run(model, prompt, input, output, encoding, checked(search), checked(loading), reporting)


@app.command(name="eval")
def evaluate(
    model: Model,
    *,
    text: Path,
    encoding: Codec = "utf-8",
    windows: Annotated[WindowOptions, _under("Windows", 1)] = WindowOptions(),
    loading: Loading = _LOADING,
    reporting: Output = _OUTPUT,
) -> None:
    """Measure a model's perplexity.

    Example: shardwise eval openai-community/gpt2 --text book.txt --stride 512

    Args:
        text: A plain text file.
        encoding: Of the file.
    """
    from shardwise.cli.evaluate import run

    run(model, text, encoding, checked(windows), checked(loading), reporting)


@app.command
def train(
    recipe: str | None = None,
    /,
    *,
    model: Annotated[str | None, Parameter(help=_MODEL_HELP)] = None,
    sources: Annotated[SourceOptions, _under("Data", 1)] = SourceOptions(),
    reading: Reading = ReadingOptions(),
    optimizer: Annotated[OptimizerOptions, _under("Optimizer", 3)] = OptimizerOptions(),
    lora: Annotated[LoraOptions, _under("LoRA", 4)] = LoraOptions(),
    saving: Annotated[RunOptions, _under("The run", 5)] = RunOptions(),
    speed: Annotated[SpeedOptions, _under("Memory and speed", 6)] = SpeedOptions(),
    familiar: Annotated[FamiliarOptions, _under("Familiar spellings", 7)] = FamiliarOptions(),
    loading: Loading = _LOADING,
    reporting: Output = _OUTPUT,
) -> None:
    """Fine-tune a model, in full or with LoRA.

    Example: shardwise train --model distilbert/distilgpt2 --data chats.jsonl --output-dir run

    Args:
        recipe: A YAML file of options, or the name of a shipped recipe. Options given here override it.
    """
    groups = (sources, reading, optimizer, lora, saving, speed, familiar, loading)
    given = {name: value for group in groups for name, value in group.given().items()}
    options = train_options(recipe, given | ({"model": model} if model else {}))
    from shardwise.cli.train import run

    run(options, reporting)


@app.command
def data(
    *file: str,
    model: Model,
    limit: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    reading: Reading = ReadingOptions(),
    loading: Loading = _LOADING,
    reporting: Output = _OUTPUT,
) -> None:
    """Show what training would see: examples with their supervised part, lengths, and what is cut or dropped.

    Example: shardwise data chats.jsonl --model distilbert/distilgpt2 --max-length 512

    Args:
        file: A file, folder or glob.
        limit: Examples to show from each. Default: 3, or all with --json.
    """
    if not file:
        raise ShardwiseError("There is no file to read. Give one before the options.")
    from shardwise.cli.data import run

    run(file, model, checked(reading), checked(loading), limit, reporting.json)


@app.command
def export(
    model: Model,
    output_dir: Path,
    *,
    save_dtype: Literal["float32", "bfloat16", "float16"] = "float32",
    loading: Loading = _LOADING,
    reporting: Output = _OUTPUT,
) -> None:
    """Turn an adapter or a checkpoint into a folder that plain transformers loads.

    Example: shardwise export run/adapter merged --save-dtype bfloat16

    Args:
        output_dir: A new or empty folder.
        save_dtype: Of the weights written.
    """
    from shardwise.cli.export import run

    run(model, output_dir, save_dtype, checked(loading), reporting)
