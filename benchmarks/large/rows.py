"""The workloads. Each is a function of the `Setting`, which prints its lines of the table as it measures them."""

import re
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks import cold
from benchmarks.large import checkpoints
from benchmarks.large.accuracy import accuracy
from benchmarks.large.peer import MODELS, LlamaCpp
from benchmarks.large.running import Ballast, ColdExperts, ColdModel, Model, apart, command, train
from benchmarks.large.table import Measured, median, show_rates

_MIB, _GIB = 1 << 20, 1 << 30
_RUNTIME = _GIB  # This part of a budget is not scaled.
_PYTHIA = "EleutherAI/pythia-410m"
_LORA = "--lora-rank", 8, "--no-merge"


@dataclass(frozen=True)
class Setting:
    llama: LlamaCpp
    scratch: Path
    text: Path
    scale: float
    prompt: int
    new_tokens: int
    repeats: int
    alone: bool
    """Says whether llama.cpp's turns are left out."""
    lora: bool

    def blocks(self, count):
        return max(round(count * self.scale), 1)

    def budget(self, size):
        return _RUNTIME + int((size - _RUNTIME) * self.scale)

    def real(self, model, kind):
        """A trial takes a small model in place of the large one."""
        return self.llama.quantised("smol135" if self.scale < 1 and model == "smol1.7b" else model, kind)

    @contextmanager
    def checkpoint(self, shape, blocks, block_type=None):
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            if block_type:
                checkpoints.write_gguf(shape, path := Path(folder, "model.gguf"), blocks, block_type)
            else:
                checkpoints.write_dense(shape, path := Path(folder), blocks)
            yield path

    @contextmanager
    def in_8_gib(self):
        """A trial leaves the machine's memory alone, so the page cache serves it after its first pass."""
        if self.scale < 1:
            yield
            return
        with apart(Ballast, 8 * _GIB, fresh=True) as ballast:
            yield
            ballast("check")


def _by_vectors(with_vnni, without):
    return with_vnni if "avx512_vnni" in Path("/proc/cpuinfo").read_text() else without


def in_memory(setting, title, path, targets=("", ""), routed=False):
    """The programs take turns. Returns llama.cpp's reading and writing."""
    turns = []
    with apart(Model, path, None, routed) as ours:
        for length in (8, setting.prompt):  # llama-bench also warms up on a whole prompt, and then writes.
            ours("generate", length, 4)
        for _ in range(setting.repeats):
            turn = [ours("generate", setting.prompt, 1), ours("generate", 1, setting.new_tokens)]
            turns.append(turn + ([] if setting.alone else setting.llama.turn(path, setting.prompt, setting.new_tokens)))
    reading, writing, *peer = map(median, zip(*turns, strict=True))
    peer = peer or [None, None]
    show_rates(f"{title}: reading {setting.prompt}", reading, peer[0], targets[0])
    show_rates(f"{title}: writing {setting.new_tokens}", writing, peer[1], targets[1])
    return peer


def given_file(path, setting):
    import gguf

    in_memory(setting, path.name, path, routed=any("_exps" in each.name for each in gguf.GGUFReader(path).tensors))


def _random_blocks(shape, blocks, block_type, targets, setting):
    blocks = setting.blocks(blocks)
    with setting.checkpoint(shape, blocks, block_type) as path:
        title = f"{blocks} blocks of {shape} in {block_type}"
        in_memory(setting, title, path, targets, routed=bool(checkpoints.QWEN[shape].experts))


def _other_type(block_type, setting):
    """There are many types, so each gets fewer blocks and a shorter prompt."""
    _random_blocks("qwen3-8b", 2, block_type, (1.0, 0.8), replace(setting, prompt=min(setting.prompt, 128)))


def _real(model, kind, setting):
    import transformers

    path = setting.real(model, kind)
    peer = in_memory(setting, path.stem, path, (1.0, 1.0), routed=model == "granite")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[model])
    prompt = tokenizer.decode(tokenizer.encode(setting.text.read_text(), verbose=False)[: setting.prompt])
    lengths = "--min-new-tokens", setting.new_tokens, "--max-new-tokens", setting.new_tokens
    done = command("generate", path, prompt, *lengths, "--device", "cpu", "--speculate", "off")
    closing = re.search(r"read ([\d,]+) at ([\d,.]+) tokens/s, wrote at ([\d,.]+) tokens/s", done.errors)
    read, *rates = (float(number.replace(",", "")) for number in closing.groups())
    notes = f"{done.seconds:.1f} s from start to exit."
    if not setting.alone:
        peer[1] = setting.llama.writing_after(path, int(read), setting.new_tokens)
    counts = {"reading": read, "writing after it": setting.new_tokens}
    for (work, tokens), rate, theirs in zip(counts.items(), rates, peer, strict=True):
        show_rates(
            f"{path.stem}, the command: {work}",
            Measured(tokens, tokens / rate, None, done.peak),
            theirs,
            1.0,
            notes=notes,
        )


def _beyond_memory(setting):
    """Each program starts with none of the file in the page cache, and has the 8 GiB to itself."""
    blocks, budget = setting.blocks(48), setting.budget(6 * _GIB)
    title, peer = f"{blocks} blocks of qwen3-30b-a3b in Q4_K, in 8 GiB", [None, None]
    with setting.checkpoint("qwen3-30b-a3b", blocks, "Q4_K") as path, setting.in_8_gib():
        if not setting.alone:
            cold.drop([path])
            peer = setting.llama.turn(path, setting.prompt, setting.new_tokens, "--repack", 0)
        cold.drop([path])
        with apart(Model, path, budget, True, fresh=True) as ours:
            ours("generate", 8, 1)
            ours("routing")
            reading = ours("generate", setting.prompt, 1)
            show_rates(f"{title}: reading {setting.prompt}", reading, peer[0], 1.2, budget, ours("routing"))
            writing = ours("generate", 1, setting.new_tokens)
            show_rates(f"{title}: writing {setting.new_tokens}", writing, peer[1], 2, budget, ours("routing"))
        if setting.lora:
            step, whole, _ = train(path, setting.scratch, *_LORA, length=setting.prompt, budget=budget)
            notes = f"The command took {whole.seconds:.0f} s."
            show_rates(f"{title}: a LoRA step, beside our reading", step, reading, 0.25, budget, notes)


def _from_disk(shape, setting):
    blocks, budget = setting.blocks(checkpoints.DENSE[shape][1]), setting.budget(4 * _GIB)
    title = f"{blocks} blocks of {shape} in float16, from disk"
    with setting.checkpoint(shape, blocks) as folder, setting.in_8_gib():
        files = cold.weight_files(folder)
        size, rate = sum(file.stat().st_size for file in files), cold.disk_rate(files)
        with apart(Model, folder, budget, fresh=True) as ours:
            notes = f"The files have {size / 1e9:.1f} GB, and one long read gives {rate / 1e9:.2f} GB/s."
            show_rates(f"{title}: a token", ours("generate", 1, 1), budget=budget, notes=notes)
        if setting.lora and shape == "neox-20b":
            step, whole, _ = train(folder, setting.scratch, *_LORA, length=64, budget=budget)
            notes = f"That is {whole.read / size:.1f} times the model. The command took {whole.seconds:.0f} s, "
            notes += f"{whole.seconds / step.seconds:.2f} times its step. The target is 1.6."
            show_rates(f"{title}: a LoRA step of 64 tokens", step, budget=budget, notes=notes)


def _tight_training(setting):
    model, budget = (_PYTHIA, 1280 * _MIB) if setting.scale == 1 else ("EleutherAI/pythia-70m", 800 * _MIB)
    flags = "--gradient-checkpointing", "on", "--learning-rate", 5e-6
    job = partial(train, model, setting.scratch, *flags, rows=setting.blocks(8), length=setting.prompt, steps=2)
    (tight, tight_command, loss), (resident, resident_command, expected) = job(budget=budget), job()
    assert abs(loss - expected) < 0.01, f"The losses differ: {loss} in the budget, and {expected} without."
    notes = f"System time was {tight_command.system_seconds:.0f} s against {resident_command.system_seconds:.0f}."
    show_rates(f"{model} trained in full for two steps, beside the resident run", tight, resident, 0.9, budget, notes)


def _cold_experts(setting):
    """Hit rates mean something only with a trained router."""
    path, budget = setting.real("granite", "Q8_0"), 1100 * _MIB
    cold.drop([path])
    with apart(ColdExperts, path, budget, setting.text.read_text()[:10_000], fresh=True) as ours:
        ours("generate", 0, 8)
        writing = ours("generate", 1, 2 * setting.new_tokens)
        show_rates(f"{path.stem}, its experts from disk: writing", writing, budget=budget, notes=ours("routing"))


def _cold_speculation(setting):
    model, turns = partial(apart, ColdModel, _PYTHIA, _GIB, fresh=True), []
    text, new_tokens = setting.text.read_text()[1000:], 2 * setting.new_tokens
    with model("self", text) as drafting, model("off", text) as plain:
        drafting("generate", 0, new_tokens)  # This makes the draft.
        plain("generate", 0, 2)
        for turn in range(1, setting.repeats + 1):
            (ours, tokens), (peer, expected) = (each("generate", turn, new_tokens) for each in (drafting, plain))
            assert tokens == expected, "Speculation changed the tokens."
            turns.append((ours, peer))
    ours, peer = map(median, zip(*turns, strict=True))
    show_rates(f"{_PYTHIA}, cold: --speculate self beside off", ours, peer, 2.5, _GIB)
    show_rates(f"{_PYTHIA}, cold: --speculate off", peer, budget=_GIB)


_SMOL_TYPES = "Q4_K_M", "Q3_K_M", "IQ4_XS"
ROWS = {
    "memory-30b": partial(_random_blocks, "qwen3-30b-a3b", 12, "Q4_K", _by_vectors((2, 1.2), (1.3, 1.0))),
    "memory-8b": partial(_random_blocks, "qwen3-8b", 6, "Q4_K", _by_vectors((1.5, 1.3), (1.0, 1.0))),
    "beyond-memory": _beyond_memory,
    "disk-gpt-j": partial(_from_disk, "gpt-j-6b"),
    "disk-cerebras": partial(_from_disk, "cerebras-gpt-13b"),
    "disk-neox": partial(_from_disk, "neox-20b"),
    **{f"type-{kind}": partial(_other_type, kind) for kind in checkpoints.TYPES if kind != "Q4_K"},
    "tight-training": _tight_training,
    "cold-experts": _cold_experts,
    "cold-speculation": _cold_speculation,
    **{f"accuracy-{kind}": partial(accuracy, kind) for kind in _SMOL_TYPES},
    **{f"real-smol-{kind}": partial(_real, "smol1.7b", kind) for kind in _SMOL_TYPES},
    "real-granite": partial(_real, "granite", "Q8_0"),
}
