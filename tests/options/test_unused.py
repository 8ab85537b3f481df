"""An option that would have no effect is noted or refused, in words that name it and the remedy."""

import json
import re
from pathlib import Path

import pytest

import shardwise
from shardwise import ShardwiseError
from shardwise.options.recipes import train_options
from shardwise.runtime.runner import Runner
from tests.support import models
from tests.test_harness import tasks  # noqa: F401

TRAIN = "train --model model --data rows.jsonl --output-dir OUT"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.save(models.build("gpt2", num_hidden_layers=1), "model")
    Path("model/chat_template.jinja").write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    Path("rows.jsonl").write_text(json.dumps({"text": "Some words"}))
    Path("held.jsonl").write_text(json.dumps({"text": "Other words"}))


@pytest.mark.parametrize(
    ("line", "unused"),
    [
        ("generate model Hi --temperature 0 --top-k 0 --num-beams 1 --length-penalty 2", ["--length-penalty, --top-k"]),
        (
            "generate model Hi --load-in-4bit --llm-int8-skip-modules lm_head,c_prj --dry-run",
            ["c_prj in --llm-int8-skip-modules"],
        ),
        (f"{TRAIN} --lora-rank 1 --no-merge --save-dtype float16 --dry-run", ["--save-dtype"]),
        (f"{TRAIN} --eval-data held.jsonl --load-best-model-at-end --dry-run", ["--load-best-model-at-end"]),
        ("generate model Hi --encoding cp1252", ["--encoding"]),
        ("generate model Hi --do-sample --seed 1 --num-beams 2 --length-penalty 2", []),
        (f"{TRAIN} --strategy fsdp --dry-run", ["--strategy"]),
    ],
)
def test_an_option_that_needs_another_is_named_once(line, unused, folder, command):
    status, _, errors = command(*line.split())
    assert (status, re.findall(r"^(.*) ha(?:s|ve) no effect", errors, re.MULTILINE)) == (0, unused)


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        (f"{TRAIN} --lora-alpha 3", "--lora-alpha has no effect without --lora-rank. Give --lora-rank, or leave"),
        (f"{TRAIN} --eval-steps 2", "Give --eval-data or --validation-split-percentage"),
        (f"{TRAIN} --beta 0.2 --loss-type ipo", "--beta, --loss-type have no effect with --objective sft. Leave"),
        (f"{TRAIN} --revision v2", "--revision has no effect"),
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
    monkeypatch.setattr(
        Runner, "score", lambda self, batch, *rest: sizes.append(len(batch)) or real(self, batch, *rest)
    )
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
        shardwise.plan("model", num_return_sequences=100_000, **job)
    assert "--num-beams" not in str(caught.value)
