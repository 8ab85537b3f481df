"""What the command does before its imports, and undoes at its exit."""

import atexit
import gc
import importlib
import sys

import pytest

from shardwise import ShardwiseError, api
from shardwise.machine.importing import importing


def test_windows_gets_one_line_that_points_to_wsl(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "fcntl", None)
    status, _, errors = command("generate", "model", "The sky")
    assert status == 2 and "WSL" in errors and errors.count("\n") == 1
    with pytest.raises(ShardwiseError, match="WSL"):
        importlib.reload(api)


def test_nothing_stays_frozen_at_exit_for_nanobind_to_report(monkeypatch):
    calls, at_exit = [], []
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "transformers", raising=False)
        patch.setattr(atexit, "register", at_exit.append)
        patch.setattr(gc, "freeze", lambda: calls.append("freeze"))
        patch.setattr(gc, "unfreeze", lambda: calls.append("unfreeze"))
        with importing():
            _metaclass = type("nb_meta", (type,), {"__module__": "nanobind"})
        for function in at_exit:
            function()
    assert calls == ["freeze", "unfreeze"]
