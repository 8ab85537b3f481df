"""Fails a test that patches something which its code never uses, since that test does not check what it says.

This covers `MonkeyPatch.setattr` and `mock.patch`, also on ranks and in the simulator.

- A function must be called.
- Any other value must be read: a function outside the tests that looks its name up must run while it is in place.
- A guard, `forbidden(...)`, must not be called. No module of ours may evade it with a copy of the original.
- Patches inside `with optional():` are exempt. It is for a setting that many tests share and only some of them reach.
"""

import dis
import functools
import inspect
import pkgutil
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

_TESTS = str(Path(__file__).parents[1])
_PLUMBING = (__name__, "unittest.mock", "contextlib", "_pytest.monkeypatch")

_uses = {}
"""For each patch since `forget`, by its description: functions that each say whether one application was used."""
_unread = []
_exempt = []


class forbidden:
    """A replacement for a function that must not be called."""

    def __init__(self, complaint):
        self._complaint = complaint

    def __call__(self, *_, **__):
        raise AssertionError(self._complaint)


@contextmanager
def optional():
    _exempt.append(True)
    try:
        yield
    finally:
        _exempt.pop()


def forget():
    _uses.clear()
    _unread.clear()
    _trace_while_needed()


def verdicts():
    """Says of each patch since `forget` whether it was used."""
    return {patch: any(used() for used in uses) for patch, uses in _uses.items()}


def observed(function, /, *arguments, **options):
    """Calls a function in a helper process, and gives its result with the verdicts for `adopt`."""
    try:
        return function(*arguments, **options), verdicts()
    finally:
        forget()


def adopt(result, found):
    """Counts another process's patches as this test's. It is enough that one rank used a patch."""
    for patch, used in found.items():
        _uses.setdefault(patch, []).append(lambda used=used: used)
    return result


def assert_all_used():
    unused = [patch for patch, used in verdicts().items() if not used]
    assert not unused, f"These patches were never used (see tests/support/patches.py): {', '.join(unused)}"


def _watched(owner, name, value):
    """Registers a patch, and gives the value to put in place."""
    frame = sys._getframe()
    while frame.f_globals.get("__name__") in _PLUMBING:
        frame = frame.f_back
    # The interpreter itself reads the streams and hooks in `sys`, where no trace can see it.
    if _exempt or owner is sys or not frame.f_code.co_filename.startswith(_TESTS):
        return value
    if isinstance(value, forbidden):
        _assert_no_copies(owner, name)
        return value
    hits = []
    uses = _uses.setdefault(f"{name} at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}", [])
    if hasattr(value, "assert_called"):
        uses.append(lambda: value.called)
        return value
    uses.append(lambda: bool(hits))
    if inspect.isfunction(value) or (callable(value) and not inspect.isclass(value) and not inspect.isclass(owner)):

        @functools.wraps(value)
        def counted(*arguments, **options):
            hits[:] = [True]
            return value(*arguments, **options)

        return counted
    _unread.append((owner, name, value, hits))
    _trace_while_needed()
    return value


def _assert_no_copies(owner, name):
    if inspect.ismodule(owner):
        original = getattr(owner, name)
        ours = [module for key, module in sys.modules.items() if key.startswith("shardwise") and module is not owner]
        copies = [module.__name__ for module in ours if vars(module).get(name) is original]
        assert not copies or original.__module__ != owner.__name__, f"{copies} would evade the guard on {name}"


def _trace_while_needed():
    """Tracing is slow, so it ends with the last first read. A debugger's trace is left alone, and excuses all."""
    if sys.gettrace() in (None, _on_call):
        sys.settrace(_on_call if _unread else None)
        threading.settrace(_on_call if _unread else None)
        return
    while _unread:
        _unread.pop()[-1].append(True)


def _on_call(frame, *_):
    for entry in _unread:
        owner, name, value, hits = entry
        if name in frame.f_code.co_names and _reads(frame, owner, name) and vars(owner).get(name, value) is value:
            hits.append(True)
    if any(entry[-1] for entry in _unread):
        _unread[:] = [entry for entry in _unread if not entry[-1]]
        _trace_while_needed()


def _reads(frame, owner, name):
    if frame.f_code.co_filename.startswith(_TESTS) and not getattr(owner, "__module__", "").startswith("tests."):
        return False
    ways = {each.opname for each in dis.get_instructions(frame.f_code) if each.argval == name}
    return bool(ways & {"LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"}) or (
        "LOAD_GLOBAL" in ways and frame.f_globals is vars(owner)
    )


@functools.cache
def install():
    plain_setattr, plain_enter = pytest.MonkeyPatch.setattr, mock._patch.__enter__

    def checked_setattr(self, target, *rest, **options):
        if isinstance(target, str):
            path, _, name = target.rpartition(".")
            target, rest = pkgutil.resolve_name(path), (name, *rest)
        plain_setattr(self, target, rest[0], _watched(target, *rest), **options)

    def checked_enter(self):
        if self.new is not mock.DEFAULT:
            self.new = _watched(self.getter(), self.attribute, self.new)
            return plain_enter(self)
        return _watched(self.getter(), self.attribute, plain_enter(self))

    pytest.MonkeyPatch.setattr, mock._patch.__enter__ = checked_setattr, checked_enter
