"""What a run saves is read back and compared with what it trained."""

import json
from dataclasses import replace
from unittest import mock

import pytest

import shardwise
from shardwise import ShardwiseError
from shardwise.formats.bitsandbytes.source import Quantising
from shardwise.layouts.training.fsdp import FsdpTrainer
from shardwise.runtime.runner import Runner
from shardwise.runtime.trainer import Trainer
from shardwise.tasks.training import saving
from shardwise.weights.sources import TensorSource
from tests.support import models, oracle


@pytest.fixture
def job(checkpoint, tmp_path):
    data = oracle.uneven_examples(False, (20, 9))
    return {"model": checkpoint("llama"), "data": data, "output_dir": tmp_path, "device": "cpu", **oracle.SGD}


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def train_with_reversed_rows(trainer=Trainer, **job):
    def weights(self, real=trainer.weights):
        return {name: Reversed(source) for name, source in real(self).items()}

    with mock.patch.object(trainer, "weights", weights):
        return shardwise.train(**job)


class Reversed(TensorSource):
    def __init__(self, source):
        super().__init__(source.shape, source.dtype)
        self._source = source

    def rows(self, start, stop):
        return self._source.read().flip(0)[start:stop]


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_wrong_first_checkpoint_stops_the_run_and_the_earlier_one_is_kept(job, tmp_path, lora_rank):
    job |= {"lora_rank": lora_rank, "lora_alpha": 64 if lora_rank else None, "save_steps": 1, "save_total_limit": 1}
    shardwise.train(**job | {"max_steps": 1})
    with pytest.raises(ShardwiseError, match=r"not what was trained: \S+step-000002 has a loss of"):
        train_with_reversed_rows(**job | {"max_steps": 9}, resume=True)
    assert names_in(tmp_path / "checkpoints") == {"step-000001", "rejected-step-000002"}


def test_every_rank_stops_when_the_shards_were_gathered_wrongly(two, job, tmp_path):
    with pytest.raises(ShardwiseError, match="not what was trained"):
        two(train_with_reversed_rows, trainer=FsdpTrainer, **job, strategy="fsdp", save_steps=0, save_dtype="bfloat16")
    assert "model" not in names_in(tmp_path)


@pytest.mark.parametrize("save_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("change", [{"hidden_act": "relu"}, {"intermediate_size": 7}])
def test_a_wrong_result_is_set_aside_and_a_checkpoint_keeps_the_training(job, tmp_path, change, save_dtype):
    def write_model(folder, *arguments, real=saving.write_model):
        real(folder, *arguments)
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))

    with mock.patch.object(saving, "write_model", write_model), pytest.raises(ShardwiseError, match="step-000002"):
        shardwise.train(**job, save_steps=0, save_dtype=save_dtype)
    assert {"model", "rejected-model"} & names_in(tmp_path) == {"rejected-model"}
    _, weights = oracle.trained(models.reference(job["model"]), job["data"])
    oracle.assert_same_weights(models.reference(tmp_path / "checkpoints/step-000002").state_dict(), weights)


def test_what_rounding_does_to_the_loss_is_no_fault(two, job, tmp_path):
    model = models.build("llama")
    model.lm_head.weight.data.mul_(0.01).add_(50)  # bfloat16 keeps nothing of the differences between these rows
    model.model.norm.weight.data *= 100
    job |= {"model": models.save(model, tmp_path / "base"), "learning_rate": 0, "output_dir": tmp_path / "run"}
    two(shardwise.train, **job, save_dtype="bfloat16", strategy="fsdp")
    exact, rounded = (models.reference(each) for each in (job["model"], tmp_path / "run/model"))
    assert abs(oracle.logprob(exact, "a", "bcdefghijk") - oracle.logprob(rounded, "a", "bcdefghijk")) > 1


def test_the_check_does_not_quantise_the_base_again(job):
    with mock.patch.object(Quantising, "cut", autospec=True, side_effect=Quantising.cut) as packed:
        shardwise.train(**job, lora_rank=2, load_in_4bit=True, merge=False)
    assert packed.call_count == 4 * 7  # once for each matrix of each block


STREAMED_LORA = {"lora_rank": 2, "lora_alpha": 64, "merge": False, "device_map": {"": "disk"}}


@pytest.mark.parametrize(
    ("family", "options", "passes"),
    [("llama", {}, 1), ("gpt2", {"save_steps": 0}, 1), ("llama", {"lora_modules_to_save": "norm", "save_steps": 0}, 2)],
)
def test_a_base_on_disk_is_read_once_more_to_check_a_plain_adapter(job, checkpoint, family, options, passes):
    job |= STREAMED_LORA | options | {"model": checkpoint(family)}
    with (
        mock.patch.object(Trainer, "exact_loss", autospec=True, side_effect=Trainer.exact_loss) as in_training,
        mock.patch.object(Runner, "score", autospec=True, side_effect=Runner.score) as others,
    ):
        shardwise.train(**job, micro_batch_tokens=64)
    assert in_training.call_count + others.call_count == job["max_steps"] + passes


@pytest.mark.parametrize("fault", ["rows", "scale", "layer"])
def test_a_wrong_adapter_is_found_when_its_base_is_on_disk(job, tmp_path, fault):
    def write_adapter(folder, adapter, *others, real=saving.write_adapter):
        changes = {
            "rows": {"tensors": {key: Reversed(source) for key, source in adapter.tensors.items()}},
            "scale": {"config": adapter.config | {"lora_alpha": 1}},
            "layer": {"tensors": {key: source for key, source in adapter.tensors.items() if ".0." not in key}},
        }
        real(folder, replace(adapter, **changes[fault]), *others)

    with mock.patch.object(saving, "write_adapter", write_adapter), pytest.raises(ShardwiseError, match="not what was"):
        shardwise.train(**job | STREAMED_LORA, save_steps=0)
    assert {"adapter", "rejected-adapter"} & names_in(tmp_path) == {"rejected-adapter"}
