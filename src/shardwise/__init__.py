"""Fine-tune, evaluate and generate with language models that do not fit on one device.

The names here are the whole public interface. Those that need torch are imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwise.errors import ShardwiseError

if TYPE_CHECKING:
    from shardwise.api.forecasting import plan
    from shardwise.api.language_model import load
    from shardwise.api.training import train

__version__ = "0.1.0"
__all__ = ["ShardwiseError", "load", "plan", "train"]

_HOMES = {
    "load": "shardwise.api.language_model",
    "plan": "shardwise.api.forecasting",
    "train": "shardwise.api.training",
}


def __getattr__(name: str) -> Any:
    if name == "harness":
        return import_module("shardwise.harness")
    if name not in _HOMES:
        raise AttributeError(f"module 'shardwise' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
