"""What the fork server imports once, so that the tests' processes start in milliseconds and not many seconds."""

import os
import pkgutil
from contextlib import suppress
from importlib import import_module
from unittest import mock

import shardwise
from tests.support import models, patches, remembering, steps_only

_FOUND = [each.name for each in pkgutil.walk_packages(shardwise.__path__, "shardwise.")]
_OURS = [name for name in _FOUND if "._" not in name and "harness" not in name]  # "._" is __main__ and the C kernels
_LIBRARIES = ["peft", "peft.tuners.lora.bnb", "torch._dynamo", "torch.distributed.fsdp", "deepspeed"]
_MODELS = [f"transformers.models.{kind}.modeling_{kind}" for kind, _ in models.FAMILIES.values()]

with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"):
    for _name in (*_LIBRARIES, *_MODELS, *_OURS):
        with suppress(ImportError):  # an extra that is not installed
            import_module(_name)
patches.install()
steps_only.install()
remembering.install()
