"""torchrun keeps one store for all the attempts at a job."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta

import pytest
from torch.distributed import HashStore

from shardwise.machine.processes.worker import agreed_prefix
from shardwise.options.launch import RankInfo

FAILS_ONCE = """
import os, pathlib, sys, time
from shardwise.machine.processes import launcher
from shardwise.machine.processes.worker import Entrypoint

def work(group, folder):
    first_attempt = not (folder / "failed").exists()
    group.barrier()
    if first_attempt and group.rank == 1:
        (folder / "failed").touch()
        os._exit(1)
    if first_attempt and sys.argv[2] == "c10d":  # its agent restarts it without counting that as a failure
        time.sleep(600)
    (folder / f"done-{group.rank}").write_text(str(group.all_gather(group.rank)))

launcher.run(Entrypoint("__main__:work", (pathlib.Path(sys.argv[1]),)), 1)
"""


def test_each_attempt_agrees_on_a_new_prefix_whichever_rank_comes_first():
    store, prefixes = HashStore(), []
    store.set_timeout(timedelta(seconds=20))
    for order in ([0, 1, 2], [2, 1, 0], [1, 0, 2], [0, 2, 1]):
        with ThreadPoolExecutor(3) as pool:
            joining = []
            for rank in order:
                joining.append(pool.submit(agreed_prefix, store, RankInfo(rank, 3, 0, str(rank))))
                time.sleep(0.02)
        (prefix,) = {each.result() for each in joining}
        prefixes.append(prefix)
    assert len(set(prefixes)) == 4


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["c10d", "static"])
def test_two_nodes_of_torchrun_go_on_after_a_restart(tmp_path, backend):
    (tmp_path / "job.py").write_text(FAILS_ONCE)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=2", "--rdzv-id=job"]
    command += [f"--rdzv-backend={backend}", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    with ExitStack() as stack:
        nodes = []
        for node in range(2):
            own = [f"--node-rank={node}", f"--rdzv-conf=is_host={1 - node}", tmp_path / "job.py", tmp_path, backend]
            nodes.append(subprocess.Popen([*command, *own], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}))
            stack.callback(nodes[-1].wait)
            stack.callback(nodes[-1].terminate)
        assert [node.wait(180) for node in nodes] == [0, 0]
    assert [(tmp_path / f"done-{rank}").read_text() for rank in range(2)] == ["[0, 1]"] * 2
