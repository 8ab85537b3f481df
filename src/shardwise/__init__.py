"""Fine-tune, evaluate and generate with language models that do not fit on one device.

The names here are the whole public interface. Those that need torch are imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwise.errors import ShardwiseError

if TYPE_CHECKING:
    from shardwise.api.load import load
    from shardwise.api.plan import plan
    from shardwise.api.train import train

__version__ = "0.2.0"
__all__ = ["ShardwiseError", "load", "plan", "train"]


def __getattr__(name: str) -> Any:
    if name == "harness":
        return import_module("shardwise.harness")
    if name not in __all__:
        raise AttributeError(f"module 'shardwise' has no attribute '{name}'")
    return getattr(import_module(f"shardwise.api.{name}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
