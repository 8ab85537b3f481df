"""Metrics in `eval`, in training and as rewards equal a plain loop over transformers' answers."""

import json
import math
import re
import shutil
import statistics
from types import SimpleNamespace

import pytest
import torch
import transformers

import shardwise
from shardwise import ShardwiseError
from shardwise.cli.main import run as run_command
from shardwise.cli.scores import report
from shardwise.tasks.training.objectives.rewards import _BUILT_IN
from tests.api.reporting.test_report import BROWSER, HOSTILE
from tests.support import models, oracle

pytestmark = pytest.mark.shallow

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
FUNCTIONS = """
def brevity(prompts, completions, completion_ids, reference, weight):
    return [None if each is None else each / len(ids) for each, ids in zip(weight, completion_ids)]
def broken(completions):
    return [1 / 0]
def loss(completions):
    return [0 for each in completions]
"""
NEW_TOKENS = 64


def chat(question, answer, **columns):
    if isinstance(answer, dict):
        reply = {"content": "", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": answer}}]}
    else:
        reply = {"content": answer}
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", **reply}], **columns}


TAUGHT = [chat("A", "red fox"), chat("B", "sky"), chat("C", '{"x":1,"y":2}'), chat("D", {"n": 1})]
ASKED = [
    chat("A", " red fox\n", weight=1, id="first"),
    chat("A", "fox", weight=2),
    chat("B", HOSTILE),
    chat("D", {"n": 1}, weight=3),
    chat("C", '{"y": 2, "x": 1.0}', weight=5),
    chat("C", '{"x":1,"y":3}'),
    chat("D", {"n": 2}, weight=8),
]


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def lines_in(path):
    return list(map(json.loads, path.read_text().splitlines()))


def plain_scores(folder):
    """Scores each row of ASKED with nothing but transformers."""
    model, tokenizer = models.reference(folder), transformers.AutoTokenizer.from_pretrained(folder)
    found = []
    for row in ASKED:
        question, reply = row["messages"]
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, tokenize=False)
        ((ids, _),) = oracle.generate(model, prompt, max_new_tokens=NEW_TOKENS)
        text = tokenizer.decode(ids, skip_special_tokens=True)
        calls = list(map(json.loads, re.findall("<tool_call>(.*?)</tool_call>", text)))
        text, wanted = re.sub("<tool_call>.*</tool_call>", "", text).strip(), reply["content"].strip()
        try:
            same_json = json.loads(text) == json.loads(wanted)
        except ValueError:
            same_json = False
        found.append(
            {
                "exact_match": float(text == wanted) if wanted else None,
                "contains": float(wanted in text) if wanted else None,
                "json_match": float(same_json) if wanted else None,
                "tool_match": float(calls == [call["function"] for call in reply.get("tool_calls", [])]),
                "functions.py:brevity": row["weight"] / len(ids) if "weight" in row else None,
            }
        )
    return found


def estimates(rows):
    columns = {name: [row[name] for row in rows if row[name] is not None] for name in rows[0]}
    return {
        name: pytest.approx({"mean": statistics.mean(each), "stderr": statistics.stdev(each) / math.sqrt(len(each))})
        for name, each in columns.items()
    }


@pytest.fixture(scope="module")
def files(checkpoint, tmp_path_factory):
    """Holds a base model, a run that has learned TAUGHT by heart, and the rows to score."""
    folder = tmp_path_factory.mktemp("metrics")
    shutil.copytree(checkpoint("llama"), folder / "base")
    (folder / "base/chat_template.jinja").write_text(TEMPLATE)
    (folder / "functions.py").write_text(FUNCTIONS)
    shardwise.train(
        model=folder / "base",
        data=TAUGHT,
        eval_data=written(folder / "asked.jsonl", ASKED),
        metric=["exact_match,contains", "json_match", "tool_match", f"{folder}/functions.py:brevity"],
        max_completion_length=NEW_TOKENS,
        output_dir=folder / "run",
        max_steps=80,
        eval_steps=40,
        learning_rate=0.02,
        save_steps=0,
    )
    return folder


@pytest.fixture(scope="module")
def expected(files):
    tuned, base = plain_scores(files / "run/model"), plain_scores(files / "base")
    assert all(len({row[name] for row in tuned} - {None}) > 1 for name in tuned[0]), "equal scores would prove little"
    return tuned, base


@pytest.fixture
def job(files, expected, monkeypatch):
    monkeypatch.chdir(files)
    metrics = [word for name in expected[0][0] for word in ("--metric", name)]
    return ["eval", "run", "--data", "asked.jsonl", *metrics, "--max-new-tokens", NEW_TOKENS]


def compared(tuned, base):
    pairs = zip(tuned, base, strict=True)
    gaps = [{name: None if one[name] is None else one[name] - other[name] for name in one} for one, other in pairs]
    return {"metrics": estimates(tuned), "compare": estimates(base), "difference": estimates(gaps)}


def test_each_metric_equals_a_plain_loop_also_compared_and_resumed(command, job, expected, tmp_path):
    job += ["--compare", "base", "--json", "--output", tmp_path / "out.jsonl"]
    status, output, _ = command(*job)
    assert (status, json.loads(output)) == (0, compared(*expected))
    paths = tmp_path / "out.jsonl", tmp_path / "out.compare.jsonl"
    for path, scores, kept in zip(paths, expected, (3, 1), strict=True):
        assert [line["scores"] for line in lines_in(path)] == list(map(pytest.approx, scores))
        assert [line["prompt"] for line in lines_in(path)] == [row["messages"][:1] for row in ASKED]
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:kept]) + '{"prompt": [{"ro')
    status, output, errors = command(*job, "--resume")
    assert (status, json.loads(output), "has 3 of the 7" in errors) == (0, compared(*expected), True)
    assert [line["scores"] for line in lines_in(paths[0])] == list(map(pytest.approx, expected[0]))
    assert (lines_in(paths[0])[0]["id"], lines_in(paths[0])[1]["reference"]) == ("first", "fox")
    assert json.loads(command(*job, "--resume")[1]) == compared(*expected)
    assert "was made with another metric" in command(*job[:4], *job[6:], "--resume")[2]
    job[3] = written(tmp_path / "other.jsonl", [chat("A", "wolf"), *ASKED[1:]])
    assert "another checksum of the rows" in command(*job, "--resume")[2]


def in_a_folder(folder, arguments):
    from contextlib import chdir, redirect_stdout
    from io import StringIO

    with chdir(folder), redirect_stdout(StringIO()) as output:
        return run_command(list(map(str, arguments))), output.getvalue()


def test_two_processes_give_the_same_scores_also_resumed(two, files, job, expected, tmp_path):
    job += ["--compare", "base", "--json", "--output", tmp_path / "out.jsonl", "--resume"]
    for _ in range(2):
        status, output = two(in_a_folder, folder=files, arguments=job)
        assert (status, json.loads(output)) == (0, compared(*expected))
        written(tmp_path / "out.jsonl", lines_in(tmp_path / "out.jsonl")[:2])


@pytest.mark.slow
def test_a_metric_that_fails_in_the_first_process_ends_them_all(command, job):
    status, _, errors = command(*job[:4], "--metric", "functions.py:broken", "--processes", 2)
    assert status == 2 and "broken raised ZeroDivisionError" in errors


def test_a_streamed_model_shows_its_wrong_rows_and_its_means(command, job, expected, tmp_path):
    (tmp_path / "map.json").write_text('{"": "disk"}')
    status, output, _ = command(*job[:6], *job[-2:], "--device-map", tmp_path / "map.json")
    scores = [row["exact_match"] for row in expected[0] if row["exact_match"] is not None]
    assert 'Row 2: "A"\n  wanted "fox"\n  got    "red fox"\n' in output
    assert (status, re.findall(r"^Row (\d)", output, re.MULTILINE)) == (0, ["2", "3", "5"])
    assert f"exact_match {statistics.mean(scores):.4f} +- {statistics.stdev(scores) / 5**0.5:.4f} on 5 rows" in output


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": "u:B<|endoftext|>a:", "completion": "sky"}, []),
        ({"q": "u:B<|endoftext|>a:", "a": "sky"}, ["--columns", "prompt=q,completion=a"]),
        ({"instruction": "B", "output": "sky"}, []),
        (chat("B", "sky", prompt="other"), []),
        ({"conversations": [{"from": "human", "value": "B"}, {"from": "gpt", "value": "sky"}]}, []),
        ({"prompt": "B", "chosen": chat("B", "sky")["messages"], "rejected": chat("B", "no")["messages"]}, []),
        ({"prompt": "B", "completion": [{"role": "assistant", "content": "sky"}]}, []),
        ({"prompt": chat("B", "")["messages"][:1], "reference": "sky"}, []),
        (chat("B", "sk", max_new_tokens=2), []),
    ],
)
@pytest.mark.covering
def test_each_form_of_row_is_asked_without_its_answer(command, job, tmp_path, row, options):
    job[3] = written(tmp_path / "rows.jsonl", [row])
    status, output, _ = command(*job[:6], *options, "--json", "--output", tmp_path / "out.jsonl")
    assert (status, json.loads(output)) == (0, {"metrics": {"exact_match": {"mean": 1, "stderr": None}}})
    assert lines_in(tmp_path / "out.jsonl")[0]["completions"][0]["prompt_tokens"] == 6


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([{"prompt": "A"}], "--metric contains", "no row has one"),
        ([{"prompt": "A", "completion": ""}], "--metric contains", "no row has one"),
        ([{"text": "A"}], "--metric contains", "hold no prompt, which --metric needs"),
        ([{"message_tree_id": "1", "prompt": {"role": "prompter", "text": "A"}}], "--metric contains", "a tree"),
        (TAUGHT, "--metric exact", "exact names no function. Give --metric as FILE.py:NAME, or exact_match, contains"),
        (TAUGHT, "--metric functions.py:broken", "broken raised ZeroDivisionError"),
        (TAUGHT, "--metric contains --compare ./missing", "missing"),
        (TAUGHT, "--compare base", "no effect without --metric"),
        (TAUGHT, "--num-beams 2", "no effect without --metric"),
    ],
)
def test_what_cannot_be_scored_is_refused(command, job, tmp_path, rows, options, cause):
    status, _, errors = command(*job[:3], written(tmp_path / "rows.jsonl", rows), *options.split())
    assert status == 2 and cause in errors, errors


def test_a_model_to_compare_that_has_no_template_is_refused_before_any_work(command, job, checkpoint):
    status, _, errors = command(*job, "--compare", checkpoint("gpt2"))
    assert (status, "Plan:" in errors) == (2, False) and f"{checkpoint('gpt2')} has no chat template" in errors


def test_a_second_reference_is_named_and_a_prompt_that_fills_the_length_is_dropped(command, job, tmp_path):
    rows = [{"prompt": "A", "completion": "b", "reference": "c"}, {"prompt": "AAAA", "completion": "b"}]
    job[3] = written(tmp_path / "rows.jsonl", rows)
    _, output, errors = command(*job[:6], "--max-length", 4, "--max-new-tokens", 1)
    assert "not used: 'reference'" in errors and "1 dropped (the prompt is too long)" in errors and '"b"' in output


def call(name, **arguments):
    return {"function": {"name": name, "arguments": arguments}}


def calling(*calls):
    return [{"role": "assistant", "content": "", "tool_calls": list(calls)}]


@pytest.mark.parametrize(
    ("name", "answer", "reference", "holds"),
    [
        ("exact_match", "42", 42, True),
        ("exact_match", "yes", "Yes", False),
        ("exact_match", "Yes", "<think>Well.</think> Yes", True),
        ("json_match", '{"a": [1e2]}', {"a": [100]}, True),
        ("json_match", '{"a": true}', '{"a": 1}', False),
        ("json_match", "not JSON", "not JSON", False),
        ("tool_match", calling(call("f"), call("g", a=1, b=2)), calling(call("g", b=2, a=1), call("f")), True),
        ("tool_match", calling(call("f"), call("f")), calling(call("f")), False),
        ("tool_match", calling(call("f")), "No call", False),
    ],
)
def test_what_each_metric_takes_for_a_match(name, answer, reference, holds):
    assert _BUILT_IN[name](answer, reference) is holds


def means(scores):
    found = {name: [row[name] for row in scores if row[name] is not None] for name in scores[0]}
    return {f"eval_{name.split(':')[-1]}": pytest.approx(statistics.mean(each)) for name, each in found.items()}


def test_training_scores_its_held_out_rows_as_a_plain_loop_does(files, expected):
    evaluations = [line for line in lines_in(files / "run/metrics.jsonl") if "eval_loss" in line]
    assert [line["step"] for line in evaluations] == [40, 80]
    assert {key: evaluations[-1][key] for key in means(expected[0])} == means(expected[0])
    card = (files / "run/model/README.md").read_text()
    assert "eval_exact_match" in card and "fox" not in card and str(files) not in card


@pytest.mark.skipif(not BROWSER, reason="no Chromium or Chrome on the PATH")
def test_the_report_plots_the_metrics_and_shows_answers_as_text(files):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page(viewport={"width": 380, "height": 800})
        page.goto((files / "run/report.html").as_uri())
        assert page.locator("figure", has_text="Held-out exact_match").locator("circle").count() == 2
        prompt, reference, before, after = page.locator(".answers").nth(2).locator("dd").all_inner_texts()
        assert (prompt.strip(), reference, after.strip()) == ("B", HOSTILE, "sky") and before != after
        assert page.locator("img, script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 380


@pytest.fixture
def forgetting(files, tmp_path):
    """A run that unlearns the held-out answers."""
    data = {"data": [chat("A", "dog"), chat("B", "sea")], "eval_data": files / "asked.jsonl", "eval_steps": 1}
    scoring = {"metric": ["contains", f"{files}/functions.py:brevity"], "max_completion_length": NEW_TOKENS}
    return data | scoring | {"model": files / "run", "output_dir": tmp_path / "run", "max_steps": 2}


@pytest.mark.steps_only
@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        pytest.param(None, {"dropout": 0.2}, marks=pytest.mark.slow),
        ("two", {}),
        pytest.param(None, {"lora_rank": 2, "device_map": {"": "disk"}}, marks=pytest.mark.slow),
    ],
)
def test_scoring_leaves_training_as_it_was_in_any_layout_and_resumed(forgetting, tmp_path, request, ranks, changes):
    options = forgetting | changes | {"learning_rate": 0.003, "lr_scheduler_type": "constant"}
    train = (lambda **given: request.getfixturevalue(ranks)(shardwise.train, **given)) if ranks else shardwise.train
    train(**options | {"max_steps": 1})
    run = train(output_dir=options["output_dir"], data=options["data"], resume=True, max_steps=2)
    wanted = means(plain_scores(run.output_dir / "model"))
    assert all(run.metrics[-1][key] == wanted[key] for key in ("eval_contains", "eval_brevity"))
    assert [line["step"] for line in lines_in(run.output_dir / "answers.jsonl")] == [0] * 4 + [1] * 4 + [2] * 4
    plain = {name: value for name, value in options.items() if name not in ("metric", "max_completion_length")}
    unscored = train(**plain | {"output_dir": tmp_path / "unscored"})
    assert [line.get("loss") for line in run.metrics] == [line.get("loss") for line in unscored.metrics]


@pytest.mark.steps_only
def test_the_highest_score_chooses_the_best_step_and_ends_the_run(forgetting):
    figures = iter([0, 0.2, 0.9, 0.5, 0.9])

    def taste(completions):
        return [next(figures)] * len(completions)

    choosing = {"metric_for_best_model": "taste", "load_best_model_at_end": True, "early_stopping_patience": 2}
    run = shardwise.train(**forgetting | choosing | {"metric": taste, "max_steps": 9, "max_completion_length": 1})
    assert (run.exported_step, run.metrics[-1]["step"], run.metrics[-1]["eval_taste"]) == (2, 4, pytest.approx(0.9))


@pytest.mark.steps_only
@pytest.mark.parametrize("family", ["gpt2", pytest.param("t5", marks=pytest.mark.slow)])
def test_a_split_is_scored_on_the_rows_that_training_held_out(command, checkpoint, tmp_path, family):
    data = written(tmp_path / "rows.jsonl", [{"prompt": f"{n}=", "completion": "x" * n} for n in range(1, 11)])
    seen = []

    def note(reference):
        seen.extend(reference)
        return [0] * len(reference)

    options = {"data": data, "validation_split_percentage": 30, "max_steps": 1, "output_dir": tmp_path / "run"}
    shardwise.train(
        model=checkpoint(family), metric=note, **options, **{"max_completion_length": 2} if family == "t5" else {}
    )
    same = ["eval", checkpoint(family), "--data", data, "--validation-split-percentage", 30, "--output"]
    assert command(*same, tmp_path / "a")[0] == command(*same, tmp_path / "b", "--metric", "contains")[0] == 0
    held_out = ["x" * (line["tokens"] - 1) for line in lines_in(tmp_path / "a")]
    assert seen == held_out * 2 and [line["reference"] for line in lines_in(tmp_path / "b")] == held_out


@pytest.mark.steps_only
def test_the_closing_line_has_the_scores(command, job, tmp_path):
    data = ["--data", written(tmp_path / "rows.jsonl", TAUGHT), "--eval-data", job[3], "--max-steps", 1]
    scoring = ["--metric", "contains,functions.py:brevity", "--max-completion-length", 1]
    _, output, _ = command("train", "--model", "run", "--output-dir", tmp_path / "run", *data, *scoring)
    assert re.search(r"eval_loss [\d.]+, eval_contains [\d.]+, eval_brevity 3.8000\.", output)


@pytest.mark.steps_only
def test_a_built_in_metric_is_a_reward(forgetting):
    torch.manual_seed(0)
    rewarded = {"objective": "grpo", "reward_funcs": "exact_match,contains", "temperature": 0.01, "num_generations": 2}
    run = shardwise.train(**forgetting | rewarded | {"data": ASKED[:3], "max_steps": 1})
    assert run.metrics[0]["reward"] == pytest.approx((2 + 1 + 0) / 3) and "eval_contains" in run.metrics[1]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"metric_for_best_model": "exact_match"}, "cannot be exact_match"),
        ({"metric": "functions.py:loss"}, "Two figures would be called eval_loss"),
        ({"eval_data": iter(TAUGHT)}, "a generator does not allow"),
        ({"strategy": "fsdp"}, "Use --strategy ddp"),
        ({"metric": "functions.py:broken"}, "after step 0, which is saved: .*ZeroDivisionError"),
    ],
)
def test_training_refuses_what_it_cannot_score(forgetting, job, changes, cause):
    with pytest.raises(ShardwiseError, match=cause):
        shardwise.train(**forgetting | changes)


def test_a_metric_that_scores_no_row_says_so_for_both_models(capsys):
    unscored = SimpleNamespace(values={"own": [math.nan]}, wrong=[])
    report([unscored, unscored], as_json=False)
    assert capsys.readouterr().out == "own none on 0 rows, against none: a difference of none\n"
