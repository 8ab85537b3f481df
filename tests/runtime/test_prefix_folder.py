"""Prefixes outlast a process in --prefix-cache-folder, and a damaged or foreign file is only a miss."""

from pathlib import Path

import pytest
import torch

import shardwise
from shardwise import ShardwiseError
from shardwise.runtime.cache import folder as prefix_folder
from tests.support import models

HISTORY = [2 + at * 37 % 250 for at in range(200)]
NEXT_TURN = [*HISTORY[:-3], 5, 6, 7, 8]
slow = pytest.mark.slow


def saved(tmp_path, family="llama"):
    changes = {} if family == "mamba2" else {"max_position_embeddings": 400}
    return models.save(models.build(family, **changes | models.two_blocks(family)), tmp_path / "model")


def answer(model, prompt, **options):
    with shardwise.load(model, device="cpu", **options) as lm:
        return lm.generate([prompt], min_new_tokens=3, max_new_tokens=3, logprobs=True)[0][0]


def assert_same(found, expected):
    assert found.token_ids == expected.token_ids
    assert found.token_logprobs == pytest.approx(expected.token_logprobs, abs=1e-4)


@pytest.mark.parametrize(
    ("family", "cached"),
    [("gemma2-soft-caps", 192), ("lfm2", 184)]
    + [pytest.param(*each, marks=slow) for each in (("deepseek-v2", 192), ("falcon-h1", 184), ("mamba2", 184))],
)
def test_the_next_process_goes_on_from_the_folder(tmp_path, family, cached):
    model, kept = saved(tmp_path, family), tmp_path / "kept"
    answer(model, HISTORY, prefix_cache_folder=kept)
    assert (kept.stat().st_mode & 0o777, {each.stat().st_mode & 0o777 for each in kept.iterdir()}) == (0o700, {0o600})
    found = answer(model, NEXT_TURN, prefix_cache_folder=kept)
    assert found.cached_tokens == cached
    assert_same(found, answer(model, NEXT_TURN))


def test_a_damaged_file_is_a_miss_and_is_written_again(tmp_path):
    model, kept = saved(tmp_path), tmp_path / "kept"
    expected, lm = answer(model, HISTORY), shardwise.load(model, device="cpu", prefix_cache_folder=kept)

    def again():
        lm._session.model.context.cache = None
        return lm.generate([HISTORY], min_new_tokens=3, max_new_tokens=3, logprobs=True)[0][0]

    again()
    (first,), (second,) = kept.glob("0-64-*"), kept.glob("0-128-*")
    sound = second.read_bytes()
    flipped = [sound[:at] + bytes([sound[at] ^ 64]) + sound[at + 1 :] for at in (17, 25, 60, len(sound) // 2)]
    for damaged in (*flipped, b"", sound[:-12], sound[:500], first.read_bytes()):
        second.write_bytes(damaged)
        assert_same(found := again(), expected)
        assert found.cached_tokens == 64
        assert again().cached_tokens == 192
    for each in kept.iterdir():
        each.write_bytes(b"")
    assert [again().cached_tokens for _ in range(2)] == [0, 192]


def test_a_prompt_does_not_look_at_each_file_of_a_large_folder_again(tmp_path, monkeypatch):
    lm, looked = shardwise.load(saved(tmp_path), device="cpu", prefix_cache_folder=tmp_path / "kept"), []
    for at in range(100):
        (tmp_path / "kept" / f"0-64-{at}.prefix").touch()
    lm.generate([HISTORY], max_new_tokens=1)
    stat = Path.stat
    monkeypatch.setattr(Path, "stat", lambda path, **how: looked.append(path.suffix) or stat(path, **how))
    lm.generate([HISTORY[::-1]], max_new_tokens=1)
    assert 0 < looked.count(".prefix") < 20


def test_other_weights_or_another_dtype_are_a_miss(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.model.identity._ROWS_IN_ALL", 1)  # The changed row is not among those sampled.
    model, kept = saved(tmp_path), tmp_path / "kept"
    answer(model, HISTORY, prefix_cache_folder=kept)
    assert answer(model, HISTORY, prefix_cache_folder=kept, dtype="bfloat16").cached_tokens == 0
    changed, tokenizer = models.reference(model), models.byte_tokenizer()
    answer(changed, HISTORY, prefix_cache_folder=kept, tokenizer=tokenizer)
    with torch.no_grad():
        changed.model.layers[0].self_attn.k_proj.weight[1] += 1
    assert answer(changed, HISTORY, prefix_cache_folder=kept, tokenizer=tokenizer).cached_tokens == 0
    assert answer(models.save(changed, tmp_path / "changed"), HISTORY, prefix_cache_folder=kept).cached_tokens == 0


def test_the_folder_stays_in_its_budget_and_keeps_the_latest_beginning(tmp_path):
    model, options = saved(tmp_path), {"prefix_cache_folder": tmp_path / "kept", "max_memory": {"disk": 40_000}}
    with shardwise.load(model, device="cpu", **options) as lm:
        for prompt in (HISTORY[::-1], HISTORY):
            lm.generate([prompt], max_new_tokens=1)
            assert 30_000 < sum(each.stat().st_size for each in (tmp_path / "kept").iterdir()) <= 40_000
    assert answer(model, HISTORY, **options).cached_tokens == 128


def test_a_full_disk_is_noted_and_the_answer_is_given(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(prefix_folder, "_checksum", full)
    assert answer(saved(tmp_path), HISTORY, prefix_cache_folder=tmp_path / "kept").token_ids
    assert "No space left" in caplog.text and not list((tmp_path / "kept").iterdir())


def test_a_folder_that_others_read_is_refused_and_a_model_without_prefixes_says_so(tmp_path, checkpoint, caplog):
    (tmp_path / "notes.txt").touch()
    tmp_path.chmod(0o755)
    with pytest.raises(ShardwiseError, match="not private"):
        shardwise.load(checkpoint("gpt2"), prefix_cache_folder=tmp_path)
    with pytest.raises(ShardwiseError, match="is a file"):
        shardwise.load(checkpoint("gpt2"), prefix_cache_folder=tmp_path / "notes.txt")
    shardwise.load(checkpoint("t5"), prefix_cache_folder=tmp_path)
    assert "--prefix-cache-folder has no effect" in caplog.text
