"""Runs every check on one architecture, and says how each went."""

import dataclasses
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path

from shardwise import ShardwiseError
from tests.sweep.checks import GREEDY, LAYOUTS, PAIRS, PROMPTS, Subject

TASKS = ("generation", "likelihood", "LoRA", "export")


@dataclasses.dataclass
class Outcome:
    not_compared: str | None = None
    """Why transformers itself cannot build it small, or cannot generate with it from text."""
    refused: dict[str, str] = dataclasses.field(default_factory=dict)
    """By task, the first line of our error."""
    failed: dict[str, str] = dataclasses.field(default_factory=dict)
    """By task, a traceback, which a wrong number also gives."""
    paths: dict[str, object] = dataclasses.field(default_factory=dict)
    has_towers: bool = False
    seconds: float = 0

    @property
    def passes(self):
        return not (self.not_compared or self.refused or self.failed)

    @contextmanager
    def noting(self, task, scratch):
        try:
            yield
        except ShardwiseError as error:
            self.refused.setdefault(
                task, str(error).splitlines()[0].replace(str(scratch / "base"), "It").replace(f"{scratch}/", "")
            )
        except Exception:
            self.failed.setdefault(task, traceback.format_exc())


def _summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def examine(kind):
    outcome = Outcome()
    with tempfile.TemporaryDirectory(prefix="shardwise-sweep-") as folder:
        try:
            subject = Subject(kind, scratch := Path(folder))
        except Exception as error:
            return Outcome(f"It could not be built small. {_summary(error)}")
        try:
            assert subject.greedy
        except Exception as error:
            outcome.not_compared = f"transformers does not generate from text alone. {_summary(error)}"
            with outcome.noting("loading", scratch):  # there is nothing to compare with, but no traceback is allowed
                lm = subject.load("resident")
                lm.generate(PROMPTS, **GREEDY), lm.score(PAIRS)
            return outcome
        for layout in LAYOUTS:
            if not (outcome.failed or "loading" in outcome.refused):
                _examine_layout(subject, layout, outcome, scratch)
    return outcome


def _examine_layout(subject, layout, outcome, scratch):
    lm = run = None
    with outcome.noting("loading", scratch):
        lm = subject.load(layout)
        outcome.paths, outcome.has_towers = dataclasses.asdict(lm._session.root.fast), subject.has_towers
    if lm is None:
        return
    with outcome.noting("generation", scratch):
        subject.check_generation(lm)
    with outcome.noting("likelihood", scratch):
        subject.check_likelihood(lm)
    with outcome.noting("LoRA", scratch):
        subject.check_lora(run := subject.train(layout))
    if run and (run.output_dir / "model").exists():
        with outcome.noting("export", scratch):
            subject.check_export(run)
