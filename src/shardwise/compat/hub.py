"""The layout of the Hugging Face hub's cache, where huggingface_hub has no stable interface for it."""

from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, file_download


def hub_cache_folder(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE, file_download.repo_folder_name(repo_id=name, repo_type="model"))


def cached_commit(name: str, revision: str) -> str | None:
    """The commit that a branch or tag stood for when a file was last taken from it."""
    try:
        return (hub_cache_folder(name) / "refs" / revision).read_text().strip()
    except OSError:
        return None


def record_commit(name: str, revision: str, commit: str) -> None:
    """Lets a later process find this commit offline. A cache may be read-only."""
    with suppress(OSError):
        file_download._cache_commit_hash_for_specific_revision(str(hub_cache_folder(name)), revision, commit)


def cached_listing(name: str, commit: str) -> list[str] | None:
    """The names of all of a commit's files, which recent releases of the library keep after a parallel download."""
    try:
        return [each.path for each in huggingface_hub.get_cached_repo_tree(name, revision=commit)]
    except Exception:  # older releases have neither the function nor its error's class
        return None
