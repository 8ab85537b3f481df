"""Which GGUF file a model's name and --gguf-file stand for, and what its parts hold."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath

from shardwise.errors import ShardwiseError, did_you_mean, some_of
from shardwise.formats.folder import ModelFolder, holds_weights
from shardwise.formats.gguf.header import Contents, read_header
from shardwise.formats.safetensors_file import unreadable
from shardwise.formats.zero_fill import refuse_zero_fill
from shardwise.weights.open_file import OpenFile

_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_ON_THE_HUB = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)/(?P<file>.+\.gguf)", re.IGNORECASE)
_TAGGED = re.compile(r"((hf|huggingface)\.co/)?(?P<holder>.+):(?P<tag>[\w.-]+)")
_NO_MODEL = re.compile(r"mmproj|(^|[/._-])imatrix(_\w+)?\.gguf$", re.IGNORECASE)
_MOST_LISTED = 40
_NOT_MODELS = {
    "adapter": "a LoRA adapter in GGUF. Use the PEFT adapter that it was converted from",
    "mmproj": "a projector for images or audio (mmproj). Give the language model's GGUF file, which came with it",
    "imatrix": "an importance matrix for llama-quantize. Give the model's GGUF file",
}


@dataclass(frozen=True, kw_only=True)
class GgufModel(ModelFolder):
    """A model that is all in a GGUF file. Its `name` includes the file's, so that the name alone finds it again."""

    holder: ModelFolder
    filename: str
    """Inside `holder`. For a split model, that of the first part."""

    @property
    def commit(self) -> str | None:
        return self.holder.commit

    @property
    def is_at_hand(self) -> bool:
        """Whether it needs no download."""
        return self.holder.is_local or all(map(self.holder.cached, self.parts()))

    def contents(self) -> Contents:
        """Nothing is downloaded but the headers, so the tensors have numbers only if the model is at hand."""
        headers = list(self.headers())
        metadata = headers[0].metadata
        kind = "mmproj" if metadata.get("general.architecture") == "clip" else str(metadata.get("general.type"))
        if kind in _NOT_MODELS:
            raise ShardwiseError(f"{self.name} is {_NOT_MODELS[kind]}.")
        for number, header in enumerate(headers):
            found = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
            if found != (number, len(headers)):
                raise ShardwiseError(
                    f"{header.name} is part {found[0] + 1} of {found[1]} of a split model.\n"
                    "Keep all parts in one folder, under their own names, "
                    f"which end as -00001-of-{found[1]:05d}.gguf does."
                )
            refuse_zero_fill({key: each.stored for key, each in header.tensors.items()}, header.name)
        tensors = {key: each for header in headers for key, each in header.tensors.items()}
        if len(headers) > 1 and len(tensors) != metadata.get("split.tensors.count"):
            raise ShardwiseError(f"The parts of {self.name} are not of one model. Download or copy them all again.")
        return Contents(self.name, metadata, tensors)

    def headers(self) -> Iterator[Contents]:
        """Yields the contents of each part. The first has the model's metadata."""
        return map(self._header, self.parts()) if self.is_at_hand else iter(self._remote_headers)

    @cached_property
    def _remote_headers(self) -> list[Contents]:
        """They are read from the hub once, without the weights."""
        return list(map(self._header, self.parts()))

    def _header(self, part: str) -> Contents:
        name = self.name.removesuffix(self.filename) + part
        if not self.is_at_hand:
            if header := self.holder.hub.read_start(part, partial(read_header, name=name)):
                return header
        elif path := self.holder.find(part):
            try:
                file = OpenFile(path)  # first, so that a write after the header is read is noticed
                with path.open("rb") as stream:
                    return read_header(stream, name, file)
            except OSError as error:
                raise unreadable(name, error) from error
        raise self.holder.lacks(part, f"lacks {part}. Check the name, or fetch that file.")

    def find(self, filename: str) -> None:
        """The files beside a GGUF file are no part of its model."""

    def files(self) -> list[str]:
        return []

    def parts(self) -> list[str]:
        return _parts(self.filename)


def named_gguf(folder: ModelFolder) -> GgufModel | None:
    """If the name is itself that of a GGUF file, on disk or in a repository, or is `repository:Q4_K_M`."""
    return folder if isinstance(folder, GgufModel) else _tagged_file(folder) or _named_file(folder)


def find_gguf(folder: ModelFolder, wanted: str | None) -> GgufModel | None:
    """None for a folder with other weights or no GGUF file, and for one that lacks the `wanted` file."""
    if named := named_gguf(folder):
        if wanted and _parts(PurePosixPath(wanted).name)[0] != PurePosixPath(named.filename).name:
            raise ShardwiseError(f"{folder.name} is a file already, and --gguf-file names another. Give only one.")
        return named
    if wanted:
        files = folder.files()
        may_hold_it = folder.cached(wanted) or wanted in files or not (folder.is_listed or holds_weights(files))
        return _model(folder, wanted) if may_hold_it else None
    if holds_weights(path.name for path in folder.on_disk.glob("*")):  # so the hub need not be asked for its files
        return None
    files = folder.files()
    models = _models_among(files)
    if not models or holds_weights(files):
        return None
    if len(models) > 1:
        raise ShardwiseError(
            f"{folder.name} holds {len(models)} GGUF models: {some_of(models, _MOST_LISTED)}.\n"
            "Choose one with --gguf-file NAME."
        )
    return _model(folder, models[0])


def lacks_gguf(folder: ModelFolder, wanted: str) -> ShardwiseError:
    models = _models_among(folder.files())
    remedy = f"Choose among {some_of(models, _MOST_LISTED)}." if models else "It has no GGUF file: leave that out."
    return ShardwiseError(
        f"{folder.name} has no {wanted}, which --gguf-file names.{did_you_mean(wanted, models)}\n{remedy}"
    )


def _tagged_file(folder: ModelFolder) -> GgufModel | None:
    """llama.cpp and Ollama choose a file by the quantisation in its name."""
    match = _TAGGED.fullmatch(folder.name)
    if not match or Path(folder.name).exists():
        return None
    holder, tag = replace(folder, name=match["holder"]), match["tag"]
    models = _models_among(holder.files())
    has_tag = re.compile(rf"(^|[/._-]){re.escape(tag)}([/.-]|$)", re.IGNORECASE)
    found = list(filter(has_tag.search, models))
    if len(found) == 1:
        return _model(holder, found[0])
    if not (found or holder.is_listed) and holder.hub.is_offline():
        raise holder.hub.unreachable(f"{tag} file")
    choices = some_of(found or models, _MOST_LISTED)
    remedy = f"Choose among {choices}, with --gguf-file NAME." if choices else "For a branch or tag, use --revision."
    raise ShardwiseError(f"{holder.name} has {len(found) or 'no'} GGUF files with {tag} in their name.\n{remedy}")


def _named_file(folder: ModelFolder) -> GgufModel | None:
    path = Path(folder.name)
    if path.is_file():  # Ollama and the hub's cache keep GGUF files under their hashes
        return _model(ModelFolder(str(path.parent)), path.name)
    if path.exists() or not _is_gguf(path.name):
        return None
    match = _ON_THE_HUB.fullmatch(folder.name)
    if match and not path.parent.exists():
        return _model(replace(folder, name=match["repository"]), match["file"])
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", folder.name) and not path.parent.exists():
        return None  # a repository's own name may end so
    raise ShardwiseError(f"There is no file {folder.name}. Check the path.")


def _is_gguf(filename: str) -> bool:
    return filename.lower().endswith(".gguf")


def _model(holder: ModelFolder, filename: str) -> GgufModel:
    filename = _parts(filename)[0]
    name = str(PurePosixPath(holder.name, filename))
    return GgufModel(name, holder.revision, holder.download_weights, holder=holder, filename=filename)


def _models_among(files: list[str]) -> list[str]:
    """A vision projector or an importance matrix counts only if there is nothing else, to be refused by name."""
    found = sorted({_parts(each)[0] for each in files if _is_gguf(each)})
    return [each for each in found if not _NO_MODEL.search(each)] or found


def _parts(filename: str) -> list[str]:
    """Lists all the files of the model that this file is a part of."""
    match = _PART.fullmatch(filename)
    if not (match and (count := int(match["count"]))):
        return [filename]
    return [f"{match['stem']}-{number:05d}-of-{count:05d}{match['suffix']}" for number in range(1, count + 1)]
