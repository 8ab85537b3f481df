"""Which file a name and --gguf-file stand for: on disk, and in a repository that a mock hub serves."""

import shutil

import pytest

import shardwise
from shardwise import ShardwiseError
from shardwise.api.opening import open_model
from shardwise.formats.folder import ModelFolder
from shardwise.model.resolve import resolve
from shardwise.options.model import ModelOptions
from tests.support import gguf_files, oracle
from tests.support.hub import mock_hub

PARTS = [f"split/big-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A repository as they are published: one model in several quantisations, of which one is split."""
    folder = tmp_path_factory.mktemp("files")
    (folder / "split").mkdir()
    gguf_files.write(folder / "small.gguf", *gguf_files.contents("llama", "Q4_0")[1:])
    gguf_files.write(folder / "split/big.gguf", *gguf_files.contents("llama", "Q8_0")[1:], split_max_tensors=8)
    gguf_files.write(folder / "mmproj-f16.gguf", {"general.architecture": "clip"}, {})
    return folder


def opened(name, gguf_file=None):
    return resolve(ModelFolder(str(name)), trust_remote_code=False, gguf_file=gguf_file)[0]


def test_a_file_is_named_by_its_path_or_by_the_option(files):
    assert opened(files / "small.gguf").name == opened(files, "small.gguf").name == str(files / "small.gguf")


def test_a_folder_with_one_model_needs_no_option(files):
    assert opened(files / "split").name == str(files / PARTS[0])


def test_a_file_is_known_by_its_first_bytes(files, tmp_path):
    assert opened(shutil.copy(files / "small.gguf", tmp_path / "sha256-0123")).config.model_type == "llama"


def test_a_file_of_another_format_gets_advice_to_give_its_folder(checkpoint):
    with pytest.raises(ShardwiseError, match=r"(?s)not a GGUF file.*folder that holds its config"):
        opened(checkpoint("gpt2") / "model.safetensors")


def test_other_weights_come_first_unless_the_option_is_given(files, checkpoint, tmp_path):
    shutil.copy(files / "small.gguf", shutil.copytree(checkpoint("gpt2"), tmp_path / "both"))
    assert [opened(tmp_path / "both", each).config.model_type for each in (None, "small.gguf")] == ["gpt2", "llama"]


@pytest.mark.parametrize(
    ("name", "gguf_file", "message"),
    [
        ("", None, r"(?s)2 GGUF models: small.gguf, split/big-00001-of-00003.gguf.*--gguf-file"),
        ("", "smal.gguf", r"has no smal.gguf.*Did you mean small.gguf"),
        ("", "mmproj-f16.gguf", "projector"),
        ("absent.gguf", None, "There is no file"),
        ("small.gguf", "other.gguf", "Give only one"),
    ],
)
def test_a_wrong_choice_is_refused(files, name, gguf_file, message):
    with pytest.raises(ShardwiseError, match=message):
        opened(files / name, gguf_file)


def test_the_option_is_not_ignored_on_other_models(checkpoint):
    with pytest.raises(ShardwiseError, match="has no GGUF file"):
        opened(checkpoint("gpt2"), "model.gguf")


def test_any_part_of_a_split_model_gives_the_whole(files):
    found = {name: source.read() for name, source in opened(files / PARTS[1]).sources.items()}
    oracle.assert_same_weights(found, gguf_files.contents("llama", "Q8_0")[0].state_dict(), tolerance=0)


def test_a_missing_or_renamed_part_is_named(files, tmp_path):
    shutil.copytree(files / "split", tmp_path / "split")
    (tmp_path / PARTS[2]).rename(tmp_path / "alone.gguf")
    with pytest.raises(ShardwiseError, match=r"lacks big-00003-of-00003\.gguf"):
        opened(tmp_path / PARTS[0])
    with pytest.raises(ShardwiseError, match="part 3 of 3"):
        opened(tmp_path / "alone.gguf")


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.push(files)
        yield hub


def downloaded():
    snapshot = ModelFolder("some/model-GGUF").hub.snapshot
    return sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf"))


def test_only_the_chosen_file_of_a_repository_is_downloaded(hub):
    name = opened("some/model-GGUF", PARTS[0]).name
    assert downloaded() == PARTS
    assert opened(name).name == name == f"some/model-GGUF/{PARTS[0]}"  # as an adapter names its base


def test_a_plan_and_a_dry_run_download_nothing(hub, files):
    plans = [
        shardwise.plan(name, gguf_file="small.gguf", max_memory={"cpu": "64GiB"}) for name in ("some/model-GGUF", files)
    ]
    assert plans[0].memory_by_use["cpu"]["weights"] == plans[1].memory_by_use["cpu"]["weights"]
    assert open_model("some/model-GGUF/small.gguf", ModelOptions(), dry_run=True).tokenizer.eos_token_id == 1
    assert not downloaded()
