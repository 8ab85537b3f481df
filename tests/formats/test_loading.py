import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwise
from shardwise import ShardwiseError
from shardwise.formats import folder as folders
from shardwise.weights import sources
from tests.support import models, oracle

ON_DISK = {"device_map": {"": "disk"}, "device": "cpu"}


@pytest.fixture
def altered(checkpoint, tmp_path):
    """A copy of a checkpoint whose tensors have been through a function."""

    def alter(name, change=lambda tensors: tensors):
        copy = shutil.copytree(checkpoint(name), tmp_path / name)
        save_file(change(load_file(checkpoint(name) / "model.safetensors")), copy / "model.safetensors")
        return copy

    return alter


def as_bin(folder, shards=1, transposed=False, **options):
    tensors = load_file(folder / "model.safetensors")
    if transposed:
        tensors = {
            key: each.T.contiguous().T if each.ndim == 2 else each.repeat_interleave(2)[::2]
            for key, each in tensors.items()
        }
    names = ["pytorch_model.bin"] if shards == 1 else [f"pytorch_model-{at}.bin" for at in range(shards)]
    weight_map = {key: names[at % shards] for at, key in enumerate(tensors)}
    for name in names:
        torch.save({key: tensors[key] for key in tensors if weight_map[key] == name}, folder / name, **options)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "model.safetensors").unlink()
    return folder


@pytest.mark.parametrize("placement", [{}, ON_DISK])
@pytest.mark.parametrize("family", ["gpt2", "gptj", "flan-t5"])
@pytest.mark.parametrize(
    "saving",
    [{}, {"shards": 3}, {"transposed": True}, {"_use_new_zipfile_serialization": False, "shards": 2}],
)
@pytest.mark.covering
def test_bin_files_are_read_in_place(altered, checkpoint, family, saving, placement, monkeypatch):
    monkeypatch.setattr(sources, "TILE_BYTES", 1500)  # so that every matrix has several tiles
    folder = as_bin(altered(family), **saving)
    before = sorted(folder.iterdir())
    oracle.assert_scores_alike(shardwise.load(folder, **placement), models.reference(checkpoint(family)))
    assert sorted(folder.iterdir()) == before


@pytest.mark.parametrize("placement", [{}, ON_DISK])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["gptj", "neox", "llama", "gpt2"])
@pytest.mark.covering
def test_half_precision_shards_match_float32_at_a_late_position(tmp_path, family, dtype, placement):
    folder = models.save(models.build(family, max_position_embeddings=1024).to(dtype), tmp_path, max_shard_size="20KB")
    lm, model = shardwise.load(folder, **placement | {"device": "cpu"}), models.reference(folder)
    oracle.assert_scores_alike(lm, model, [("many words " * 90, "and the last")])
    oracle.assert_generates_alike(lm, model, ["many words " * 90], max_new_tokens=3, num_beams=2)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
def test_wrappers_prefixes_are_dropped(altered, checkpoint, prefix):
    folder = altered("neox", lambda tensors: {prefix + key: each for key, each in tensors.items()})
    oracle.assert_scores_alike(shardwise.load(folder), models.reference(checkpoint("neox")))


def test_an_architecture_without_no_split_modules_keeps_its_blocks_whole(checkpoint, monkeypatch):
    monkeypatch.setattr(type(models.build("gpt2")), "_no_split_modules", None)
    blocks = [name for name in shardwise.load(checkpoint("gpt2")).plan.device_map if ".h." in name]
    assert blocks == [f"transformer.h.{at}" for at in range(4)]


def test_old_mask_and_rotary_buffers_are_passed_over(altered, checkpoint):
    old = {
        f"gpt_neox.layers.0.attention.{name}": torch.zeros(2) for name in ("bias", "masked_bias", "rotary_emb.inv_freq")
    }
    oracle.assert_scores_alike(
        shardwise.load(altered("neox", lambda tensors: tensors | old)), models.reference(checkpoint("neox"))
    )


KEY = "transformer.h.2.mlp.c_fc.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: {key: each for key, each in tensors.items() if key != KEY}, f"lacks {KEY}"),
        (lambda tensors: tensors | {KEY: torch.zeros(3, 3)}, rf"{KEY} with shape \[3, 3\]"),
        (
            lambda tensors: tensors | {KEY: tensors[KEY].sign().char()},
            f"{KEY} as torch.int8, and it has no quantization_config",
        ),
        (lambda tensors: tensors | {"v_head.weight": torch.zeros(1)}, "holds v_head.weight"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(altered, change, message):
    with pytest.raises(ShardwiseError, match=message):
        shardwise.load(altered("gpt2", change))


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_a_quantised_checkpoint_is_refused_by_name(altered):
    folder = altered("gpt2")
    edit_config(folder, quantization_config={"quant_method": "aqlm"})
    with pytest.raises(ShardwiseError, match="AQLM"):
        shardwise.load(folder)


def test_a_missing_untied_head_is_not_replaced_by_the_embedding(altered):
    folder = altered("flan-t5", lambda tensors: {key: each for key, each in tensors.items() if key != "lm_head.weight"})
    edit_config(folder, tie_word_embeddings=False)
    with pytest.raises(ShardwiseError, match=r"lacks lm_head\.weight"):
        shardwise.load(folder)


@pytest.mark.parametrize("kind", ["safetensors", "zip", "older"])
@pytest.mark.parametrize("damage", ["truncated", "empty", "absent", "pointer"])
def test_a_bad_shard_is_refused_by_name(altered, tmp_path, kind, damage):
    if kind == "safetensors":
        folder = models.save(models.build("gpt2"), tmp_path, max_shard_size="100KB")
        shard = next(folder.glob("model-00002-*"))
    else:
        folder = as_bin(altered("gpt2"), shards=2, _use_new_zipfile_serialization=kind == "zip")
        shard = folder / "pytorch_model-1.bin"
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
    shard.write_bytes({"truncated": shard.read_bytes()[:-200], "pointer": pointer}.get(damage, b""))
    if damage == "absent":
        shard.unlink()
    with pytest.raises(ShardwiseError, match=shard.name + (".*LFS" if damage == "pointer" else "")):
        shardwise.load(folder)


def test_a_pickle_that_would_run_code_is_refused(altered, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = as_bin(altered("gpt2"))
    torch.save({"weight": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(ShardwiseError, match=r"pytorch_model\.bin"):
        shardwise.load(folder)
    assert not (tmp_path / "ran").exists()


def test_a_folder_without_a_tokenizer_points_to_the_option(checkpoint, tmp_path):
    models.build("gpt2").save_pretrained(tmp_path)
    with pytest.raises(ShardwiseError, match="--tokenizer"):
        shardwise.load(tmp_path)
    assert shardwise.load(tmp_path, tokenizer=checkpoint("gpt2")).generate("Hi", max_new_tokens=1)


@pytest.mark.hub
def test_small_cerebras_models_borrow_a_tokenizer(tmp_path, caplog):
    models.build("cerebras-gpt", vocab_size=50257).save_pretrained(tmp_path / "Cerebras-GPT-111M")
    assert shardwise.load(tmp_path / "Cerebras-GPT-111M").tokenizer.encode("Hello world") == [15496, 995]
    assert "has no tokenizer" in caplog.text


@pytest.mark.parametrize("family", ["gpt2", "flan-t5"])
def test_a_built_model_is_used_and_left_as_it_was(family):
    model = models.build(family)
    classes = [type(module) for module in model.modules()]
    oracle.assert_generates_alike(
        shardwise.load(model, tokenizer=models.byte_tokenizer(), device="cpu"),
        model,
        num_beams=2,
        max_new_tokens=4,
    )
    assert [type(module) for module in model.modules()] == classes


@pytest.mark.parametrize("family", ["neox", "t5", "flan-t5", "mixtral", "bart"])
def test_export_writes_shards_that_transformers_loads(checkpoint, command, family, tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_SHARD_BYTES", 60_000)
    assert command("export", checkpoint(family), tmp_path / "out")[0] == 0
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    oracle.assert_same_weights(
        models.reference(tmp_path / "out").state_dict(), models.reference(checkpoint(family)).state_dict(), 0
    )
    oracle.assert_scores_alike(shardwise.load(tmp_path / "out"), models.reference(checkpoint(family)))
    assert command("export", checkpoint(family), tmp_path / "out")[0] == 2


def test_a_models_own_code_runs_only_when_asked(altered, checkpoint, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = altered("llama")
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    edit_config(
        folder, model_type="own", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    )
    with pytest.raises(ShardwiseError, match="--trust-remote-code"):
        shardwise.load(folder)
    oracle.assert_scores_alike(
        shardwise.load(folder, trust_remote_code=True, device="cpu"), models.reference(checkpoint("llama"))
    )
