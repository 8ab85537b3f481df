"""Plans for a mixture of Qwen3-30B-A3B's shape, from its config alone."""

import pytest
import transformers

import shardwise
from shardwise.sizes import GIB

QLORA = {
    "task": "train",
    "hardware": "1x24GiB",
    "max_memory": "cpu=32GiB",
    "max_length": 2048,
    "lora_rank": 16,
    "lora_target_modules": "q_proj,k_proj,v_proj,o_proj",
    "load_in_4bit": True,
}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, dtype="bfloat16").save_pretrained(folder)
    return folder


def test_qlora_with_quantised_experts_is_resident_on_one_card(qwen):
    plan = shardwise.plan(qwen, **QLORA)
    assert (plan.strategy, round(plan.parameters / 1e8), round(plan.active_parameters / 1e8)) == ("resident", 305, 34)
    assert 16 * GIB < plan.peak_bytes["cuda:0"] <= 23 * GIB


def test_the_offer_of_four_bits_counts_the_experts_in(qwen):
    notes = shardwise.plan(qwen, hardware="1x24GiB", max_memory="cpu=32GiB").notes
    assert any(note.startswith("With --load-in-4bit no block") for note in notes)


@pytest.mark.slow
def test_adapters_on_experts_are_priced(qwen):
    job = QLORA | {"hardware": "1x80GiB", "lora_target_parameters": "gate_up_proj,down_proj"}
    weights = 48 * 128 * 16 * (2048 + 1536 + 768 + 2048)
    assert shardwise.plan(qwen, **job).memory_by_use["cuda:0"]["optimizer"] == pytest.approx(8 * weights, rel=0.03)
