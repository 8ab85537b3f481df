"""Exports to GGUF, against files that are arranged without shardwise, and against the models that they come from."""

import fcntl
import json
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from tokenizers import AddedToken, normalizers

import shardwise
from shardwise.cli.verify import reference_model
from shardwise.formats.gguf import writing
from shardwise.formats.gguf.architectures import EXPORTED
from shardwise.formats.gguf.tokenizer import SPLITTINGS, tokenizer_from, vocabulary_of
from tests.formats.gguf.test_architectures import assert_same_logits, spec_of
from tests.formats.gguf.test_tokenizer import TEXTS, assert_same_tokenizer, built
from tests.support import gguf_files, models, oracle, tokenizer_kinds, vocabularies
from tests.support.patches import forbidden
from tests.support.processes import measured

pytestmark = pytest.mark.steps_only

CASES = [
    name for name, (_, kind, _) in gguf_files.ARCHITECTURES.items() if kind in EXPORTED and name != "llama3-other-bands"
]
EXPERTS = {"lora_target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def cases(*quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in CASES]


def read(path):
    """Gives a file's metadata and its dequantised tensors, as gguf's own reader has them."""
    reader = gguf.GGUFReader(path)
    tensors = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in reader.tensors}
    return {key: each.contents() for key, each in reader.fields.items()}, tensors


def kinds(path):
    return {each.name: each.tensor_type.name for each in gguf.GGUFReader(path).tensors}


@pytest.fixture
def export(command, tmp_path):
    def call(model, *flags, name="model.gguf"):
        status, _, errors = command("export", model, tmp_path / name, *flags)
        assert status == 0 and "has no effect" not in errors, errors
        return tmp_path / name

    return call


@pytest.fixture
def refusal(command, tmp_path, monkeypatch):
    """Gives the error of an export that is refused before anything is written."""

    def call(model, *flags, name="new/model.gguf"):
        with monkeypatch.context() as patch:
            patch.setattr("shardwise.api.export.write_gguf", forbidden("it is refused before any work"))
            status, _, errors = command("export", model, tmp_path / name, *flags)
        assert status == 2 and not (tmp_path / "new").exists(), errors
        return errors

    return call


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its rows are 32 numbers long, but for those of `ffn_down`, which have 48."""
    return models.save(models.build("llama", num_hidden_layers=1), tmp_path_factory.mktemp("llama"))


def test_every_exported_type_has_a_case():
    assert {gguf_files.ARCHITECTURES[name][1] for name in CASES} | {"mistral"} == set(EXPORTED)


@pytest.mark.parametrize("name", cases("llama3", "qwen3moe", "gemma3", "gpt2", "gptneox"))
def test_the_file_is_arranged_as_llama_cpp_arranges_it(name, export, tmp_path):
    model, metadata, tensors = gguf_files.contents(name, "F32")
    path = export(models.save(model, tmp_path / "model"), "--gguf-type", "f32")
    found, found_tensors = read(path)
    assert found["general.architecture"] == metadata["general.architecture"]
    assert found_tensors.keys() == tensors.keys()
    for key, (expected, _) in tensors.items():
        np.testing.assert_allclose(found_tensors[key].squeeze(), expected.squeeze(), rtol=1e-5, err_msg=key)
    assert_same_logits(reference_model(spec_of(path), whole=True), model)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("cerebras-gpt", {}),
        pytest.param("mistral-window", {"sliding_window": None}, marks=pytest.mark.slow),
        pytest.param("neox", {"tie_word_embeddings": True}, marks=pytest.mark.slow),
    ],
)
def test_relatives_of_an_architecture_are_written_as_it(kind, changes, export, tmp_path):
    model = models.build(kind, num_hidden_layers=1, **changes)
    path = export(models.save(model, tmp_path / "model"), "--gguf-type", "f32")
    assert ("output.weight" in kinds(path)) == (kind != "cerebras-gpt")  # llama.cpp's NeoX needs a head of its own
    oracle.assert_scores_alike(shardwise.load(path), model, tolerance=0.02 if kind == "cerebras-gpt" else 5e-4)


@pytest.mark.parametrize("kind", ["f16", "bf16", "q8_0", "Q4_0"])
def test_each_type_is_rounded_as_gguf_rounds_it(kind, llama, export, monkeypatch):
    monkeypatch.setattr("shardwise.weights.sources.TILE_BYTES", 1024)
    path, wanted = export(llama, *["--gguf-type", kind] * (kind != "f16")), kind.upper()
    (metadata, found), types = read(path), kinds(path)
    assert gguf.LlamaFileType(metadata["general.file_type"]).name == f"MOSTLY_{wanted}"
    for key, (exact, _) in gguf_files.tensors_of(models.reference(llama), "llama", "F32").items():
        expected = "F32" if "norm" in key else "F16" if "ffn_down" in key and wanted[0] == "Q" else wanted
        code = gguf.GGMLQuantizationType[expected]
        assert types[key] == expected
        np.testing.assert_array_equal(found[key], gguf.dequantize(gguf.quantize(exact, code), code))


def test_bfloat16_is_the_default_where_float16_would_overflow(command, tmp_path):
    model = models.build("llama", num_hidden_layers=1)
    model.model.layers[0].mlp.down_proj.weight.data[-1, -1] = 1e5
    folder = models.save(model, tmp_path / "model")
    status, _, errors = command("export", folder, tmp_path / "a.gguf", "--gguf-type", "f16")
    assert status == 2 and "blk.0.ffn_down.weight is too large for float16. Use --gguf-type bf16" in errors
    assert list(tmp_path.iterdir()) == [folder]
    status, output, _ = command("export", folder, tmp_path / "a.gguf")
    assert status == 0 and "in bf16" in output and set(kinds(tmp_path / "a.gguf").values()) == {"BF16", "F32"}
    assert f"llama-quantize {tmp_path}/a.gguf {tmp_path}/a-Q4_K_M.gguf Q4_K_M" in output


def test_the_template_end_tokens_and_sampling_settings_are_kept(llama, export, tmp_path):
    folder, tokenizer = shutil.copytree(llama, tmp_path / "model"), models.byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_end|>", "<stop>", "<halt>"]})
    tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template = {"default": "{{ messages[0].content }}<stop>", "rag": "other"}
    tokenizer.save_pretrained(folder)
    settings = {"eos_token_id": [258, 259, 1, 260], "do_sample": True, "temperature": 2, "top_k": 7}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    path = export(folder)
    found, config = shardwise.load(path).tokenizer, spec_of(path).generation_config
    assert found.chat_template == tokenizer.chat_template
    assert_same_tokenizer(found, tokenizer, [*TEXTS, "a<think>b<stop> c"])
    assert found.decode([261, 259], skip_special_tokens=True) == "<think>"
    assert (sorted(config.eos_token_id), config.temperature, config.top_k) == ([1, 258, 259, 260], 2, 7)
    assert read(path)[0]["tokenizer.ggml.tokens"][-1] == "[PAD269]"


@pytest.mark.parametrize("pre", SPLITTINGS)
def test_each_way_of_splitting_is_recognised(pre):
    found = vocabulary_of(built(gguf_files.byte_vocabulary(), pre=pre), 270, [1])
    same = "llama-bpe" if pre == "glm4" else pre  # they differ only in their BOS, which a file states
    assert SPLITTINGS[found["tokenizer.ggml.pre"]] is SPLITTINGS[same]


@pytest.mark.parametrize("kind", ["byte-bpe-start", "byte-fallback", "gemma"])
def test_a_vocabulary_gives_the_tokenizer_that_it_describes(kind, tmp_path):
    original = vocabularies.save_gemmas(tmp_path) if kind == "gemma" else tokenizer_kinds.build(kind, tmp_path)
    metadata = {key: each for key, each in vocabulary_of(original, len(original) + 3, []).items() if each is not None}
    # SentencePiece adds a space to a text that begins with one, and transformers' Llama tokenizer does not.
    texts = [text.lstrip(" ") if kind == "byte-fallback" else text for text in TEXTS]
    assert_same_tokenizer(tokenizer_from("model.gguf", metadata), original, [*texts, "the harbour the tide"])


def test_a_tokenizer_that_a_file_cannot_describe_is_refused(llama, refusal, tmp_path):
    lower, stripping, ending = (models.byte_tokenizer() for _ in range(3))
    spaced = vocabularies.save_gemmas(tmp_path)
    spaced.add_tokens([AddedToken("▁▁", normalized=True)])  # it would cut runs of spaces, which llama.cpp merges
    lower.backend_tokenizer.normalizer = normalizers.Lowercase()
    stripping.add_tokens([AddedToken("<turn>", rstrip=True)])
    others = [tokenizer_kinds.build(kind, tmp_path) for kind in ("wordpiece", "unigram", "byt5")]
    assert [vocabulary_of(each, 270, []) for each in (stripping, spaced, *others)] == [None] * 5
    assert vocabulary_of(ending, 270, [5, 6]) and not vocabulary_of(ending, 270, [5, 6, 7])
    lower.save_pretrained(tmp_path / "lower")
    assert "how its tokenizer splits text" in refusal(llama, "--tokenizer", tmp_path / "lower")


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("opt", {}, "not one of transformers' own gemma, .*qwen3"),
        ("mistral-window", {}, "cannot state its sliding_window,"),
        ("llama-dynamic-rope", {}, "cannot state its rope_parameters,"),
        ("gpt2-unscaled", {}, "cannot state its scale_attn_weights,"),
        ("llama", {"hidden_act": "relu"}, "cannot state its hidden_act,"),
        ("gemma2-soft-caps", {}, "cannot state its query_pre_attn_scalar,"),
        ("gemma2-soft-caps", {"tie_word_embeddings": False}, "no place for its head"),
    ],
)
def test_a_model_that_would_answer_differently_is_refused(kind, changes, message, refusal, tmp_path):
    folder = models.save(models.build(kind, num_hidden_layers=1, **changes), tmp_path / "model")
    assert re.search(message, refusal(folder))


@pytest.mark.parametrize(
    ("flags", "name", "message"),
    [
        ("--gguf-type q4_k_m", "new/m.gguf", r"llama-quantize \S+/m.gguf \S+/m-Q4_K_M.gguf Q4_K_M"),
        ("--save-dtype float16", "new/m.gguf", "--save-dtype for a folder"),
        ("--save-dtype float16", "new/.gguf", "--save-dtype for a folder"),
        ("--load-in-4bit", "new/m.gguf", "--load-in-4bit has no effect on a GGUF file"),
        ("--gguf-type q8_0", "new", "only for a FILE.gguf"),
        ("--no-merge", "new", "only for a FILE.gguf"),
        ("--no-merge", "new/m.gguf", "is not one adapter"),
        ("--max-memory cpu=10MiB", "new/m.gguf", "Raise it with --max-memory cpu="),
        ("--dry-run", "taken.gguf", "exists already"),
        ("--dry-run", "taken.gguf/m.gguf", "cannot be written"),
    ],
)
def test_what_cannot_be_done_is_refused(flags, name, message, llama, refusal, tmp_path):
    (tmp_path / "taken.gguf").write_text("mine")
    assert re.search(message, refusal(llama, *flags.split(), name=name))
    assert (tmp_path / "taken.gguf").read_text() == "mine"


def test_a_full_disk_is_refused_and_a_dry_run_writes_nothing(llama, command, refusal, tmp_path, monkeypatch):
    status, output, _ = command("export", llama, tmp_path / "new/m.gguf", "--dry-run")
    assert status == 0 and "Plan: " in output and not any(tmp_path.iterdir())
    monkeypatch.setattr("shardwise.machine.disks.free_disk_space", lambda _: 1000)
    assert "With --gguf-type q8_0 it takes" in refusal(llama)


def test_a_kill_leaves_nothing_that_looks_whole(llama, export, command, tmp_path, monkeypatch):
    tracked = writing.tracked

    def copying(label, items):  # a kill leaves what is there at that moment, with no cleaning up
        for count, item in enumerate(tracked(label, items)):
            if count == len(items) - 1:
                shutil.copytree(tmp_path / "whole", tmp_path / "killed")
            yield item

    with monkeypatch.context() as patch:
        patch.setattr(writing, "tracked", copying)
        whole = export(llama, name="whole/m.gguf")
    [left] = (tmp_path / "killed").iterdir()
    assert left.name == ".m.gguf.partial" and "truncated" in command("generate", left, "Hi")[2]
    with left.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another process is writing" in command("export", llama, tmp_path / "killed/m.gguf")[2]
    assert export(llama, name="killed/m.gguf").read_bytes() == whole.read_bytes() and not left.exists()


@pytest.mark.parametrize(("kind", "factor"), [("f16", 1.01), ("q8_0", 1.02), ("q4_0", 1.3)])
def test_a_file_that_reads_back_as_another_model_is_not_kept(kind, factor, llama, command, tmp_path, monkeypatch):
    quantise = gguf.quantize
    monkeypatch.setattr(gguf, "quantize", lambda rows, code: quantise(rows * factor ** (rows.ndim - 1), code))
    status, _, errors = command("export", llama, tmp_path / "bad.gguf", "--gguf-type", kind)
    assert status == 2 and "is read back with other numbers" in errors and not any(tmp_path.iterdir())


def tuned(base, folder, **options):
    options = oracle.SGD | {"lora_rank": 2, "lora_alpha": 24} | options
    shardwise.train(model=base, data=oracle.uneven_examples(False, (14, 6)), output_dir=folder, **options)
    return folder


@pytest.mark.parametrize("name", cases("llama", "qwen3moe", "gpt2"))
def test_an_adapter_added_as_llama_cpp_adds_it_gives_the_merged_file(name, export, tmp_path):
    _, metadata, tensors = gguf_files.contents(name, "Q4_0")
    base = gguf_files.write(tmp_path / "base.gguf", metadata, tensors)
    run = tuned(base, tmp_path / "run", **EXPERTS if any("_exps" in key for key in tensors) else {})
    about, factors = read(export(run, "--no-merge", name="adapter.gguf"))
    assert (about["general.type"], about["adapter.type"]) == ("adapter", "lora")
    assert about["general.architecture"] == metadata["general.architecture"]
    (_, before), (_, after) = read(base), read(export(run, "--gguf-type", "f32"))
    assert before.keys() == after.keys() and any("_exps" in key for key in factors) == any(
        "_exps" in key for key in before
    )
    for key, weight in before.items():
        if f"{key}.lora_a" in factors:
            down, up = factors.pop(f"{key}.lora_a"), factors.pop(f"{key}.lora_b")
            assert np.abs(after[key] - weight).max() > 1e-4
            weight = weight + about["adapter.lora.alpha"] / up.shape[-1] * up @ down
        np.testing.assert_allclose(after[key].squeeze(), weight.squeeze(), atol=1e-6, err_msg=key)
    assert not factors
    assert_same_logits(*(reference_model(spec_of(each), whole=True) for each in (tmp_path / "model.gguf", run)))


@pytest.mark.parametrize("options", [{}, pytest.param({"load_in_4bit": True}, marks=pytest.mark.slow)])
def test_a_run_that_has_a_merged_model_gives_its_adapter(options, llama, export, tmp_path):
    run = tuned(llama, tmp_path / "run", **options)
    assert (run / "model").is_dir()
    files = [export(each, "--no-merge", name=f"{each.name}.gguf") for each in (run, run / "adapter")]
    assert files[0].read_bytes() == files[1].read_bytes() and set(kinds(files[0]).values()) == {"F32"}
    merged = [
        read(export(run / each, "--gguf-type", "f32", name=f"{each}-merged.gguf"))[1] for each in ("model", "adapter")
    ]
    for key, weight in merged[0].items():
        np.testing.assert_allclose(weight, merged[1][key], atol=1e-6)


def test_the_rounding_of_an_update_is_reported_as_for_a_folder(llama, command, tmp_path):
    run = tuned(llama, tmp_path / "run")

    def error(model, name, *flags):
        errors = command("export", model, tmp_path / name, *flags)[2]
        return [int(each) for each in re.findall(r"(\d+)% of the adapter's own update", errors)]

    [of_a_folder] = error(run, "folder", "--save-dtype", "bfloat16")
    for model in (run, run / "adapter"):
        assert error(model, f"{model.name}.gguf", "--gguf-type", "bf16") == [of_a_folder]
    assert error(run, "d.gguf", "--gguf-type", "q4_0")[0] > 10 * of_a_folder > 0
    assert error(run, "e.gguf", "--gguf-type", "f32") == []


@pytest.mark.parametrize(
    ("options", "part"),
    [
        ({"lora_modules_to_save": ["norm"]}, "norm.weight"),
        pytest.param({"lora_modules_to_save": ["lm_head"]}, "lm_head.weight", marks=pytest.mark.slow),
    ],
)
def test_an_adapter_that_llama_cpp_cannot_apply_is_refused(options, part, llama, refusal, tmp_path):
    errors = refusal(tuned(llama, tmp_path / "run", merge=False, **options), "--no-merge")
    assert re.search(rf"(?s)llama.cpp cannot change .*{part}.*Leave out --no-merge", errors)


@pytest.mark.slow
def test_the_text_model_of_a_wrapper_is_written(export, tmp_path):
    size = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = size | {"vocab_size": 270, "num_key_value_heads": 2, "head_dim": 8, "query_pre_attn_scalar": 8}
    vision = size | {"image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(text_config=text | {"initializer_range": 0.2}, vision_config=vision)
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    path = export(models.save(model, tmp_path / "model"), "--gguf-type", "f32")
    oracle.assert_scores_alike(shardwise.load(path), model)


@pytest.mark.slow
@pytest.mark.hub
def test_the_budget_that_a_refusal_offers_holds(tmp_path):
    arguments = "export", "HuggingFaceTB/SmolLM2-135M-Instruct", Path(tmp_path, "m.gguf"), "--gguf-type", "q8_0"
    budget = re.search(r"--max-memory (cpu=(\d+)MiB)", measured(*arguments, "--max-memory", "cpu=10MiB").errors)
    done = measured(*arguments, "--max-memory", budget[1])
    assert done.status == 0 and done.peak <= int(budget[2]) << 20, done.errors
