"""What the fork server imports once, so that the tests' processes start in milliseconds and not many seconds."""

import os
import pkgutil
from contextlib import suppress
from importlib import import_module
from unittest import mock

import shardwise
from tests.support import models, patches, remembering, steps_only

_OURS = [each.name for each in pkgutil.walk_packages(shardwise.__path__, "shardwise.")]
_LIBRARIES = ["peft", "peft.tuners.lora.bnb", "torch._dynamo", "torch.distributed.fsdp", "deepspeed"]
_MODELS = [f"transformers.models.{kind}.modeling_{kind}" for kind, _ in models.FAMILIES.values()]

with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"):
    for _name in (*_LIBRARIES, *_MODELS, *(name for name in _OURS if not name.endswith(("__main__", "harness")))):
        with suppress(ImportError):  # an extra that is not installed, or a kernel's library
            import_module(_name)
patches.install()
steps_only.install()
remembering.install()
