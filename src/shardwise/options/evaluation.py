"""The options of evaluation."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge

from shardwise.options.base import Count


@dataclass(frozen=True, kw_only=True)
class WindowOptions:
    max_length: Annotated[int, Ge(2)] | None = None
    """Tokens in a window. Default: the model's context, up to 2048; 512 for encoder-decoder models."""
    stride: Count | None = None
    """Tokens from one window's start to the next. Default: the window's length."""
