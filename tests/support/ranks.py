"""Real processes over gloo that stay up between jobs, since starting one takes far longer than a tiny job."""

import os
import traceback
from contextlib import contextmanager
from datetime import timedelta

from tests.support import patches
from tests.support.processes import PRELOADED


def _serve(rank, size, folder, pipe):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), GROUP_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    import torch

    torch.set_num_threads(1)
    store = torch.distributed.FileStore(str(folder / "store"))
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(minutes=3))
    while True:
        function, options = pipe.recv()
        try:
            pipe.send(patches.observed(function, **options))
        except (Exception, KeyboardInterrupt) as error:
            error.add_note(traceback.format_exc())
            pipe.send(error)


@contextmanager
def standing_ranks(size, folder):
    """Gives a function that calls another on every rank, and returns the first rank's result."""
    pipes = [PRELOADED.Pipe() for _ in range(size)]
    processes = [PRELOADED.Process(target=_serve, args=(rank, size, folder, pipes[rank][1])) for rank in range(size)]

    def call(function, **options):
        for pipe, _ in pipes:
            pipe.send((function, options))
        results = []
        for pipe, _ in pipes:
            assert pipe.poll(120 if not results else 10), f"a rank hangs, after {results}"
            results.append(pipe.recv())
        for result in results:
            if isinstance(result, BaseException):
                raise result
        results = [patches.adopt(*result) for result in results]
        return results[0]

    for process in processes:
        process.start()
    try:
        yield call
    finally:
        for process in processes:
            process.kill()
            process.join()
