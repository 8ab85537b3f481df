"""An open weight file: reading it, noticing that it was modified, and filling the page cache ahead of its use."""

import ctypes
import io
import mmap
import os
import resource
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from shardwise.errors import ShardwiseError

_READ_BYTES = 1 << 18
_libc = ctypes.CDLL(None)


class _Mapped(threading.local):
    """The files that this thread has mapped since it last called `check_mapped_files`."""

    def __init__(self) -> None:
        self.files = weakref.WeakSet["OpenFile"]()


_mapped = _Mapped()
_open = weakref.WeakSet["OpenFile"]()


def largest_open_file() -> int | None:
    """Its descriptor. That file stands for the disk that holds the weights."""
    descriptors = [file.descriptor for file in _open if file.descriptor >= 0]
    return max(descriptors, key=lambda each: os.fstat(each).st_size, default=None)


@contextmanager
def closing_files_in(folder: Path) -> Iterator[None]:
    """Closes the files of this folder that are opened inside the block, even if something still refers to them.

    A file that is open keeps its space when it is deleted, and on NFS it keeps its folder too.
    """
    before = weakref.WeakSet(_open)
    yield
    for file in _open - before:
        if file.path.resolve().is_relative_to(folder.resolve()):
            file.drop_descriptor()


def check_mapped_files() -> None:
    """Call this before a result is given out. A mapping shows later writes, so its file is checked after use too."""
    if _mapped.files:
        files = list(_mapped.files)
        _mapped.files.clear()
        for file in files:
            file.check_unchanged()


class OpenFile:
    """It is read through one descriptor, so renaming, replacing or deleting the path does no harm.

    Once the process has used half of the descriptors that it may have, a file keeps none, and is opened for each use.
    """

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        self.path, self._full_path = path, path.resolve()
        self.descriptor = os.open(path, os.O_RDONLY) if descriptor is None else descriptor
        """It is -1 if none is kept."""
        self._close = weakref.finalize(self, os.close, self.descriptor)
        self.version = _version(self.descriptor)
        """It had this size and time of change when it was opened."""
        self._reader = ThreadPoolExecutor(1)  # its thread starts at the first miss
        self._queued = set[int]()
        _open.add(self)
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if descriptor is None and 0 < limit // 2 <= self.descriptor:  # the system gives out the lowest free number
            self.drop_descriptor()

    def drop_descriptor(self) -> None:
        """From here on, the file is opened for each use."""
        self.descriptor = -1
        self._close()

    @contextmanager
    def _opened(self) -> Iterator[int]:
        if self.descriptor >= 0:
            yield self.descriptor
            return
        try:
            descriptor = os.open(self._full_path, os.O_RDONLY)
        except OSError as error:
            raise ShardwiseError(
                f"{self.path} cannot be opened again: {error.strerror}.\n"
                "Leave a model's files in place while it is in use, or raise the limit on open files with ulimit -n."
            ) from error
        try:
            self._check_version(descriptor)
            yield descriptor
        finally:
            os.close(descriptor)

    def check_unchanged(self) -> None:
        if self.descriptor >= 0:
            self._check_version(self.descriptor)
        else:
            with suppress(FileNotFoundError):  # deleting a file changes nothing that was read from it
                self._check_version(self._full_path)

    def _check_version(self, file: int | Path) -> None:
        if _version(file) != self.version:
            _mapped.files.clear()  # this work ends here, and other models' work should not be blamed
            raise ShardwiseError(
                f"{self.path} was overwritten or truncated while its weights were in use.\n"
                "Put the original back, or wait until it is written, and run again. "
                "To replace a file that is in use, move another over it."
            )

    def map(self, offset: int, size: int) -> mmap.mmap:
        """A private mapping, which holds a descriptor of its own until it is freed."""
        try:
            with self._opened() as descriptor:
                window = mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY, offset=offset)
        finally:  # mapping past the end of a truncated file raises an error that does not name it
            self.check_unchanged()
        _mapped.files.add(self)
        return window

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Returns the number of bytes that were read."""
        if self.descriptor >= 0:  # this is called for each row of an embedding, where a `with` would cost time
            return os.preadv(self.descriptor, [buffer], offset)
        with self._opened() as descriptor:
            return os.preadv(descriptor, [buffer], offset)

    def read_pages(self, memory: memoryview, offset: int, size: int, *, direct: bool) -> None:
        """Reads at least `size` bytes into whole pages of memory, from the start of one of the file's pages.

        A `direct` read leaves nothing in the page cache, and the processor copies nothing.
        """
        count = 0
        with self._opened() as descriptor:
            if direct:
                same_file = f"/proc/self/fd/{descriptor}"  # Not every system and file system has direct reads.
                with suppress(OSError, AttributeError), io.FileIO(os.open(same_file, os.O_DIRECT)) as file:
                    count = os.preadv(file.fileno(), [memory], offset)
            if count < size:
                count = os.preadv(descriptor, [memory], offset)
        self.check_unchanged()
        if count < size:
            raise OSError(f"{self.path} gave {count} of {size} bytes")

    def read_ahead(self, offset: int, size: int) -> None:
        """Returns at once. The page cache is not resident memory, so this takes nothing of the budget."""
        if size and offset not in self._queued and self._is_missing(offset + size // 2):
            self._queued.add(offset)
            self._reader.submit(self._read, offset, size)

    def _is_missing(self, offset: int) -> bool:
        with self._opened() as descriptor:
            try:
                os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
            except BlockingIOError:
                return True
            except (OSError, AttributeError):  # macOS and some file systems have no read that refuses to wait
                return _is_page_missing(descriptor, offset)
        return False

    def _read(self, offset: int, size: int) -> None:
        with suppress(OSError, ShardwiseError), self._opened() as descriptor, Path(os.devnull).open("wb") as sink:
            try:  # This reads up to 2 GiB and copies nothing. posix_fadvise stops at the disk's read-ahead size.
                os.sendfile(sink.fileno(), descriptor, offset, size)
            except OSError:  # macOS sends only to sockets
                for start in range(offset, offset + size, _READ_BYTES):
                    os.pread(descriptor, _READ_BYTES, start)
        self._queued.discard(offset)


def _version(file: int | Path) -> tuple[int, int]:
    # Not the change time, which a rename, a new hard link or a chmod also moves.
    status = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
    return status.st_size, status.st_mtime_ns


def _is_page_missing(descriptor: int, offset: int) -> bool:
    """Asks whether a byte is outside the page cache, through a mapping that is never touched."""
    start, state = offset - offset % mmap.PAGESIZE, ctypes.c_ubyte(1)
    with suppress(OSError, ValueError), mmap.mmap(descriptor, 1, access=mmap.ACCESS_READ, offset=start) as page:
        address = ctypes.c_void_p(np.frombuffer(page, np.uint8).ctypes.data)
        _libc.mincore(address, ctypes.c_size_t(1), ctypes.byref(state))
    return not state.value & 1
