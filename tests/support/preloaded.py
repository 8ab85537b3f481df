"""What the fork server imports once, so that the tests' processes start in milliseconds and not many seconds."""

import os
from contextlib import suppress
from importlib import import_module
from unittest import mock

from tests.support import models, patches, remembering

for _name in ("peft", "torch._dynamo", "torch.distributed.fsdp", "shardwise.cli.main", "shardwise.api.train"):
    import_module(_name)
for _kind, _ in models.FAMILIES.values():
    import_module(f"transformers.models.{_kind}.modeling_{_kind}")
with suppress(ImportError), mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"):
    import_module("deepspeed")
remembering.install()
patches.install()
