import json
import shutil
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

import shardwise
from shardwise import ShardwiseError
from shardwise.model.identity import model_identity
from shardwise.weights.sources import FileTensor
from tests.support import models, oracle

pytestmark = pytest.mark.shallow


@pytest.fixture(scope="module")
def alone():
    """The one-process runs that several cases compare with."""
    return {}


def trainer_options(trainer, folder):
    if not trainer.startswith("zero"):
        return {"strategy": trainer}
    zero = {"stage": int(trainer[4]), "reduce_bucket_size": "auto"}
    if trainer.endswith("offload"):
        zero |= {"offload_optimizer": {"device": "cpu"}} | (
            {"offload_param": {"device": "cpu"}} if zero["stage"] == 3 else {}
        )
    usual = {"train_batch_size": "auto", "gradient_clipping": "auto", "bf16": {"enabled": "auto"}}
    (folder / f"{trainer}.json").write_text(json.dumps({"zero_optimization": zero, **usual}))
    return {"deepspeed": folder / f"{trainer}.json"}


def uneven_job(checkpoint, family):
    """Steps of five, five and one example, and fewer evaluation rows in one source than there are ranks."""
    examples = oracle.uneven_examples("t5" in family, (5, 40, 9, 23, 3, 31, 7, 12, 4, 18, 6))
    job = {"model": checkpoint(family), "data": examples, "eval_data": [examples[:9], examples[:1]], "eval_steps": 2}
    return (
        job
        | oracle.SGD
        | {"max_steps": 3, "batch_size": 5, "micro_batch_tokens": 45, "max_grad_norm": 0.4, "device": "cpu"}
    )


def assert_same_run(found, expected, tolerance=1e-5):
    untimed = [
        [{name: value for name, value in line.items() if name != "seconds"} for line in run.metrics]
        for run in (found, expected)
    ]
    assert untimed[0] == [pytest.approx(line, rel=10 * tolerance, abs=1e-6) for line in untimed[1]]
    oracle.assert_same_weights(
        *(models.reference(run.output_dir / "model").state_dict() for run in (found, expected)), tolerance
    )


CHATS = [{"instruction": "a" * at, "output": "b" * (9 - at)} for at in range(1, 8)]
FSDP_CASES = [
    ("fsdp", "t5", {}),
    ("fsdp", "flan-t5", {"gradient_checkpointing": "on"}),
    ("fsdp", "gptj", {"lora_rank": 3, "lora_alpha": 30, "data": CHATS}),
]
COMBINATIONS = [
    (
        "ddp",
        "gpt2",
        {"lora_rank": 3, "lora_alpha": 30, "data": CHATS, "device_map": {"": "disk"}, "gradient_checkpointing": "on"},
    ),
    ("ddp", "llama", {"lora_rank": 3, "lora_alpha": 30, "load_in_4bit": True, "gradient_checkpointing": "on"}),
    ("zero2-offload", "t5", {}),
    ("zero3-offload", "gptj", {"gradient_checkpointing": "on"}),
    ("zero3", "gpt2", {"lora_rank": 3, "lora_alpha": 30, "data": CHATS}),
]


def assert_one_processs_result(request, alone, checkpoint, tmp_path, ranks, trainer, family, changes):
    job = uneven_job(checkpoint, family) | changes
    found = request.getfixturevalue(ranks)(
        shardwise.train, **job, **trainer_options(trainer, tmp_path), output_dir=tmp_path / "many"
    )
    if (key := repr(job)) not in alone:
        alone[key] = shardwise.train(**job, output_dir=tmp_path / "one")
    expected = alone[key]
    assert expected.metrics[0]["grad_norm"] > job["max_grad_norm"]
    assert_same_run(found, expected)


@pytest.mark.covering
@pytest.mark.parametrize("ranks", ["two", "three"])
@pytest.mark.parametrize("family", ["gpt2", "neox"])
@pytest.mark.parametrize("trainer", ["ddp", "fsdp", "zero1", "zero2", "zero3"])
def test_each_trainer_gives_one_processs_result(request, alone, checkpoint, tmp_path, ranks, trainer, family):
    assert_one_processs_result(request, alone, checkpoint, tmp_path, ranks, trainer, family, {})


@pytest.mark.parametrize(
    ("ranks", "trainer", "family", "changes"),
    [("two", *case) for case in FSDP_CASES + COMBINATIONS]
    + [pytest.param("three", *case, marks=pytest.mark.slow) for case in FSDP_CASES],
)
def test_trainers_with_other_features(request, alone, checkpoint, tmp_path, ranks, trainer, family, changes):
    assert_one_processs_result(request, alone, checkpoint, tmp_path, ranks, trainer, family, changes)


@pytest.mark.parametrize(
    ("first", "second"),
    [("fsdp", "zero3"), ("zero2", "fsdp")]
    + [pytest.param(*pair, marks=pytest.mark.slow) for pair in [("zero3", "ddp"), ("ddp", "zero1")]],
)
def test_a_checkpoint_resumes_under_another_trainer_on_more_processes(two, three, checkpoint, tmp_path, first, second):
    job = uneven_job(checkpoint, "llama") | {
        "optimizer": "adamw",
        "learning_rate": 1e-3,
        "weight_decay": 0.1,
        "max_steps": 4,
    }
    two(shardwise.train, **job | {"max_steps": 2}, **trainer_options(first, tmp_path), output_dir=tmp_path / "many")
    found = three(
        shardwise.train, **job, **trainer_options(second, tmp_path), output_dir=tmp_path / "many", resume=True
    )
    assert_same_run(found, shardwise.train(**job, output_dir=tmp_path / "one"), 5e-5)


def test_ddp_on_two_weighted_parlai_tasks_reports_each(two, checkpoint, tmp_path):
    (tmp_path / "chitchat.txt").write_text("text:Hi\tlabels:Hello\ntext:Bye\tlabels:See you\tepisode_done:True\n" * 5)
    (tmp_path / "sums.txt").write_text("text:2+2\tlabels:4\tepisode_done:True\n" * 3)
    job = {
        "model": checkpoint("gpt2"),
        "data": [tmp_path / "chitchat.txt", tmp_path / "sums.txt"],
        "data_weights": "3,1",
    }
    (tmp_path / "held").mkdir()
    held_out = [shutil.copy(each, tmp_path / "held") for each in job["data"]]
    job |= oracle.SGD | {"batch_size": 4, "eval_data": held_out, "device": "cpu"}
    found = two(shardwise.train, **job, strategy="ddp", output_dir=tmp_path / "many")
    assert {"train_chitchat_loss", "train_sums_loss"} < found.metrics[0].keys()
    assert {"eval_chitchat_loss", "eval_sums_loss"} < found.metrics[-1].keys()
    assert found.metrics[0]["tokens"] == 3 * 14 + 2
    assert_same_run(found, shardwise.train(**job, output_dir=tmp_path / "one"))


@pytest.mark.parametrize("trainer", ["ddp", "fsdp", "zero2"])
def test_float16_trains_or_names_the_module_that_overflows(two, checkpoint, tmp_path, trainer):
    job = uneven_job(checkpoint, "neox")
    half = trainer_options(trainer, tmp_path) | {"dtype": "float16"}
    assert_same_run(
        two(shardwise.train, **job, **half, output_dir=tmp_path / "many"),
        shardwise.train(**job, output_dir=tmp_path / "one"),
        1e-3,
    )
    model = models.build("neox")
    model.gpt_neox.layers[2].mlp.dense_h_to_4h.weight.data *= 300
    model.gpt_neox.layers[2].mlp.dense_4h_to_h.weight.data *= 3000
    with pytest.raises(
        ShardwiseError, match=r"(?s)step 1.* in gpt_neox\.layers\.2\.mlp\.dense_4h_to_h\..*--dtype bfloat16"
    ):
        two(
            shardwise.train,
            **job | {"model": models.save(model, tmp_path / "base")},
            **half,
            output_dir=tmp_path / "bad",
        )


def share_read(**job):
    counts = []

    def rows(self, start, stop, real=FileTensor.rows):
        if self.file.path.parent == job["model"]:  # and not what the run saves and reads back
            counts.append((stop - start) * self.row_bytes)
        return real(self, start, stop)

    def identify(*arguments):
        identity = model_identity(*arguments)
        counts.clear()  # it reads samples of a large model, which is all of a tiny one
        return identity

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FileTensor, "rows", rows)
        patch.setattr(import_module("shardwise.api.train_setup"), "model_identity", identify)
        shardwise.train(**job)
    return sum(counts) / (job["model"] / "model.safetensors").stat().st_size


@pytest.mark.parametrize("trainer", ["fsdp", "zero3"])
def test_a_rank_reads_only_its_share(three, checkpoint, tmp_path, trainer):
    assert (
        0.25
        < three(
            share_read,
            **uneven_job(checkpoint, "neox"),
            **trainer_options(trainer, tmp_path),
            output_dir=tmp_path / "run",
        )
        < 0.4
    )


@pytest.mark.gpu
@pytest.mark.parametrize("trainer", ["ddp", "fsdp", "zero2", "zero3-offload"])
def test_each_trainer_on_cuda(checkpoint, tmp_path, trainer):
    if trainer.startswith("zero") and not find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    job = uneven_job(checkpoint, "neox") | {"dtype": "float32"}
    many = trainer_options(trainer, tmp_path) | {"device": None, "processes": min(torch.cuda.device_count(), 2)}
    assert_same_run(
        shardwise.train(**job | many, output_dir=tmp_path / "many"),
        shardwise.train(**job, output_dir=tmp_path / "one"),
        1e-4,
    )
