import errno
import os

import pytest

from shardwise.weights.open_file import OpenFile


def send_only_to_sockets(*_):
    raise OSError(errno.ENOTSOCK, "Socket operation on non-socket")


@pytest.mark.parametrize("system", ["linux", "macos"])
def test_what_is_not_in_the_page_cache_is_read_ahead(tmp_path, monkeypatch, system):
    size = 8 << 20
    (tmp_path / "weights").write_bytes(os.urandom(size))
    file = OpenFile(tmp_path / "weights")
    os.fsync(file.descriptor)
    os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    if not file._is_missing(0):
        pytest.skip("this file system cannot drop its cache, or cannot tell")
    if system == "macos":
        monkeypatch.delattr(os, "RWF_NOWAIT")
        monkeypatch.setattr(os, "sendfile", send_only_to_sockets)
        assert file._is_missing(size // 2)
    file.read_ahead(0, size)
    file._reader.shutdown()
    assert not any(map(file._is_missing, range(0, size, 1 << 19)))
