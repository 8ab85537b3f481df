"""An export's config.json is its base's, with only what we changed."""

import json
from dataclasses import replace

import pytest
import torch
import transformers

import shardwise
from shardwise.formats.folder import ModelFolder
from shardwise.model.edits import resized
from shardwise.model.export.config import config_settings
from shardwise.model.spec import from_folder, from_model
from tests.support import models


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())


def test_the_published_names_of_settings_survive_training_and_export(command, tmp_path):
    base = models.save(models.build("neox", vocab_size=258), tmp_path / "base")
    published = {key: value for key, value in settings_in(base).items() if key not in ("rope_parameters", "dtype")}
    published |= {"rotary_pct": 0.5, "rotary_emb_base": 500, "torch_dtype": "float32", "transformers_version": "4.24.0"}
    (base / "config.json").write_text(json.dumps(published))
    run, options = tmp_path / "run", {"data": [{"text": "words"}], "max_steps": 1, "lora_rank": 2, "dropout": 0.3}
    shardwise.train(model=base, output_dir=run, eos_token="<end>", **options)
    expected = published | {"vocab_size": 259, "eos_token_id": 258}
    assert settings_in(run / "model") == expected
    assert command("export", run / "adapter", tmp_path / "out", "--save-dtype", "bfloat16")[0] == 0
    assert settings_in(tmp_path / "out") == expected | {"torch_dtype": "bfloat16"}


def test_nothing_describes_the_files_that_the_base_had(checkpoint, command, tmp_path):
    assert command("export", checkpoint("llama"), tmp_path / "packed", "--load-in-8bit")[0] == 0
    packed = settings_in(tmp_path / "packed")
    assert packed["quantization_config"]["load_in_8bit"]
    (tmp_path / "packed/model.safetensors").rename(tmp_path / "packed/named.safetensors")
    (tmp_path / "packed/config.json").write_text(json.dumps(packed | {"transformers_weights": "named.safetensors"}))
    assert command("export", tmp_path / "packed", tmp_path / "wide")[0] == 0
    assert settings_in(tmp_path / "wide") == settings_in(checkpoint("llama")) | {"rope_theta": 10000.0}


def test_a_wrappers_text_settings_change_in_place(tmp_path):
    size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = size | {"vocab_size": 20, "num_key_value_heads": 1, "head_dim": 8}
    vision = size | {"image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    published = settings_in(tmp_path) | {"text_config": text | {"torch_dtype": "float32"}, "vision_config": vision}
    (tmp_path / "config.json").write_text(json.dumps(published))
    spec = from_folder(ModelFolder(str(tmp_path)))
    found = config_settings(replace(spec, config=resized(spec.config, 23)), torch.float16, packed=False)
    text |= {"torch_dtype": "float16", "vocab_size": 23}
    assert found == published | {"dtype": "float16", "text_config": text}


LINEAR = {"rope_type": "linear", "factor": 4.0}
PLAIN = {"rope_type": "default", "rope_theta": 500.0}


@pytest.mark.parametrize(
    ("kind", "rope", "earlier"),
    [
        ("llama", PLAIN | LINEAR, {"rope_theta": 500.0, "rope_scaling": LINEAR}),
        ("gpt_neox", PLAIN | {"partial_rotary_factor": 0.5}, {"rotary_emb_base": 500.0, "rotary_pct": 0.5}),
        (
            "gemma3_text",
            {"sliding_attention": PLAIN, "full_attention": LINEAR | {"rope_theta": 700.0}},
            {"rope_theta": 700.0, "rope_scaling": LINEAR, "rope_local_base_freq": 500.0},
        ),
    ],
)
def test_a_model_without_published_settings_gets_the_rotary_names_of_transformers_4(kind, rope, earlier):
    size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 6, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(kind, vocab_size=20, rope_parameters=rope, **size)
    spec = from_model(transformers.AutoModelForCausalLM.from_config(config))
    found = config_settings(spec, torch.float32, packed=False)
    assert {key: found.get(key) for key in earlier} == earlier
    del found["rope_parameters"]  # as transformers 4 ignores it
    assert type(config).from_dict(found).rope_parameters == config.rope_parameters
