"""The one module that sets state on transformers' and torch's own objects: configs, modules, tensors, tokenizers.

Our own classes declare their state and are never patched.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn


def set_attributes(owner: object, values: Mapping[str, Any]) -> None:
    """Assigns attributes whose names are data. A module registers the parameters and modules among them."""
    for name, value in values.items():
        setattr(owner, name, value)


def replace_member(model: nn.Module, path: str, value: Any) -> None:
    """Puts `value` where the dotted `path` names a submodule or a parameter."""
    owner, _, name = path.rpartition(".")
    setattr(model.get_submodule(owner), name, value)


def attach(owner: object, /, **values: Any) -> None:
    """Keeps values on an object without running its `__setattr__`, so a module does not register them."""
    vars(owner).update(values)


def detach(owner: object, name: str) -> None:
    vars(owner).pop(name, None)


@contextmanager
def patched_for_this_thread(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replaces a function of a class or a library for a while. Other threads still get the original."""
    original, thread = getattr(owner, name), threading.get_ident()

    def either(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    setattr(owner, name, either)
    try:
        yield
    finally:
        setattr(owner, name, original)
