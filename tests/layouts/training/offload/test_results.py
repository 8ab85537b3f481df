"""Offloaded training gives the resident run's weights, losses and gradient norms."""

import pytest
import torch
import transformers

import shardwise
from shardwise import ShardwiseError
from shardwise.layouts.offload import Gradient
from tests.support import layouts, models, oracle
from tests.support.offloading import assert_equals_resident, job_for, offloading, small_tiles, tiers_for

pytestmark = pytest.mark.steps_only

DISK, MIXED = tiers_for("disk", "cpu"), tiers_for("mixed", "cpu")
EVERY_RUN = {
    ("gpt2", "mixed", "cpu"),
    ("t5", "disk", "cpu"),
    ("mixtral", "disk", "cpu"),
    ("mamba", "disk", "cpu"),
    ("opt", "mixed", "sim:0"),
    ("gpt2", "cpu", "sim:0"),
}
CELLS = [
    pytest.param(family, layout, device, marks=[pytest.mark.slow] * ((family, layout, device) not in EVERY_RUN))
    for family in [*models.FAMILIES, *models.OTHERS]
    for device, choices in (("cpu", ("disk", "mixed")), ("sim:0", ("cpu", "disk", "mixed")))
    for layout in choices
    if family in models.FAMILIES or (layout, device) == ("disk", "cpu") or (family, layout) == ("mixtral", "mixed")
]


@pytest.mark.parametrize(("family", "layout", "device"), CELLS)
def test_adamw_with_clipping(request, checkpoint, tmp_path, family, layout, device):
    folder = checkpoint(family, shallow=(layout, device) == ("disk", "cpu"))  # the others rotate tiers or buffers
    job = job_for(folder, gradient_checkpointing="off" if layout == "mixed" else "on")
    inputs_on = None if layout == "mixed" else layout
    arguments = job, tmp_path, device, tiers_for(layout, device), inputs_on
    if device == "cpu":
        assert_equals_resident(*arguments)
    else:
        request.getfixturevalue("simulator")(assert_equals_resident, *arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["cpu", "disk", "mixed"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_on_cuda(checkpoint, tmp_path, family, layout):
    job, inputs_on = job_for(checkpoint(family), gradient_checkpointing="on"), None if layout == "mixed" else layout
    assert_equals_resident(job, tmp_path, "cuda:0", tiers_for(layout, "cuda:0"), inputs_on, share=0.02, rel=1e-3)


def assert_a_map_is_honoured(folder, scratch, options):
    """Against a plain loop, with no clipping and no Adam to hide a wrong scale."""
    model = models.reference(folder)
    examples = oracle.uneven_examples(model.config.is_encoder_decoder, (40, 9, 27))
    added, real = set(), Gradient.norm
    with small_tiles(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gradient, "norm", lambda self: (added.add(type(self.store).__name__), real(self))[1])
        settings = oracle.SGD | {"max_grad_norm": 0, "micro_batch_tokens": 45, "save_steps": 0}
        run = shardwise.train(model=folder, data=examples, output_dir=scratch, **settings, **options)
    oracle.assert_run_matches(run, model, examples, max_grad_norm=0)
    assert added == {"FileStore", "MemoryStore"}


def test_a_device_map_that_says_disk_is_honoured(checkpoint, tmp_path):
    assert_a_map_is_honoured(checkpoint("neox"), tmp_path, layouts.options_for("half-on-disk", checkpoint("neox")))


def test_a_device_map_over_two_devices_the_host_and_the_disk(simulator, checkpoint, tmp_path):
    options = layouts.options_for("mixed", checkpoint("llama"), "sim:0", "sim:1")
    simulator(assert_a_map_is_honoured, checkpoint("llama"), tmp_path, options)


def test_new_tokens_dropout_and_evaluation(checkpoint, tmp_path):
    rows = [{"text": f"<new{at}> words <new{19 - at}> " * 3} for at in range(6)]
    job = job_for(
        checkpoint("gpt2", shallow=True), data=rows, eval_data=rows[:2], eval_steps=1, eval_on_start=True, dropout=0.1
    )
    job |= {"additional_special_tokens": [f"<new{at}>" for at in range(20)], "gradient_checkpointing": "on"}
    assert_equals_resident(job, tmp_path, "cpu", DISK, "disk")
    assert models.reference(tmp_path / "offloaded/model").config.vocab_size > models.VOCABULARY


def test_the_padding_row_and_unused_rows_only_decay(tmp_path):
    folder = models.save(models.build("llama", num_hidden_layers=1), tmp_path / "base")
    job = job_for(folder, data=[{"input_ids": [5, 0, 0, 7, 9]}], max_steps=1)
    with small_tiles(), offloading(DISK):
        run = shardwise.train(**job, device="cpu", output_dir=tmp_path / "run")
    before, after = (models.reference(each).model.embed_tokens.weight for each in (folder, run.output_dir / "model"))
    learned = ((after - before * (1 - 0.01 * 0.1)).abs() > 1e-6).any(1)
    assert learned.nonzero().flatten().tolist() == [5, 7]


def test_adafactor(checkpoint, tmp_path):
    assert_equals_resident(job_for(checkpoint("llama"), optimizer="adafactor"), tmp_path, "cpu", MIXED)


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_mixed_precision_and_a_loss_scale_that_overflows(checkpoint, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr("shardwise.runtime.trainer._FIRST_SCALE", 2.0**22)
    job = job_for(checkpoint("neox", shallow=True), dtype=dtype, optimizer="sgd", max_steps=2)
    assert_equals_resident(job, tmp_path, "cpu", DISK, share=0.02 if dtype == "float16" else 0.1, rel=0.02)


def test_a_model_whose_only_weights_are_matrices(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.OlmoForCausalLM(transformers.OlmoConfig(vocab_size=270, eos_token_id=1, **sizes))
    assert all(each.ndim == 2 for each in model.parameters())
    assert_equals_resident(job_for(models.save(model, tmp_path / "base"), max_grad_norm=0.01), tmp_path, "cpu", DISK)


def test_a_gradient_that_is_not_finite_is_named(checkpoint, tmp_path, monkeypatch):
    def poisoned(self, ids, rows, real=Gradient.add_rows):
        real(self, ids, rows * torch.nan)

    monkeypatch.setattr(Gradient, "add_rows", poisoned)
    with pytest.raises(ShardwiseError, match=r"gradient of gpt_neox\.embed_in\.weight is not finite"):
        shardwise.train(**job_for(checkpoint("neox")), device_map={"": "disk"}, device="cpu", output_dir=tmp_path)


def test_a_module_that_is_trained_beside_an_adapter_follows_the_map(checkpoint, tmp_path, monkeypatch):
    job = job_for(
        checkpoint("llama", shallow=True), lora_rank=2, lora_modules_to_save=["lm_head"], optimizer="sgd", device="cpu"
    )
    resident = shardwise.train(**job, output_dir=tmp_path / "resident")
    shapes, real = set(), Gradient.norm
    monkeypatch.setattr(Gradient, "norm", lambda self: (shapes.add(self.store.shape), real(self))[1])
    found = shardwise.train(**job, device_map={"": "disk"}, output_dir=tmp_path / "offloaded")
    oracle.assert_same_weights(*(models.reference(run.output_dir / "model").state_dict() for run in (found, resident)))
    assert shapes == {(models.VOCABULARY, 32)}
