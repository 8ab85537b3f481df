"""Scores the answers of `eval --metric` as they come, and reports the means with their standard errors."""

import json
import zlib
from array import array
from collections.abc import Iterable, Sequence
from math import isnan, nan, sqrt
from operator import sub
from statistics import fmean, stdev
from typing import Any

from shardwise.data.dataset import Dataset, rows_in
from shardwise.data.forms.messages import are_messages, reference_of
from shardwise.data.remarks import Remarks
from shardwise.tasks.generation.completions import assistant_message
from shardwise.tasks.training.objectives.rewards import Rewards


class Scores:
    """Holds one model's score on each row, or NaN where a metric does not apply, and the first three wrong rows."""

    def __init__(self, metrics: Rewards, sources: Sequence[Dataset]) -> None:
        self._metrics, self._rows = metrics, enumerate(rows_in(sources), 1)
        checksum = sum(zlib.crc32(repr(row).encode()) for row in rows_in(sources))
        self.identity = {"metric": metrics.names, "checksum of the rows": checksum}  # a resumed job must match it
        self.values, self.wrong = {name: array("d") for name in metrics.names}, list[str]()

    def add(self, line: dict[str, Any]) -> dict[str, Any]:
        """Takes the next row's result, and returns it with its scores. Those of several completions are averaged."""
        (number, row), completions, names = next(self._rows), line.get("completions", []), self._metrics.names
        if "scores" not in line:
            found = self._metrics([(row, _for_rewards(each), each["token_ids"]) for each in completions])
            line["scores"] = {name: _estimate(x[at] for x in found)["mean"] for at, name in enumerate(names)}
        for name, score in line["scores"].items():
            self.values[name].append(nan if score is None else score)
        if len(self.wrong) < 3 and any(values[-1] < 1 for values in self.values.values()):
            cut = " (cut short by --max-new-tokens)" if completions[0]["finish_reason"] == "length" else ""
            texts = map(_last_said, (row["prompts"], row["reference"], _for_rewards(completions[0])))
            self.wrong.append("Row {}: {:.200}\n  wanted {:.200}\n  got    {:.200}{}".format(number, *texts, cut))
        return line


def _for_rewards(completion: dict[str, Any]) -> Any:
    """Returns the text, or for a chat a list of one message."""
    text, calls = completion["text"], completion.get("tool_calls")
    return text if calls is None else [assistant_message(text, completion["reasoning"], calls)]


def _last_said(value: Any) -> str:
    """Shows a chat by its last message, and a plain message by its text."""
    return json.dumps(reference_of(value[-1:], Remarks()) if are_messages(value) else value, ensure_ascii=False)


def _estimate(scores: Iterable[float | None]) -> dict[str, float | None]:
    known = array("d", (score for score in scores if score is not None and not isnan(score)))
    return {"mean": fmean(known) if known else None, "stderr": stdev(known) / sqrt(len(known)) if known[1:] else None}


def report(models: Sequence[Scores], as_json: bool) -> None:
    """Two models' difference is taken row by row, so that the rows' own difficulty adds nothing to its error."""
    own, parts = models[0], dict[str, Any](metrics=models[0].values)
    for other in models[1:]:
        differences = {name: map(sub, values, other.values[name]) for name, values in own.values.items()}
        parts |= {"compare": other.values, "difference": differences}
    found = {part: {name: _estimate(values) for name, values in each.items()} for part, each in parts.items()}
    lines = [*own.wrong]
    for name, values in own.values.items():
        figures = ([f"{x:.4f}" for x in each[name].values() if x is not None] for each in found.values())
        shown = [" +- ".join(each) or "none" for each in figures]
        compared = f", against {shown[1]}: a difference of {shown[2]}" if models[1:] else ""
        lines.append(f"{name} {shown[0]} on {sum(not isnan(x) for x in values):,} rows{compared}")
    print(json.dumps(found) if as_json else "\n".join(lines))
