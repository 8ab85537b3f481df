"""Compiles every Triton kernel for three GPUs, with no GPU, and fails if one spills registers.

The kernels are launched through our own functions, so they get the arguments and the specialisation of a real model.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch

from shardwise.kernels.gpu import products
from shardwise.kernels.int8_cache import quantised
from shardwise.kernels.step_attention import StepAttention
from shardwise.machine.capabilities import TABLE
from tests.kernels.gpu.cases import KINDS, random_matrix
from tests.kernels.test_step_attention import lookup_of
from tests.support.triton_kernels import FOLDER, PATHS

ARCHITECTURES = (80, 89, 90)
_MOST_SHARED_BYTES = 99 << 10  # on sm_89
_IN_EVERY_DTYPE = ("Q4_K", "plain")


def _of_format(kind, dtype):
    def by_experts(tokens, transposed=False):
        x = torch.zeros(tokens, 512 if transposed else 2048, dtype=dtype)
        bias, routing = torch.zeros(4, 512, dtype=dtype), products.routed(torch.zeros(tokens, 2), 4)
        return lambda: replace(stack, transposed=transposed).product(x, None if transposed else bias, *routing)

    matrix = random_matrix(kind, 256, 2048, (128, 128), dtype)
    dense, stack = products.described(matrix), products.stacked([[matrix] * 2] * 4, torch.arange(512))
    yield "dequantise", lambda: dense.dequantised(dtype)
    yield "one row", lambda: dense.product(torch.zeros(1, 2048, dtype=dtype))
    yield "few rows", lambda: dense.product(torch.zeros(5, 2048, dtype=dtype))
    yield "experts, one row", by_experts(1)
    yield "experts, many rows", by_experts(100)
    yield "experts, backward", by_experts(100, True)
    if kind in _IN_EVERY_DTYPE:
        yield "embedding", lambda: dense.dequantised(dtype, torch.zeros(1, dtype=torch.long))
        yield "many rows", lambda: dense.product(torch.zeros(64, 2048, dtype=dtype))
        yield "experts, few rows", by_experts(5)
        yield "experts, one row, backward", by_experts(1, True)


def _attention(dtype, heads, key_heads, size, value_size, width, extras, in_8_bits=False):
    bias, sinks = (torch.zeros(1, heads, 64), torch.zeros(heads)) if extras else (None, None)
    query, stored = torch.zeros(1, heads, size, dtype=dtype), torch.zeros(3, key_heads, width, dtype=dtype)
    stored = quantised(stored) if in_8_bits else stored
    return lambda: StepAttention(lookup_of([[2]], 3), bias)(query, stored, value_size, 0.1, 50.0 * extras, sinks)


def _launches():
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for kind in KINDS if dtype is torch.bfloat16 else _IN_EVERY_DTYPE:
            yield from ((f"{kind}, {dtype}, {name}", launch) for name, launch in _of_format(kind, dtype))
        for shape in ((32, 8, 128, 128, 256, False), (16, 8, 256, 256, 512, True), (128, 1, 576, 512, 576, False)):
            yield f"attention {shape}, {dtype}", _attention(dtype, *shape)
            yield f"attention {shape}, {dtype}, in 8 bits", _attention(dtype, *shape, True)
        x = torch.zeros(8, 1536, dtype=dtype)
        yield f"gate, {dtype}", lambda x=x: [products.gated(x, each, 1.0, 0.0, 7.0, 1.0) for each in (1, 2)]


def compiled(launch, architecture):
    """Returns the kernels that a function launches, compiled and not run."""
    import triton
    from triton.backends.compiler import GPUTarget

    kernels, target, run = [], GPUTarget("cuda", architecture, 32), triton.JITFunction.run
    # Triton keeps a compiler for each device, so each architecture poses as another.
    device = {"get_current_device": lambda: architecture, "get_current_stream": int}
    triton.runtime.driver.set_active(SimpleNamespace(**device, get_current_target=lambda: target))
    triton.JITFunction.run = lambda *args, **options: kernels.append(run(*args, **options | {"warmup": True}))
    try:
        launch()
    finally:
        triton.JITFunction.run = run
    return kernels


def dump(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([FOLDER / "triton/backends/nvidia/bin/cuobjdump", option, file.name], text=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regular expression for the kernels' names")
    options, faults, registers = parser.parse_args(), 0, []
    sys.path.insert(0, str(FOLDER))
    TABLE["cpu"] = replace(TABLE["cpu"], **dict.fromkeys(PATHS, True))
    for name, launch in (each for each in _launches() if re.search(options.only, each[0])):
        for architecture in ARCHITECTURES:
            for kernel in compiled(launch, architecture):
                usage = dump(kernel, "--dump-resource-usage")
                used, stack, local = (int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK", "LOCAL"))
                registers.append(used)
                faults += (is_bad := stack + local > 0 or kernel.metadata.shared > _MOST_SHARED_BYTES)
                sizes = f"{used} registers, {stack + local} bytes spilled, {kernel.metadata.shared} shared"
                print(f"{'FAILED' if is_bad else 'ok'} sm_{architecture} {kernel.name} ({name}): {sizes}", flush=True)
    print(f"{FOLDER.name}: {len(registers)} kernels, {faults} failed, at most {max(registers)} registers")
    return faults > 0


if __name__ == "__main__":
    sys.exit(main())
