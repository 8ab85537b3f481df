"""What the fork server imports once, so that the tests' processes start in milliseconds and not many seconds."""

import gc
import os
from contextlib import suppress
from importlib import import_module
from unittest import mock

gc.set_threshold(50_000)  # as in conftest.py

from tests.support import models, remembering  # noqa: E402

for _name in ("peft", "torch._dynamo", "torch.distributed.fsdp", "shardwise.cli.main", "shardwise.api.train"):
    import_module(_name)
for _kind, _ in models.FAMILIES.values():
    import_module(f"transformers.models.{_kind}.modeling_{_kind}")
with suppress(ImportError), mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"):
    import_module("deepspeed").ops.__compatible_ops__  # noqa: B018 (its first use runs compilers)
    import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # ZeRO imports it, and it imports torch's compiler
remembering.install()
