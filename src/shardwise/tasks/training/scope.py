"""What a run trains, where its options do not say. A checkpoint records it, so that a resumed run trains the same.

The file is part of the checkpoint, and has the format version of its manifest.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from shardwise.formats.folder import ModelFolder
from shardwise.model.spec import read_json

_FILE = "scope.json"


@dataclass(frozen=True)
class Scope:
    frozen: frozenset[str] = frozenset()
    """The weights that the caller of a built model has frozen."""
    rows: frozenset[int] = frozenset()
    """The tokens, other than new ones, whose rows of the embedding and head LoRA trains."""

    @classmethod
    def read(cls, checkpoint: Path) -> "Scope":
        stored = read_json(ModelFolder(str(checkpoint)), _FILE) or {}
        return cls(frozenset(stored.get("frozen", ())), frozenset(stored.get("rows", ())))

    def write(self, checkpoint: Path) -> None:
        if self.frozen or self.rows:
            (checkpoint / _FILE).write_text(json.dumps({"frozen": sorted(self.frozen), "rows": sorted(self.rows)}))
