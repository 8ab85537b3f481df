import dataclasses
import json
import shutil

import peft
import pytest
import torch

from shardwise import ShardwiseError, compat
from shardwise.formats.folder import ModelFolder
from shardwise.model.resolve import resolve
from tests.support import models

IDS = torch.tensor([[5, 9, 200, 31, 7]])
SMALL = {"r": 2, "target_modules": ["q_proj", "v_proj"]}


def assert_same_as_peft(folder, base):
    spec, _ = resolve(ModelFolder(str(folder)), False)
    ours = compat.build_empty(spec.model_class, spec.config, torch.float32)
    ours.load_state_dict({name: source.read() for name, source in spec.sources.items()}, assign=True)
    theirs = peft.PeftModel.from_pretrained(models.reference(base), folder).eval()
    with torch.no_grad():
        torch.testing.assert_close(ours(IDS).logits, theirs(input_ids=IDS).logits, atol=2e-4, rtol=0)


def save_adapter(base, folder, **settings):
    adapted = peft.get_peft_model(models.reference(base), peft.LoraConfig(**SMALL | settings))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad or ".lora_" in name:
            parameter.data.add_(0.1 * torch.randn(parameter.shape, generator=generator))
    adapted.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    model = models.build("llama", num_hidden_layers=2, attention_bias=True, tie_word_embeddings=True)
    return models.save(model, tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def plain(base, tmp_path_factory):
    return save_adapter(base, tmp_path_factory.mktemp("plain"))


@pytest.fixture
def edited(plain, tmp_path):
    """A copy of the plain adapter with changes to its config, and only the keys in `only` if that is given."""

    def edit(only=None, **changes):
        folder = shutil.copytree(plain, tmp_path / "adapter")
        config = json.loads((folder / "adapter_config.json").read_text()) | changes
        (folder / "adapter_config.json").write_text(json.dumps({key: config[key] for key in only or config}))
        return folder

    return edit


def test_every_field_of_pefts_config_is_classified():
    from shardwise.model.lora.config import KEYS, LoraSettings

    fields = {field.name: field for field in dataclasses.fields(peft.LoraConfig)}
    assert fields.keys() - {*LoraSettings.model_fields, *KEYS["harmless"], *KEYS["refused"]} == set()
    starts = str(fields["init_lora_weights"].type).split("'")[1::2]
    assert starts and all(start.startswith((*KEYS["plain_starts"], *KEYS["base_changing_starts"])) for start in starts)


@pytest.mark.parametrize(
    "settings",
    [
        {"bias": "all", "lora_dropout": 0.5, "task_type": "CAUSAL_LM", "use_qalora": True},
        {"bias": "lora_only", "layers_to_transform": 1, "layers_pattern": "layers", "init_lora_weights": "orthogonal"},
        {"init_lora_weights": "mica", "target_modules": "all-linear", "exclude_modules": ["up_proj"]},
        {"init_lora_weights": "nora", "target_modules": r".*\.0\..*_proj"},
        {"velora_config": {"num_groups": 2}, "init_lora_weights": "gaussian"},
        {"monteclora_config": {}},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=lambda settings: "-".join(settings),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_gives_pefts_logits(base, tmp_path, settings):
    assert_same_as_peft(save_adapter(base, tmp_path, **settings), base)


@pytest.mark.parametrize(
    "changes",
    [
        {"only": ["r", "lora_alpha", "target_modules", "peft_type", "base_model_name_or_path"], "lora_alpha": 3},
        {"only": ["r", "peft_type", "base_model_name_or_path"]},
        {"merge_weights": True, "enable_lora": None, "init_lora_weights": "eva", "fan_in_fan_out": True},
        {"target_modules": ["q_proj"]},
        {"exclude_modules": ".*1.self_attn.v_proj"},
        {"layers_to_transform": [0]},
    ],
    ids=lambda changes: "-".join(changes),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_config_that_peft_did_not_write_is_read_as_peft_reads_it(base, edited, changes):
    assert_same_as_peft(edited(**changes), base)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora: DoRA rescales"),
        ({"kasa_config": {}}, "kasa_config: KaSA changes the base"),
        ({"use_bdlora": {"nblocks": 2}}, "use_bdlora: .* diagonal blocks"),
        ({"arrow_config": {"top_k": 2}}, "arrow_config: it routes(.|\n)*with PEFT itself"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4: that start changes the base"),
        ({"init_lora_weights": "novel"}, "novel: that start is unknown"),
        ({"use_novelty": True}, "use_novelty: that setting is unknown"),
        ({"peft_type": "IA3"}, "adapter with IA3"),
        ({"only": ["r"]}, "no peft_type"),
        ({"lora_alpha": "large"}, "for lora_alpha"),
        ({"alpha_pattern": {"(": 2}}, "bad pattern"),
    ],
)
def test_more_than_plain_lora_is_refused_by_name(edited, changes, message):
    with pytest.raises(ShardwiseError, match=message):
        resolve(ModelFolder(str(edited(**changes))), False)
