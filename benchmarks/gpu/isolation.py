"""Runs a job in a process of its own, with a limit on its time."""

import multiprocessing
import os
import time
import traceback


def _in_a_process(job, log, pipe):
    with log.open("w") as stream:
        os.dup2(stream.fileno(), 1), os.dup2(stream.fileno(), 2)
    try:
        job(pipe.send)
    except Exception as error:
        traceback.print_exc()
        pipe.send({"Note": f"FAILED: {type(error).__name__}: {str(error).splitlines()[0][:120] if str(error) else ''}"})


def isolated(job, log, seconds):
    """The cells that the job reports. Its process is forked from one that has imported everything."""
    if seconds <= 0:
        return {"Note": "SKIPPED: no time is left"}
    context, cells = multiprocessing.get_context("forkserver"), {}
    context.set_forkserver_preload(["benchmarks.gpu.rows"])
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_in_a_process, args=(job, log, theirs))
    process.start()
    theirs.close()
    deadline = time.monotonic() + seconds
    try:
        while ours.poll(max(deadline - time.monotonic(), 0)):
            cells |= ours.recv()
        cells["Note"] = f"FAILED: stopped after {seconds:.0f} s"
    except EOFError:
        cells = cells or {"Note": "FAILED: its process died"}
    process.kill()
    process.join()
    return cells
