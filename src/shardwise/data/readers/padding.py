"""Removes the nulls with which Arrow pads objects.

In Parquet and `datasets`, every object in a column has the keys of all the others. So each tool call would get every
other tool's arguments, as nulls.
"""

from collections.abc import Mapping
from typing import Any


def unpadded(value: Any, feature: Any = None) -> Any:
    """`feature` is the value's type in `datasets`, if known. A value that is stored as JSON keeps its own nulls."""
    if type(feature).__name__ == "Json":
        return value
    value = value.tolist() if getattr(value, "dtype", None) == "O" else value  # how pandas holds Arrow's lists
    if isinstance(value, dict):
        features = feature if isinstance(feature, Mapping) else {}
        return {key: unpadded(item, features.get(key)) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [unpadded(item, getattr(feature, "feature", None)) for item in value]
    return value


def unpadded_row(row: Any, features: Any = None) -> Any:
    """A row keeps its own empty columns, which error messages list."""
    return dict.fromkeys(row) | unpadded(row, features) if isinstance(row, dict) else row
