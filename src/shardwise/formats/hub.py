"""A model's repository on the Hugging Face hub, at one commit.

A file is missing only if the hub says so. Errors that may pass are retried, and then become a ShardwiseError.
"""

import glob
import io
import logging
import re
import threading
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from shardwise import compat
from shardwise.errors import ShardwiseError, first_line, some_of
from shardwise.machine.disks import free_disk_space
from shardwise.progress import Advance, progress
from shardwise.sizes import MIB, format_size

logger = logging.getLogger(__name__)

T = TypeVar("T")
_PAUSES = (0.5, 1.0, 2.0)
_LIBRARY_RETRIED_SECONDS = 10
_HEADER_CHUNK = MIB // 2


class Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        try:
            validate_repo_id(name)
        except errors.HFValidationError:
            raise ShardwiseError(
                f"There is no file or folder {name}.\nCheck the path, or give a name on the hub, such as owner/model."
            ) from None
        self.name, self._revision = name, revision or "main"
        self._is_pinned = re.fullmatch("[0-9a-f]{40}", self._revision) is not None

    @cached_property
    def _answer(self) -> str | Exception:
        """The commit that the hub names for the revision, or why it names none. The hub is asked once."""
        can_do_without = self._is_pinned or compat.cached_commit(self.name, self._revision) is not None
        try:
            return _retried(self._ask_commit, if_unreachable=not can_do_without)
        except Exception as error:  # the HTTP client's errors have no common base with the hub's
            return error

    def _ask_commit(self) -> str:
        """The hub names the commit in its answer about any file, even a missing one."""
        try:
            commit = self._metadata("config.json", self._revision).commit_hash
        except errors.HfHubHTTPError as error:
            if _trouble(error) != "missing":
                raise
            commit = error.response.headers.get("X-Repo-Commit")
        return commit or str(hub.model_info(self.name, revision=self._revision).sha)

    def _metadata(self, filename: str, revision: str) -> hub.HfFileMetadata:
        url = hub.hf_hub_url(self.name, filename, revision=revision)
        return hub.get_hf_file_metadata(url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)

    @cached_property
    def commit(self) -> str:
        """The commit that every file is read from. If the hub fails, it is the one that the cache recorded."""
        answer = self._revision if self._is_pinned else self._answer
        if isinstance(answer, str):
            return answer
        cached = compat.cached_commit(self.name, self._revision)
        if cached is None or isinstance(answer, errors.RevisionNotFoundError):
            raise self._refusal("config.json", answer) from answer
        if _status(answer):
            logger.warning("The hub answered %d for %s, so its cached copy is used.", _status(answer), self.name)
        return cached

    def is_offline(self) -> bool:
        """Whether the cache is all that there is. A hub that answers with an error does not count."""
        return isinstance(self._answer, Exception) and _trouble(self._answer) == "unreachable"

    @property
    def snapshot(self) -> Path:
        """The folder that holds whichever files have been downloaded. It may not exist yet."""
        return compat.hub_cache_folder(self.name) / "snapshots" / self.commit

    @cached_property
    def _cached_listing(self) -> list[str] | None:
        return compat.cached_listing(self.name, self.commit)

    @cached_property
    def listing(self) -> list[str] | None:
        """The names of all the files. None if the cache must do without the hub, or a mirror gives no lists."""
        if self._cached_listing is not None:
            return self._cached_listing
        if self.snapshot.is_dir() and isinstance(self._answer, Exception):
            return None
        return self._ask("list of files", partial(hub.list_repo_files, self.name, revision=self.commit))

    def file(self, filename: str) -> Path | None:
        """The local copy, downloaded if need be. None if the repository has no such file."""
        path = self.snapshot / filename
        if not path.is_file():
            if not self._may_have(filename):
                return None
            if not self._ask(filename, partial(hub.hf_hub_download, self.name, filename, revision=self.commit)):
                return None
        compat.record_commit(self.name, self._revision, self.commit)
        return path

    def _may_have(self, filename: str) -> bool:
        """Whether to ask the hub for a file that is not in the cache."""
        if self._cached_listing is not None:
            if filename in self._cached_listing and self.is_offline():
                raise self.unreachable(filename)
            return filename in self._cached_listing
        is_known_missing = hub.try_to_load_from_cache(self.name, filename, revision=self.commit) is not None
        return not (is_known_missing or self.is_offline())

    def download(self, filenames: Sequence[str]) -> None:
        """Fetches these files into the cache side by side, if the hub lists them and can be reached."""
        missing = [name for name in filenames if not (self.snapshot / name).is_file()]
        if not missing or self.listing is None or not {*missing} & {*self.listing} or self.is_offline():
            return
        patterns = list(map(glob.escape, missing))
        fetch = partial(hub.snapshot_download, self.name, revision=self.commit, allow_patterns=patterns)
        try:
            _retried(partial(self._download, fetch))
        except ShardwiseError:
            raise
        except Exception as error:
            left = [name for name in missing if not (self.snapshot / name).is_file()]
            raise self._refusal(some_of(left), error) from error

    def _download(self, fetch: Callable[..., Any]) -> None:
        new = [each for each in fetch(dry_run=True, tqdm_class=_bar(lambda *_: None)) if each.will_download]
        size, cache = sum(each.file_size or 0 for each in new), Path(hub.constants.HF_HUB_CACHE)
        if size > (free := free_disk_space(cache)):
            raise ShardwiseError(
                f"{self.name} is a download of {format_size(size)}, and {cache} has {format_size(free)} free.\n"
                "Make room there, or set HF_HUB_CACHE to a folder on a larger disk."
            )
        if new:
            names = some_of(sorted(each.filename for each in new))
            logger.info("Downloading %s of %s (%s).", names, self.name, format_size(size))
        with progress("Downloaded MiB", -(-size // MIB)) as advance:
            # The library's own bars show nothing in a log, so ours takes their place wherever it is shown.
            fetch(tqdm_class=_bar(advance) if logger.isEnabledFor(logging.INFO) else None)

    def read_start(self, filename: str, read: Callable[[IO[bytes]], T]) -> T | None:
        """Calls `read` on the remote file, of which only the parts that it reads are fetched. None if there is none."""

        def attempt() -> T:
            self._metadata(filename, self.commit)  # the file system below would report any refusal as a missing file
            files = hub.HfFileSystem(skip_instance_cache=True)
            remote = files.open(f"{self.name}/{filename}", "rb", revision=self.commit, cache_type="none")
            with io.BufferedReader(remote, _HEADER_CHUNK) as stream:
                return read(stream)

        return self._ask(filename, attempt) if self._may_have(filename) else None

    def _ask(self, what: str, request: Callable[[], T]) -> T | None:
        """Makes a request, and returns None if the hub says that there is no such thing."""
        try:
            return _retried(request)
        except ShardwiseError:
            raise
        except Exception as error:
            if _trouble(error) == "missing":
                return None
            raise self._refusal(what, error) from error

    def unreachable(self, what: str) -> ShardwiseError:
        return ShardwiseError(
            f"{self.name} is not a folder, its {what} is not in the cache, and the hub cannot be reached.\n"
            "Check the name, the connection and HF_HUB_OFFLINE, or give a folder that holds the model."
        )

    def _refusal(self, what: str, error: Exception) -> ShardwiseError:
        cause = _cause(error)
        if _trouble(error) == "unreachable" and self.is_offline():
            return self.unreachable(what)
        if _trouble(error) == "local":
            return ShardwiseError(
                f"The {what} of {self.name} cannot be put in the hub's cache: {first_line(cause)}.\n"
                "Set HF_HUB_CACHE to a folder that can be written, and has room."
            )
        if _may_pass(error):
            return ShardwiseError(
                f"The hub failed to supply the {what} of {self.name}, in several tries: {first_line(cause)}.\n"
                "Run this again later. The files that have arrived are kept."
            )
        if isinstance(cause, errors.GatedRepoError):
            return ShardwiseError(
                f"{self.name} is gated, and the hub did not supply it.\n"
                f"Ask for access at {hub.constants.ENDPOINT}/{self.name}, and run: hf auth login"
            )
        login = " For a private or gated model, run: hf auth login" if _status(error) else ""
        return ShardwiseError(
            f"{self.name} is not a folder, and the hub did not supply it: {first_line(cause)}.\n"
            f"Check the name and --revision.{login}"
        )


def _retried(request: Callable[[], T], *, if_unreachable: bool = True) -> T:
    for pause in _PAUSES:
        started = time.monotonic()
        try:
            return request()
        except Exception as error:
            # The library itself retries asking where a file is, for about half a minute, and then raises this.
            was_retried = isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError)
            was_retried = was_retried and time.monotonic() - started > _LIBRARY_RETRIED_SECONDS
            if was_retried or not _may_pass(error) or (_trouble(error) == "unreachable" and not if_unreachable):
                raise
        time.sleep(pause)
    return request()


def _cause(error: BaseException) -> BaseException:
    """The library reports most failed requests as a file that is not in the cache."""
    while isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError) and error.__cause__:
        error = error.__cause__
    return error


def _status(error: Exception) -> int | None:
    """The HTTP status, if the hub answered."""
    return getattr(getattr(_cause(error), "response", None), "status_code", None)


def _trouble(error: Exception) -> Literal["missing", "busy", "refused", "local", "unreachable"]:
    """Sorts a failed request. A file is missing only if the hub has the repository and the revision."""
    cause, status = _cause(error), _status(error)
    if status == 404 and not isinstance(cause, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
        return "missing"
    if status:
        return "busy" if status in (408, 429) or status >= 500 else "refused"
    if isinstance(cause, OSError) and cause.errno and not isinstance(cause, ConnectionError):
        return "local"
    return "refused" if isinstance(error, ValueError | ShardwiseError) else "unreachable"


def _may_pass(error: Exception) -> bool:
    return _trouble(error) == "busy" or (_trouble(error) == "unreachable" and not hub.constants.HF_HUB_OFFLINE)


def _bar(advance: Advance) -> type[tqdm]:
    """Makes a silent stand-in for the library's bars, which passes on each whole MiB that is written."""
    lock = threading.Lock()

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            self._counts_bytes, self._bytes = options.get("name") == "huggingface_hub.snapshot_download", 0
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            if self._counts_bytes:
                with lock:
                    whole, self._bytes = divmod(self._bytes + int(n or 0), MIB)
                    advance(whole, "")

    return Bar
