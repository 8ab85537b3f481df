"""The commands and their help. Each imports its work only when run, so that --help needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import App, Group, Parameter

from shardwise import __version__
from shardwise.options.evaluation import WindowOptions
from shardwise.options.generation import GenerationOptions
from shardwise.options.model import ModelOptions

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


Model = Annotated[str, Parameter(help="A hub name, or a folder in the Hugging Face format.")]
Loading = Annotated[ModelOptions, _under("Model and memory", 8)]
Output = Annotated[Reporting, _under("Output", 9)]
_LOADING, _OUTPUT = ModelOptions(), Reporting()


@app.command
def generate(
    model: Model,
    *prompt: str,
    input: Annotated[Path | None, Parameter(allow_leading_hyphen=True)] = None,
    output: Path | None = None,
    encoding: str = "utf-8",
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

    run(model, prompt, input, output, encoding, search, loading, reporting)


@app.command(name="eval")
def evaluate(
    model: Model,
    *,
    text: Path,
    encoding: str = "utf-8",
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

    run(model, text, encoding, windows, loading, reporting)
