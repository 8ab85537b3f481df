"""Files of a model on the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
from transformers.utils import cached_file, has_file


def hub_commit(name: str, revision: str | None) -> str | None:
    """The commit that a revision stands for. The hub names it in its answer about any file, even a missing one."""
    try:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except RemoteEntryNotFoundError as error:
        commit: str | None = error.response.headers.get("X-Repo-Commit")
        return commit
    except LocalEntryNotFoundError:
        return None


def hub_has(name: str, filename: str, revision: str | None) -> bool:
    """Without downloading it. Offline, this says whether it is in the cache."""
    return bool(has_file(name, filename, revision=revision))


def hub_is_unreachable(name: str, filename: str, revision: str | None) -> bool:
    """For a file that `hub_file` did not find, which gives None both when it is absent and when we are offline."""
    try:
        cached_file(name, filename, revision=revision)
    except OSError as error:
        return isinstance(error.__cause__, FileNotFoundError)  # huggingface_hub's LocalEntryNotFoundError
    return False


def hub_file(name: str, filename: str, revision: str | None) -> str | None:
    """The local copy of a hub model's file, downloaded if need be. None if the model has no such file."""
    found: str | None = cached_file(name, filename, revision=revision, _raise_exceptions_for_missing_entries=False)
    return found
