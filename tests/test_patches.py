"""The suite notices a patch that nothing uses."""

from unittest import mock

import pytest

from shardwise.machine import disks
from shardwise.weights import sources
from tests.support import patches


def source_module(**names):
    module = type(pytest)("example")
    vars(module).update(names)
    exec("def limit(): return LIMIT\ndef doubled(): return 2 * limit()", vars(module))
    return module


def verdicts():
    found = list(patches.verdicts().values())
    patches.forget()
    return found


@pytest.mark.parametrize("runs", [False, True])
@pytest.mark.parametrize(("name", "value"), [("LIMIT", 3), ("limit", lambda: 3), ("limit", mock.Mock(return_value=3))])
@pytest.mark.parametrize("with_mock", [False, True])
def test_a_patch_is_used_only_if_code_reaches_it_in_time(name, value, runs, with_mock):
    module = source_module(LIMIT=1)
    if isinstance(value, mock.Mock):
        value.reset_mock()
    with mock.patch.object(module, name, value) if with_mock else pytest.MonkeyPatch.context() as patch:
        if not with_mock:
            patch.setattr(module, name, value)
        assert not runs or module.doubled() == 6
    assert module.doubled() == 2
    assert verdicts() == [runs]


def test_a_copy_of_a_constant_is_not_the_constant(monkeypatch):
    monkeypatch.setattr(source_module(LIMIT=1), "LIMIT", 3)
    assert source_module(LIMIT=1).limit() == 1
    with pytest.raises(AssertionError, match=r"LIMIT at test_patches\.py"):
        patches.assert_all_used()
    patches.forget()


def test_a_guard_fails_when_it_is_called_or_could_be_evaded(monkeypatch):
    module = source_module(LIMIT=1)
    monkeypatch.setattr(module, "limit", patches.forbidden("it was asked"))
    with pytest.raises(AssertionError, match="it was asked"):
        module.doubled()
    monkeypatch.setitem(vars(sources), "free_disk_space", disks.free_disk_space)
    with pytest.raises(AssertionError, match="would evade"):
        monkeypatch.setattr(disks, "free_disk_space", patches.forbidden("it was asked"))


def patch_and_use_on(rank):
    from torch import distributed

    with mock.patch.object(module := source_module(LIMIT=1), "LIMIT", 3):
        return distributed.get_rank() == rank and module.limit()


@pytest.mark.parametrize(("rank", "used"), [(1, True), (None, False)])
def test_one_rank_must_use_it(two, rank, used):
    two(patch_and_use_on, rank=rank)
    assert verdicts() == [used]
