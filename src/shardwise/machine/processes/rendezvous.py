"""Where the ranks that another launcher started meet."""

import os
import subprocess
import time
from datetime import timedelta
from uuid import uuid4

from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from shardwise.errors import ShardwiseError
from shardwise.machine.process import set_environment
from shardwise.options.launch import RankInfo

_TIMEOUT = timedelta(minutes=30)


def set_master_address() -> None:
    """torchrun sets these variables itself. Under srun, they follow from the job."""
    try:
        if "MASTER_PORT" not in os.environ:
            set_environment({"MASTER_PORT": str(20000 + int(os.environ["SLURM_JOB_ID"]) % 10000)})
        if "MASTER_ADDR" not in os.environ:
            listing = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
            set_environment({"MASTER_ADDR": subprocess.check_output(listing, text=True).split()[0]})
    except (KeyError, OSError, subprocess.CalledProcessError) as error:
        raise ShardwiseError(
            "The processes do not know where to meet. Set MASTER_ADDR and MASTER_PORT to the first node's."
        ) from error


def fresh_store(info: RankInfo) -> Store:
    """Connects to the launcher's store, and returns a part of it that no earlier attempt at this job has used."""
    store, _, _ = next(rendezvous("env://", info.rank, info.size, timeout=_TIMEOUT))
    return PrefixStore(f"shardwise/{agreed_prefix(PrefixStore('shardwise', store), info)}", store)


def agreed_prefix(store: Store, info: RankInfo) -> str:
    """Returns the first rank's random token, on every rank.

    torchrun's store outlives a restart, and each node counts restarts differently. So any key may be stale, and a rank
    believes only an answer that is addressed to its own token. The first rank answers until all have confirmed.
    """
    token, deadline = uuid4().hex, time.monotonic() + _TIMEOUT.total_seconds()
    if info.rank:
        store.set(f"asks/{info.rank}", token)
        prefix = store.get(f"answer/{token}").decode()
        store.set(f"{prefix}/confirmed/{token}", "")
        return prefix
    while time.monotonic() < deadline:
        others = [each.decode() for each in store.multi_get([f"asks/{rank}" for rank in range(1, info.size)])]
        store.multi_set([f"answer/{other}" for other in others], [token] * len(others))  # type: ignore[attr-defined]
        if store.check([f"{token}/confirmed/{other}" for other in others]):
            return token
        time.sleep(0.05)
    raise ShardwiseError("Some processes did not join the job within 30 minutes. Check that every node is running.")
