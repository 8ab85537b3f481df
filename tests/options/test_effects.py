"""Nothing given is ignored: each option of each command and function changes what the user gets or is told.

A job is run with and without one option. A note that it has no effect counts as a change, and so does a refusal.
"""

import dataclasses
import inspect
import io
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import shardwise
from shardwise import ShardwiseError
from shardwise.options.base import flag, names_of
from shardwise.options.generation import GenerationOptions
from shardwise.options.model import LoadOptions, ModelOptions
from shardwise.options.planning import PlanOptions
from shardwise.options.training import FamiliarOptions, TrainOptions
from tests.docs import reference
from tests.support import models, patches
from tests.test_harness import tasks  # noqa: F401

pytestmark = pytest.mark.steps_only

TRAINING = {"model": "model", "data": "rows.jsonl", "output_dir": "out", "max_steps": 2, "batch_size": 2}
SAMPLING = {"max_new_tokens": 6, "do_sample": True, "seed": 0}
COMMANDS = {
    "generate": ("generate model Hi --json", SAMPLING),
    "chat": ("chat model --json", SAMPLING),
    "eval-text": ("eval model --json", {"text": "rows.jsonl"}),
    "eval-data": ("eval model --json", {"data": "rows.jsonl"}),
    "eval-tasks": ("eval model --json TASKS", {}),
    "train": ("train", TRAINING),
    "train-lora": ("train", TRAINING | {"lora_rank": 1, "optimizer": "sgd"}),
    "data": ("data rows.jsonl", {"model": "model"}),
    "export": ("export model out", {}),
    **{f"plan-{task}": ("plan model --json", {"task": task}) for task in ("generate", "eval", "train")},
    "verify": ("verify model", {}),
}
FUNCTIONS = {
    "load()": ([LoadOptions], lambda **given: shardwise.load("model", **given).score([("A", "bc")]), {}),
    "ShardwiseLM()": ([ModelOptions], lambda **given: scored_by_the_harness(**given), {}),
    "generate()": ([GenerationOptions], lambda **given: shardwise.load("model").generate("Hi", **given), SAMPLING),
    "stream()": ([GenerationOptions], lambda **given: list(shardwise.load("model").stream("Hi", **given)), SAMPLING),
    "plan()": ([PlanOptions], lambda **given: planned(**given), {}),
    "plan(train)": ([PlanOptions], lambda **given: planned(**given), {"task": "train"}),
    "train()": ([TrainOptions, FamiliarOptions], lambda **given: shardwise.train(**given).exported_step, TRAINING),
}


def each(names, value):
    return dict.fromkeys(names.split(), value)


# Another value than the default. Where a good one would not show in so small a job, it is one that must be refused.
VALUES = {
    **each("revision dataset_config dataset_text_field system", "a"),
    **each("eos_token pad_token additional_special_tokens", "words"),
    **each("llm_int8_skip_modules oasst_lang src_lang tgt_lang system_instruction gguf_file tasks", "a"),
    **each("lora_target_modules lora_target_parameters lora_modules_to_save reward_funcs prompt", "a"),
    **each("tokenizer assistant_model lora_init resume_from_checkpoint include_path dataset_name", "./missing"),
    **each("deepspeed recipe json_schema tools model file", "./missing"),
    **each("lora_dropout adam_beta1 adam_beta2 beta temperature top_p warmup_ratio weight_decay dropout", 0.5),
    **each("learning_rate router_aux_loss_coef length_penalty", 0.5),
    **each("eval_steps oasst_top_k num_train_epochs max_new_tokens num_beams num_return_sequences top_k stride", 2),
    **each("num_generations max_completion_length lora_rank warmup_steps early_stopping_patience", 2),
    **each(
        "per_device_train_batch_size gradient_accumulation_steps data_weights bootstrap_iters lora_alpha batch_size", 3
    ),
    **each("seed save_steps max_steps limit num_fewshot no_repeat_ngram_size", 1),
    **each("bnb_4bit_use_double_quant load_best_model_at_end dry_run eval_on_start", True),
    **each("load_in_4bit load_in_8bit", True),
    **each("continue_final_message early_stopping logprobs apply_chat_template log_samples json chat bf16 fp16", True),
    **each("quantize_experts merge do_sample fewshot_as_multiturn", False),
    **each("dtype bnb_4bit_compute_dtype save_dtype", "float16"),
    **each("ref_model teacher_model", "model"),
    **each("data eval_data text input prompt_file offload_folder", "held.jsonl"),
    **each("output output_dir output_path use_cache", "out/other"),
    **each("presence_penalty frequency_penalty", 3),
    **each("metric metric_for_best_model compare", "a"),
    "adapter": "a",
    "logit_bias": '{"7": 100}',
    "min_p": 1.0,
    "tool_choice": "required",
    "top_logprobs": 2,
    "bnb_4bit_quant_type": "fp4",
    "chat_template": "oasst",
    "chat_template_kwargs": '{"a": 1}',
    "columns": "text=a",
    "device": "cuda:99",
    "device_map": "disk",
    "encoding": "utf-16",
    "freeze": "*.wte.*",
    "gen_kwargs": "max_gen_toks=1",
    "gradient_checkpointing": "on",
    "gguf_type": "q8_0",
    "hardware": "1x1GiB",
    "kv_cache_dtype": "int8",
    "lora_modules": "a=./missing",
    "loss": "a",
    "loss_type": "ipo",
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.001,
    "max_length": 5,
    "max_memory": "cpu=1MiB",
    "micro_batch_tokens": 1,
    "objective": "dpo",
    "optimizer": "adafactor",
    "repetition_penalty": 0.01,
    "report_to": "tensorboard",
    "speculate": "lookup",
    "tile_tokens": 2,
    "split": "test",
    "stop": "\ufffd",
    "strategy": "ddp",
    "task": "train",
    "validation_split_percentage": 40,
}
# These matter only with a fault, several processes, remote code, an earlier run or the like. Other files test them.
ELSEWHERE = {"debug", "processes", "trust_remote_code", "confirm_run_unsafe_code", "skip_bad_rows", "min_new_tokens"}
ELSEWHERE |= {"overwrite", "overwrite_output_dir", "resume", "save_total_limit", "run_name"}
ELSEWHERE |= {"parallel_tool_calls", "format_version", "held_out_seed", "prefix_cache_folder"}
# These leave the outcome of this job as it is: there is one prompt and no chat, or the effect is only on speed or disk.
ONE_PROMPT = {"batch_size", "continue_final_message"}
INVISIBLE = {
    "generate": ONE_PROMPT,
    "chat": {"load_in_8bit"},
    "data": {"chat_template"},
    **each("plan-generate plan-eval", frozenset(["dry_run"])),
    "eval-text": {"batch_size"},
    "plan-train": {"dry_run", "offload_folder", "output_dir", "save_dtype", "save_steps", "strategy"},
    "plan(train)": {"offload_folder", "output_dir", "save_dtype", "save_steps", "strategy"},
    **each("generate() stream()", ONE_PROMPT | {"speculate"}),
    "load()": {"kv_cache_dtype"},  # Its job scores, which uses no cache.
    "train()": {"gradient_checkpointing"},
}
# These hold the options as they were given, or the time.
ECHOES = {"recipe.yaml", "run.json", "checkpoint.json", "README.md", "report.html"}


def scored_by_the_harness(**options):
    return shardwise.harness.ShardwiseLM("model", **options)._loglikelihood_tokens([(None, [5], [6, 7])])


def planned(**options):
    plan = shardwise.plan("model", **options)
    return plan.memory_by_use, plan.places, plan.settings, plan.notes, plan.disk


def options_of(caller):
    if caller in FUNCTIONS:
        return {name for group in FUNCTIONS[caller][0] for name in names_of(group)}
    command = reference.app[COMMANDS[caller][0].split()[0]]
    groups = {each.field_info.name: each.hint for each in command.assemble_argument_collection() if each.children}
    groups = {name: group for name, group in groups.items() if dataclasses.is_dataclass(group)}
    parameters = inspect.signature(command.default_command).parameters.values()
    own = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY} - groups.keys()
    return own | {name for group in groups.values() for name in names_of(group)}


def is_given(caller, name):
    usual = (FUNCTIONS | COMMANDS)[caller][-1]
    return usual.get(name) == VALUES.get(name, "") or (caller in COMMANDS and flag(name) in COMMANDS[caller][0].split())


CELLS = [
    (caller, name)
    for caller in COMMANDS | FUNCTIONS
    for name in sorted(options_of(caller) - ELSEWHERE - INVISIBLE.get(caller, set()))
    if not is_given(caller, name)
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    models.save(models.build("gpt2", num_hidden_layers=1), folder / "model")
    (folder / "model/chat_template.jinja").write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    rows = [json.dumps({"text": f"Some words, {'and more ' * count}"}) for count in range(5)]
    (folder / "rows.jsonl").write_text("\n".join(rows))
    (folder / "held.jsonl").write_text(json.dumps({"text": "Other words"}))
    return folder


@pytest.fixture(scope="module")
def usual():
    """Each caller's outcome without any further option."""
    return {}


def untimed(text):
    return re.sub(r'"\w*(seconds?|date|rates?)": (\{[^{}]*}|[^,}]+)|[\d.,]+ ?(s|tokens/s)\b', "", text)


def written():
    found = {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file() and path.name not in ECHOES}
    shutil.rmtree("out", ignore_errors=True)
    return {path: untimed(data.decode()) if path.suffix == ".jsonl" else data for path, data in found.items()}


@pytest.fixture
def outcome(files, tasks, command, caplog, monkeypatch, tmp_path):  # noqa: F811
    """Runs a job, and gives its error, its result, its messages without their figures, and its files."""
    monkeypatch.chdir(files)
    with patches.optional():
        monkeypatch.setattr("shardwise.machine.devices.resident_memory", lambda: 500 << 20)

    def of_function(call, options):
        caplog.clear()
        try:
            return None, repr(call(**options)), caplog.messages
        except ShardwiseError as error:
            return str(error), "", []

    def of_command(line, options):
        monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
        words = line.replace("TASKS", " ".join(map(str, tasks))).split()
        status, output, errors = command(*words, *(f"{flag(name)}={value}" for name, value in options.items()))
        assert status in (0, 2) and not re.search("Unknown option|Invalid value|multiple times", errors), errors
        output, errors = (text.replace(str(tmp_path), "") for text in (output, errors))
        return errors if status else None, output, errors.splitlines()

    def run(caller, **changes):
        *_, job, options = (FUNCTIONS | COMMANDS)[caller]
        error, result, messages = (of_function if caller in FUNCTIONS else of_command)(job, options | changes)
        return error, untimed(result), {re.sub(r"\b\d[\d.,]* ?\w*", "", line) for line in messages}, written()

    return run


@pytest.mark.covering
@pytest.mark.parametrize(("caller", "name"), CELLS)
def test_an_option_changes_the_outcome(caller, name, outcome, usual):
    if caller not in usual:
        outcome(caller)  # some notes are given only once in a process
        first = outcome(caller)
        assert first[0] is None and outcome(caller) == first, "a difference would prove nothing"
        usual[caller] = first
    assert outcome(caller, **{name: VALUES[name]}) != usual[caller]


def test_every_command_is_walked():
    """A server has no end, so tests/serve tries its options."""
    assert {line.split()[0] for line, _ in COMMANDS.values()} == set(reference.commands()) - {"serve"}
