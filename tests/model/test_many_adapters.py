"""Adapters that share one base, and are mixed in one batch. Each must give what PEFT gives with it alone."""

import copy
import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwise
from shardwise import ShardwiseError
from shardwise.api.opening import open_model
from shardwise.model.identity import model_identity
from shardwise.options.model import LoadOptions
from tests.support import gguf_files, layouts, models, oracle
from tests.support.simulated import streams

pytestmark = pytest.mark.shallow

SEARCH = {"max_new_tokens": 6, "min_new_tokens": 6}
PROMPTS = ["The sky above the port", "Hi"]


def targets_in(model):
    """Every linear layer of the blocks that PEFT and a shared base both take."""
    kinds, refused = (torch.nn.Linear, oracle.Conv1D), {"kv_b_proj"}
    if "mamba" in model.config.model_type or model.config.model_type in ("falcon_h1", "nemotron_h"):
        refused.add("out_proj")
    blocks = tuple(f"{name}." for name in layouts.block_names(model))
    names = [name for name, each in model.named_modules() if isinstance(each, kinds) and name.startswith(blocks)]
    return [name for name in names if name.rpartition(".")[2] not in refused]


def adapted(model, folder, seed=0, dtype=torch.float32, **config):
    """Saves a random adapter, and returns PEFT's model with it."""
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "init_lora_weights": False} | config)).eval()
    for name, weight in model.named_parameters():
        if ".lora_" in name:
            weight.data = weight.data.to(dtype).float()
    model.save_pretrained(folder)
    file = folder / "adapter_model.safetensors"
    save_file({key: each.to(dtype) for key, each in load_file(file).items()}, file)
    return model


def three_adapters(base, folder):
    """Returns PEFT's models by name, with the base under None, and the adapters' folders."""
    names = targets_in(base())
    configs = {
        "all": {"target_modules": names, "lora_alpha": 4},
        "patterns": {"target_modules": names[::2], "rank_pattern": {names[0]: 5}, "alpha_pattern": {names[2]: 20}},
        "rs": {"target_modules": names[1:4], "r": 3, "use_rslora": True, "dtype": torch.bfloat16},
    }
    found = {name: adapted(base(), folder / name, at, **each) for at, (name, each) in enumerate(configs.items())}
    return found | {None: base()}, {name: folder / name for name in configs}


def assert_mixes_as_peft(lm, peers, **search):
    rows = [{"prompt": prompt, "adapter": name} for prompt in PROMPTS for name in peers]
    expected = [oracle.generate(peers[row["adapter"]], row["prompt"], **SEARCH, **search) for row in rows]
    assert len({str(each) for each in expected}) > len(PROMPTS)
    for _ in range(2):  # the second call finds the prefixes of every adapter
        oracle.assert_same_completions(lm.generate(rows, **SEARCH, **search), expected)


def assert_cell_matches(folder, layout, scratch, *devices):
    peers, paths = three_adapters(lambda: models.reference(folder), scratch)
    lm = shardwise.load(folder, lora_modules=paths, **layouts.options_for(layout, folder, *devices))
    assert_mixes_as_peft(lm, peers)
    expected = [oracle.logprob(peers["patterns"], *pair) for pair in oracle.PAIRS]
    assert [each.logprob for each in lm.score(oracle.PAIRS, adapter="patterns")] == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(
    ("family", "layout"),
    [("gpt2", "resident"), ("llama", "disk"), ("t5", "resident"), ("qwen3-next", "half-on-disk")]
    + [
        pytest.param(family, layouts.HOST_LAYOUTS[at % 3], marks=pytest.mark.slow)
        for at, family in enumerate(models.FAMILIES | models.OTHERS | models.VARIANTS | models.HYBRIDS)
    ],
)
def test_each_row_gets_what_peft_gives_it_alone(checkpoint, family, layout, tmp_path):
    assert_cell_matches(checkpoint(family), layout, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["split", "mixed"])
def test_on_simulated_devices(simulator, checkpoint, layout, tmp_path):
    simulator(assert_cell_matches, checkpoint("llama"), layout, tmp_path, "sim:0", "sim:1")


def assert_graphs_follow_the_rows(folder, scratch):
    peers, paths = three_adapters(lambda: models.reference(folder), scratch)
    lm = shardwise.load(folder, lora_modules=paths, device="sim:0", dtype="float32")
    with streams.counting() as counts:
        assert_mixes_as_peft(lm, peers)
    assert counts.replays


def test_in_a_devices_graphs(simulator, checkpoint, tmp_path):
    simulator(assert_graphs_follow_the_rows, checkpoint("llama"), tmp_path)


@pytest.fixture(scope="module")
def llama(checkpoint, tmp_path_factory):
    folder = checkpoint("llama")
    return folder, *three_adapters(lambda: models.reference(folder), tmp_path_factory.mktemp("adapters"))


def test_with_beams_and_drafts(llama):
    folder, peers, paths = llama
    lm = shardwise.load(folder, lora_modules=paths, device_map={"": "disk"})
    assert_mixes_as_peft(lm, peers, num_beams=2)
    assert_mixes_as_peft(shardwise.load(folder, lora_modules=paths, device_map={"": "disk"}, speculate="self"), peers)


def test_a_call_picks_an_adapter_and_a_row_overrides_it(llama):
    folder, peers, paths = llama
    lm = shardwise.load(folder, lora_modules=paths)
    found = lm.generate(["Hi", {"prompt": "Hi", "adapter": "all"}], adapter="rs", **SEARCH)
    oracle.assert_same_completions(found, [oracle.generate(peers[name], "Hi", **SEARCH) for name in ("rs", "all")])
    assert "".join(lm.stream("Hi", adapter="rs", **SEARCH)) == found[0][0].text
    with pytest.raises(ShardwiseError, match=r"no adapter called 'other'\. Use one of: all, patterns, rs"):
        lm.generate("Hi", adapter="other")


def test_on_a_quantised_base(llama):
    folder, _, paths = llama
    lm = shardwise.load(folder, lora_modules=paths, load_in_4bit=True)
    found = lm.generate([{"prompt": "Hi", "adapter": name} for name in paths], **SEARCH)
    for (mixed,), path in zip(found, paths.values(), strict=True):
        ((alone,),) = shardwise.load(path, load_in_4bit=True).generate("Hi", **SEARCH)
        assert (mixed.token_ids, mixed.score) == (alone.token_ids, pytest.approx(alone.score, abs=0.02))


def test_on_a_gguf_file(tmp_path):
    model, *contents = gguf_files.contents("llama")
    peers, paths = three_adapters(lambda: copy.deepcopy(model), tmp_path)
    file = gguf_files.write(tmp_path / "model.gguf", *contents)
    lm = shardwise.load(file, lora_modules=paths, tokenizer=models.byte_tokenizer())
    assert_mixes_as_peft(lm, peers)


def test_a_plan_counts_the_adapters_at_their_own_size(llama):
    folder, _, paths = llama
    base, shared = (shardwise.load(folder, lora_modules=each) for each in ({}, paths))
    own = sum(each.nbytes for path in paths.values() for each in load_file(path / "adapter_model.safetensors").values())
    held = sum(each.nbytes for name, each in shared._session.root.named_buffers() if ".lora_" in name)
    weights = [lm._session.model.plan.memory_by_use["cpu"]["weights"] for lm in (base, shared)]
    assert own < held == weights[1] - weights[0] < 1.1 * own


def test_the_identity_covers_each_adapter_and_its_number(llama, tmp_path):
    folder, _, paths = llama
    scaled = shutil.copytree(paths["rs"], tmp_path / "scaled") / "adapter_config.json"
    scaled.write_text(json.dumps(json.loads(scaled.read_text()) | {"lora_alpha": 9}))
    orders = [(paths["all"], paths["rs"]), (paths["rs"], paths["all"]), (paths["all"], scaled.parent)]
    options = [LoadOptions(lora_modules=(f"a={one}", f"b={other}")) for one, other in [*orders, orders[0]]]
    found = [model_identity(open_model(folder, each).spec, None)["weights"] for each in options]
    assert len(set(found)) == 3 and found[0] == found[3]


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("llama", {"use_dora": True}, "use_dora"),
        ("llama", {"target_modules": ["lm_head"]}, "adapts lm_head, which cannot"),
        ("llama", {"target_modules": ["embed_tokens"]}, "adapts model.embed_tokens, which cannot"),
        ("mixtral", {"target_parameters": ["experts.down_proj"]}, "adapts a mixture's experts"),
        ("deepseek-v3", {"target_modules": ["kv_b_proj"]}, "kv_b_proj, which cannot"),
    ],
)
def test_what_cannot_be_mixed_is_refused(checkpoint, family, config, cause, tmp_path):
    adapted(models.reference(checkpoint(family)), tmp_path, **config)
    with pytest.raises(ShardwiseError, match=f"(?s){cause}.*(Give it as the model|Merge it)"):
        shardwise.load(checkpoint(family), lora_modules={"a": tmp_path})


def test_an_adapter_with_weights_of_its_own_is_refused_unless_they_are_the_bases(checkpoint, tmp_path):
    folder = checkpoint("llama")
    model = adapted(models.reference(folder), tmp_path, modules_to_save=["lm_head"])
    shardwise.load(folder, lora_modules={"a": tmp_path})
    model.lm_head.weight.data += 1
    model.save_pretrained(tmp_path)
    grown = models.reference(folder)
    grown.resize_token_embeddings(280, mean_resizing=False)
    adapted(grown, tmp_path / "grown")
    for path in (tmp_path, tmp_path / "grown"):
        with pytest.raises(ShardwiseError, match=r"has its own .*weight, as after training it in full"):
            shardwise.load(folder, lora_modules={"a": path})


def test_an_adapter_with_nan_is_refused(llama, tmp_path):
    file = shutil.copytree(llama[2]["all"], tmp_path / "bad") / "adapter_model.safetensors"
    save_file({key: each * torch.nan for key, each in load_file(file).items()}, file)
    with pytest.raises(ShardwiseError, match="bad has NaN or infinity"):
        shardwise.load(llama[0], lora_modules={"a": file.parent})


def test_another_base_is_noted_if_it_fits_and_otherwise_refused(llama, checkpoint, tmp_path, caplog):
    folder, _, paths = llama
    shardwise.load(folder, lora_modules=paths)
    assert "was trained with" not in caplog.text
    shardwise.load(shutil.copytree(folder, tmp_path / "copy"), lora_modules=paths)
    assert f"was trained with the base {folder}" in caplog.text
    with pytest.raises(ShardwiseError, match="Use the base that it was trained on"):
        shardwise.load(checkpoint("gpt2"), lora_modules=paths)


@pytest.mark.steps_only
def test_a_run_stands_for_its_adapter_until_its_base_changes(checkpoint, tmp_path, caplog):
    base, run = shutil.copytree(checkpoint("llama"), tmp_path / "base"), tmp_path / "run"
    settings = {"lora_rank": 2, "max_steps": 1, "merge": False, "load_in_8bit": True}
    shardwise.train(model=base, data=[{"text": "Some words"}], output_dir=run, **settings)
    shardwise.load(base, lora_modules={"a": run})
    assert "was trained with --load-in-8bit" in caplog.text
    models.save(models.build("llama", num_hidden_layers=2).half(), base)
    with pytest.raises(ShardwiseError, match="has other weights than"):
        shardwise.load(base, lora_modules={"a": run})


@pytest.mark.parametrize("given", ["folder", "=folder", "a=", ["a=one", "a=other"]])
def test_each_adapter_needs_a_name_of_its_own(given):
    with pytest.raises(ShardwiseError, match="NAME=PATH"):
        shardwise.load("model", lora_modules=given)
