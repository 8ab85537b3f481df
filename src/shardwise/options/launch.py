"""What a launcher (ours, torchrun or Slurm's srun) tells a process about its place."""

import os
import subprocess
from dataclasses import dataclass

from shardwise.errors import ShardwiseError


@dataclass(frozen=True)
class Seat:
    rank: int
    size: int
    local_rank: int
    node: str


def given_seat() -> Seat | None:
    """None for a process that runs alone."""
    get = os.environ.get
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank, size, local, node = get("RANK"), get("WORLD_SIZE"), get("LOCAL_RANK"), get("GROUP_RANK")
    else:  # a batch script's own shell has SLURM_PROCID too, but is not a step
        rank, size = get("SLURM_PROCID"), get("SLURM_STEP_NUM_TASKS")
        local, node = get("SLURM_LOCALID"), get("SLURM_NODEID")
    if rank is None or size is None or int(size) == 1:
        return None
    return Seat(int(rank), int(size), int(local or 0), node or os.uname().nodename)


def total_processes(requested: int) -> int:
    seat = given_seat()
    return seat.size if seat else requested


def name_the_meeting_point() -> None:
    """torchrun sets these itself. Under srun, they follow from the job."""
    if "SLURM_JOB_ID" in os.environ:
        os.environ.setdefault("MASTER_PORT", str(20000 + int(os.environ["SLURM_JOB_ID"]) % 10000))
    try:
        if "MASTER_ADDR" not in os.environ:
            listing = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
            os.environ["MASTER_ADDR"] = subprocess.check_output(listing, text=True).split()[0]
        os.environ["MASTER_PORT"]
    except (KeyError, OSError, subprocess.CalledProcessError) as error:
        raise ShardwiseError(
            "The processes do not know where to meet. Set MASTER_ADDR and MASTER_PORT to the first node's."
        ) from error
