"""An export has its base's side files: as they are, or with our changes written into them."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardwise
from shardwise.formats.folder import ModelFolder
from shardwise.model.export.side_files import SideFiles, own_code
from shardwise.model.spec import from_folder
from shardwise.model.tokenizer import load_tokenizer, state_of
from tests.support import models, vocabularies

KEPT = ("preprocessor_config.json", "processor_config.json", "LICENSE.txt")


def read(path):
    return json.loads(path.read_text())


def contents(folder, *left_out):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name not in left_out}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = size | {"vocab_size": len(vocabularies.save_gemmas(folder)), "num_key_value_heads": 1, "head_dim": 8}
    vision = size | {"image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(folder)
    for name in (*KEPT, "notes.json", "optimizer.pt"):
        (folder / name).write_text(json.dumps({"about": name}))
    return folder


def test_a_run_keeps_the_files_and_towers_that_other_tools_read_and_no_others(base, tmp_path):
    options = {"lora_rank": 2, "lora_target_modules": ["gate_proj"], "max_steps": 1}
    shardwise.train(model=base, data=[{"text": "The boat came in."}], output_dir=tmp_path, **options)
    ours = ("model.safetensors", "config.json", "generation_config.json", "README.md")
    assert contents(tmp_path / "model", *ours) == contents(base, *ours, "notes.json", "optimizer.pt")
    before, after = (load_file(folder / "model.safetensors") for folder in (base, tmp_path / "model"))
    assert before.keys() == after.keys() and any("vision_tower" in key for key in after)
    assert [key.split(".")[-2] for key in before if not torch.equal(before[key], after[key])] == ["gate_proj"]


def test_new_tokens_and_a_template_reach_every_file_by_every_route(base, tmp_path, command):
    chat = [{"role": "user", "content": "Boat"}, {"role": "assistant", "content": "tide"}]
    shardwise.train(model=base, data=[{"messages": chat}], output_dir=tmp_path / "run", lora_rank=2, max_steps=1)
    assert command("export", tmp_path / "run/adapter", tmp_path / "out")[0] == 0
    old = transformers.AutoTokenizer.from_pretrained(base)
    for folder in (tmp_path / "run/model", tmp_path / "run/adapter", tmp_path / "out"):
        new, config = transformers.AutoTokenizer.from_pretrained(folder), read(folder / "tokenizer_config.json")
        added = {token: index for token, index in new.get_vocab().items() if index >= len(old)}
        assert "<|assistant|>" in added
        assert added["<|assistant|>"] in new.apply_chat_template(chat, return_dict=False)
        assert new.encode("Boat 7") == old.encode("Boat 7")
        assert (folder / "tokenizer.model").read_bytes() == (base / "tokenizer.model").read_bytes()
        # transformers 4 and llama.cpp's converter go by this list, and the former fails on a list of extra tokens.
        listed = {each["content"]: int(key) for key, each in config["added_tokens_decoder"].items() if each["special"]}
        assert added.items() <= listed.items()
        assert not isinstance(config.get("extra_special_tokens"), list)


def test_another_tokenizer_comes_without_the_bases_vocabulary(base, tmp_path):
    other = models.byte_tokenizer()
    SideFiles(from_folder(ModelFolder(str(base))), other, trust_remote_code=False).write(tmp_path)
    assert contents(tmp_path).keys() == {*KEPT, "tokenizer.json", "tokenizer_config.json"}
    assert read(tmp_path / "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert state_of(transformers.AutoTokenizer.from_pretrained(tmp_path)) == state_of(other)


def test_files_that_went_during_training_do_not_lose_the_model(base, tmp_path, caplog):
    copy = shutil.copytree(base, tmp_path / "base")
    tokenizer = load_tokenizer(ModelFolder(str(copy)))
    files = SideFiles(from_folder(ModelFolder(str(copy))), tokenizer, trust_remote_code=False)
    shutil.rmtree(copy)
    files.write(tmp_path)
    assert "LICENSE.txt has been moved or removed" in caplog.text
    assert load_tokenizer(ModelFolder(str(tmp_path))).encode("Boat 7") == tokenizer.encode("Boat 7")


def test_a_models_own_code_is_found_through_its_imports(tmp_path):
    classes = {"AutoModel": "modeling.Model", "AutoConfig": "someone/else--remote.Config"}
    (tmp_path / "config.json").write_text(json.dumps({"auto_map": classes}))
    code = {"modeling": "from .layers import Layer", "layers": "from . import modeling", "remote": "", "train": ""}
    for name, text in code.items():
        (tmp_path / f"{name}.py").write_text(text)
    assert own_code(ModelFolder(str(tmp_path)), ["config.json"]).keys() == {"modeling.py", "layers.py"}
