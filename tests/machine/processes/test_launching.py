import json
import os
import re
import signal
import time
from contextlib import contextmanager

import psutil
import pytest
import yaml

import shardwise
from shardwise import ShardwiseError
from shardwise.errors import ReportedError
from shardwise.machine.processes import launcher
from shardwise.machine.processes.worker import Entrypoint
from shardwise.options.launch import RankInfo, launched_rank
from shardwise.tasks.training.metrics import read_metrics
from tests.layouts.training.test_distributed import assert_same_run
from tests.support import models, oracle
from tests.support.processes import finished, started

pytestmark = [pytest.mark.shallow, pytest.mark.steps_only]


@pytest.fixture
def job(checkpoint, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, oracle.uneven_examples(False))))
    job = {"model": str(checkpoint("neox")), "data": str(tmp_path / "rows.jsonl"), "output_dir": str(tmp_path / "run")}
    job |= oracle.SGD | {"learning_rate": 0.01, "max_steps": 16, "batch_size": 3, "save_steps": 2, "device": "cpu"}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    return job


@contextmanager
def under_way(tmp_path):
    """A two-process FSDP2 run that has taken some steps. No rank may outlive it."""
    with started("train", tmp_path / "job.yaml", "--processes", 2, "--strategy", "fsdp") as process:
        while len(read_metrics(tmp_path / "run/metrics.jsonl")) < 5 and process.is_alive():
            time.sleep(0.01)
        logs = [(tmp_path / f"run/logs/rank-{rank}.log").read_text() for rank in range(2)]
        ranks = [psutil.Process(int(re.search(r"is process (\d+)", log)[1])) for log in logs]
        yield process, ranks
    psutil.wait_procs(ranks, timeout=5)
    assert not [rank for rank in ranks if rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE]


def test_one_process_finishes_a_run_that_was_killed(job, tmp_path):
    with under_way(tmp_path) as (process, _):
        process.send_signal(signal.SIGKILL)
    assert not (tmp_path / "run/model").exists()
    assert_same_run(shardwise.train(**job, resume=True), shardwise.train(**job | {"output_dir": tmp_path / "one"}))


def test_a_killed_rank_ends_the_run_with_one_message(job, tmp_path):
    with under_way(tmp_path) as (process, ranks):
        ranks[1].kill()
        done = process.wait()
    errors = done.errors
    assert done.status == 1
    assert errors.count("Rank 1 was killed by SIGKILL") == errors.count("Rank") == 1
    assert "Traceback" not in errors


def test_sigterm_saves_on_all_ranks(job, tmp_path):
    with under_way(tmp_path) as (process, _):
        process.send_signal(signal.SIGTERM)
        errors = process.wait().errors
    (step,) = re.findall(r"Stopped after step (\d+)", errors)
    assert (tmp_path / f"run/checkpoints/step-{int(step):06d}/checkpoint.json").exists()


@pytest.mark.parametrize(
    ("raised", "seen", "message"),
    [
        (ShardwiseError("Mend it."), ShardwiseError, "^Rank 1: Mend it.$"),
        (KeyError("k"), ReportedError, "^Rank 1 failed with KeyError: 'k'\n.*rank-1.log"),
    ],
)
def test_the_first_error_is_shown_once_and_logged_in_full(tmp_path, capfd, raised, seen, message):
    with pytest.raises(seen, match=message):
        launcher.run(Entrypoint("tests.support.processes:failing", (raised,), tmp_path), 2)
    assert capfd.readouterr() == ("", "")
    assert "Traceback" in (tmp_path / "rank-1.log").read_text()


def test_generate_shares_out_prompts_and_keeps_their_order(checkpoint):
    prompts = ["a", "a much longer one", "bb", "a", "ccc"]
    done = finished(
        "generate",
        checkpoint("gpt2"),
        *prompts,
        "--do-sample",
        "--seed",
        1,
        "--processes",
        2,
        "--device",
        "cpu",
        "--json",
    )
    expected = shardwise.load(checkpoint("gpt2"), device="cpu").generate(prompts, do_sample=True, seed=1)
    assert [json.loads(line)["completions"][0]["token_ids"] for line in done.output.splitlines()] == [
        each[0].token_ids for each in expected
    ]


def test_eval_shares_out_windows(checkpoint, tmp_path):
    (tmp_path / "a.txt").write_text("Some text to score. " * 9)
    done = finished(
        "eval",
        checkpoint("gpt2"),
        "--text",
        tmp_path / "a.txt",
        "--stride",
        30,
        "--processes",
        2,
        "--device",
        "cpu",
        "--json",
    )
    assert json.loads(done.output) == pytest.approx(
        vars(shardwise.load(checkpoint("gpt2"), device="cpu").perplexity("Some text to score. " * 9, stride=30))
    )


def test_slurms_variables_give_the_seat_only_inside_a_step(monkeypatch):
    for name, value in {"PROCID": 5, "LOCALID": 1, "NODEID": 1, "NTASKS": 8}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert launched_rank() is None
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    assert launched_rank() == RankInfo(5, 8, 1, "1")


def test_auto_shards_only_when_that_is_needed_to_fit(tmp_path, job, command):
    models.save(models.build("neox", hidden_size=512, intermediate_size=4096, num_hidden_layers=6), tmp_path / "wide")
    common = [
        "train",
        tmp_path / "job.yaml",
        "--model",
        tmp_path / "wide",
        "--optimizer",
        "adamw",
        "--processes",
        4,
        "--dry-run",
        "--json",
    ]
    roomy = json.loads(command(*common)[1])
    sharded = json.loads(command(*common, "--strategy", "fsdp")[1])
    tight = json.loads(command(*common, "--max-memory", f"cpu={sharded['peak_bytes']['cpu'] + 200_000_000}")[1])
    assert (roomy["strategy"], tight["strategy"], tight["fits"]) == ("ddp", "fsdp", True)


def test_an_interactive_shell_under_srun_is_one_process(monkeypatch):
    for name, value in {"PROCID": 0, "STEP_NUM_TASKS": 4, "PTY_PORT": 4242, "TASK_PID": os.getppid()}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr(psutil.Process, "terminal", lambda _: "/dev/pts/0")
    assert launched_rank() is None
    monkeypatch.setattr(psutil.Process, "terminal", lambda _: None)  # a step that such a shell started
    assert launched_rank().size == 4
