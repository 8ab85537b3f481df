"""Evaluation follows the mix, and all that describes a result names the step that was exported."""

import json
from types import SimpleNamespace

import pytest

import shardwise
from shardwise.tasks.training.loop import mix_of
from tests.support import oracle

pytestmark = pytest.mark.shallow


def write(path, completions):
    path.write_text("".join(json.dumps({"prompt": f"{at}:", "completion": each}) + "\n" for at, each in completions))
    return path


def test_the_evaluation_loss_is_that_of_the_weighted_mix(checkpoint, tmp_path):
    data = [
        write(tmp_path / "a.jsonl", enumerate(["yes"] * 4)),
        write(tmp_path / "b.jsonl", enumerate(["no way!"] * 8)),
    ]
    job = oracle.SGD | {"model": checkpoint("gpt2"), "data": data, "output_dir": tmp_path / "run", "max_steps": 1}
    line = shardwise.train(**job, data_weights=[9, 1], validation_split_percentage=50).metrics[-1]
    tokens = {"a": 9 * len("yes."), "b": 1 * len("no way!.")}  # of ten examples that are drawn, with end tokens
    expected = sum(count * line[f"eval_{name}_loss"] for name, count in tokens.items()) / sum(tokens.values())
    assert line["eval_loss"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"b": 6, "a": 2}, {"a": 3, "b": 1 / 3}),
        ({"first": 2, "second": 6}, {"first": 3, "second": 1 / 3}),
        ({"a": 2, "b": 6, "other": 5}, {"a": 3, "b": 1 / 3}),
        ({"only": 2}, {}),
    ],
)
def test_held_out_sources_take_the_weight_of_their_name_or_else_of_their_place(sizes, expected):
    mixture = SimpleNamespace(sources=[SimpleNamespace(name=name) for name in "ab"], weights=[3, 1])
    held_out = [SimpleNamespace(name=name, examples=range(size)) for name, size in sizes.items()]
    assert mix_of(held_out, mixture) == pytest.approx(expected)


def test_the_closing_line_report_and_card_give_the_exported_step_and_its_loss(command, checkpoint, tmp_path):
    data, unlike, run = write(tmp_path / "a.jsonl", [(1, "yes yes")]), tmp_path / "b.txt", tmp_path / "run"
    unlike.write_text("QWERTZ ASDFGH")
    words = ["train", "--model", checkpoint("gpt2"), "--data", data, "--eval-data", unlike, "--output-dir", run]
    words += ["--max-steps", 3, "--eval-steps", 1, "--learning-rate", 0.1, "--load-best-model-at-end"]
    closing = command(*words)[1]
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    loss, step = min((line["eval_loss"], line["step"]) for line in lines if "eval_loss" in line)
    assert step < 3
    assert f"exported the best: step {step}," in closing and f"eval_loss {loss:.4f}" in closing
    report, card = (run / "report.html").read_text(), (run / "model/README.md").read_text()
    assert f"Exported step</dt><dd>{step}<" in report and f"evaluation loss</dt><dd>{loss:.4f}<" in report
    assert f"after step {step} of 3" in card and f"eval_loss: {round(loss, 4)}" in card
    record = json.loads((run / "run.json").read_text())
    assert record.pop("exported_step") == step
    (run / "run.json").write_text(json.dumps(record))  # release 0.1 did not record it
    again = json.loads(command(*words, "--resume", "--json")[1])
    assert (again["step"], again["eval_loss"], again["last_step"]) == (step, loss, 3)
