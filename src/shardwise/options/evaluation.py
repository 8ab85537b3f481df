"""The options of evaluation."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from annotated_types import Ge, Gt, Lt
from cyclopts import Parameter
from pydantic import Field

from shardwise.options.base import Count, Natural, Words


@dataclass(frozen=True, kw_only=True)
class WindowOptions:
    max_length: Annotated[int, Ge(2)] | None = None
    """Tokens in a window. Default: the model's context, up to 2048; 512 for encoder-decoder models."""
    stride: Count | None = None
    """Tokens from one window's start to the next. Default: its length, or half for encoder-decoder models."""
    batch_size: Count | None = None
    """The most windows in one pass."""


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    text: Path | None = None
    """A plain text file, scored in windows of --max-length tokens (default: the context, up to 2048)."""
    stride: int | None = None
    """Tokens from one window's start to the next. Default: the window, or half of it for an encoder-decoder."""
    data: Annotated[tuple[str, ...], Parameter(consume_multiple=True, metavar="FILE")] = ()
    """Files that training could read. Without --metric, each gets its own loss."""
    metric: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = ()
    """Answer each row of --data and score it: exact_match, contains, json_match, tool_match or FILE.py:NAME.
    Repeatable."""
    compare: Annotated[str | None, Parameter(metavar="MODEL")] = None
    """With --metric, score this model too, and give the difference."""
    split: str | None = None
    """The split to score, of a folder whose files are named for splits. Default: validation, or else test."""
    validation_split_percentage: Annotated[float, Ge(0), Lt(100)] = 0
    """Score only the part of --data that train holds out with this option."""
    output: Path | None = None
    """With --data, write JSON Lines: each example's logprob and tokens, or with --metric its answer and scores."""
    resume: Annotated[bool, Parameter(negative=())] = False
    """With --metric, keep the finished lines of --output, and do the rest."""
    overwrite: Annotated[bool, Parameter(negative=())] = False
    """Let --output replace a file that holds results."""


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    tasks: Words = ()
    """Tasks of lm-evaluation-harness: arc_easy,lambada_openai."""
    num_fewshot: Natural | None = None
    """Examples before each question. Default: the task's."""
    limit: Annotated[float, Gt(0)] | None = None
    """Documents of each task, or below 1 their share. Default: all."""
    include_path: str | None = None
    """A folder of your own task files."""
    batch_size: Annotated[str, Field(pattern=r"^(auto.*|[1-9]\d*)$")] | None = None
    """The most requests, windows or examples in one pass. Default: as many as fit and help."""
    apply_chat_template: bool = False
    """Put each question to the model as a chat."""
    fewshot_as_multiturn: bool = True
    """In a chat, give each example turns of its own."""
    system_instruction: str | None = None
    """Text to put before each question."""
    gen_kwargs: str = ""
    """Overrides for tasks that generate: max_gen_toks=64,temperature=0.7."""
    log_samples: bool = False
    """Keep every request and answer, in --output-path or in the JSON."""
    output_path: str | None = None
    """Save the harness's result files here."""
    use_cache: str | None = None
    """Keep answers in this database as they come, so that an interrupted run goes on where it was."""
    bootstrap_iters: Natural = 100_000
    """For standard errors; 0 leaves them out."""
    confirm_run_unsafe_code: bool = False
    """Allow tasks that run the code which the model writes."""

    def most_in_a_pass(self) -> int | None:
        return None if self.batch_size is None or self.batch_size.startswith("auto") else int(self.batch_size)
