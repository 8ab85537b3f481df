"""Files of results that resume, schemas and log-probabilities."""

import json
import random
import shutil
import signal
import time

import jsonschema
import pytest

import shardwise
from tests.support import models, oracle
from tests.support.processes import started

pytestmark = pytest.mark.shallow

POINT = {
    "type": "object",
    "properties": {"x": {"enum": [1, 22]}, "on": {"type": "boolean"}},
    "required": ["x", "on"],
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "properties": {"at": {"type": "array", "items": POINT, "maxItems": 2}},
    "required": ["at"],
    "additionalProperties": False,
}


def tokens_in(path):
    return [
        (line["prompt"], line["completions"][0]["token_ids"]) for line in map(json.loads, path.read_text().splitlines())
    ]


def job_of(count, folder, tmp_path):
    (tmp_path / "prompts.txt").write_text("".join(f"{number} is\n" for number in range(count)))
    return ["generate", folder, "--input", tmp_path / "prompts.txt", "--max-new-tokens", 3, "--do-sample", "--seed", 1]


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_a_job_that_is_killed_at_random_moments_resumes_to_the_same_lines(command, checkpoint, tmp_path, kills):
    job, output, chance = (
        [*job_of(300 * kills, checkpoint("gpt2"), tmp_path), "--batch-size", 8],
        tmp_path / "out.jsonl",
        random.Random(0),
    )
    assert command(*job, "--output", tmp_path / "whole.jsonl")[0] == 0
    output.touch()
    for _ in range(kills):
        size = output.stat().st_size
        with started(*job, "--output", output, "--resume") as process:
            while output.stat().st_size <= size and process.is_alive():
                time.sleep(0.002)
            time.sleep(chance.uniform(0, 0.02))
            process.send_signal(signal.SIGKILL)
            assert process.wait().status == -signal.SIGKILL
    with output.open("a") as stream:
        stream.write('{"prompt": "cut sho')
    assert command(*job, "--output", output, "--resume")[0] == 0
    assert tokens_in(output) == tokens_in(tmp_path / "whole.jsonl")


@pytest.mark.parametrize(("change", "cause"), [(["--top-k", 3], "top"), (["one more"], "other prompts")])
def test_resuming_another_jobs_file_is_refused_and_loses_nothing(command, checkpoint, tmp_path, change, cause):
    job = [*job_of(3, checkpoint("gpt2"), tmp_path), "--output", tmp_path / "out.jsonl", "--resume"]
    command(*job)
    before = (tmp_path / "out.jsonl").read_bytes()
    status, _, errors = command(*job[:2], *change, *job[2:])
    assert (status, cause in errors, (tmp_path / "out.jsonl").read_bytes()) == (2, True, before)


@pytest.mark.parametrize("speculate", ["off", "lookup"])
def test_a_hundred_samples_follow_a_nested_schema_or_run_out_of_length(checkpoint, speculate):
    lm, count = shardwise.load(checkpoint("gpt2")), 100 if speculate == "off" else 10
    found = [
        each[0]
        for each in lm.generate(
            ["Hi"] * count, json_schema=SCHEMA, do_sample=True, seed=0, max_new_tokens=70, speculate=speculate
        )
    ]
    ended = [each.text for each in found if each.finish_reason != "length"]
    assert len(ended) > count // 2 and len(set(ended)) > 1
    for text in ended:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_logprobs_are_the_models_own_whatever_the_sampling(checkpoint):
    lm, model = shardwise.load(checkpoint("llama")), models.reference(checkpoint("llama"))
    found = lm.generate(["Hi"], logprobs=True, do_sample=True, temperature=0.5, seed=3, max_new_tokens=4)[0][0]
    ids = oracle.encode("Hi")
    expected = [oracle.logprob(model, ids + found.token_ids[:at], [token]) for at, token in enumerate(found.token_ids)]
    assert found.token_logprobs == pytest.approx(expected, abs=1e-4)
    assert lm.generate(["Hi"], max_new_tokens=1)[0][0].token_logprobs is None


def test_eval_writes_each_examples_score_in_order(command, checkpoint, tmp_path):
    pairs = [("The sky", " is a long way up"), ("A", "b")]
    (tmp_path / "rows.jsonl").write_text(
        "\n".join(json.dumps({"prompt": one, "completion": other}) for one, other in pairs)
    )
    assert (
        command("eval", checkpoint("gpt2"), "--data", tmp_path / "rows.jsonl", "--output", tmp_path / "out.jsonl")[0]
        == 0
    )
    model = models.reference(checkpoint("gpt2"))
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == [
        {
            "logprob": pytest.approx(oracle.logprob(model, one, [*oracle.encode(other), models.END]), abs=1e-3),
            "tokens": len(other) + 1,
        }
        for one, other in pairs
    ]


def test_a_schema_may_spell_a_special_token(checkpoint):
    lm = shardwise.load(checkpoint("gpt2"))
    text = lm.tokenizer.eos_token
    assert json.loads(lm.generate("a", json_schema={"const": text}, max_new_tokens=40)[0][0].text) == text


def test_output_replaces_nothing_that_the_job_reads(command, checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("gpt2"), tmp_path / "model")
    (tmp_path / "data").mkdir()
    (rows := tmp_path / "data" / "rows.jsonl").write_text('{"text": "hello"}')
    (schema := tmp_path / "schema.json").write_text('{"type": "boolean"}')
    for *job, output in (
        ("eval", model, "--data", rows.parent, rows),
        ("eval", model, "--data", rows.parent / "r*", rows),
        ("generate", model, "a", "--json-schema", schema, schema),
        ("generate", model, "a", model / "config.json"),
    ):
        before = output.read_bytes()
        status, _, errors = command(*job, "--output", output)
        assert (status, "would replace" in errors, output.read_bytes()) == (2, True, before)
