"""Reads the formats of `encodings.toml`, which explains each key, and decodes their bits in torch."""

import math
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

LANES = 8
"""Triton's decoder loads a field once for this many neighbouring numbers."""
_FACTS = tomllib.loads(Path(__file__).with_name("encodings.toml").read_text())
ENCODED = frozenset(_FACTS["formats"])


@dataclass(frozen=True, eq=False)
class Field:
    block: list[int]
    bits: int
    byte: int = 0
    bit: int = 0
    to: int = 0
    steps: Sequence[list[int]] = ()

    def place(self, column: int) -> int:
        """Counts the bits from the start of a block to the field of one of its columns."""
        return 8 * self.byte + self.bit + sum(column // every % count * stride for every, count, stride in self.steps)

    @property
    def every(self) -> int:
        """This many neighbouring numbers share the field."""
        return self.steps[0][0] if self.steps else self.block[0]

    @cached_property
    def words(self) -> tuple[int, int, int]:
        """Gives the bits of an aligned word, the bits that the lanes' fields span, and the most words they are in."""
        word, span = 8 * math.gcd(self.block[1], 4), max(map(self.place, range(LANES))) - 8 * self.byte + self.bits
        latest = max((self.place(column) - self.bit) % word for column in range(0, self.block[0], LANES))
        return word, span, math.ceil((latest + span) / word)


@dataclass(frozen=True, eq=False)
class Factor:
    fields: tuple[Field, ...]
    part: int = 0
    entry: bool = False
    dtype: str = ""
    lookup: int = 0
    first: int = 0
    inverse: bool = False
    times: float = 1
    plus: float = 0


@cache
def encoding_of(name: str, has_table: bool) -> tuple[tuple[Factor, ...], ...]:
    """Gives the factors of a format's value, and those of its offset if it has one."""
    row = _FACTS["formats"][name]

    def factor(given: str | dict[str, Any]) -> Factor:
        facts = dict(_FACTS["factors"][given] if isinstance(given, str) else given)
        if (otherwise := facts.pop("otherwise", None)) and not has_table:
            return factor(otherwise)
        block = facts.pop("block", row["block"])
        return Factor(tuple(Field(block, **each) for each in facts.pop("fields", ())), **facts)

    return tuple(tuple(map(factor, row[term])) for term in ("value", "offset") if term in row)


def unpacked(stream: Tensor, bits: int) -> Tensor:
    """A byte for each code in these rows of bits, the lowest first. The rows may gain some codes of padding."""
    if bits == 8:
        return stream
    if 8 % bits == 0:
        return torch.stack([stream >> shift for shift in range(0, 8, bits)], 2).flatten(1).bitwise_and_(2**bits - 1)
    eights = functional.pad(stream, (0, -stream.shape[1] % bits)).unflatten(1, (-1, bits))  # the bytes of 8 codes
    codes = []
    for at, shift in (divmod(index * bits, 8) for index in range(8)):
        low = eights[..., at] >> shift
        codes.append(low | eights[..., at + 1] << 8 - shift if shift + bits > 8 else low)
    return torch.stack(codes, 2).flatten(1).bitwise_and_(2**bits - 1)


def dequantised(codes: Tensor, name: str, table: Tensor | None) -> Tensor:
    """Turns the bytes of blocks that hold their own scales into float32 [blocks, numbers]."""
    blocks = codes.reshape(-1, _FACTS["formats"][name]["block"][1])

    def joined(join: Any, coarse: Tensor, fine: Tensor) -> Any:
        return join(fine.unflatten(1, (coarse.shape[1], -1)), coarse[..., None]).flatten(1)

    terms = ([_factor(blocks, each, table) for each in term] for term in encoding_of(name, True))
    value, *offset = (reduce(lambda *both: joined(Tensor.mul_, *both), factors) for factors in terms)
    return joined(Tensor.add_, offset[0], value) if offset else value


def _factor(blocks: Tensor, factor: Factor, table: Tensor | None) -> Tensor:
    bits = reduce(Tensor.__or__, (_field(blocks, each) for each in factor.fields))
    if factor.dtype:
        dtype = getattr(torch, factor.dtype)
        bits = bits.to({1: torch.uint8, 2: torch.int16, 4: torch.int32}[dtype.itemsize]).view(dtype)
    if factor.lookup and table is not None:
        rows = table[factor.first :].float().view(-1, factor.lookup).squeeze(1)
        bits = rows.index_select(0, bits.flatten().int()).view(len(blocks), -1)
    numbers = bits.float() if factor.times == 1 else bits.float().mul_(factor.times)
    return numbers.add_(factor.plus) if factor.plus else numbers


def _field(blocks: Tensor, field: Field) -> Tensor:
    if field.steps == [[1, field.block[0], field.bits]] and field.bits == 8:
        return blocks[:, field.byte :]
    shifts, *places = _places(field, blocks.device)
    low, *high = (blocks.gather(1, each.expand(len(blocks), -1)) for each in places)
    found = (low | high[0].int() << 8 if high else low).bitwise_right_shift_(shifts).bitwise_and_(2**field.bits - 1)
    return (found.int() if field.to + field.bits > 8 else found).mul_(2**field.to) if field.to else found


@cache
def _places(field: Field, device: torch.device) -> list[Tensor]:
    """Gives each field's first bit within its byte, that byte, and the byte that it ends in if that can be another."""
    first = torch.tensor([field.place(column) for column in range(0, field.block[0], field.every)], device="cpu")
    low, high = first // 8, (first + field.bits - 1) // 8
    return [each.to(device) for each in ((first % 8).byte(), low, *([] if low.equal(high) else [high]))]
