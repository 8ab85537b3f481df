"""Files of results are kept, and a job goes on from its record."""

import hashlib
import json
from array import array

import pytest

from shardwise import migrations
from shardwise.api.opening import open_model
from shardwise.options.model import ModelOptions
from tests.support import oracle
from tests.tasks.generation.test_defaults import CHAT, ENDLESS, saved
from tests.tasks.generation.test_prompts import BEGUN


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("chat"), **ENDLESS)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


def lines_of(path):
    return list(map(json.loads, path.read_text().splitlines()))


def keep(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.mark.parametrize("job", [["generate", "--max-new-tokens", 1, "--input"], ["eval", "--data"]])
def test_results_are_replaced_only_when_that_is_asked_for(job, folder, output, command, tmp_path):
    keep(tmp_path / "in.jsonl", [{"text": "Some words"}])
    output.write_text("last week's\n")
    job = [job[0], folder, *job[1:], tmp_path / "in.jsonl", "--output", output]
    status, _, errors = command(*job)
    assert (status, "--overwrite" in errors, output.read_text()) == (2, True, "last week's\n")
    assert (command(*job, "--overwrite")[0], len(lines_of(output))) == (0, 1)


def test_a_dash_is_not_taken_for_a_file_of_results(folder, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, errors = command("generate", folder, "a", "--output", "-")
    assert (status, "/dev/stdout" in errors, (tmp_path / "-").exists()) == (2, True, False)


def test_a_job_goes_on_with_the_options_that_it_began_with(folder, output, command):
    job = ["generate", folder, "a", "b", "c", "--output", output, "--resume"]
    how = ["--temperature", 3, "--seed", 1, "--max-new-tokens", 3, "--chat", "--dtype", "bfloat16", "--logprobs"]
    assert command(*job, *how, "--batch-size", 1)[0] == 0
    whole = lines_of(output)
    keep(output, whole[:1])
    assert (command(*job, "--batch-size", 1)[0], lines_of(output)) == (0, whole)
    assert "another seed (1 then, 2 now)" in command(*job, "--seed", 2)[2]


def test_a_job_is_refused_a_model_with_another_config(folder, output, command, tmp_path):
    other = saved(tmp_path / "model", **ENDLESS)
    assert command("generate", folder, "a", "--output", output)[0] == 0
    assert command("generate", other, "a", "--output", output, "--resume")[0] == 0
    (other / "config.json").write_text(
        json.dumps(json.loads((other / "config.json").read_text()) | {"rms_norm_eps": 0.1})
    )
    assert "another model" in command("generate", other, "a", "--output", output, "--resume")[2]


def test_a_job_of_version_1_keeps_its_lines_and_limit_and_says_where_answers_change(folder, output, command, tmp_path):
    keep(tmp_path / "in.jsonl", [{"messages": each} for each in (BEGUN, CHAT, BEGUN)])
    job = ["generate", folder, "--input", tmp_path / "in.jsonl", "--output", output, "--resume"]
    assert command(*job, "--max-new-tokens", 20)[0] == 0
    today, file = lines_of(output), tmp_path / "out.jsonl.job.json"
    shown = [array("i", oracle.encode(text)).tobytes() for text in ("u:Hi|a:Well|a:", "u:Hi|a:", "u:Hi|a:Well|a:")]
    record = json.loads(file.read_text())["settings"] | {
        "format_version": 1,
        "weights": migrations._job_weights_hash(open_model(folder, ModelOptions()).spec.sources),
        "prompts": hashlib.sha256(b"".join(len(ids).to_bytes(8) + ids for ids in shown)).hexdigest(),
        "temperature": 0.7,
    }
    del record["max_new_tokens"], record["longest_answer"]
    file.write_text(json.dumps(record))
    keep(output, [first := {"prompt": BEGUN, "completions": []}])

    assert "other prompts" in command(*job[:2], "one more", *job[2:])[2]
    status, _, errors = command(*job, "--temperature", 0.7)
    assert (status, "From line 3 on, a row's last assistant turn is held back" in errors) == (0, True)
    found = lines_of(output)
    assert (found[0], found[2]["reference"]) == (first, "Well")
    assert found[2]["completions"][0]["token_ids"] == today[2]["completions"][0]["token_ids"]
    status, _, errors = command(*job)
    assert (status, "earlier release" in errors, lines_of(output)) == (0, False, found)
    file.write_text(json.dumps(record | {"weights": "0"}))
    assert "another model" in command(*job)[2]


def test_a_job_of_version_1_goes_on_with_the_prompt_of_rows_that_have_messages_too(folder, output, command, tmp_path):
    job = ["generate", folder, "--input", tmp_path / "in.jsonl", "--output", output, "--resume"]
    keep(tmp_path / "in.jsonl", [{"prompt": text} for text in "ab"])
    assert command(*job, "--batch-size", 1)[0] == 0
    whole, file = lines_of(output), tmp_path / "out.jsonl.job.json"
    record, weights = json.loads(file.read_text()), open_model(folder, ModelOptions()).spec.sources
    earlier = {"format_version": 1, "weights": migrations._job_weights_hash(weights), "prompts": record["prompts"]}
    file.write_text(json.dumps(record["settings"] | earlier))
    keep(output, whole[:1])
    keep(tmp_path / "in.jsonl", [{"prompt": text, "messages": BEGUN} for text in "ab"])
    assert command(*job)[0] == 0
    assert [(line["prompt"], line["completions"][0]["token_ids"]) for line in lines_of(output)] == [
        (line["prompt"], line["completions"][0]["token_ids"]) for line in whole
    ]
