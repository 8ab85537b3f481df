"""Family x layout x task, each cell against plain transformers on one device."""

import pytest
import torch

import shardwise
from tests.support import layouts, models, oracle, own_code
from tests.support.remembering import remembered

BEAMS = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 6}
SAMPLING = {"do_sample": True, "seed": 3, "max_new_tokens": 4}


@remembered
def expected_answers(folder):
    model = models.reference(folder)
    generated = [oracle.generations(model, **search) for search in (BEAMS, SAMPLING)]
    return generated, [oracle.logprob(model, *pair) for pair in oracle.PAIRS]


@remembered
def expected_training(folder, adapted):
    """The settings of a run, and its outcome."""
    model, lora = models.reference(folder), {}
    for name in model._keys_to_ignore_on_save or ():  # fixed tables, which from_pretrained unfreezes
        model.get_parameter(name).requires_grad_(False)
    examples = oracle.uneven_examples(model.config.is_encoder_decoder, (40, 9, 27))
    if adapted:
        targets = "in_proj" if model.config.model_type == "mamba" else None
        lora = {"lora_rank": 4, "lora_alpha": 32, "lora_target_modules": targets}
        model = oracle.with_starting_adapter(model, folder, **lora)
    return {"model": folder, "data": examples, **oracle.SGD, **lora}, oracle.trained(model, examples)


def generating(folder, options, scratch):
    lm = shardwise.load(folder, **options)
    for search, expected in zip((BEAMS, SAMPLING), expected_answers(folder)[0], strict=True):
        oracle.assert_same_completions(lm.generate(oracle.PROMPTS, **search), expected)


def scoring(folder, options, scratch):
    found = shardwise.load(folder, **options).score(oracle.PAIRS)
    assert [score.logprob for score in found] == pytest.approx(expected_answers(folder)[1], abs=5e-4)


def training(folder, options, scratch):
    """In full where the weights stay on their devices, and otherwise an adapter on the streamed base."""
    streamed = bool({"disk", "cpu"} & set(options["device_map"].values()) - {options["device"]})
    settings, expected = expected_training(folder, streamed)
    settings |= {"micro_batch_tokens": 70, "gradient_checkpointing": "on" if streamed else "auto", "save_steps": 0}
    oracle.assert_same_training(shardwise.train(**settings, **options, output_dir=scratch / "run"), *expected)


def looking_inside(folder, options, scratch):
    """Hidden states and each token's log-probability, and then answers under hooks and logits processors."""
    lm, model = shardwise.load(folder, **options), models.reference(folder)
    states = own_code.hidden_states(model, "A")
    own_code.assert_same_states(lm, model, range(len(states) - 1))
    own_code.assert_same_states(lm, model, [-1])  # OPT's has another width
    names = own_code.modules_to_hook(model)
    with own_code.hooked(lm, names), own_code.hooked(model, names):
        for score, pair in zip(lm.score(oracle.PAIRS, logprobs=True), oracle.PAIRS, strict=True):
            assert score.token_ids == oracle.encode(pair[1])
            assert score.token_logprobs == pytest.approx(oracle.token_logprobs(model, *pair).tolist(), abs=2e-4)
            assert score.logprob != pytest.approx(expected_answers(folder)[1][oracle.PAIRS.index(pair)], abs=1e-3)
        oracle.assert_generates_alike(lm, model, **BEAMS)
    for search in (BEAMS, SAMPLING | {"temperature": 0.7}, {"max_new_tokens": 4}):
        processors = own_code.processors(search.get("num_beams", 1))
        oracle.assert_generates_alike(lm, model, oracle.PROMPTS[:2], **search, logits_processor=processors)


def training_a_part_on_an_own_loss(folder, options, scratch):
    patterns, model = own_code.lowest_parts(folder), own_code.with_loss(models.reference(folder))
    own_code.frozen(model, [*patterns, *(model._keys_to_ignore_on_save or ())])
    examples = oracle.uneven_examples(model.config.is_encoder_decoder, (40, 9, 27))
    settings = {"model": folder, "data": examples, "micro_batch_tokens": 70, "save_steps": 0, **oracle.SGD, **options}
    run = shardwise.train(**settings, freeze=patterns, loss=own_code.focal, output_dir=scratch / "run")
    oracle.assert_run_matches(run, model, examples)


TASKS = [generating, scoring, training]
WITH_OWN_CODE = [looking_inside, training_a_part_on_an_own_loss]


def assert_cell_matches(task, folder, layout, scratch, *devices):
    task(folder, layouts.options_for(layout, folder, *devices), scratch)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("layout", layouts.HOST_LAYOUTS)
@pytest.mark.parametrize("family", models.FAMILIES)
@pytest.mark.covering(2)
def test_on_the_host(checkpoint, family, layout, task, tmp_path):
    assert_cell_matches(task, checkpoint(family), layout, tmp_path)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("layout", ["resident", "disk"])
@pytest.mark.parametrize("family", models.OTHERS)
@pytest.mark.covering(2)
def test_other_architectures(checkpoint, family, layout, task, tmp_path):
    assert_cell_matches(task, checkpoint(family), layout, tmp_path)


@pytest.mark.parametrize("task", WITH_OWN_CODE)
@pytest.mark.parametrize("layout", layouts.HOST_LAYOUTS)
@pytest.mark.parametrize("family", models.FAMILIES)
@pytest.mark.covering
def test_own_code_on_the_host(checkpoint, family, layout, task, tmp_path):
    assert_cell_matches(task, checkpoint(family), layout, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("task", WITH_OWN_CODE)
@pytest.mark.parametrize("layout", ["resident", "disk"])
@pytest.mark.parametrize("family", models.OTHERS | models.VARIANTS | models.HYBRIDS)
def test_own_code_in_other_architectures(checkpoint, family, layout, task, tmp_path):
    assert_cell_matches(task, checkpoint(family), layout, tmp_path)


@pytest.mark.parametrize("family", ["t5", "flan-t5"])
def test_rounding_moves_the_oracle_far_less_than_the_tolerance(checkpoint, family):
    """Saturated attention would make two correct float32 programs disagree."""
    settings, (history, _) = expected_training(checkpoint(family), True)
    exact = oracle.with_starting_adapter(models.reference(checkpoint(family)), checkpoint(family), 4, 32).double()
    assert history == [pytest.approx(step, rel=2e-5) for step in oracle.trained(exact, settings["data"])[0]]


# Simulated devices are slow, and a mixed layout streams some blocks from the host too.
SIMULATED = [(family, layout) for family in [*models.FAMILIES, "bloom"] for layout in ("split", "mixed")]
SIMULATED += [(family, "from-host") for family in ("gpt2", "llama", "t5")]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("family", "layout"), SIMULATED)
@pytest.mark.covering
def test_on_simulated_devices(simulator, checkpoint, family, layout, task, tmp_path):
    simulator(assert_cell_matches, task, checkpoint(family), layout, tmp_path, "sim:0", "sim:1")


@pytest.mark.slow
@pytest.mark.parametrize("task", WITH_OWN_CODE)
@pytest.mark.parametrize(("family", "layout"), SIMULATED)
def test_own_code_on_simulated_devices(simulator, checkpoint, family, layout, task, tmp_path):
    simulator(assert_cell_matches, task, checkpoint(family), layout, tmp_path, "sim:0", "sim:1")


@pytest.mark.gpu
@pytest.mark.parametrize("task", TASKS + WITH_OWN_CODE)
@pytest.mark.parametrize("layout", layouts.DEVICE_LAYOUTS)
@pytest.mark.parametrize("family", [*models.FAMILIES, "bloom"])
def test_on_cuda(checkpoint, family, layout, task, tmp_path):
    last = f"cuda:{torch.cuda.device_count() - 1}"
    assert_cell_matches(task, checkpoint(family), layout, tmp_path, "cuda:0", last)
