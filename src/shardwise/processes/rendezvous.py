"""Where the ranks that another launcher started meet."""

import os
import subprocess

from shardwise.errors import ShardwiseError
from shardwise.machine.process import set_environment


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
