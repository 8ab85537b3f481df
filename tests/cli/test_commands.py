import json
import subprocess
import sys
from dataclasses import asdict

import pytest

import shardwise

pytestmark = pytest.mark.shallow


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["train", "--help"], ["generate", "--help"]])
def test_help_and_version_answer_without_torch(arguments):
    script = f"import sys; from shardwise.cli.main import run; sys.exit(run({arguments}) or 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert shardwise.__version__ in done.stdout or "Usage" in done.stdout


def test_json_has_a_line_for_each_prompt_in_order(command, checkpoint, tmp_path):
    (tmp_path / "prompts.txt").write_bytes("\ufeffthe longest prompt\r\n\r\nb\r\n".encode())
    status, output, errors = command(
        *("generate", "--model", checkpoint("gpt2"), "[first]", "--input", tmp_path / "prompts.txt"),
        *("--json", "--max_new_tokens", 3, "--num-beams=2", "--batch-size", 1),
    )
    prompts = ["[first]", "the longest prompt", "b"]
    expected = shardwise.load(checkpoint("gpt2")).generate(prompts, max_new_tokens=3, num_beams=2, batch_size=1)
    assert status == 0
    assert [json.loads(line) for line in output.splitlines()] == [
        {
            "prompt": prompt,
            "completions": [{key: value for key, value in asdict(found[0]).items() if value is not None}],
        }
        for prompt, found in zip(prompts, expected, strict=True)
    ]
    assert "Plan: resident" in errors
    assert "Peak memory on cpu" in errors


def test_one_prompt_is_streamed_as_text(command, checkpoint):
    expected = shardwise.load(checkpoint("llama")).generate("Hi", do_sample=True, seed=4)[0][0].text
    assert command("generate", checkpoint("llama"), "Hi", "--do-sample", "--seed", 4)[:2] == (
        0,
        expected + "\n",
    )


def test_output_goes_to_a_file_and_never_over_the_input(command, checkpoint, tmp_path):
    prompts, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    prompts.write_text('{"Prompt": "a\\nb"}\n[5, 6]\n')
    assert command("generate", checkpoint("gpt2"), "--input", prompts, "--output", results)[:2] == (0, "")
    assert command("generate", checkpoint("gpt2"), "--input", prompts, "--output", prompts)[0] == 2
    assert command("generate", checkpoint("gpt2"), "a" * 200, "--output", results)[0] == 2
    assert [json.loads(line)["prompt"] for line in results.read_text().splitlines()] == ["a\nb", [5, 6]]


@pytest.mark.parametrize(("budget", "status"), [("100GiB", 0), ("10MiB", 2)])
def test_a_dry_run_gives_the_plan_whether_or_not_it_fits(command, checkpoint, budget, status):
    found = command("generate", checkpoint("gpt2"), "Hi", "--max-memory", f"cpu={budget}", "--dry-run", "--json")
    plan = json.loads(found[1])
    assert list(plan) == ["fits", "parameters", "strategy", "peak_bytes", "device_map", "seconds"]
    assert (found[0], plan["fits"], plan["parameters"]) == (status, status == 0, 37_184)


def test_eval_text(command, checkpoint, tmp_path):
    (tmp_path / "text.txt").write_text("Some text to score. " * 9)
    status, output, _ = command("eval", checkpoint("opt"), "--text", tmp_path / "text.txt", "--stride", 50, "--json")
    expected = shardwise.load(checkpoint("opt")).perplexity("Some text to score. " * 9, stride=50)
    assert status == 0
    assert json.loads(output) == pytest.approx(asdict(expected))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "MODEL", "Hi", "--num-beam", "2"], "--num-beams"),
        (["generate", "MODEL", "Hi", "--top-p", "2"], "--top-p"),
        (["generate", "MODEL", "Hi", "--max-memory", "4GiB"], "DEVICE=SIZE"),
        (["generate", "MODEL", "Hi", "--device-map", "absent.json"], "absent.json"),
        (["generate", "MODEL"], "no prompt"),
        (["generate", "/no/such/folder", "Hi"], "/no/such/folder"),
        (["eval", "MODEL", "--text", "absent.txt"], "absent.txt"),
        (["train", "--model", "MODEL", "--data", "absent.txt", "--output-dir", "unused"], "absent.txt"),
    ],
)
def test_what_a_user_can_mend_exits_with_2_and_no_traceback(command, checkpoint, arguments, message):
    status, output, errors = command(*(checkpoint("gpt2") if each == "MODEL" else each for each in arguments))
    assert (status, output) == (2, "")
    assert message in errors
    assert "Traceback" not in errors


def test_debug_shows_the_traceback(command):
    assert "Traceback" in command("generate", "/no/such/folder", "Hi", "--debug")[2]


def test_a_switch_takes_the_word_after_it(command, checkpoint):
    assert (
        command("generate", checkpoint("gpt2"), "Hi", "--do_sample", "False")[1]
        == command("generate", checkpoint("gpt2"), "Hi")[1]
    )
