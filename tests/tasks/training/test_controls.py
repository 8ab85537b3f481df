"""Starting from an adapter, warming up, and ending early."""

import shutil
import sys

import pytest

import shardwise
from shardwise import ShardwiseError
from tests.support import models, oracle
from tests.sweep.tiny import tiny_model

pytestmark = [pytest.mark.shallow, pytest.mark.steps_only]

CHATS = [{"instruction": "a" * at, "output": "b" * (9 - at)} for at in range(1, 4)]


@pytest.fixture
def job(checkpoint, tmp_path):
    return oracle.SGD | {"model": checkpoint("gpt2"), "data": CHATS, "output_dir": tmp_path / "run"}


def test_a_new_run_goes_on_from_an_adapter_and_its_new_tokens(job, tmp_path):
    lora = {"lora_rank": 3, "lora_alpha": 12, "lora_target_modules": "c_attn"}
    first = shardwise.train(**job | lora | {"output_dir": tmp_path / "first"})
    whole = shardwise.train(**job | lora | {"output_dir": tmp_path / "whole", "max_steps": 4})
    second = shardwise.train(**job, lora_init=first.output_dir / "adapter")
    oracle.assert_same_weights(*(models.reference(run.output_dir / "model").state_dict() for run in (second, whole)))
    assert shardwise.train(output_dir=second.output_dir, resume=True, data=CHATS, max_steps=3).metrics[-1]["step"] == 3
    with pytest.raises(ShardwiseError, match="takes --lora-rank from the adapter"):
        shardwise.train(**job | {"output_dir": tmp_path / "other"}, lora_init=first.output_dir / "adapter", lora_rank=4)
    with pytest.raises(ShardwiseError, match="merged into it already"):
        shardwise.train(
            **job | {"model": first.output_dir, "output_dir": tmp_path / "other"}, lora_init=first.output_dir
        )
    pairs = {"data": [{"instruction": "a", "chosen": "b", "rejected": "c"}], "output_dir": tmp_path / "dpo"}
    line = shardwise.train(**job | pairs, objective="dpo", lora_init=first.output_dir / "adapter").metrics[0]
    assert line["reward_margin"] == pytest.approx(0, abs=1e-5)  # the reference has the adapter too


@pytest.mark.parametrize("sibling", [False, True])
def test_an_adapter_from_another_base_says_so(job, tmp_path, caplog, sibling):
    first = shardwise.train(**job | {"output_dir": tmp_path / "first"}, lora_rank=2)
    base = models.reference(job["model"])
    base.get_input_embeddings().weight.data *= 1 + sibling
    shardwise.train(**job | {"model": models.save(base, tmp_path / "base")}, lora_init=first.output_dir)
    assert ("as if it had another base" in caplog.text) == sibling


def test_warmup_is_a_share_of_the_steps_rounded_up(job):
    run = shardwise.train(**job | {"max_steps": 5, "learning_rate": 0.1}, warmup_ratio=0.3)
    assert [line["learning_rate"] for line in run.metrics] == [0, 0.05, 0.1, 0.1, 0.1]


def test_patience_ends_the_run_as_finished(job):
    settings = job | {
        "max_steps": 9,
        "learning_rate": 0,
        "eval_data": CHATS,
        "eval_steps": 1,
        "early_stopping_patience": 2,
    }
    assert shardwise.train(**settings).metrics[-1]["step"] == 3
    assert shardwise.train(**settings, resume=True).metrics[-1]["step"] == 3
    with pytest.raises(ShardwiseError, match="--early-stopping-patience has no effect without --eval-steps"):
        shardwise.train(**settings | {"eval_steps": None})


def test_callbacks_get_every_line_and_can_end_the_run(job):
    lines = []
    run = shardwise.train(
        **job | {"max_steps": 9}, eval_data=CHATS, callbacks=[lambda line: line["step"] == 2, lines.append]
    )
    assert lines == run.metrics and [line["step"] for line in lines] == [1, 2, 2]
    assert (run.output_dir / "model" / "config.json").exists()


def test_a_notebook_sees_progress_without_asking(job, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    monkeypatch.setattr(shardwise.progress.logger.parent, "level", 0)
    shardwise.train(**job)
    assert "Steps 2/2" in caplog.text


def test_a_callback_that_raises_loses_no_step(job):
    with pytest.raises(ShardwiseError, match=r"after step 1, which is saved: the callback .* raised KeyError"):
        shardwise.train(**job, callbacks=[lambda line: line["eval_loss"]])
    assert (job["output_dir"] / "checkpoints/step-000001").is_dir()


def test_an_evaluation_that_a_failure_cut_off_is_made_on_resuming(job, tmp_path):
    job |= {"max_steps": 8, "learning_rate": 0, "eval_data": CHATS, "eval_steps": 2, "early_stopping_patience": 1}
    whole = shardwise.train(**job | {"output_dir": tmp_path / "whole"})
    with pytest.raises(ShardwiseError, match="after step 2"):
        shardwise.train(**job, callbacks=[lambda line: line["step"] == 2 and 1 / 0])
    resumed = shardwise.train(**job, resume=True)
    assert [line["step"] for line in resumed.metrics] == [line["step"] for line in whole.metrics] == [1, 2, 2, 3, 4, 4]


def test_a_callback_ends_no_run_in_silence(job, caplog):
    async def later(line):
        pass

    with pytest.raises(ShardwiseError, match="not awaited"):
        shardwise.train(**job, callbacks=[later])
    shardwise.train(**job, callbacks=[lambda _: True])
    assert "because the callback <lambda> returned" in caplog.text


def test_the_reference_starts_as_the_policy_does_and_may_not_change(job, tmp_path):
    first = shardwise.train(**job | {"output_dir": tmp_path / "first"}, lora_rank=2).output_dir / "adapter"
    sibling = models.reference(job["model"])
    sibling.get_input_embeddings().weight.data *= 1.5
    pairs = {"data": [{"instruction": "a", "chosen": "b", "rejected": "c"}], "objective": "dpo", "lora_init": first}
    dpo = job | pairs | {"model": models.save(sibling, tmp_path / "sibling")}
    assert shardwise.train(**dpo).metrics[0]["reward_margin"] == pytest.approx(0, abs=1e-5)
    shardwise.train(**job | {"output_dir": first.parent, "max_steps": 3}, lora_rank=2, resume=True)
    with pytest.raises(ShardwiseError, match="the reference has other weights"):
        shardwise.train(**dpo | {"max_steps": 3}, resume=True)


def test_resuming_makes_a_result_that_is_gone_again(job):
    result = shardwise.train(**job).output_dir / "model"
    before = (result / "model.safetensors").read_bytes()
    shutil.rmtree(result)
    shardwise.train(**job, resume=True)
    assert (result / "model.safetensors").read_bytes() == before


def test_training_names_the_experts_that_it_adapts(job, tmp_path, caplog):
    caplog.set_level("INFO", "shardwise")
    job["model"] = models.save(tiny_model("qwen3_moe"), tmp_path / "experts")
    shardwise.train(**job, lora_rank=2, lora_target_parameters="experts.down_proj")
    assert "experts.down_proj" in next(line for line in caplog.messages if line.startswith("LoRA adapts"))
