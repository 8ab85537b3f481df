import json

import pytest

from shardwise import ShardwiseError
from shardwise.options.recipes import train_options


@pytest.fixture
def options_with(tmp_path):
    def read(config, **given):
        (tmp_path / "ds.json").write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        job = {"model": "m", "data": "d", "output_dir": "o", "processes": 2, "deepspeed": tmp_path / "ds.json"}
        return train_options(None, job | given)

    return read


def zero(**section):
    return {"zero_optimization": {"stage": 3} | section}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([], "one JSON object"),
        (None, "one JSON object"),
        (b"[" * 100_000, "cannot be read"),
        (b"{}" + b" " * 2**20, "over 1 MiB"),
        (b'{"gradient_clipping": 1, "gradient_clipping": 2}', "gives gradient_clipping two values"),
        ({"zero_optimization": 2}, "zero_optimization to 2. It must be a section"),
        ({"bf16": True}, "bf16 to true. It must be a section"),
        ({"bf16": {"enabled": "perhaps"}}, "bf16.enabled .* boolean"),
        ({"gradient_clipping": {"value": 1}}, "gradient_clipping a section"),
        ({"gradient_accumulation_steps": 0}, "gradient_accumulation_steps to 0"),
        ({"train_micro_batch_size_per_gpu": "many"}, "train_micro_batch_size_per_gpu .* integer"),
        ({"optimizer": {"params": {"betas": 0.9}}}, "optimizer.params.betas"),
        ({"optimizer": {"params": {"amsgrad": True}}}, "amsgrad to true. Only false"),
        ({"scheduler": {"params": {"warmup_type": "log"}}}, "warmup_type to .*log.*Only linear"),
        ({"optimizer": {"params": {"adam_w_mode": False, "weight_decay": 0.1}}}, "adam_w_mode"),
        ({"scheduler": {"params": {"cos_min_ratio": 0.1}}}, "cos_min_ratio"),
        ({"data_efficiency": {"enabled": True}}, "data_efficiency.enabled .* curriculum"),
        ({"sparse_attention": {"mode": "fixed"}}, "Sparse attention is not supported"),
        (zero(stage=4), "stage to 4"),
        (zero(reduce_bucket_size="large"), "reduce_bucket_size .* number"),
        (zero(offload_param="cpu"), "offload_param .* must be a section"),
        (zero(offload_param={"device": "disk"}), "offload_param.device .* 'cpu'"),
        (zero(overlap_com=True), "overlap_com, .* Did you mean overlap_comm"),
        (zero(max_live_parameters=1, stage3_max_live_parameters=2), "Another spelling"),
        (zero(zero_quantized_weights=True), "zero_quantized_weights to true. It rounds"),
        (zero(zenflow={"topk_ratio": 0.1}), "zenflow.* delays"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_refused_with_the_key_and_the_reason(options_with, config, message):
    with pytest.raises(ShardwiseError, match=rf"ds\.json .*{message}"):
        options_with(config)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_nulls_quoted_values_and_a_byte_order_mark_are_read(options_with, encoding):
    config = {"gradient_clipping": None, "optimizer": {"type": None, "params": {"eps": "1e-8", "betas": ["auto", 0.9]}}}
    config |= {"fp16": {"enabled": "false"}, "scheduler": None} | zero(offload_param=None, reduce_bucket_size="5e8")
    found = options_with(json.dumps(config).encode(encoding))
    assert (found.max_grad_norm, found.adam_beta1, found.adam_beta2, found.dtype) == (1, 0.9, 0.9, "auto")


@pytest.mark.parametrize(
    "config",
    [
        {"bfloat16": {"enabled": True}},
        {"torch_autocast": {"enabled": True, "dtype": "bf16"}, "bf16": {"enabled": False}},
    ],
)
def test_other_spellings_of_precision_take_effect(options_with, config):
    assert options_with(config).dtype == "bfloat16"


def test_one_note_names_every_key_without_effect(options_with, caplog):
    config = {"wall_clock_breakdown": True, "fp16": {"enabled": "auto", "hysteresis": 2}, "gradient_clipping": 2}
    section = {"stage": 2, "round_robin_gradients": True, "zero_quantized_weights": True, "overlap_comm": True}
    section |= {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "nvme", "pin_memory": True}}
    options_with(config | zero(**section))
    (note,) = caplog.messages
    assert note.endswith(
        "no effect here: wall_clock_breakdown, fp16.hysteresis, round_robin_gradients, zero_quantized_weights, "
        "offload_param.device, offload_optimizer.pin_memory. What it offloads to nvme is kept in the host's memory "
        "instead."
    )
