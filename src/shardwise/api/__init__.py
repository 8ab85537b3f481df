"""Puts a plan, a layout and a task together."""

import logging

from shardwise.machine.importing import require_unix
from shardwise.terminal import PrintableNotes

require_unix()  # before any module here imports what Windows lacks
logging.getLogger("shardwise").handlers.insert(0, PrintableNotes())
