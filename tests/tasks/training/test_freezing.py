"""--freeze. The matrix has it in each family and layout, and the tests of a loss of one's own in each strategy."""

import pytest

import shardwise
from shardwise import ShardwiseError
from shardwise.formats.checkpoint import open_checkpoint
from tests.model.test_built_models import moved
from tests.support import forecasts, layouts, models, oracle

pytestmark = pytest.mark.steps_only

JOB = {"data": oracle.uneven_examples(False), "max_steps": 2, "learning_rate": 0.01, "weight_decay": 0.1}
BELOW_THE_TOP = ["model.embed_tokens.*", "model.layers.[0-2].*"]


def test_a_tied_weight_is_frozen_by_any_name_and_a_resumed_run_keeps_its_patterns(checkpoint, tmp_path):
    job, model = JOB | {"model": checkpoint("gpt2"), "output_dir": tmp_path}, models.reference(checkpoint("gpt2"))
    shardwise.train(**job, freeze=["lm_head.weight", "*.h.1.*"])
    shardwise.train(**job | {"max_steps": 3}, resume=True)
    names = {name for name, _ in model.named_parameters()}
    assert moved(model, tmp_path) == {name for name in names if ".h.1." not in name and ".wte." not in name}
    with_state = {key.split("/")[0] for key in open_checkpoint(tmp_path / "checkpoints/step-000003").optimizer()}
    assert with_state - {"loss_scale"} == moved(model, tmp_path)
    with pytest.raises(ShardwiseError, match=r"cannot be resumed: --freeze was .* and is now \[\]"):
        shardwise.train(**job | {"max_steps": 4}, resume=True, freeze=[])
    shardwise.train(**job | {"max_steps": 4}, resume=True, freeze=["*.h.1.*", "lm_head.weight"])
    assert (tmp_path / "checkpoints/step-000004").is_dir()


def test_lora_adapts_only_what_is_not_frozen(checkpoint, tmp_path):
    shardwise.train(**JOB, model=checkpoint("llama"), lora_rank=2, freeze=BELOW_THE_TOP, output_dir=tmp_path)
    assert {name.split(".")[2] for name in moved(models.reference(checkpoint("llama")), tmp_path)} == {"3"}
    with pytest.raises(ShardwiseError, match=r"LoRA would train model.layers.3.mlp.*Leave it out of --freeze"):
        shardwise.train(**JOB, lora_init=str(tmp_path), freeze="*.mlp.*", output_dir=tmp_path / "next")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze": ["*.norm.*", "model.layers.0"]}, r"--freeze model.layers.0 matches no weight.*model\.layers\."),
        ({"freeze": "*"}, "nothing to train"),
        ({"freeze": "*", "lora_rank": 2}, "LoRA would train"),
        ({"freeze": "*.up_proj.*", "lora_rank": 2, "lora_target_modules": "up_proj"}, "LoRA would train"),
        ({"freeze": "lm_head.*", "lora_rank": 2, "lora_modules_to_save": "lm_head"}, "LoRA would train"),
    ],
)
def test_patterns_that_cannot_be_honoured_are_refused(checkpoint, tmp_path, options, message):
    with pytest.raises(ShardwiseError, match=message):
        shardwise.train(**JOB, model=checkpoint("llama"), output_dir=tmp_path / "run", **options)
    if "lora_modules_to_save" not in options:
        with pytest.raises(ShardwiseError, match=message):
            shardwise.plan(checkpoint("llama"), task="train", **options)


def test_the_plan_knows_where_backward_stops(checkpoint):
    job = {"task": "train", "hardware": "1x1GiB", "gradient_checkpointing": "off", "batch_size": 1}
    whole, top, with_embedding = (
        shardwise.plan(checkpoint("llama"), **job, freeze=each) for each in ([], BELOW_THE_TOP, BELOW_THE_TOP[1:])
    )
    uses = [plan.memory_by_use[plan.first_device] for plan in (whole, top, with_embedding)]
    assert uses[1]["optimizer"] < uses[2]["optimizer"] < uses[0]["optimizer"]
    assert uses[1]["activations"] < 0.6 * uses[0]["activations"]
    assert uses[2]["activations"] > 0.9 * uses[0]["activations"]
    assert top.seconds < 0.7 * min(whole.seconds, with_embedding.seconds)


def train_within_the_forecast(folder, freeze, checkpointing, output_dir):
    job = JOB | layouts.options_for("split", folder, "sim:0", "sim:1") | {"gradient_checkpointing": checkpointing}
    job["data"] = oracle.uneven_examples("t5" in str(folder), (90, 90, 90))
    with forecasts.held_to_forecast():
        shardwise.train(**job | {"max_steps": 1}, model=folder, freeze=freeze, output_dir=output_dir)


@pytest.mark.parametrize("checkpointing", ["off", "on"])
@pytest.mark.parametrize(
    ("family", "freeze"),
    [
        ("llama", ["model.embed_tokens.*", "model.layers.[01].*"]),
        pytest.param("llama", BELOW_THE_TOP[1:], marks=pytest.mark.slow),
        pytest.param("t5", ["shared.*", "encoder.*", "decoder.block.0.*"], marks=pytest.mark.slow),
        pytest.param("t5", ["shared.*", "decoder.*"], marks=pytest.mark.slow),
    ],
)
def test_the_peak_is_under_the_forecast(simulator, checkpoint, tmp_path, family, freeze, checkpointing):
    simulator(train_within_the_forecast, checkpoint(family), freeze, checkpointing, tmp_path)
