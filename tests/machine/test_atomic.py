import errno
import fcntl

import pytest

from shardwise import ShardwiseError
from shardwise.machine.atomic import locked_folder


def test_a_lock_keeps_a_second_writer_out_and_leaves_no_file(tmp_path):
    with locked_folder(tmp_path, ""), pytest.raises(ShardwiseError, match="Taken"), locked_folder(tmp_path, "Taken"):
        pass
    with locked_folder(tmp_path, ""):
        assert not list(tmp_path.iterdir())


def test_a_file_system_without_locks_is_still_written(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with locked_folder(tmp_path, ""):
        (tmp_path / "result").touch()
    assert (tmp_path / "result").exists()
