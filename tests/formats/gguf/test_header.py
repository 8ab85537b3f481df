"""The header's reader, against gguf's own, and on damaged files."""

import io
import random
import struct
import sys

import gguf
import numpy as np
import pytest

import shardwise
from shardwise import ShardwiseError
from shardwise.formats.folder import ModelFolder
from shardwise.formats.gguf.header import read_header
from shardwise.formats.gguf.tokenizer import gguf_tokenizer
from shardwise.model.resolve import resolve
from shardwise.weights.open_file import OpenFile
from tests.support import gguf_files


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    _, metadata, tensors = gguf_files.contents("llama", num_hidden_layers=1)
    more = {"general.tags": ["é", ""], "general.ratio": 0.25, "general.flag": True, "general.numbers": [-1, 2]}
    return gguf_files.write(tmp_path_factory.mktemp("gguf") / "model.gguf", metadata | more, tensors)


def read(data):
    return read_header(io.BytesIO(data), "model.gguf")


def opened(path):
    with path.open("rb") as stream:
        return read_header(stream, "model.gguf", OpenFile(path))


def test_it_reads_what_gguf_reads(path):
    ours, theirs = opened(path), gguf.GGUFReader(path)
    assert ours.metadata == {key: each.contents() for key, each in theirs.fields.items() if not key.startswith("GGUF.")}
    found = {key: (each.shape, each.kind, each.stored.offset, each.stored.nbytes) for key, each in ours.tensors.items()}
    assert found == {
        each.name: (tuple(each.shape[::-1]), each.tensor_type.name, each.data_offset, each.n_bytes)
        for each in theirs.tensors
    }


def test_another_alignment_is_followed(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_custom_alignment(256)
    writer.add_tensor("only", np.ones(3, np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    assert opened(tmp_path / "model.gguf").tensors["only"].stored.offset == 256


def test_a_file_that_is_cut_anywhere_is_refused(path):
    data = path.read_bytes()
    for length in [*range(40), *random.Random(0).sample(range(6000), 60), len(data) // 2, len(data) - 40]:
        with pytest.raises(ShardwiseError, match=r"model\.gguf is truncated or damaged"):
            read(data[:length])


@pytest.mark.parametrize(
    ("at", "written", "message"),
    [
        (0, b"tjgg", "is not a GGUF file"),
        (0, b"version https://git-lfs", "Git LFS pointer"),
        (4, struct.pack("<I", 1), "version 1"),
        (4, struct.pack("<I", 4), "(?s)version 4.*Upgrade"),
        (4, struct.pack(">I", 3), "big-endian"),
        (8, struct.pack("<Q", 2**60), "has a length of"),
        (24, struct.pack("<Q", 2**40), "has a length of"),
    ],
)
def test_other_formats_and_impossible_lengths_are_named(path, at, written, message):
    data = path.read_bytes()
    with pytest.raises(ShardwiseError, match=message):
        read(data[:at] + written + data[at + len(written) :])


@pytest.mark.parametrize(("code", "message"), [(999, "GGUF type 999"), (24, "as I8, which")])
def test_a_type_that_cannot_be_dequantised_is_named(path, code, message, tmp_path):
    data, key = bytearray(path.read_bytes()), b"token_embd.weight"
    struct.pack_into("<I", data, data.index(key) + len(key) + 4 + 2 * 8, code)
    (tmp_path / "model.gguf").write_bytes(data)
    with pytest.raises(ShardwiseError, match=f"token_embd.weight.*{message}"):
        shardwise.load(tmp_path / "model.gguf")


@pytest.mark.parametrize("trials", [40, pytest.param(1500, marks=pytest.mark.slow)])
def test_a_changed_byte_of_the_header_gives_no_traceback(path, trials, tmp_path):
    data, chance, refused = path.read_bytes(), random.Random(trials), 0
    end = min(each.stored.offset for each in opened(path).tensors.values())
    places = [*range(data.index(b"tokenizer.ggml.tokens") + 60), *range(data.index(b"tokenizer.ggml.eos"), end)]
    for _ in range(trials):
        at = chance.choice(places)
        (tmp_path / "model.gguf").write_bytes(data[:at] + chance.randbytes(1) + data[at + 1 :])
        try:
            gguf_tokenizer(resolve(ModelFolder(str(tmp_path)), trust_remote_code=False)[1][0])
        except ShardwiseError:
            refused += 1
    assert refused > trials / 2


def test_without_gguf_the_extra_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ShardwiseError, match="'gguf' extra"):
        shardwise.load(path)
