"""Quantised mixtures of Gemma 4 and Llama 4, whose experts transformers reads only as plain stacks."""

import pytest
import torch

import shardwise
from shardwise import ShardwiseError
from tests.support import models
from tests.support.formats import FORMATS, rewritten, tensors_in

PAIR = list(range(5, 25)), list(range(40, 46))
_MIXTURES = {
    "gemma4": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "llama4": {"intermediate_size": 64, "num_local_experts": 4, "moe_layers": [0, 2]},
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {
        family: models.save(models.build(family, **settings), tmp_path_factory.mktemp(family))
        for family, settings in _MIXTURES.items()
    }


def quantised(original, root, name, layout):
    """The folders of the checkpoint with its experts packed, and of the same weights dequantised."""
    torch.manual_seed(0)
    (settings, pack), stored, plain = FORMATS[name](), tensors_in(original), tensors_in(original)
    flip = (lambda stack: stack.mT) if "llama4" in original.name else (lambda stack: stack)
    stacks = [key for key in plain if ".experts." in key]
    assert stacks
    for key in stacks:
        module, _, stack = key.rpartition(".")
        halves = ["gate_proj", "up_proj"] if layout == "apart" and stack == "gate_up_proj" else [stack]
        packed = [[pack(half.contiguous()) for half in each.chunk(len(halves))] for each in flip(stored.pop(key))]
        plain[key] = flip(torch.stack([torch.cat([numbers for _, numbers in each]) for each in packed]))
        for part in packed[0][0][0]:
            if layout == "apart":
                for index, expert in enumerate(packed):
                    stored |= {f"{module}.{index}.{half}.{part}": expert[at][0][part] for at, half in enumerate(halves)}
            elif not (layout == "unsized" and part == "weight_shape"):
                parts = torch.stack([expert[0][0][part] for expert in packed])
                stored[key + part.removeprefix("weight")] = parts.mT if layout == "in, out" else parts
    folder = rewritten(original, root / "packed", stored, quantization_config=settings)
    return folder, rewritten(original, root / "plain", plain)


def likelihood(folder, **options):
    return shardwise.load(folder, **options).score([PAIR])[0].logprob


@pytest.mark.parametrize(
    ("family", "name", "layout"),
    [
        ("gemma4", "ct-fp8-channel", "apart"),
        ("llama4", "ct-int4", "apart"),
        ("gemma4", "ct-int4", "unsized"),
        ("llama4", "ct-int4-zeros", "stacked"),
        ("llama4", "fp8-fbgemm", "in, out"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                *((family, name, "apart") for family in _MIXTURES for name in ("ct-nvfp4", "gptq-4", "awq")),
                *((family, name, "stacked") for family in _MIXTURES for name in ("ct-nvfp4", "ct-fp8-channel")),
                ("llama4", "ct-fp8-channel", "in, out"),
            ]
        ),
    ],
)
def test_the_answers_are_those_of_the_dequantised_model(originals, tmp_path, family, name, layout):
    packed, plain = quantised(originals[family], tmp_path, name, layout)
    ids = torch.tensor([PAIR[0] + PAIR[1]])
    with torch.no_grad():
        logprobs = models.reference(plain)(ids).logits[0, :-1].log_softmax(-1).gather(1, ids.T[1:])
    expected = pytest.approx(float(logprobs[-len(PAIR[1]) :].sum()), abs=1e-3)
    assert likelihood(packed) == expected
    assert likelihood(packed, device_map={"": "disk"}) == expected


def test_an_export_has_the_stacks_that_transformers_reads(originals, command, tmp_path):
    packed, plain = quantised(originals["llama4"], tmp_path, "ct-fp8-channel", "apart")
    assert command("export", packed, tmp_path / "out", "--save-dtype", "float32")[0] == 0
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(plain))


def test_a_missing_expert_is_refused(originals, tmp_path):
    packed, _ = quantised(originals["gemma4"], tmp_path, "ct-fp8-channel", "apart")
    fewer = {key: each for key, each in tensors_in(packed).items() if "layers.0.experts.2." not in key}
    with pytest.raises(ShardwiseError, match=r"lacks model\.layers\.0\.experts"):
        shardwise.load(rewritten(packed, tmp_path / "fewer", fewer))
