"""A run that version 1 of the readers started resumes, even where a fix changes its examples."""

import json
import shutil
import zlib

import pytest

import shardwise
from shardwise import ShardwiseError

GOOD = [{"prompt": "a", "completion": letter} for letter in "bc"]
BAD = [{"prompt": "a", "completion": letter} for letter in "xy"]
LABELLED = [*GOOD, *(row | {"label": False} for row in BAD)]


@pytest.fixture(scope="module")
def trained(checkpoint, tmp_path_factory):
    """Version 1 ignored the labels, so it trained on what these rows give without them."""
    job = {"model": checkpoint("gpt2"), "batch_size": 1, "save_steps": 3, "load_best_model_at_end": True}
    folder = tmp_path_factory.mktemp("corrected")
    shardwise.train(**job, data=GOOD + BAD, eval_data=GOOD + BAD, output_dir=folder)
    return job, folder


@pytest.fixture
def resume(trained, tmp_path):
    def call(data, *, version_1=True, finished=False, **changes):
        folder = shutil.copytree(trained[1], tmp_path / "run")
        for path in (folder / "run.json", *folder.glob("checkpoints/*/checkpoint.json")):
            stored = json.loads(path.read_text())
            for name in ("reader_version", "corrections") * version_1:
                stored.get("state", stored)["identity"].pop(name, None)
            if "state" in stored:
                stored["state_crc32"] = zlib.crc32(json.dumps(stored["state"], sort_keys=True).encode())
            else:
                stored["finished"] = finished
            path.write_text(json.dumps(stored))
        options = trained[0] | {"data": data, "eval_data": data, "output_dir": folder, "resume": True} | changes
        return [line for line in shardwise.train(**options).metrics if "loss" in line]

    return call


def test_it_goes_on_with_the_corrected_examples_and_a_note(resume, caplog):
    assert [line["step"] for line in resume(LABELLED, num_train_epochs=3)] == [1, 2, 3, 4, 5, 6]
    assert "replies with label: false are left out" in caplog.text
    assert "earlier losses are not compared" in caplog.text


@pytest.mark.parametrize("finished", [False, True])
def test_a_run_that_is_past_its_corrected_end_finishes(resume, tmp_path, caplog, finished):
    assert len(resume(LABELLED, finished=finished)) == 4
    assert ("goes on with the corrected examples" in caplog.text) != finished
    assert json.loads((tmp_path / "run/run.json").read_text())["finished"]


@pytest.mark.parametrize(
    ("data", "how"),
    [(GOOD, {}), (LABELLED, {"version_1": False}), (LABELLED, {"columns": "prompt=completion,completion=prompt"})],
    ids=["no fix applies", "a new checkpoint", "another option"],
)
def test_a_change_that_no_fix_explains_is_refused(resume, data, how):
    with pytest.raises(ShardwiseError, match=r"--data .* gives other examples"):
        resume(data, **how)
