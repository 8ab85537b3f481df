"""Writes a GGUF file a tile at a time. The gguf library lays the file out and quantises."""

import math
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from shardwise.formats.gguf.matrix import block_of, gguf_library
from shardwise.progress import tracked
from shardwise.weights.experts import experts_of
from shardwise.weights.open_file import check_mapped_files
from shardwise.weights.sources import TensorSource


def _kind(key: str, source: TensorSource, wanted: str) -> str:
    """llama.cpp needs vectors, routers and positions in float32, and can quantise only rows of whole blocks."""
    if len(source.shape) == 1 or "ffn_gate_inp" in key or "position_embd" in key:
        return "F32"
    return "F16" if source.shape[-1] % block_of(wanted)[0] else wanted


def file_bytes(tensors: Mapping[str, TensorSource], wanted: str) -> int:
    blocks = ((source, *block_of(_kind(key, source, wanted))) for key, source in tensors.items())
    return sum(math.prod(source.shape) // numbers * size for source, numbers, size in blocks)


def write_gguf(path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, TensorSource], wanted: str) -> None:
    """`wanted` is the matrices' type, such as "Q8_0". A tensor that is too large for float16 raises OverflowError."""
    gguf = gguf_library()
    kinds = {key: gguf.GGMLQuantizationType[_kind(key, source, wanted)] for key, source in tensors.items()}
    with closing(gguf.GGUFWriter(path, metadata["general.architecture"])) as writer:
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if wanted == "F32" else f"MOSTLY_{wanted}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in metadata.items():
            if value not in (None, []) and key != "general.architecture":
                kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, kind)
        for key, source in tensors.items():
            writer.add_tensor_info(key, source.shape, None, file_bytes({key: source}, wanted), kinds[key])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        [stream] = writer.fout
        writer.write_padding(stream, stream.tell())
        for key, source in tracked("Writing", tensors.items()):
            matrices = experts_of(source) if len(source.shape) == 3 else [source]
            for _, tile in (each for matrix in matrices for each in matrix.tiles()):
                if kinds[key].name == "F16" and tile.half().isinf().any():
                    raise OverflowError(key)
                # gguf takes 16 rows at a time. Short ones keep its temporaries in the heap, which is faster.
                rows = tile.float().reshape(-1, math.gcd(tile.numel(), 1024)).contiguous()
                stream.write(gguf.quantize(rows.numpy(force=True), kinds[key]))
            writer.write_padding(stream, stream.tell())
    check_mapped_files()
