"""The parts of `make bench-large` that need neither llama.cpp nor a large disk."""

import shutil
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from benchmarks.large import checkpoints
from benchmarks.large.rows import Setting


@pytest.mark.parametrize("name", checkpoints.TYPES)
def test_random_blocks_have_a_trained_models_spread(name):
    kind = gguf.GGMLQuantizationType[name]
    weights = gguf.dequantize(checkpoints.random_blocks(kind, np.random.default_rng(0), 1 << 16), kind)
    assert 0.014 < weights.std() < 0.029
    assert abs(weights.mean()) < 0.003


def test_a_checkpoint_is_refused_if_the_disk_has_no_room_and_nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=40 * 10**9))
    setting = Setting(None, tmp_path, None, 1, 512, 32, 1, alone=True, lora=False)
    with pytest.raises(OSError, match=r"needs 41 GB, and \S+ has 40"), setting.checkpoint("neox-20b", 44):
        pass
    assert not any(tmp_path.iterdir())
