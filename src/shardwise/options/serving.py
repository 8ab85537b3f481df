"""The options of `serve`."""

import os
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Annotated

from annotated_types import Le, MinLen

from shardwise.errors import ShardwiseError
from shardwise.options.base import Count, Natural


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    """The address to listen on. Any but a loopback address needs a key."""
    port: Annotated[Natural, Le(65535)] = 8000
    """0 takes any free port."""
    api_key: str | None = None
    """Clients must send this key. Default: SHARDWISE_API_KEY, which other users of the machine cannot see."""
    served_model_name: Annotated[str, MinLen(1)] | None = None
    """The name that clients ask for. Default: MODEL as given, or its last part if it is a path."""
    max_length: Count | None = None
    """The most tokens of a request, with its reply. Default: the model's context, or as much of it as fits."""

    def __post_init__(self) -> None:
        if self.api_key is not None and not self.api_key.strip():
            raise ShardwiseError("--api-key is empty. Give a key, or leave it out.")
        if self.key is None and not is_loopback(self.host):
            raise ShardwiseError(
                f"Other machines can reach --host {self.host}, so it needs a key.\n"
                "Set SHARDWISE_API_KEY, or give --api-key."
            )

    @property
    def key(self) -> str | None:
        return (self.api_key or os.environ.get("SHARDWISE_API_KEY", "")).strip() or None
