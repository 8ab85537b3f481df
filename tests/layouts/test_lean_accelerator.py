"""Counts what an accelerator's paths ask of the host and the link, on simulated devices."""

from dataclasses import replace
from unittest import TestCase, mock

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise
from shardwise.kernels.replay.cpu_graph import tensors_in
from shardwise.layouts import self_check
from shardwise.machine.capabilities import TABLE
from shardwise.runtime.trainer import Trainer
from tests.support import layouts, models, oracle
from tests.support.simulated import streams

pytestmark = pytest.mark.steps_only

PROMPTS = ["Hi", "The sky is"]
ON_DEVICE = {"device": "sim:0"}
ROWS = oracle.uneven_examples(False, [20, 13, 17, 10])


def generations(folder, search, lengths, loading=ON_DEVICE):
    lm, found = shardwise.load(folder, **loading), []
    for length in lengths:
        with streams.counting() as counts:
            lm.generate(PROMPTS, **search, min_new_tokens=length, max_new_tokens=length)
        found.append(replace(counts))
    return found


@pytest.mark.parametrize(
    "search",
    [
        {},
        {"do_sample": True, "top_p": 0.8},
        {"do_sample": True, "seed": 1, "repetition_penalty": 1.2},
        {"num_beams": 3},
    ],
)
def test_a_token_takes_one_synchronisation_and_no_logits_cross_the_link(simulator, checkpoint, search):
    _, short, long = simulator(generations, checkpoint("llama"), search, [16, 6, 16])
    assert long.synchronisations - short.synchronisations == 10
    assert long.bytes_to_host - short.bytes_to_host < 10 * 4 * models.VOCABULARY


def test_a_repeated_call_captures_nothing(simulator, checkpoint):
    first, *later = simulator(generations, checkpoint("llama"), {}, [8, 8, 8])
    assert first.captures == 1
    assert [(each.captures, each.replays) for each in later] == [(0, 7)] * 2


@pytest.mark.parametrize(
    ("store", "options", "staged"), [("cpu", {}, False), ("cpu", {"load_in_4bit": True}, False), ("disk", {}, True)]
)
def test_only_what_comes_from_disk_is_staged(simulator, checkpoint, store, options, staged):
    loading = ON_DEVICE | {"device_map": {"": store}} | options
    *_, counts = simulator(generations, checkpoint("llama"), {"speculate": "off"}, [2, 2], loading)
    assert counts.bytes_to_device > 0 and bool(counts.staged_bytes) == staged


def around_last_step(watch, folder, scratch, options):
    seen, step = [], Trainer.step

    def watched(*arguments):
        with watch() as counts:
            result = step(*arguments)
        seen.append(replace(counts) if watch is streams.counting else (counts.operations, counts.bytes))
        return result

    with mock.patch.object(Trainer, "step", watched):
        run = shardwise.train(
            model=folder, **oracle.SGD | {"data": ROWS, "save_steps": 0} | ON_DEVICE | options, output_dir=scratch
        )
    return seen[-1], run.metrics[0]


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}])
def test_a_packed_pass_has_one_attention_call_a_block_and_no_synchronisation_of_its_own(
    simulator, checkpoint, tmp_path, lora
):
    folder, half = checkpoint("llama"), lora | {"dtype": "bfloat16", "gradient_checkpointing": "off"}
    (one, line), (several, other) = (
        simulator(
            around_last_step, streams.counting, folder, tmp_path / str(tokens), half | {"micro_batch_tokens": tokens}
        )
        for tokens in (80, 20)
    )
    assert (one.attention_calls, several.attention_calls) == (
        len(layouts.blocks_in(folder)),
        4 * len(layouts.blocks_in(folder)),
    )
    assert one.synchronisations == several.synchronisations == 2  # for a step's losses, and for its gradient's norm
    exact = shardwise.train(model=folder, data=ROWS, **oracle.SGD | lora, output_dir=tmp_path / "host").metrics[0]
    for found in (line, other):
        assert (found["loss"], found["grad_norm"]) == pytest.approx((exact["loss"], exact["grad_norm"]), rel=0.03)


def scored_in_half(folder):
    lm = shardwise.load(folder, dtype="bfloat16", **ON_DEVICE)
    with streams.counting() as counts:
        scores = lm.score([("The sky", " is blue and wide"), ("The sea", " is grey and cold"), ("A", " boat")])
    return counts.attention_calls, [score.logprob for score in scores]


def test_scoring_with_a_shared_beginning_has_one_attention_call_a_block(simulator, checkpoint):
    calls, found = simulator(scored_in_half, checkpoint("llama"))
    expected = oracle.logprob(models.reference(checkpoint("llama")), "The sky", " is blue and wide")
    assert (calls, found[0]) == (len(layouts.blocks_in(checkpoint("llama"))), pytest.approx(expected, rel=0.02))


class Traffic(TorchDispatchMode):
    """The operations that are not views, and the bytes that they read and write."""

    operations = bytes = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view and operation.overloadpacket is not torch.ops.aten._unsafe_view:
            self.operations += 1
            self.bytes += sum(
                each.nbytes for each in (*tensors_in(list(args)), *tensors_in(result)) if not each.is_sparse
            )
        return result


class OneKernelNorm(torch.autograd.Function):
    """The traffic of torch's RMS norm on a GPU, which is one kernel each way. On the host it is many."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return torch.addcmul(grad, x, weight), grad.sum((0, 1)) if ctx.needs_input_grad[1] else None


def plain_traffic(folder, ids, lora):
    model = models.reference(folder, torch.bfloat16 if lora else torch.float32).train()
    model.set_attn_implementation("sdpa")
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear")) if lora else model
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.SGD(trained, 0.1)
    with Traffic() as traffic:
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
    return traffic.operations, traffic.bytes


@pytest.mark.parametrize("lora", [False, True])
def test_a_block_makes_no_more_operations_and_moves_no_more_bytes_than_in_a_plain_loop(tmp_path, monkeypatch, lora):
    """On the host, whose autocast is real, with a GPU's paths. A block's share is the difference of two depths."""
    monkeypatch.setattr("shardwise.kernels.linear.reads_in_place", lambda *_: False)
    monkeypatch.setattr("torch.nn.functional.rms_norm", lambda x, _, weight, __: OneKernelNorm.apply(x, weight))
    rows, ours, theirs = oracle.uneven_examples(False, [64]), [], []
    options = {
        "data": rows,
        "device": "cpu",
        "dtype": "bfloat16",
        "lora_rank": 4 * lora,
        "gradient_checkpointing": "off",
    }
    for depth in (1, 2):
        folder = models.save(models.build("llama", num_hidden_layers=depth).bfloat16(), tmp_path / f"model{depth}")
        with mock.patch.dict(TABLE, cpu=replace(TABLE["cpu"], fused_norm=True)):
            ours.append(around_last_step(Traffic, folder, tmp_path / f"run{depth}", options)[0])
        theirs.append(plain_traffic(folder, torch.tensor([rows[0]["input_ids"]]), lora))
    found, plain = ((torch.tensor(deep) - torch.tensor(shallow)).tolist() for shallow, deep in (ours, theirs))
    assert found[0] <= plain[0] and found[1] <= plain[1], (found, plain)


def with_a_broken_path(folder, name, raises):
    def broken(device):
        assert not raises, "no such kernel"
        return torch.zeros(2), torch.ones(2)

    faults = {"CHECKS": {name: broken}, "_checked": set()}
    if name == "varlen_attention":
        faults["supports_bfloat16"] = lambda _: True
    with mock.patch.dict(TABLE), mock.patch.multiple(self_check, **faults), TestCase().assertLogs("shardwise") as logs:
        TABLE["sim"] = replace(TABLE["sim"], **{name: True})
        lm = shardwise.load(folder, **ON_DEVICE, device_map={"": "cpu"})
        oracle.assert_generates_alike(lm, models.reference(folder), max_new_tokens=3)
        assert not getattr(TABLE["sim"], name)
    return "".join(logs.output)


@pytest.mark.parametrize(("name", "raises"), list(zip(self_check.CHECKS, [True, False] * 3, strict=True)))
def test_a_path_that_fails_its_check_is_turned_off_with_a_note(simulator, checkpoint, name, raises):
    note = simulator(with_a_broken_path, checkpoint("llama"), name, raises)
    assert f"{name} is turned off" in note and ("no such kernel" if raises else "other numbers") in note


def with_graphs_that_do_nothing(folder):
    capture = shardwise.kernels.replay.cuda_graph.CudaGraphs._capture

    def idle(*arguments):
        result, graph = capture(*arguments)
        return torch.zeros_like(result), graph

    with (
        mock.patch("shardwise.kernels.replay.cuda_graph.CudaGraphs._capture", idle),
        TestCase().assertLogs("shardwise") as logs,
    ):
        oracle.assert_generates_alike(shardwise.load(folder, **ON_DEVICE), models.reference(folder), max_new_tokens=6)
    return "".join(logs.output)


def test_a_graph_that_differs_from_its_step_is_given_up(simulator, checkpoint):
    assert "other numbers than the plain step" in simulator(with_graphs_that_do_nothing, checkpoint("llama"))


@pytest.mark.gpu
def test_every_fast_path_passes_its_check():
    assert {
        name: fault for name, check in self_check.CHECKS.items() if (fault := self_check._fault(check, "cuda:0"))
    } == {}
