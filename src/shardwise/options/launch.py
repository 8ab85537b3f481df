"""What a launcher (ours, torchrun or Slurm's srun) tells a process about its place."""

import os
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class RankInfo:
    rank: int
    size: int
    local_rank: int
    node: str


def launched_rank() -> RankInfo | None:
    """Returns this process's place, or None for a process that runs alone."""
    get = os.environ.get
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank, size, local, node = get("RANK"), get("WORLD_SIZE"), get("LOCAL_RANK"), get("GROUP_RANK")
    elif _in_interactive_shell():
        return None
    else:  # a batch script's own shell has SLURM_PROCID too, but is not a step
        rank, size = get("SLURM_PROCID"), get("SLURM_STEP_NUM_TASKS")
        local, node = get("SLURM_LOCALID"), get("SLURM_NODEID")
    if rank is None or size is None or int(size) == 1:
        return None
    return RankInfo(int(rank), int(size), int(local or 0), node or os.uname().nodename)


def _in_interactive_shell() -> bool:
    """`srun -n 4 --pty bash` gives its shell the variables of rank 0 of 4, and no other rank will ever come."""
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    try:  # a step that was started from such a shell inherits the port, but its tasks have no terminal
        task = psutil.Process(int(os.environ["SLURM_TASK_PID"]))
        return task.pid != os.getpid() and task.terminal() is not None
    except (KeyError, psutil.Error):
        return True
