import json

import pytest
from accelerate import infer_auto_device_map

import shardwise
from shardwise import ShardwiseError
from tests.support import models, oracle

AROUND = {"transformer.wte": "cpu", "transformer.wpe": "cpu", "transformer.ln_f": "cpu", "lm_head": "cpu"}
BLOCKS = {f"transformer.h.{at}": "disk" for at in range(3)}


@pytest.mark.parametrize(
    ("device_map", "message"),
    [
        (AROUND | BLOCKS, r"leaves out transformer\.h\.3"),
        ({"": "cpu", "transformer.h.4": "disk"}, r"transformer\.h\.4"),
        ({"": "cpu", "transformer.h.1.mlp": "disk"}, r"cuts transformer\.h\.1"),
        ({"": "tape"}, "'tape' is not a device"),
        ({"cpu": [0, 1], "disk": [3]}, "leaves out block 2"),
        ({"cpu": [0, 1, 2], "disk": [2, 3]}, "block 2 twice"),
        ({"cpu": [0, 1, 2, 3, 4]}, "block 4"),
    ],
)
def test_a_wrong_map_is_refused_naming_the_block(checkpoint, device_map, message):
    with pytest.raises(ShardwiseError, match=message):
        shardwise.load(checkpoint("gpt2"), device_map=device_map)


def test_a_block_given_twice_in_a_file_is_refused(checkpoint, tmp_path):
    (tmp_path / "map.json").write_text('{"": "cpu", "transformer.h.1": "cpu", "transformer.h.1": "disk"}')
    with pytest.raises(ShardwiseError, match=r"transformer\.h\.1 twice"):
        shardwise.load(checkpoint("gpt2"), device_map=tmp_path / "map.json")


@pytest.mark.parametrize("family", ["gpt2", "neox", "t5", "bart"])
def test_accelerates_own_maps_are_accepted(checkpoint, family, tmp_path):
    model = models.reference(checkpoint(family))
    device_map = infer_auto_device_map(model, {"cpu": 160_000}, no_split_module_classes=list(model._no_split_modules))
    (tmp_path / "map.json").write_text(json.dumps(device_map))
    lm = shardwise.load(checkpoint(family), device_map=str(tmp_path / "map.json"))
    assert set(lm.plan.device_map.values()) == {"cpu", "disk"}
    oracle.assert_scores_alike(lm, model)


def parallelized(folder):
    lm = shardwise.load(folder, device_map={"0": [0], "2": [1, 2]})
    oracle.assert_generates_alike(lm, models.reference(folder), num_beams=2, max_new_tokens=3)
    return lm.plan.device_map


def test_block_numbers_apply_to_both_of_t5s_stacks(simulator, checkpoint):
    device_map = simulator(parallelized, checkpoint("t5"))
    for stack in ("encoder", "decoder"):
        assert [device_map[f"{stack}.block.{at}"] for at in range(3)] == ["sim:0", "sim:2", "sim:2"]
