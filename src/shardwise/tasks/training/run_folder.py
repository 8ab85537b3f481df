"""A run's output folder: who may write to it, and where a resumed run starts."""

import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from shardwise import migrations
from shardwise.errors import ShardwiseError, some_of
from shardwise.formats.checkpoint import RUN_FILE, Checkpoint, checkpoint_path, checkpoints_in, open_checkpoint
from shardwise.machine import atomic
from shardwise.options.recipes import RECIPE_FILE
from shardwise.options.training import RunOptions
from shardwise.tasks.training.metrics import LINE_FILES, METRICS_FILE, read_metrics
from shardwise.tasks.training.resuming import Identity, ResumeCheck

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
_FOLDERS = ("model", "adapter", "checkpoints", "rejected-model", "rejected-adapter", "tensorboard", "wandb")
_OURS = (*_FOLDERS, "report.html", *LINE_FILES, RUN_FILE)


class RunFolder:
    def __init__(self, options: RunOptions) -> None:
        assert options.output_dir is not None
        self.path = Path(options.output_dir).expanduser()
        self.checkpoints = self.path / "checkpoints"
        self.own_entries = [self.path / name for name in _OURS]
        """A run writes these, and a new run removes them."""
        self._options = options
        given = options.resume_from_checkpoint
        self._given = Path(given).expanduser() if given else None
        own = self._given is not None and self._given.resolve().parent == self.checkpoints.resolve()
        self.continues = own or (options.resume and self._given is None)
        self._found = self._contents()
        self._record = self._read_record() if self.continues else {}
        self.id: str = self._record.get("id") or uuid.uuid4().hex[:12]
        self.exported_step: int | None = self._record.get("exported_step")
        """The step whose weights are in model/ and adapter/. run.json takes it when the run is marked as finished."""

    def _contents(self) -> list[object]:
        """Returns enough to tell whether another run has written here."""
        files = [(self.path / name).stat() for name in (RUN_FILE, METRICS_FILE) if (self.path / name).exists()]
        return [*((each.st_ino, each.st_size, each.st_mtime_ns) for each in files), *checkpoints_in(self.checkpoints)]

    def _read_record(self) -> dict[str, Any]:
        try:
            record = dict(json.loads((self.path / RUN_FILE).read_bytes()))
        except (OSError, ValueError):
            return {}
        if (version := record.get("format_version")) not in range(1, FORMAT_VERSION + 1):
            raise ShardwiseError(
                f"{self.path} has format version {version}, which is newer than this shardwise. Upgrade it."
            )
        return record

    @property
    def scratch(self) -> Path | None:
        """A folder on the same disk for unnamed files. The system's own may be held in memory."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.is_dir())
        return nearest if os.access(nearest, os.W_OK) else None

    def check_free(self) -> None:
        if re.search("[\ud800-\udfff]", str(self.path)):
            raise ShardwiseError(
                f"The name {str(self.path)!a} is not UTF-8, so a tokenizer could not be saved there.\n"
                "Choose another --output-dir."
            )
        if self.path.exists() and not self.path.is_dir():
            raise ShardwiseError(f"{self.path} is a file. Give a folder as --output-dir.")
        if any((self.path / name).exists() for name in ("config.json", "adapter_config.json")):
            raise ShardwiseError(
                f"{self.path} holds a model, which this run would replace or hide. Choose another --output-dir."
            )
        taken = [path.name for path in self.own_entries if path.exists()]
        resumable = self.continues and (self._record or checkpoints_in(self.checkpoints))
        if taken and not (resumable or self._options.overwrite_output_dir):
            raise ShardwiseError(
                f"{self.path} holds another run ({some_of(taken)}).\n"
                "Continue it with --resume, replace it with --overwrite-output-dir, or choose another --output-dir."
            )

    def check_inputs(self, inputs: Iterable[object]) -> None:
        """Refuse to replace anything that the run reads."""
        ours = [path.resolve() for path in self.own_entries]
        inputs = [*inputs, *([] if self.continues else [self._given])]
        for path in (Path(each).expanduser() for each in inputs if isinstance(each, str | os.PathLike)):
            if path.exists() and any(path.resolve().is_relative_to(each) for each in ours):
                raise ShardwiseError(
                    f"This run reads {path}, which its own output would replace. Choose another --output-dir."
                )

    def printed_time(self) -> str | None:
        """Returns the time that the continued run gave its chat template. It is needed before the data is read."""
        identity = self._record.get("identity")
        if self._given is not None or (identity is None and self.continues):
            start = self.resume_point()
            identity = start and start.state["identity"]
        return migrations.rendering(identity or {}).get("time")

    def is_finished(self, resume_check: ResumeCheck) -> bool:
        if not self._record.get("finished") or self._given is not None:
            return False
        changes = resume_check.continuing(self._record["identity"], self.path / RUN_FILE).changes
        if changes and not checkpoints_in(self.checkpoints):
            raise ShardwiseError(
                f"The run in {self.path} is finished and kept no checkpoint, but {changes[0]}.\n"
                "Choose another --output-dir."
            )
        if not changes and not any((self.path / name).is_dir() for name in ("model", "adapter")):
            remedy = "It is made again from the last checkpoint." * bool(checkpoints_in(self.checkpoints))
            logger.warning("The run in %s is finished, but its result is gone. %s", self.path, remedy)
            return not remedy
        return not changes

    def resume_point(self) -> Checkpoint | None:
        """Returns the checkpoint asked for, or the latest that is whole."""
        if (given := self._given) and not given.is_dir():
            raise ShardwiseError(f"There is no checkpoint {given}. Give a folder such as RUN/checkpoints/step-000500.")
        candidates = [given] if given else list(checkpoints_in(self.checkpoints).values()) if self.continues else []
        for path in reversed(candidates):
            try:
                return open_checkpoint(path)
            except ValueError as error:
                if given:
                    raise ShardwiseError(f"{error}\nGive another folder from a run's checkpoints/.") from error
                if path == candidates[0]:
                    raise ShardwiseError(
                        f"{error} No earlier checkpoint is left.\n"
                        "Restore the file, or start again with --overwrite-output-dir."
                    ) from error
                logger.warning("%s Going back to the checkpoint before.", error)
        return None

    def best_checkpoint(self, start: Checkpoint) -> Path | None:
        """Finds the checkpoint that had the lowest loss when `start` was saved. It may be in another run's folder."""
        if (step := start.state["best_step"]) is None:
            return None
        places = [checkpoint_path(folder, step) for folder in (self.checkpoints, start.path.parent)]
        return next(filter(Path.exists, [*places, *[start.path] * (step == start.state["step"])]), None)

    @contextmanager
    def claimed(self, identity: Identity, start: Checkpoint | None) -> Iterator[None]:
        """Makes the folder this run's, as it was at the start. Leaving without an error marks it finished."""
        with atomic.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        refusal = f"Another run is writing to {self.path}. Stop it, or choose another --output-dir."
        with atomic.locked_folder(self.path, refusal):
            if self._contents() != self._found:
                raise ShardwiseError(
                    f"Another run wrote to {self.path} while this one was starting, and its files are untouched.\n"
                    "Choose another --output-dir, or look at that run and give this command again."
                )
            self.check_free()
            with atomic.writing(self.path):
                for name in (*_OURS, RECIPE_FILE):  # an earlier run may have been killed while writing or removing one
                    atomic.clear_leftovers(self.path, name)
                atomic.clear_leftovers(self.checkpoints, "*step-[0-9]*")
                self._rewind(identity, start)
            yield
            self._write_record(identity, finished=True)

    def _rewind(self, identity: Identity, start: Checkpoint | None) -> None:
        step = start.state["step"] if start else 0
        earlier = {name: read_metrics(start.path.parent.parent / name) if start else [] for name in LINE_FILES}
        if (recipe := self.path / RECIPE_FILE).exists() and not (self.path / RUN_FILE).exists():
            logger.warning("Your own %s is kept as recipe.original.yaml.", recipe)
            recipe.rename(recipe.with_suffix(".original.yaml"))
        for path in () if self.continues else self.own_entries:
            atomic.remove(path)
        self._write_record(identity, finished=False)
        for later, path in checkpoints_in(self.checkpoints).items():
            if later > step:
                aside = path.with_name(f"superseded-{path.name}")
                atomic.remove(aside)
                path.rename(aside)
        best = self.best_checkpoint(start) if start and self._options.load_best_model_at_end else None
        if start and best and not (own := checkpoint_path(self.checkpoints, start.state["best_step"])).exists():
            with atomic.new_folder(own) as partial:
                shutil.copytree(best, partial, dirs_exist_ok=True)
        atomic.write_text(recipe, yaml.safe_dump(dict(identity.settings), sort_keys=False, allow_unicode=True))
        for name, lines in earlier.items():
            if (path := self.path / name).exists() or lines or name == METRICS_FILE:
                atomic.write_text(path, "".join(json.dumps(line) + "\n" for line in lines if line["step"] <= step))

    def _write_record(self, identity: Identity, *, finished: bool) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "id": self.id,
            "finished": finished,
            "exported_step": self.exported_step if finished else None,
            "identity": asdict(identity),
        }
        atomic.write_text(self.path / RUN_FILE, json.dumps(record, indent=2))
