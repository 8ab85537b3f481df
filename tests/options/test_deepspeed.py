import json

import pytest

from shardwise import ShardwiseError
from shardwise.options.recipes import train_options


@pytest.mark.parametrize(
    ("config", "given", "key"),
    [
        ({"optimizer": {"type": "AdamW"}}, {"optimizer": "sgd"}, "optimizer.type"),
        ({"optimizer": {"type": "Lamb"}}, {}, "optimizer.type"),
        ({"optimizer": {"params": {"lr": 1e-3}}}, {"learning_rate": 2e-3}, "optimizer.params.lr"),
        ({"scheduler": {"type": "WarmupLR"}}, {"lr_scheduler_type": "cosine"}, "scheduler.type"),
        ({"gradient_clipping": 1.0}, {"max_grad_norm": 0}, "gradient_clipping"),
        ({"train_batch_size": 16}, {"batch_size": 8}, "train_batch_size"),
        ({"train_micro_batch_size_per_gpu": 3}, {"batch_size": 8}, "train_micro_batch_size_per_gpu"),
        ({"fp16": {"enabled": True}}, {"bf16": True}, "fp16.enabled"),
    ],
)
def test_a_deepspeed_file_that_contradicts_the_command_is_refused(tmp_path, config, given, key):
    (tmp_path / "ds.json").write_text(json.dumps(config))
    with pytest.raises(ShardwiseError, match=key):
        train_options(
            None,
            {"model": "m", "data": "d", "output_dir": "o", "processes": 2, "deepspeed": tmp_path / "ds.json", **given},
        )


def test_a_deepspeed_file_decides_what_the_command_leaves_open(tmp_path):
    config = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.8, 0.95]}}, "bf16": {"enabled": True}}
    config |= {"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": "4", "gradient_clipping": "AUTO"}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    found = train_options(
        None, {"model": "m", "data": "d", "output_dir": "o", "processes": 2, "deepspeed": tmp_path / "ds.json"}
    )
    assert (found.batch_size, found.adam_beta1, found.dtype, found.learning_rate, found.strategy) == (
        24,
        0.8,
        "bfloat16",
        5e-5,
        "deepspeed",
    )


@pytest.mark.parametrize(
    ("in_file", "given", "batch_size"),
    [
        ({"gradient_accumulation_steps": 4}, {"per_device_train_batch_size": 3}, 12),
        ({"train_micro_batch_size_per_gpu": 2}, {"gradient_accumulation_steps": 3}, 6),
        ({"gradient_accumulation_steps": 4}, {}, 4),
    ],
)
def test_a_factor_of_the_batch_size_may_come_from_the_file(tmp_path, caplog, in_file, given, batch_size):
    (tmp_path / "ds.json").write_text(json.dumps(in_file))
    job = {"model": "m", "data": "d", "output_dir": "o", "deepspeed": tmp_path / "ds.json"}
    assert train_options(None, job | given).batch_size == batch_size
    assert f"--batch-size {batch_size}." in caplog.text
