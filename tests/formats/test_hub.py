"""Models on a hub that fails now and then, or cannot be reached."""

import itertools
import json
import logging
import threading

import pytest
from huggingface_hub import constants

import shardwise
from shardwise import ShardwiseError, progress
from shardwise.api.opening import open_model
from shardwise.formats import hub as repositories
from shardwise.formats.folder import ModelFolder
from shardwise.options.model import ModelOptions
from tests.support import gguf_files, models
from tests.support.hub import CUT, NAME, mock_hub

ENDS = [3, 7]
TEMPLATES = {"default": "{{ messages }}", "tools": "{{ tools }}"}
SHARD = "model-00002-of-00002.safetensors"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    model = models.build("gpt2")
    size = sum(each.nbytes for each in model.parameters())
    folder = models.save(model, tmp_path_factory.mktemp("published"), max_shard_size=size * 2 // 3)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ENDS}))
    (folder / "chat_template.jinja").write_text(TEMPLATES["default"])
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tools.jinja").write_text(TEMPLATES["tools"])
    (folder / "LICENSE").write_text("Do as you like.")
    return folder


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.push(published)
        yield hub


def opened(name=NAME, **options):
    return open_model(name, ModelOptions(**options))


def assert_whole(model):
    assert model.spec.has_numbers
    assert (model.spec.generation_config.eos_token_id, model.tokenizer.chat_template) == (ENDS, TEMPLATES)


@pytest.mark.parametrize(
    "filename", ["generation_config.json", "chat_template.jinja", "tokenizer_config.json", "adapter_config.json", SHARD]
)
def test_a_file_that_the_hub_fails_to_give_is_named(hub, filename):
    hub.failures[filename] = itertools.repeat(503)
    with pytest.raises(ShardwiseError, match=f"(?s)failed to supply.*503.*{filename}"):
        opened()


def test_side_files_are_not_left_out_when_the_hub_fails(hub):
    hub.failures["LICENSE"] = itertools.repeat(500)
    with pytest.raises(ShardwiseError, match="failed to supply the LICENSE"):
        ModelFolder(NAME).matching(["LICEN[CS]E*"])


def test_a_download_that_keeps_breaking_is_named(hub):
    hub.failures[SHARD] = itertools.repeat(CUT)
    with pytest.raises(ShardwiseError, match=f"failed to supply the {SHARD} of"):
        ModelFolder(NAME).tensors()


def test_errors_that_pass_are_retried(hub):
    hub.failures = {
        "/config.json": iter([503, 429]),
        f"/tree/{max(hub.commits)}": iter([502]),
        "/additional_chat_templates": itertools.repeat(503),  # transformers' own request for their list
        SHARD: iter([None, None, 503]),
    }
    assert_whole(opened())


@pytest.mark.parametrize("trouble", ["offline", "no connection", "errors"])
def test_a_cached_model_loads_without_the_hub(hub, monkeypatch, trouble):
    opened()
    if trouble == "errors":
        hub.failures[""] = itertools.repeat(503)
    elif trouble == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.shutdown()
        hub.server_close()
    assert_whole(opened())
    assert_whole(opened(revision=max(hub.commits)))


def test_offline_a_file_that_never_arrived_is_not_taken_for_missing(hub, monkeypatch):
    hub.failures["generation_config.json"] = itertools.repeat(503)
    with pytest.raises(ShardwiseError):
        opened()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ShardwiseError, match=r"generation_config\.json is not in the cache"):
        opened()


def test_a_push_in_the_middle_of_loading_changes_nothing(hub, checkpoint):
    first, other = max(hub.commits), checkpoint("llama")
    hub.on_download = lambda _: hub.push(other)
    model = opened()
    assert_whole(model)
    assert (model.folders[0].commit, ModelFolder(str(other)).commit) == (first, None)


def test_shards_arrive_side_by_side_with_progress_in_the_log(hub, caplog, monkeypatch):
    both = threading.Barrier(2, timeout=10)
    hub.on_download = lambda filename: filename.endswith(".safetensors") and both.wait()
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(repositories, "MIB", 1)
    with caplog.at_level(logging.INFO, "shardwise"):
        ModelFolder(NAME).tensors()
    size = sum(count for name, count in hub.sent.items() if name.endswith(".safetensors"))
    assert f"Downloaded MiB {size}/{size}" in caplog.text


def test_a_download_without_room_is_refused_before_it_starts(hub, monkeypatch):
    monkeypatch.setattr(repositories, "free_disk_space", lambda _: 20_000)
    with pytest.raises(ShardwiseError, match="HF_HUB_CACHE to a folder on a larger disk"):
        ModelFolder(NAME).tensors()
    assert SHARD not in hub.sent


@pytest.fixture
def gguf_hub(hub, tmp_path, monkeypatch):
    folder = tmp_path / "gguf"
    folder.mkdir()
    _, metadata, tensors = gguf_files.contents("llama", "Q8_0")
    variants = {
        "m-Q8_0": {},
        "m-Q8_0_L": {"general.architecture": "rwkv7"},
        "m-BF16": {"tokenizer.ggml.model": "unheard-of"},
    }
    for name, changes in variants.items():
        path = gguf_files.write(folder / f"{name}.gguf", metadata | changes, tensors)
        with path.open("ab") as stream:
            stream.write(bytes(2_000_000))
    hub.push(folder)
    return hub


def test_a_quantisation_after_a_colon_chooses_the_gguf_file(gguf_hub, monkeypatch):
    with pytest.raises(ShardwiseError, match=r"(?s)no GGUF files with F16.*m-BF16\.gguf"):
        opened(f"{NAME}:F16")
    spec = opened(f"{NAME}:q8_0").spec
    assert (spec.name, spec.has_numbers, [*gguf_hub.sent]) == (f"{NAME}/m-Q8_0.gguf", True, ["m-Q8_0.gguf"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened(f"hf.co/{NAME}:Q8_0").spec.has_numbers


@pytest.mark.parametrize(
    ("tag", "options", "message"),
    [("Q8_0_L", {}, "rwkv7"), ("BF16", {}, "unheard-of"), ("Q8_0", {"max_memory": {"cpu": "20MiB"}}, "Raise it with")],
)
def test_a_gguf_file_is_refused_from_its_header(gguf_hub, tag, options, message):
    with pytest.raises(ShardwiseError, match=message):
        shardwise.load(f"{NAME}:{tag}", **options)
    assert gguf_hub.sent.total() < 1_000_000


@pytest.mark.parametrize("failing", ["", ".gguf"])
def test_a_gated_gguf_file_gets_advice_to_log_in(gguf_hub, failing):
    gguf_hub.failures[failing] = itertools.repeat(403)
    with pytest.raises(ShardwiseError, match=r"(?s)is gated.*hf auth login"):
        shardwise.plan(f"{NAME}/m-Q8_0.gguf")


@pytest.mark.parametrize("name", ["/no/such", "./model", "runs/first/model", "my model", "./no.gguf", "./no:Q4_0"])
def test_a_mistyped_path_is_refused_as_one(hub, name):
    with pytest.raises(ShardwiseError, match="There is no file"):
        opened(name)
