"""What the machine can do at most, and the least that a workload asks of it."""

import re
import time

_CROSS_KEYS_AND_VALUES = re.compile(r"EncDecAttention\.[kv]\.")


def meter(device, dtype):
    """A contender whose output is bytes a second from memory, and operations a second."""
    import torch

    from shardwise.kernels.linear import linear
    from shardwise.machine.allocator import host_zeros, tune_allocator

    tune_allocator(release_freed=False)
    large = host_zeros((1 << 17, 1024), torch.float32) if device == "cpu" else torch.empty(1 << 21, 1024, device=device)
    large.fill_(1)
    square = torch.randn([2048 if device == "cpu" else 16384] * 2, device=device, dtype=getattr(torch, dtype))

    def fastest(*ways):
        seconds = []
        for way in ways * 3:
            started = time.perf_counter()
            way().flatten()[0].item()
            seconds.append(time.perf_counter() - started)
        return min(seconds)

    return lambda: (
        large.nbytes / fastest(large.sum, lambda: linear(large[:1], large)),
        2 * len(square) ** 3 / fastest(lambda: square @ square, lambda: linear(square, square)),
    )


def _sizes(name):
    """The numbers in the matrices that read a prompt, that make a token, and of the head."""
    from shardwise.formats.folder import ModelFolder
    from shardwise.model.spec import from_folder
    from shardwise.model.structure import find_structure

    spec = from_folder(ModelFolder(name), weights=False)
    structure = find_structure(spec.skeleton(), spec.sources)
    reading = making = 0
    for unit in structure.blocks:
        for weight in unit.weights:
            once = structure.in_encoder(unit) or bool(_CROSS_KEYS_AND_VALUES.search(weight.names[0]))
            reading += weight.count * (once or not structure.is_encoder_decoder)
            making += weight.count * (not once)
    file_width = structure.blocks[0].weights[-1].stored_dtype.itemsize
    return reading, making, structure.vocabulary * structure.width, file_width


def decoding_work(job):
    reading, making, head, width = _sizes(job.model)
    width = width if job.device == "cpu" else {"float32": 4, "bfloat16": 2}[job.dtype]
    each_prompt = job.length * reading + (job.new_tokens - 1) * job.beams * (making + head)
    return job.new_tokens * (making + head) * width, 2 * job.prompts * each_prompt


def training_work(job):
    blocks, _, head, _ = _sizes(job.model)
    rows = job.rows()
    targets = sum(label != -100 for row in rows for label in row["labels"][1:])
    return 0, 6 * (blocks * sum(len(row["input_ids"]) for row in rows) + head * targets)


def shares(work, rates, seconds):
    (size, operations), (bandwidth, throughput) = work, rates
    memory = f"{size / bandwidth / seconds:.0%} of {bandwidth / 1e9:.1f} GB/s, " if size else ""
    arithmetic = f"{operations / throughput / seconds:.0%} of {throughput / 1e9:.0f} GFLOP/s"
    return f"Share of this machine's limit: {memory}{arithmetic}."
