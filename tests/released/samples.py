"""Makes a stored sample whole again.

The samples in `version_2` were written by commit f0d461a, and only their paths were made relative. No weights are
committed: each file of tensors is stored as its header, and is filled here with numbers that are the same on every
machine. `expected.json` has what that commit gave when it went on from those numbers.
"""

import json
import math
import shutil
import struct
import zlib
from pathlib import Path

import torch

from tests.support import models

SAMPLES = Path(__file__).with_name("version_2")
HEADER = ".header.json"
_DTYPES = {"F32": torch.float32, "F64": torch.float64}


def pattern(shape, start=0):
    return ((start + torch.arange(math.prod(shape))) ** 2 % 61 - 30).view(shape) / 64


def base_model():
    model = models.build("gpt2", num_hidden_layers=2)
    for parameter in model.parameters():
        parameter.data = pattern(parameter.shape)
    return model


def _numbers(key, shape):
    if key == "loss_scale":
        return torch.tensor([1.0, 2.0])
    if key.endswith("/step"):
        return torch.full(shape, 2.0)
    numbers = pattern(shape, len(key))
    return numbers.square() + 0.01 if key.endswith("/exp_avg_sq") else numbers


def _fill(header_file):
    text, data = header_file.read_bytes(), bytearray()
    tensors = {key: each for key, each in json.loads(text).items() if key != "__metadata__"}
    for key, each in sorted(tensors.items(), key=lambda item: item[1]["data_offsets"]):
        data += _numbers(key, each["shape"]).to(_DTYPES[each["dtype"]]).numpy().tobytes()
    text += b" " * (-len(text) % 8)
    header_file.with_name(header_file.name.removesuffix(HEADER)).write_bytes(struct.pack("<Q", len(text)) + text + data)
    header_file.unlink()


def restore(sample, target):
    """Copies a sample, with the model that it names as `base`."""
    shutil.copytree(sample, target)
    models.save(base_model(), target / "base")
    for header_file in list(target.rglob(f"*{HEADER}")):
        _fill(header_file)
    for path in target.rglob("checkpoint.json"):
        models.byte_tokenizer().save_pretrained(path.parent)
        manifest = json.loads(path.read_text())
        manifest["files"] = {name: zlib.crc32((path.parent / name).read_bytes()) for name in manifest["files"]}
        path.write_text(json.dumps(manifest))
    return target
