"""Holds one architecture's generation, likelihood, default LoRA and export to plain transformers and PEFT."""

import copy
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import peft
import pytest
import safetensors.torch
import torch

import shardwise
from shardwise import compat
from tests.support import models, oracle
from tests.sweep import tiny

LAYOUTS = {"resident": {"device": "cpu"}, "streamed": {"device": "cpu", "device_map": {"": "disk"}}}
# They are of unequal lengths, and longer than the sliding windows.
PROMPTS = [[40, 7, 99, 23, 150, 8, 61, 200, 12], [77, 31, 5]]
PAIRS = [(PROMPTS[0], [9, 88]), (PROMPTS[0], [17, 54, 130]), (PROMPTS[1], [66, 3, 181, 20, 45])]
GREEDY = {"max_new_tokens": 4, "do_sample": False, "num_beams": 1}
BEAMS = GREEDY | {"num_beams": 2, "num_return_sequences": 2}
_RENAMED_TWICE = ("laguna", "unlimited_ocr", "inkling2", "inkling2_text", "inkling2_loop", "inkling2_loop_text")
"""PEFT renames these keys again as it loads them, even in adapters that it saved itself."""
_LORA = oracle.SGD | {"lora_rank": 2, "max_steps": 1, "learning_rate": 0.4, "max_grad_norm": 0, "save_steps": 0}


def logprobs(model, context, target):
    """Of each token of the target. The models' own losses differ in how they shift their labels."""
    if model.config.is_encoder_decoder:
        labels, shifted = torch.tensor([target]), getattr(model, "prepare_decoder_input_ids_from_labels", None)
        given = {"decoder_input_ids": shifted(labels)} if shifted else {"labels": labels}
        logits = model(input_ids=torch.tensor([context]), **given, use_cache=False).logits[0]
    else:
        logits = model(input_ids=torch.tensor([context + target]), use_cache=False).logits[0, len(context) - 1 : -1]
    return logits.double().log_softmax(-1)[range(len(target)), target]


class Subject:
    """A saved tiny model, and what transformers makes of it."""

    def __init__(self, kind, scratch, **changes):
        self.folder, self._scratch = models.save(tiny.tiny_model(kind, **changes), scratch / "base"), scratch
        self.model, self._odd_keys = tiny.loaded(self.folder)

    @cached_property
    def greedy(self):
        return oracle.generations(self.model, PROMPTS, **GREEDY)

    @cached_property
    def _beams(self):
        with suppress(Exception):  # some models cannot reorder their own cache, and raise anything
            return oracle.generations(self.model, PROMPTS, **BEAMS)

    @cached_property
    def _scores(self):
        with torch.no_grad():
            return [logprobs(self.model, *pair).sum().item() for pair in PAIRS]

    def load(self, layout):
        return shardwise.load(self.folder, dtype="float32", **LAYOUTS[layout])

    def check_generation(self, lm, beams=True):
        cached = self.model.config.model_type != "moshi"  # only its cache has a window, so it disagrees with itself
        expected = self.greedy if cached else oracle.generations(self.model, PROMPTS, **GREEDY, use_cache=False)
        oracle.assert_same_completions(lm.generate(PROMPTS, **GREEDY), expected)
        if not beams:
            return
        found = lm.generate(PROMPTS, **BEAMS)
        try:
            oracle.assert_same_completions(found, self._beams or [])
        except AssertionError:  # some leave a part of their state in its old order, and are right only with no cache
            oracle.assert_same_completions(found, oracle.generations(self.model, PROMPTS, **BEAMS, use_cache=False))

    def check_likelihood(self, lm):
        found = [score.logprob for score in lm.score(PAIRS)]
        assert found == pytest.approx(self._scores, abs=5e-4), f"the likelihoods are {found}, not {self._scores}"

    def train(self, layout, **options):
        """One step of SGD. The export is the same work in any layout, so only the streamed run merges."""
        rows = [
            {"input_ids": context, "labels": target}
            if self.model.config.is_encoder_decoder
            else {"input_ids": context + target, "labels": [-100] * len(context) + target}
            for context, target in PAIRS[1:]
        ]
        options = _LORA | LAYOUTS[layout] | {"merge": layout == "streamed", "dtype": "float32"} | options
        return shardwise.train(model=self.folder, data=rows, output_dir=self._scratch / layout, **options)

    def in_peft(self, run):
        if self.model.config.model_type in _RENAMED_TWICE:
            config = replace(peft.LoraConfig.from_pretrained(run.output_dir / "adapter"), inference_mode=False)
            adapted = peft.get_peft_model(copy.deepcopy(self.model), config)
            stored = safetensors.torch.load_file(run.output_dir / "adapter" / "adapter_model.safetensors")
            named = {key.removesuffix("weight") + "default.weight": tensor for key, tensor in stored.items()}
            assert not adapted.load_state_dict(named, strict=False).unexpected_keys
            return adapted
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")
            return peft.PeftModel.from_pretrained(
                copy.deepcopy(self.model), run.output_dir / "adapter", is_trainable=True
            )

    def check_lora(self, run):
        """A step from B = 0 leaves A as it was, and makes B the gradient times minus the learning rate."""
        adapted = self.in_peft(run).eval()
        ups = {name: each for name, each in adapted.named_parameters() if ".lora_B." in name}
        stored = safetensors.torch.load_file(run.output_dir / "adapter" / "adapter_model.safetensors")
        assert len(stored) == 2 * len(ups) > 0, f"PEFT adapts {len(ups)} layers, and {len(stored)} tensors are saved"
        found = {name: each.detach() / -_LORA["learning_rate"] for name, each in ups.items()}
        for each in ups.values():
            each.data.zero_()
        loss = -torch.cat([logprobs(adapted.get_base_model(), *pair) for pair in PAIRS[1:]]).mean()
        loss.backward()
        assert run.metrics[0]["loss"] == pytest.approx(loss.item(), abs=1e-4), f"the loss is not {loss.item()}"
        expected = {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in ups.items()}
        largest = max(each.abs().max().item() for each in expected.values())
        assert largest > 0
        oracle.assert_same_weights(found, expected, 1e-3 * largest)

    def check_export(self, run):
        exported, odd_keys = tiny.loaded(run.output_dir / "model")
        assert odd_keys <= self._odd_keys, f"transformers misses or has no place for {sorted(odd_keys)[:3]}"
        adapted = self.in_peft(run).eval()
        with torch.no_grad():
            expected = logprobs(adapted.get_base_model(), *PAIRS[2])
            torch.testing.assert_close(logprobs(exported, *PAIRS[2]), expected, atol=2e-4, rtol=0)
        assert abs(expected.sum() - self._scores[2]) > 2e-3, "the adapter changes too little to show in the export"
        merged = adapted.merge_and_unload().state_dict()
        found = exported.state_dict()
        oracle.assert_same_weights(*({n: each[n] for n in each if n not in self._odd_keys} for each in (found, merged)))

    @property
    def has_towers(self):
        return bool(compat.tower_names(self.model))
