"""The commands and their help. Each imports its work only when run, so that --help needs no torch."""

import logging
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Ge
from cyclopts import Group, Parameter

from shardwise.cli.starting import Command, HardwareReporting, Reporting, start
from shardwise.errors import ShardwiseError, import_extra
from shardwise.machine.importing import importing
from shardwise.options.base import Count, Encoding, checked, names_of, parse
from shardwise.options.data import ReadingOptions, SourceOptions, TemplateOptions
from shardwise.options.evaluation import FileOptions, TaskOptions, WindowOptions
from shardwise.options.generation import GenerationOptions, SearchOptions
from shardwise.options.model import LoadOptions, ModelOptions
from shardwise.options.planning import JobOptions, PlanOptions
from shardwise.options.recipes import train_options
from shardwise.options.serving import ServerOptions
from shardwise.options.training import (
    FamiliarOptions,
    LoraOptions,
    ObjectiveName,
    ObjectiveOptions,
    OptimizerOptions,
    RunOptions,
    SpeedOptions,
)
from shardwise.options.unused import all_but, note_unused, refuse_unused

logger = logging.getLogger(__name__)


def _under(heading: str, order: int) -> Parameter:
    return Parameter(name="*", group=Group(heading, sort_key=order))


_MODEL_HELP = "A hub name, a model folder, a GGUF file, a PEFT adapter, or a training run's folder or checkpoint."
Model = Annotated[str, Parameter(help=_MODEL_HELP)]
Reading = Annotated[ReadingOptions, _under("Reading data", 2)]
Search = Annotated[GenerationOptions, _under("Search", 1)]
Loading = Annotated[ModelOptions, _under("Model and memory", 8)]
WithAdapters = Annotated[LoadOptions, _under("Model and memory", 8)]
Output = Annotated[Reporting, _under("Output", 10)]
HardwareOutput = Annotated[HardwareReporting, _under("Output", 10)]
Processes = Annotated[Count, Parameter(help="Share the work among this many on this machine.")]
Overwrite = Annotated[bool, Parameter(help="Let --output replace a file that holds results.", negative=())]
_LOADING, _OUTPUT, _HARDWARE_OUTPUT = ModelOptions(), Reporting(), HardwareReporting()


def _check_resuming(output: Path | None, resume: bool, overwrite: bool) -> None:
    if resume and output is None:
        raise ShardwiseError("--resume continues a file of results. Give --output too.")
    if resume and overwrite:
        raise ShardwiseError("--resume keeps the lines of --output, and --overwrite replaces them. Give one.")
    if overwrite and not output:
        logger.warning("--overwrite has no effect without --output.")


def generate(
    model: Model,
    *prompt: str,
    input: Annotated[Path | None, Parameter(allow_leading_hyphen=True)] = None,
    prompt_file: Annotated[tuple[Path, ...], Parameter(metavar="FILE")] = (),
    skip_bad_rows: Annotated[bool, Parameter(negative=())] = False,
    output: Path | None = None,
    resume: bool = False,
    overwrite: Overwrite = False,
    encoding: Encoding = "utf-8",
    chat: bool = False,
    processes: Processes = 1,
    search: Search = GenerationOptions(),
    loading: WithAdapters = LoadOptions(),
    reporting: HardwareOutput = _HARDWARE_OUTPUT,
) -> None:
    """Continue prompts by greedy search, sampling or beam search.

    Example: shardwise generate EleutherAI/pythia-410m "The sky" --num-beams 4 --max-memory cpu=1GiB

    Args:
        prompt: Text to continue.
        input: A file of prompts: one on each line, or records with a prompt or messages. - is standard input.
        prompt_file: A text file, all of which is one prompt. Repeatable.
        skip_bad_rows: Give a row that cannot be answered a line with its error, and answer the rest.
        output: Write the results to this file, as JSON Lines.
        resume: Keep the finished lines of --output, and do the rest.
        encoding: Of the input files.
        chat: Give each prompt as a user's message, in the model's chat template.
    """
    if not (prompt or prompt_file or input or reporting.dry_run):
        raise ShardwiseError('There is no prompt. Give one after the model, "" for none, or a file with --input.')
    _check_resuming(output, resume, overwrite)
    with importing():
        from shardwise.cli.generate import PromptJob
        from shardwise.cli.result_lines import check_writable, files_named
        from shardwise.data.prompt_files import PromptRow, read_prompts, whole_file
        from shardwise.machine.spool import Spool

    if not (input or prompt_file) and encoding != "utf-8":
        logger.warning("--encoding has no effect without --input or --prompt-file.")
    if output:
        read = [Path("/dev/stdin") if str(input) == "-" else input] if input else []
        check_writable(output, [*read, *prompt_file, *files_named(model, search, loading)], resume or overwrite)
    files = (whole_file(path, encoding) for path in prompt_file)
    given = chain(map(PromptRow, prompt), files, read_prompts(input, encoding, skip_bad_rows) if input else ())
    with closing(Spool(given, shared=processes > 1)) as prompts:
        if not (prompts or reporting.dry_run):
            raise ShardwiseError(f"{input} holds no prompt. Put one on each line.")
        batch = PromptJob(prompts, chat, output, resume, overwrite, skip_bad_rows)
        start("generate:run", Command(model, checked(loading), reporting), batch, checked(search), processes=processes)


def chat(
    model: Model,
    *,
    max_length: Annotated[int, Ge(2)] | None = None,
    search: Search = GenerationOptions(),
    loading: WithAdapters = LoadOptions(),
    reporting: Output = _OUTPUT,
) -> None:
    """Talk to a model in its chat template, with a message on each line of standard input.

    Example: shardwise chat HuggingFaceTB/SmolLM2-135M-Instruct --system "Answer briefly."

    Args:
        max_length: Tokens for the history and a reply. Default: the context, up to 4096. The history leaves a
            quarter of them free, up to the model's limit or 512, unless --max-new-tokens is given.
    """
    refuse_unused(search, ["logprobs", "top_logprobs", "continue_final_message"], "in a chat")
    note_unused(search, ["batch_size"], "in a chat")
    start("chat:run", Command(model, checked(loading), reporting), max_length, checked(search))


def serve(
    model: Model,
    *,
    server: Annotated[ServerOptions, _under("The server", 0)] = ServerOptions(),
    search: Search = GenerationOptions(),
    loading: WithAdapters = LoadOptions(),
    reporting: HardwareOutput = _HARDWARE_OUTPUT,
) -> None:
    """Answer OpenAI's and Anthropic's protocols over HTTP. The search options are the defaults of each request.

    Example: shardwise serve HuggingFaceTB/SmolLM2-360M-Instruct --max-memory cpu=2GiB
    """
    refuse_unused(
        search, ["logprobs", "top_logprobs", "num_return_sequences"], "on a server, where a request says that"
    )
    note_unused(reporting, [] if reporting.dry_run else ["json"], "without --dry-run")
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        import_extra(module, "serve")
    start("serve:run", Command(model, checked(loading), reporting), checked(server), checked(search))


def evaluate(
    model: Model,
    *,
    files: Annotated[FileOptions, _under("Text and data", 0)] = FileOptions(),
    processes: Processes = 1,
    harness: Annotated[TaskOptions, _under("Harness", 1)] = TaskOptions(),
    search: Annotated[SearchOptions, _under("Search, with --metric", 3)] = SearchOptions(),
    reading: Reading = ReadingOptions(),
    loading: Loading = _LOADING,
    reporting: HardwareOutput = _HARDWARE_OUTPUT,
) -> None:
    """Measure perplexity on a text, the loss or metrics on your own rows, or lm-evaluation-harness tasks.

    Example: shardwise eval openai-community/gpt2 --text book.txt --stride 512
    """
    files, harness, reading = checked(files), checked(harness), checked(reading)
    command, batch_size = Command(model, checked(loading), reporting), harness.most_in_a_pass()
    refuse_unused(harness, [] if harness.tasks else all_but(harness, "batch_size"), "without --tasks")
    if sum(map(bool, (files.text, files.data, harness.tasks))) != 1:
        raise ShardwiseError("Give exactly one of --text, --data and --tasks.")
    refuse_unused(files, [] if files.text else ["stride"], "without --text")
    refuse_unused(files, [] if files.data else all_but(files, "text", "stride", "overwrite"), "without --data")
    refuse_unused(files, [] if files.metric else ["compare", "resume"], "without --metric")
    refuse_unused(search, [] if files.metric else names_of(search), "without --metric")
    _check_resuming(files.output, files.resume, files.overwrite)
    if files.text:
        windows = checked(WindowOptions(max_length=reading.max_length, stride=files.stride, batch_size=batch_size))
        refuse_unused(reading, all_but(reading, "encoding", "max_length"), "on --text, which is read as it is")
        start("evaluate:on_text", command, files.text, reading.encoding, windows, processes=processes)
    elif files.metric:
        refuse_unused(reading, ["additional_special_tokens", "eos_token", "pad_token"], "with --metric")
        template = {name: getattr(reading, name) for name in names_of(TemplateOptions)}
        generation = parse(GenerationOptions, vars(search) | template | {"batch_size": batch_size})
        start("evaluate:on_metrics", command, files, reading, generation, processes=processes)
    elif files.data:
        start("evaluate:on_data", command, files, reading, batch_size, processes=processes)
    else:
        of_template = (*names_of(TemplateOptions), "encoding", "additional_special_tokens", "eos_token", "pad_token")
        refuse_unused(reading, all_but(reading, "max_length", *of_template), "on --tasks, whose data the harness reads")
        if not harness.apply_chat_template:
            refuse_unused(reading, of_template, "without --apply-chat-template")
            note_unused(harness, ["fewshot_as_multiturn"], "without --apply-chat-template")
        start("lm_eval:run", command, harness, reading, processes=processes)


def train(
    recipe: str | None = None,
    /,
    *,
    model: Annotated[str | None, Parameter(help=_MODEL_HELP)] = None,
    sources: Annotated[SourceOptions, _under("Data", 1)] = SourceOptions(),
    reading: Reading = ReadingOptions(),
    objective: Annotated[ObjectiveOptions, _under("Objective", 3)] = ObjectiveOptions(),
    optimizer: Annotated[OptimizerOptions, _under("Optimizer", 3)] = OptimizerOptions(),
    lora: Annotated[LoraOptions, _under("LoRA", 4)] = LoraOptions(),
    saving: Annotated[RunOptions, _under("The run", 5)] = RunOptions(),
    speed: Annotated[SpeedOptions, _under("Memory and speed", 6)] = SpeedOptions(),
    familiar: Annotated[FamiliarOptions, _under("Familiar spellings", 7)] = FamiliarOptions(),
    loading: Loading = _LOADING,
    reporting: HardwareOutput = _HARDWARE_OUTPUT,
) -> None:
    """Fine-tune a model, in full or with LoRA.

    Example: shardwise train --model distilbert/distilgpt2 --data chats.jsonl --output-dir run

    Args:
        recipe: A YAML file of options, or the name of a shipped recipe. Options given here override it.
    """
    groups = (sources, reading, objective, optimizer, lora, saving, speed, familiar, loading)
    given = {name: value for group in groups for name, value in group.given().items()}
    options = train_options(recipe, given | ({"model": model} if model else {}))
    command, needs_group = Command(options.model, options, reporting), options.strategy == "deepspeed"
    logs = None if reporting.dry_run else options.logs
    start("train:run", command, options, processes=options.processes, logs=logs, needs_group=needs_group)


def data(
    *file: str,
    model: Model,
    limit: Count | None = None,
    objective: ObjectiveName | None = None,
    split: str | None = None,
    reading: Reading = ReadingOptions(),
    loading: Loading = _LOADING,
    reporting: Output = _OUTPUT,
) -> None:
    """Show what training would see: examples with their supervised part, lengths, and what is cut or dropped.

    Example: shardwise data chats.jsonl --model distilbert/distilgpt2 --max-length 512

    Args:
        file: A file, folder or glob.
        limit: Examples to show from each. Default: 3, or all with --json.
        objective: Read the data as this objective does. Default: sft, or dpo for a file of pairs.
        split: The split to show, of a folder whose files are named for splits. Default: train.
    """
    if not file:
        raise ShardwiseError("There is no file to read. Give one before the options.")
    reason = "on data, which runs no model and writes nothing"
    used = ("tokenizer", "src_lang", "tgt_lang", "revision", "gguf_file", "trust_remote_code")
    note_unused(loading, all_but(loading, *used), reason)
    note_unused(reporting, ["dry_run"], reason)
    with importing():
        from shardwise.cli.data import run

    files = FileOptions(data=file, split=split)
    run(Command(model, checked(loading), reporting), files, checked(reading), objective, limit)


def export(
    model: Model,
    *output_dir: Path,
    save_dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    gguf_type: str = "auto",
    merge: bool = True,
    loading: Loading = _LOADING,
    reporting: Output = _OUTPUT,
) -> None:
    """Turn an adapter or a checkpoint into a folder for plain transformers, or a GGUF file, quantised if asked.

    Example: shardwise export run merged --save-dtype float16

    Args:
        output_dir: A new or empty folder, or a new FILE.gguf.
        save_dtype: Of the weights written. auto is exact: unchanged weights keep theirs, and the rest are float32.
        gguf_type: f32, f16, bf16, q8_0 or q4_0. auto is f16, or bf16 if that would overflow, and f32 for an adapter.
        merge: With --no-merge, FILE.gguf has the adapter alone, for llama.cpp's --lora.
    """
    if len(output_dir) != 1:
        raise ShardwiseError("Give one folder or FILE.gguf to write to: shardwise export MODEL OUTPUT_DIR")
    with importing():
        from shardwise.cli.export import run

    run(Command(model, checked(loading), reporting), output_dir[0], save_dtype, gguf_type.lower(), merge)


def plan(
    model: Model,
    *,
    work: Annotated[JobOptions, _under("The job", 1)] = JobOptions(),
    loading: Loading = _LOADING,
    reporting: Output = _OUTPUT,
) -> None:
    """Forecast a job's memory and layout from the model's config alone, for this machine or another.

    Example: shardwise plan EleutherAI/gpt-neox-20b --task train --hardware 8x80GiB
    """
    options = parse(PlanOptions, work.given() | loading.given())
    with importing():
        from shardwise.api.plan import forecast
        from shardwise.cli.announce import job

    with job(replace(reporting, dry_run=True)) as announce:
        announce(forecast(model, options, advises=True))


def verify(model: Model, *, loading: Loading = _LOADING, reporting: Output = _OUTPUT) -> None:
    """Compare logits, beams and a gradient in the chosen layout with a plain run of transformers.

    Example: shardwise verify EleutherAI/pythia-410m --max-memory cpu=1GiB
    """
    with importing():
        from shardwise.cli.verify import run

    run(Command(model, checked(loading), reporting))
