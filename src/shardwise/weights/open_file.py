"""A weight file that is open, and reading it into the page cache ahead of its use."""

import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path


class OpenFile:
    """A file that stays the same one for its tensors, even if its name is given to another."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self._reader = ThreadPoolExecutor(1)  # its thread starts at the first miss
        self._queued = set[int]()

    def read_ahead(self, offset: int, size: int) -> None:
        """Returns at once. The page cache is not resident memory, so this takes nothing of the budget."""
        if size and offset not in self._queued and self._is_missing(offset + size // 2):
            self._queued.add(offset)
            self._reader.submit(self._read, offset, size)

    def _is_missing(self, offset: int) -> bool:
        try:
            os.preadv(self.descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
        except (OSError, AttributeError) as error:  # not every system or file system can tell
            return isinstance(error, BlockingIOError)
        return False

    def _read(self, offset: int, size: int) -> None:
        # This reads up to 2 GiB and copies nothing. posix_fadvise stops at the disk's read-ahead size.
        with suppress(OSError), Path(os.devnull).open("wb") as sink:
            os.sendfile(sink.fileno(), self.descriptor, offset, size)
        self._queued.discard(offset)
