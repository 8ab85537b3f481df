"""Nothing given is ignored: every option of every command and function is read, noted or refused."""

import ast
import dataclasses
import io
import itertools
import json
import re
import sys
from pathlib import Path

import pytest

import shardwise
from shardwise import ShardwiseError
from shardwise.cli.starting import Reporting
from shardwise.options.base import Given, flag, names_of
from shardwise.options.evaluation import TaskOptions, WindowOptions
from shardwise.options.generation import GenerationOptions
from shardwise.options.model import ModelOptions
from shardwise.options.planning import PlanOptions
from shardwise.options.recipes import train_options
from shardwise.options.training import FamiliarOptions, TrainOptions
from shardwise.runtime.runner import Runner
from tests.docs import reference
from tests.support import models
from tests.test_harness import tasks  # noqa: F401

SOURCE = Path(shardwise.__file__).parent
# These go through every option without acting on any.
COPYING = {"parse", "checked", "as_recipe", "changed", "record_quantisation"}
# Another value than the default, for each option that some job does not read.
OTHER_VALUES = {
    **dict.fromkeys(("revision", "dataset_config", "dataset_text_field", "eos_token", "pad_token", "tokenizer"), "a"),
    **dict.fromkeys(("additional_special_tokens", "llm_int8_skip_modules", "oasst_lang", "src_lang", "tgt_lang"), "a"),
    **dict.fromkeys(("lora_target_modules", "lora_target_parameters", "lora_modules_to_save"), "a"),
    **dict.fromkeys(("lora_dropout", "adam_beta1", "adam_beta2"), 0.5),
    **dict.fromkeys(
        ("eval_steps", "oasst_top_k", "num_train_epochs", "max_new_tokens", "num_beams", "num_return_sequences"), 2
    ),
    **dict.fromkeys(("bnb_4bit_use_double_quant", "skip_bad_rows", "dry_run", "eval_on_start"), True),
    **dict.fromkeys(("dtype", "bnb_4bit_compute_dtype"), "float32"),
    "bnb_4bit_quant_type": "fp4",
    "chat_template": "oasst",
    "columns": "text=a",
    "device": "cpu",
    "device_map": "cpu",
    "encoding": "latin-1",
    "gradient_checkpointing": "on",
    "max_memory": "cpu=99GiB",
    "offload_folder": "offload",
    "optimizer": "sgd",
    "strategy": "ddp",
    "tools": "tools.json",
    "chat_template_kwargs": '{"a": 1}',
    "loss_type": "ipo",
    **dict.fromkeys(("ref_model", "teacher_model", "output_dir"), "model"),
    **dict.fromkeys(("save_steps", "save_total_limit"), 3),
    "save_dtype": "float16",
    "merge": True,
    "quantize_experts": False,
    "beta": 0.5,
    "temperature": 0.5,
    "num_generations": 2,
    "max_completion_length": 2,
}


@pytest.fixture
def read(monkeypatch):
    """The names of the options that our code has looked at so far."""
    names = {"debug", "deepspeed", "held_out_seed"}  # these are acted on before the options are parsed

    def watched(options, name):
        frame = sys._getframe(1)
        while frame.f_code.co_name in ("<dictcomp>", "<listcomp>", "<genexpr>", "_asdict_inner", "asdict"):
            frame = frame.f_back
        if frame.f_code.co_filename.startswith(str(SOURCE)) and frame.f_code.co_name not in COPYING:
            names.add(name)
        return object.__getattribute__(options, name)

    for group in (Given, GenerationOptions, WindowOptions, Reporting):
        monkeypatch.setattr(group, "__getattribute__", watched)
    return names


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.save(models.build("gpt2", num_hidden_layers=1), "model")
    Path("model/chat_template.jinja").write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    Path("rows.jsonl").write_text(json.dumps({"text": "Some words"}))
    Path("held.jsonl").write_text(json.dumps({"text": "Other words"}))


def assert_read_or_noted(names, read, run, caplog):
    run({})
    if "overwrite_output_dir" in names:  # only a folder that is taken needs it
        run({"overwrite_output_dir": True})
    if unread := sorted(set(names) - read):
        assert set(unread) <= OTHER_VALUES.keys(), "accepted and never read"
        while unread:
            caplog.clear()
            try:
                run({name: OTHER_VALUES[name] for name in unread})
                said, refused = caplog.messages, False
            except ShardwiseError as error:
                said, refused = [str(error)], True
            named = " ".join(line.partition("no effect")[0] for line in said if "no effect" in line)
            left = [name for name in unread if flag(name) not in named.replace(",", "").split()]
            assert left != unread if refused else left == [], said
            unread = left


COMMANDS = [
    "generate model Hi --max-new-tokens 1",
    "chat model --max-new-tokens 1",
    "eval model --text rows.jsonl",
    "eval model --data rows.jsonl",
    "eval model TASKS",
    "train --model model --data rows.jsonl --output-dir OUT",
    "train --model model --data rows.jsonl --output-dir OUT --lora-rank 1 --optimizer sgd --max-steps 1",
    "data rows.jsonl --model model",
    "export model OUT",
    *(f"plan model --task {task}" for task in ("generate", "eval", "train")),
    "verify model",
]


@pytest.mark.parametrize("line", COMMANDS)
def test_each_option_of_a_command(line, folder, tasks, read, command, caplog, monkeypatch):  # noqa: F811
    numbers = itertools.count()

    def run(options):
        monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
        number = 0 if options.get("overwrite_output_dir") else next(numbers)
        words = line.replace("OUT", f"out{number}").replace("TASKS", " ".join(map(str, tasks))).split()
        status, _, errors = command(*words, *(f"{flag(name)}={value}" for name, value in options.items()))
        if status:
            raise ShardwiseError(errors.strip().splitlines()[-1])

    groups = [each.hint for each in reference.app[line.split()[0]].assemble_argument_collection() if each.children]
    names = {name for group in groups if dataclasses.is_dataclass(group) for name in names_of(group)}
    if line.startswith("eval") and "TASKS" not in line:  # these have always been refused there
        names -= set(names_of(TaskOptions)) - {"batch_size"}
    assert len(names) > 10
    assert_read_or_noted(names, read, run, caplog)


def test_every_command_is_walked():
    assert {line.split()[0] for line in COMMANDS} == set(reference.commands())


@pytest.mark.parametrize(
    ("groups", "call"),
    [
        ([ModelOptions], lambda options: shardwise.load("model", **options)),
        ([ModelOptions], lambda options: shardwise.harness.ShardwiseLM("model", **options)._session.model.planner),
        ([GenerationOptions], lambda options: shardwise.load("model").generate("Hi", **options)),
        ([GenerationOptions], lambda options: list(shardwise.load("model").stream("Hi", **options))),
        ([PlanOptions], lambda options: shardwise.plan("model", **options)),
        (
            [TrainOptions, FamiliarOptions],
            lambda options: shardwise.train(
                model="model", data="rows.jsonl", output_dir=str(len(options) // 2), **options
            ),
        ),
    ],
)
def test_each_option_of_a_function(groups, call, folder, read, caplog):
    assert_read_or_noted([name for group in groups for name in names_of(group)], read, call, caplog)


def test_no_parameter_is_dropped_on_its_way_from_a_command_to_the_work():
    dropped = []
    for path in (*SOURCE.glob("cli/*.py"), *SOURCE.glob("api/*.py"), SOURCE / "harness.py"):
        for function in (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.FunctionDef)):
            used = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
            given = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
            dropped += [f"{function.name}({name})" for name in given - used - {"self"} if not name.startswith("_")]
    # cyclopts and the harness dictate these signatures.
    assert dropped == ["_columns(options)", "loglikelihood_rolling(disable_tqdm)", "generate_until(disable_tqdm)"]


@pytest.mark.parametrize(
    ("line", "unused"),
    [
        ("generate model Hi --temperature 0 --top-k 0 --num-beams 1 --length-penalty 2", ["--length-penalty, --top-k"]),
        (
            "generate model Hi --load-in-4bit --llm-int8-skip-modules lm_head,c_prj --dry-run",
            ["c_prj in --llm-int8-skip-modules"],
        ),
        (f"{COMMANDS[5]} --lora-rank 1 --no-merge --save-dtype float16 --dry-run", ["--save-dtype"]),
        (f"{COMMANDS[5]} --eval-data held.jsonl --load-best-model-at-end --dry-run", ["--load-best-model-at-end"]),
        ("generate model Hi --encoding cp1252", ["--encoding"]),
        ("generate model Hi --do-sample --seed 1 --num-beams 2 --length-penalty 2", []),
        (f"{COMMANDS[5]} --strategy fsdp --dry-run", ["--strategy"]),
    ],
)
def test_an_option_that_needs_another_is_named_once(line, unused, folder, command):
    status, _, errors = command(*line.split())
    assert (status, re.findall(r"^(.*) ha(?:s|ve) no effect", errors, re.MULTILINE)) == (0, unused)


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        (f"{COMMANDS[5]} --lora-alpha 3", "--lora-alpha has no effect without --lora-rank. Give --lora-rank, or leave"),
        (f"{COMMANDS[5]} --eval-steps 2", "Give --eval-data or --validation-split-percentage"),
        (f"{COMMANDS[5]} --beta 0.2 --loss-type ipo", "--beta, --loss-type have no effect with --objective sft. Leave"),
        (f"{COMMANDS[5]} --revision v2", "--revision has no effect"),
        ("generate model Hi --bnb-4bit-use-double-quant", "Give --load-in-4bit"),
        ("eval model --text rows.jsonl --dataset-text-field text", "--dataset-text-field has no effect on --text"),
        ("export model OUT --dtype float16", "Give --save-dtype"),
        ("plan model --optimizer sgd", "Give --task train"),
    ],
)
def test_an_option_is_refused_if_the_result_would_not_be_what_it_asks_for(line, remedy, folder, command):
    status, _, errors = command(*line.split())
    assert status == 2 and remedy in " ".join(errors.split())


def test_a_recipes_option_is_refused_unless_the_command_is_what_makes_it_idle(folder, caplog):
    job = {"model": "model", "data": "rows.jsonl", "output_dir": "out"}
    Path("lora.yaml").write_text("lora_rank: 4\nlora_alpha: 3")
    assert train_options("lora.yaml", job | {"lora_rank": 0}).lora_alpha is None
    assert "--lora-alpha has no effect" in caplog.text
    Path("lora.yaml").write_text("lora_alpha: 3")
    with pytest.raises(ShardwiseError, match="Give --lora-rank"):
        train_options("lora.yaml", job)


@pytest.mark.parametrize("source", ["--text", "--data"])
def test_batch_size_limits_the_passes_of_eval(source, folder, command, monkeypatch):
    sizes, real = [], Runner.score
    monkeypatch.setattr(Runner, "score", lambda self, batch: (sizes.append(len(batch)), real(self, batch))[1])
    Path("long.txt").write_text("".join(map(chr, range(48, 112))))
    assert command("eval", "model", source, "long.txt", "--max-length", 8, "--batch-size", 2)[0] == 0
    assert sizes == [2] * 4


def test_the_harness_uses_the_chat_template_that_is_given(folder, tasks, command):  # noqa: F811
    output = command(
        "eval", "model", *tasks, "--apply-chat-template", "--chat-template", "oasst", "--log-samples", "--json"
    )[1]
    assert json.loads(output)["samples"]["sums"][0]["arguments"][0][0].endswith("<|assistant|>")


def test_samples_are_planned_and_a_sampling_job_is_advised_fewer_of_them(folder):
    job = {"hardware": "1GiB", "max_length": 90}
    one, many = (shardwise.plan("model", num_return_sequences=count, **job) for count in (1, 100))
    assert many.peak_bytes["cuda:0"] > one.peak_bytes["cuda:0"] + 100 * 45 * 64 * 2
    with pytest.raises(ShardwiseError, match=r"or use --num-return-sequences \d+") as caught:
        shardwise.plan("model", num_return_sequences=2000, **job)
    assert "--num-beams" not in str(caught.value)
