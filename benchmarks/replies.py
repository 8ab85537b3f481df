"""Replays canitoolcall's recorded outputs through the parser of replies, and judges them with its own checks.

    pip install canitoolcall
    python -m benchmarks.replies LLAMA_CPP/models/templates

Each form is learned from a chat template: TRL's, or where TRL has none the copy in llama.cpp's source. Without that
folder, those models' outputs are not run.
"""

import argparse
import json
from collections import Counter
from functools import cache
from pathlib import Path

from canitoolcall.checks import case_status, run_checks
from canitoolcall.fixtures import load_families, load_fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status

from tests.support.replies import ENDS, TEMPLATES, expecting, form_of, parsed, tokenizer_for

# By a part of the model's name. Neither source has the templates of Llama 4, Kimi K2.6, Mistral 7B v0.3 or the
# Magistrals, so those take a relative's.
_TEMPLATES = {
    "gpt-oss": "gptoss",
    "gemma-4": "gemma4_v10",
    "Qwen3-0.6B": "qwen3",
    "Qwen3-4B-Thinking": "qwen3_thinking_2507",
    "Qwen3-4B-Instruct": "qwen3_instruct_2507",
    "Qwen3-Coder-Next": "qwen3_coder_next",
    "Qwen3-Coder": "qwen3_coder",
    "Qwen3.5": "qwen3_5_think",
    "Qwen3.8": "qwen3_8",
    "GLM-4.5": "glm4moe",
    "GLM-4.7": "glm4_7",
    "GLM-5.3": "glm5_3",
    "Llama": "llama3_1",
    "DeepSeek-V3-0324": "deepseekv3_v4",
    "DeepSeek-V3.1": "deepseekv3_v5",
    "DeepSeek-V3.2": "deepseek-ai-DeepSeek-V3.2",
    "DeepSeek-V4.1": "deepseekv4_1_flash",
    "DeepSeek-V4": "deepseek-ai-DeepSeek-V4",
    "Kimi-K2": "moonshotai-Kimi-K2",
    "Kimi-K3": "Kimi-K3",
    "Mistral-7B": "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small-3.2": "Mistral-Small-3.2-24B-Instruct-2506",
    "Devstral": "unsloth-mistral-Devstral-Small-2507",
    "mistralai": "mistral_medium_3_5",
}


def _result(expected, ids, every):
    reasoning, answer, calls = parsed(expected, ids, every=every)
    return ParseResult(answer, reasoning, tuple(ParsedToolCall(name, json.dumps(given)) for name, given in calls))


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.replies", description=__doc__)
    parser.add_argument("templates", type=Path, nargs="?", default=TEMPLATES)
    options, families, counts = parser.parse_args(), load_families(), Counter()

    @cache
    def learned(slug, model):
        family, name = families[slug], next(name for part, name in _TEMPLATES.items() if part in model)
        reference = next(each for each in family.reference_models if each.repo == model)
        for path in (TEMPLATES / f"{name}.jinja", options.templates / f"{name}.jinja"):
            if path.exists():
                tokenizer = tokenizer_for(path.read_text(), tokens=list(family.markers))
                return tokenizer, form_of(tokenizer, (*ENDS, *reference.stop_tokens)), reference
        return None

    for fixture in (fixtures := load_fixtures()):
        outcome = "not run"
        if found := learned(fixture.family, fixture.models[0]):
            tokenizer, form, reference = found
            prompt = fixture.generation_prompt
            expected = expecting(
                tokenizer, form, reference.default_generation_prompt if prompt is None else prompt, fixture.tools
            )
            ids = tokenizer.encode(fixture.raw_output, add_special_tokens=False)
            streams = {"token": _result(expected, ids, 1), "rand:1:8": _result(expected, ids, 5)}
            whole = _result(expected, ids, len(ids) + 1)
            checks = run_checks(fixture, families[fixture.family], Observation(whole, streams))
            outcome = "strict" if case_status(checks) is Status.PASS else "failed"
            if outcome == "failed":
                print(f"{fixture.id}: {next(each.detail for each in checks if each.status is not Status.PASS)}")
        counts.update([(fixture.family, outcome), ("all", outcome)])
    for slug in (*families, "all"):
        print(f"{slug:14}", ", ".join(f"{counts[slug, each]} {each}" for each in ("strict", "failed", "not run")))
    return 0 if counts["all", "strict"] >= 0.9 * len(fixtures) else 1


if __name__ == "__main__":
    raise SystemExit(main())
