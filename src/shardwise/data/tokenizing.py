"""Every text reaches the tokenizer through this module, in pieces of bounded size.

A tokenizer needs over a hundred bytes for each character that it is given, so one call on a text of a few
megabytes would break a budget.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, dropwhile, islice
from typing import NamedTuple

from shardwise.compat import Tokenizer
from shardwise.errors import ShardwiseError
from shardwise.model.languages import check_target_language, has_target_pieces

logger = logging.getLogger(__name__)

Span = tuple[int, int]

AT_ONCE = 1 << 16
"""A text of up to this many characters is tokenized in one call."""
_PIECE = 1 << 14
_LONGEST_PIECE = 1 << 17
_OVERLAP = 256
_WORD_END = re.compile(r"(?<=\S)\s|(?<=[^\x00-\x7f])(?=[^\w\s])")
_SURROGATE = re.compile("[\ud800-\udfff]")


class _Piece(NamedTuple):
    start: int
    text: str
    ids: list[int]
    overlap: int
    """Says how many of the first ids belong to the piece before."""


class Frame(NamedTuple):
    """Holds the tokens that a tokenizer puts before and after a text."""

    before: list[int]
    after: list[int]

    def inner(self, ids: Iterable[int]) -> Iterable[int]:
        """Drops the start token with which a text itself begins, as the frame has it already."""
        return dropwhile(self.before.__contains__, ids) if self.before else ids

    def around(self, ids: Iterable[int]) -> list[int]:
        return [*self.before, *self.inner(ids), *self.after]

    def cut(self, ids: Sequence[int], limit: int, side: str) -> list[int]:
        """Shortens framed ids as the tokenizer does: the text loses tokens on one side, and the frame stays."""
        if len(ids) <= limit:
            return list(ids)
        if side == "left":
            head = min(len(self.before), limit)
        else:
            is_closed = self.after and ids[-len(self.after) :][0] == self.after[0]
            head = max(limit - len(self.after), 0) if is_closed else limit
        return [*ids[:head], *ids[len(ids) - limit + head :]]


def half_character(text: str) -> str | None:
    """Returns the first lone surrogate, which is what a wrongly encoded byte or a broken escape becomes."""
    found = None if text.isascii() else _SURROGATE.search(text)
    return found[0] if found else None


def _checked(text: str) -> str:
    assert len(text) <= _LONGEST_PIECE + _PIECE + _OVERLAP
    if half := half_character(text):
        raise ShardwiseError(f"A text holds {half!r}, which is not a character. Save it as UTF-8.")
    return text


def encode(
    tokenizer: Tokenizer, text: str, *, special: bool = False, most: int | None = None, **options: bool
) -> list[int]:
    """With `special`, the tokenizer adds its start or end tokens. With `most`, reading stops after that many ids.

    With `target=True`, here and in `encode_long`, the text is an encoder-decoder model's target.
    """
    if len(text) <= AT_ONCE:
        return encode_batch(tokenizer, [text], special=special, **options)[0][:most]
    before, after = added_around(tokenizer, options.get("target", False)) if special else ([], [])
    return list(islice(chain(before, chain.from_iterable(encode_long(tokenizer, [text], **options)), after), most))


def encode_batch(
    tokenizer: Tokenizer, texts: Sequence[str], target: bool = False, special: bool = False, **options: bool
) -> list[list[int]]:
    """Tokenizes short texts, which are several times as fast together."""
    if not texts:
        return []
    if target:
        check_target_language(tokenizer)
    given = {"text_target" if target else "text": list(map(_checked, texts)), **options}
    return list(tokenizer(**given, add_special_tokens=special, return_attention_mask=False, verbose=False).input_ids)


def as_source(tokenizer: Tokenizer, target: Sequence[int]) -> Sequence[int]:
    """Returns the ids with which the encoder reads a text that was tokenized as a target."""
    if not has_target_pieces(tokenizer):
        return target
    return encode(tokenizer, tokenizer.decode(list(target), use_source_tokenizer=False))


def encode_long(tokenizer: Tokenizer, chunks: Iterable[str], **options: bool) -> Iterator[list[int]]:
    """Yields the ids of the joined chunks, a piece at a time."""
    return (piece.ids[piece.overlap :] for piece in _pieces(tokenizer, chunks, options))


def encode_with_spans(tokenizer: Tokenizer, text: str, offset: int, **options: bool) -> Iterator[tuple[int, Span]]:
    """Yields each id with the characters that it stands for, counted from `offset`."""
    for piece in [_Piece(0, text, [], 0)] if len(text) <= AT_ONCE else _pieces(tokenizer, [text], options):
        found = tokenizer(
            _checked(piece.text), add_special_tokens=False, return_offsets_mapping=True, verbose=False, **options
        )
        shift = offset + piece.start
        pairs = islice(zip(found["input_ids"], found["offset_mapping"], strict=True), piece.overlap, None)
        yield from ((token, (start + shift, end + shift)) for token, (start, end) in pairs)


def added_around(tokenizer: Tokenizer, target: bool = False) -> Frame:
    bare, full = (encode(tokenizer, "a", special=special, target=target) for special in (False, True))
    start = next(at for at in range(len(full) + 1) if full[at : at + len(bare)] == bare)
    return Frame(full[:start], full[start + len(bare) :])


def _pieces(tokenizer: Tokenizer, chunks: Iterable[str], options: dict[str, bool]) -> Iterator[_Piece]:
    """Cuts a text so that the pieces' ids are those of the whole.

    A tokenizer treats the two ends of its input specially. So each piece starts with the end of the one before,
    whose ids are then dropped, and is cut only where the text that follows changes no id.
    """

    def ids_of(text: str) -> list[int]:
        return encode_batch(tokenizer, [text], **options)[0]

    text, start, overlap, wanted, warned = "", 0, 0, _PIECE, False
    for chunk in (each[at : at + _PIECE] for each in chunks for at in range(0, len(each), _PIECE)):
        text += chunk
        if len(text) < wanted:
            continue
        whole = ids_of(text)
        for cut in _cuts(text):
            ids = ids_of(text[:cut])
            if ids != whole[: len(ids)]:
                continue
            lead = ids_of(text[cut - _OVERLAP : cut])
            if ids_of(text[cut - _OVERLAP :]) == lead + whole[len(ids) :]:
                yield _Piece(start, text[:cut], ids, overlap)
                text, start, overlap, wanted = text[cut - _OVERLAP :], start + cut - _OVERLAP, len(lead), _PIECE
                break
        else:
            wanted = min(2 * wanted, _LONGEST_PIECE)
            if len(text) >= _LONGEST_PIECE:
                if not warned:
                    logger.warning(
                        "A text runs for %s characters without a break between words. It is tokenized in parts, "
                        "so a few tokens where they meet may differ.",
                        f"{len(text):,}",
                    )
                yield _Piece(start, text, whole, overlap)
                text, start, overlap, warned = "", start + len(text), 0, True
    yield _Piece(start, text, ids_of(text), overlap)


def _cuts(text: str) -> list[int]:
    """Returns places near the end to try: the last word ends, or else the last few characters."""
    last = len(text) - _OVERLAP
    word_ends = [match.start() for match in _WORD_END.finditer(text, last - 4 * _OVERLAP, last)]
    return word_ends[:-5:-1] or list(range(last, last - 8, -1))
