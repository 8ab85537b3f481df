"""Family x layout x task, each cell against plain transformers on one device."""

import pytest
import torch

import shardwise
from tests.support import layouts, models, oracle


def generating(folder, options, scratch):
    lm, model = shardwise.load(folder, **options), models.reference(folder)
    oracle.assert_generates_alike(lm, model, num_beams=3, num_return_sequences=2, max_new_tokens=6)
    oracle.assert_generates_alike(lm, model, do_sample=True, seed=3, max_new_tokens=4)


def scoring(folder, options, scratch):
    oracle.assert_scores_alike(shardwise.load(folder, **options), models.reference(folder))


def training(folder, options, scratch):
    """In full where the weights stay on their devices, and otherwise an adapter on the streamed base."""
    model = models.reference(folder)
    for name in model._keys_to_ignore_on_save or ():  # fixed tables, which from_pretrained unfreezes
        model.get_parameter(name).requires_grad_(False)
    examples = oracle.uneven_examples(model.config.is_encoder_decoder, (40, 9, 27))
    settings = {"model": folder, "data": examples, "micro_batch_tokens": 70, **oracle.SGD, **options}
    if {"disk", "cpu"} & set(options["device_map"].values()) - {options["device"]}:
        lora = {"lora_rank": 4, "lora_alpha": 32}
        lora["lora_target_modules"] = "in_proj" if model.config.model_type == "mamba" else None
        settings |= lora | {"gradient_checkpointing": "on"}
        model = oracle.with_starting_adapter(model, folder, **lora)
    oracle.assert_run_matches(shardwise.train(**settings, output_dir=scratch / "run"), model, examples)


TASKS = [generating, scoring, training]


def assert_cell_matches(task, folder, layout, scratch, *devices):
    task(folder, layouts.options_for(layout, models.reference(folder), *devices), scratch)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("layout", layouts.HOST_LAYOUTS)
@pytest.mark.parametrize("family", models.FAMILIES)
def test_on_the_host(checkpoint, family, layout, task, tmp_path):
    assert_cell_matches(task, checkpoint(family), layout, tmp_path)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("layout", ["resident", "disk"])
@pytest.mark.parametrize("family", models.OTHERS)
def test_other_architectures(checkpoint, family, layout, task, tmp_path):
    assert_cell_matches(task, checkpoint(family), layout, tmp_path)


# Simulated devices are slow, and a mixed layout streams some blocks from the host too.
SIMULATED = [(family, layout) for family in [*models.FAMILIES, "bloom"] for layout in ("split", "mixed")]
SIMULATED += [(family, "from-host") for family in ("gpt2", "llama", "t5")]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("family", "layout"), SIMULATED)
def test_on_simulated_devices(simulator, checkpoint, family, layout, task, tmp_path):
    simulator(assert_cell_matches, task, checkpoint(family), layout, tmp_path, "sim:0", "sim:1")


@pytest.mark.gpu
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("layout", layouts.DEVICE_LAYOUTS)
@pytest.mark.parametrize("family", [*models.FAMILIES, "bloom"])
def test_on_cuda(checkpoint, family, layout, task, tmp_path):
    last = f"cuda:{torch.cuda.device_count() - 1}"
    assert_cell_matches(task, checkpoint(family), layout, tmp_path, "cuda:0", last)
