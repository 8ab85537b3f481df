"""Parses a DeepSpeed config file into settings with dotted keys, and checks their values."""

import json
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from shardwise.errors import ShardwiseError, first_line
from shardwise.sizes import MIB

KEYS = tomllib.loads(Path(__file__).with_name("deepspeed_keys.toml").read_text())


@dataclass(frozen=True)
class DeepSpeedFile:
    path: str
    settings: dict[str, Any]
    """The keys are such as `optimizer.params.lr`. Values that are null or "auto" are left out."""

    def get(self, key: str, kind: Any) -> Any:
        """Returns the value as this type, or None if the file leaves it open."""
        for found, value in self.settings.items():
            if key.startswith(f"{found}."):
                raise self.refusal(found, value, "It must be a section in braces. Correct it.")
            if found.startswith(f"{key}."):
                raise ShardwiseError(f"{self.path} makes {key} a section, and it must be one value. Correct it.")
        if key not in self.settings:
            return None
        try:
            return TypeAdapter(kind).validate_python(self.settings[key])
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise self.refusal(key, self.settings[key], f'{reason}. Correct it, or make it "auto".') from None

    def refusal(self, key: str, value: Any, reason: str) -> ShardwiseError:
        return ShardwiseError(f"{self.path} sets {key} to {json.dumps(value)[:60]}. {reason}")


def read_file(path: str) -> DeepSpeedFile:
    try:
        with Path(path).open("rb") as file:
            text = file.read(MIB + 1)
        if len(text) > MIB:
            raise ValueError("it is larger than 1 MiB")
        config = json.loads(text, object_pairs_hook=_without_repeats)
        if not isinstance(config, dict):
            raise ValueError("it must be one JSON object, in braces")
        return DeepSpeedFile(path, dict(_flattened(config)))
    except (OSError, ValueError, RecursionError) as error:
        raise ShardwiseError(f"The DeepSpeed config {path} cannot be read: {first_line(error)}. Correct it.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for key, value in pairs:
        if section.setdefault(key, value) is not value and section[key] != value:
            raise ValueError(f"it gives {key} two values")
    return section


def _flattened(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif not is_open(value):
            yield prefix + key, value


def is_open(value: object) -> bool:
    """Says whether a value leaves the choice to us."""
    return value is None or (isinstance(value, str) and value.strip().lower() == "auto")
