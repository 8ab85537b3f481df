"""Puts a plan, a layout and a task together."""

import logging

from shardwise.machine.importing import require_unix
from shardwise.terminal import PrintableNotes

require_unix()  # before any module here imports what Windows lacks
logging.getLogger("shardwise").handlers.insert(0, PrintableNotes())
# When we or PEFT import bitsandbytes, on some CPUs it asks users to trust a kernel from the hub, which we never call.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
