"""The metadata and tensors of a GGUF model, which may be split over several files."""

from collections.abc import Iterator

from shardwise.errors import ShardwiseError, first_line
from shardwise.formats.gguf.header import Contents, read_header
from shardwise.formats.gguf.location import GgufModel
from shardwise.formats.zero_fill import refuse_zero_fill
from shardwise.weights.open_file import OpenFile

_NOT_MODELS = {
    "adapter": "a LoRA adapter in GGUF. Use the PEFT adapter that it was converted from",
    "mmproj": "a projector for images or audio (mmproj). Give the language model's GGUF file, which came with it",
    "imatrix": "an importance matrix for llama-quantize. Give the model's GGUF file",
}


def read_contents(model: GgufModel) -> Contents:
    """Nothing is downloaded but the headers, so the tensors have numbers only if the model is at hand."""
    headers = list(read_headers(model))
    metadata = headers[0].metadata
    kind = "mmproj" if metadata.get("general.architecture") == "clip" else str(metadata.get("general.type"))
    if kind in _NOT_MODELS:
        raise ShardwiseError(f"{model.name} is {_NOT_MODELS[kind]}.")
    for number, header in enumerate(headers):
        found = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if found != (number, len(headers)):
            raise ShardwiseError(
                f"{header.name} is part {found[0] + 1} of {found[1]} of a split model.\n"
                f"Keep all parts in one folder, under their own names, which end as -00001-of-{found[1]:05d}.gguf does."
            )
        refuse_zero_fill({key: each.stored for key, each in header.tensors.items()}, header.name)
    tensors = {key: each for header in headers for key, each in header.tensors.items()}
    if len(headers) > 1 and len(tensors) != metadata.get("split.tensors.count"):
        raise ShardwiseError(f"The parts of {model.name} are not of one model. Download or copy them all again.")
    return Contents(model.name, metadata, tensors)


def read_headers(model: GgufModel) -> Iterator[Contents]:
    """Yields the contents of each part. The first has the model's metadata."""
    if not model.is_at_hand:
        yield from model.remote_headers
        return
    for part in model.parts():
        if (path := model.holder.find(part)) is None:
            raise model.lacks(part)
        label = model.name_of(part)
        try:
            file = OpenFile(path)  # first, so that a write after the header is read is noticed
            with path.open("rb") as stream:
                yield read_header(stream, label, file)
        except OSError as error:
            raise ShardwiseError(f"{label} cannot be read: {first_line(error)}.\nCheck it, and try again.") from error
