"""Every ZeRO key that DeepSpeed is given leaves one process's result, and DeepSpeed has no key that we overlook."""

import json

import pytest
import torch
from safetensors.torch import load_file

import shardwise
from shardwise.options import deepspeed
from tests.layouts.training.test_distributed import assert_same_run, uneven_job
from tests.support import models

pytestmark = pytest.mark.steps_only

BUCKETS = {"allgather_bucket_size": 5e8, "reduce_bucket_size": 5e8}
PINNED = {"device": "cpu", "pin_memory": True}
STOCK_3 = {"stage": 3, "sub_group_size": 1e9, "stage3_max_live_parameters": 1e9, "stage3_max_reuse_distance": 1e9}
# Between them, these give every key that is passed on a value other than its default.
SECTIONS = {
    "round robin": {"stage": 2, **BUCKETS, "round_robin_gradients": True, "overlap_comm": False},
    "stage 2, offloaded": {"stage": 2, "offload_optimizer": PINNED, "overlap_comm": True, "reduce_scatter": False},
    "stage 1, small buckets": {
        "stage": 1,
        "overlap_comm": True,
        "contiguous_gradients": False,
        "allgather_bucket_size": 101,
        "reduce_bucket_size": 700,
        "offload_param": None,
    },
    "stage 3, optimizer offloaded": STOCK_3
    | {"cpu_offload": True, "overlap_comm": False, "stage3_prefetch_bucket_size": 5e8, "reduce_scatter": False}
    | {"stage3_param_persistence_threshold": 1e5, "stage3_model_persistence_threshold": 9000},
    "stage 3, weights offloaded": {
        "stage": 3,
        "offload_param": {"device": "nvme", "nvme_path": "unused"},
        "sub_group_size": 0,
        "max_live_parameters": 0,
        "prefetch_bucket_size": 100,
        "contiguous_gradients": False,
        "leaf_module": {"classes": "LlamaMLP", "names": ["model.model.layers.0"], "name_suffixes": ["self_attn"]},
    },
}
RESUMED = ("round robin", "stage 3, weights offloaded")
# Top-level keys that change only speed, logs, layout, inference, or DeepSpeed's own checkpoints and loader.
NAMED_IN_THE_NOTE = """
    hifloat8 low_precision
    activation_checkpointing aio autotuning checkpoint comet comms_logger communication_data_type compile csv_monitor
    data_types dataloader_drop_last datastates_ckpt deterministic_mode disable_allgather disable_python_gc dump_state
    eigenvalue elasticity expert_parallel flops_profiler gradient_predivide_factor graph_harvesting hybrid_engine
    log_level managed_gradient_accumulation memory_breakdown nebula pipeline prescale_gradients quantization
    seq_parallel_communication_data_type sequence_parallel_size sparse_gradients steps_per_print tensor_parallel
    tensorboard timers use_data_before_expert_parallelism vocabulary_size wall_clock_breakdown wandb
    weight_quantization zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = models.save(models.build("llama", num_hidden_layers=2), tmp_path_factory.mktemp("llama"))
    job = uneven_job(lambda _: folder, "llama") | {"optimizer": "adamw", "learning_rate": 1e-3, "weight_decay": 0.1}
    return job | {"eval_data": [], "eval_steps": None}


def optimizer_state(run):
    (file,) = run.output_dir.glob("checkpoints/*3/optimizer.state")
    return load_file(file)


@pytest.fixture(scope="module")
def one_process(job, tmp_path_factory):
    return shardwise.train(**job, output_dir=tmp_path_factory.mktemp("one"))


@pytest.mark.parametrize("name", SECTIONS)
def test_a_run_has_one_processs_weights_and_optimizer_state(two, one_process, job, tmp_path, name):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": SECTIONS[name]}))
    job = job | {"deepspeed": tmp_path / "ds.json", "output_dir": tmp_path / "run"}
    if name in RESUMED:
        two(shardwise.train, **job | {"max_steps": 1})
    found = two(shardwise.train, **job, resume=True)
    assert_same_run(found, one_process, 5e-5)
    torch.testing.assert_close(optimizer_state(found), optimizer_state(one_process), rtol=1e-3, atol=1e-6)


def test_those_runs_try_every_key_that_is_passed_on(tmp_path):
    tried = set()
    for section in SECTIONS.values():
        (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": section}))
        tried |= deepspeed.zero_section(deepspeed.read_file(str(tmp_path / "ds.json"))).passed.keys()
    assert tried == deepspeed.PASSED.keys()


def deepspeeds_keys():
    """The ZeRO section's fields and aliases, and the top-level keys that DeepSpeed looks for."""
    from deepspeed.runtime import config
    from deepspeed.runtime.zero import leaf_module_config, offload_config

    sections = {
        "": config.get_zero_config({}).__class__,
        "offload_param.": offload_config.DeepSpeedZeroOffloadParamConfig,
        "offload_optimizer.": offload_config.DeepSpeedZeroOffloadOptimizerConfig,
        "leaf_module.": leaf_module_config.DeepSpeedZeroLeafModuleConfig,
    }
    zero_keys = {
        prefix + spelling
        for prefix, model in sections.items()
        for name, field in model.model_fields.items()
        for spelling in (name, field.alias or name)
        if f"{name}." not in sections
    }
    asked = {"sequence_parallel_size"}  # DeepSpeed asks for it only if an earlier test has started its process group

    class Recording(dict):
        def __contains__(self, key):
            asked.add(key)
            return super().__contains__(key)

        def get(self, key, default=None):
            return self[key] if key in self else default  # noqa: SIM401

        def keys(self):
            return self

    config.DeepSpeedConfig(Recording(train_micro_batch_size_per_gpu=1))
    return zero_keys, asked


def test_every_key_of_the_installed_deepspeed_is_classified(two):
    zero_keys, top_level = two(deepspeeds_keys)
    kinds = [deepspeed.PASSED, deepspeed.REFUSED, deepspeed.LEFT_OUT, deepspeed.OLD_SWITCHES, ["stage"]]
    assert sorted({key.removeprefix("stage3_") for key in zero_keys}) == sorted(key for kind in kinds for key in kind)
    known = {
        key.partition(".")[0]
        for key in (*deepspeed._USED, *deepspeed.KEYS["refused"], deepspeed.SECTION, "sparse_attention")
    }
    assert top_level - known == set(NAMED_IN_THE_NOTE.split())


def test_leaf_modules_work_with_lora(two, job, tmp_path):
    section = {"stage": 3, "leaf_module": {"name_suffixes": "self_attn"}}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": section}))
    job = job | {"lora_rank": 2, "lora_target_modules": "q_proj", "max_steps": 2}
    found = two(shardwise.train, **job, deepspeed=tmp_path / "ds.json", output_dir=tmp_path / "many")
    assert_same_run(found, shardwise.train(**job, output_dir=tmp_path / "one"), 5e-5)
