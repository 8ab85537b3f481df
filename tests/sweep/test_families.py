"""The sweep's checks, on the current families that differ most from LLaMA."""

import pytest

from tests.sweep.checks import Subject

WRAPPERS = ["gemma3", "gemma4", "llama4", "mistral3", "qwen3_5", "qwen3_5_moe", "qwen3_vl"]
TEXT_MODELS = [
    "deepseek_v3",
    "gemma3n_text",
    "glm4_moe",
    "llama4_text",
    "nemotron_h",
    "qwen3_next",
    "recurrent_gemma",
    "roberta",
    "whisper",
]


@pytest.mark.parametrize("kind", WRAPPERS + TEXT_MODELS)
def test_a_streamed_model_generates_scores_trains_and_exports_as_in_transformers(kind, tmp_path):
    subject = Subject(kind, tmp_path)
    assert subject.has_towers == (kind in WRAPPERS)
    lm = subject.load("streamed")
    subject.check_generation(lm, beams=False)
    subject.check_likelihood(lm)
    subject.check_lora(run := subject.train("streamed"))
    subject.check_export(run)
