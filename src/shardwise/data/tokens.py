"""Text to token ids: prompts, pairs, and texts too long to tokenize in one call."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from shardwise.data.chat import ChatFormat
from shardwise.data.formats.forms import message_of
from shardwise.data.readers.rows import BadRow
from shardwise.errors import ShardwiseError
from shardwise.examples import shared_length
from shardwise.hf_internals import Tokenizer

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

_PIECE = 16_384  # characters; tokenizers need over a hundred bytes for each
_OVERLAP = 256
_WORD_END = re.compile(r"(?<=\S)\s|(?<=[^\x00-\x7f])(?=[^\w\s])")


def encode(tokenizer: Tokenizer, text: str, *, special: bool = False) -> list[int]:
    """With `special`, the tokenizer adds its start or end tokens."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ShardwiseError(
            f"A text holds {text[error.start]!r}, which is not a character. Save it as UTF-8."
        ) from None
    ids: list[int] = tokenizer.encode(text, add_special_tokens=special, verbose=False)
    return ids


def added_around(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before and after a text."""
    bare, full = encode(tokenizer, "a"), encode(tokenizer, "a", special=True)
    start = next(at for at in range(len(full) + 1) if full[at : at + len(bare)] == bare)
    return full[:start], full[start + len(bare) :]


def encode_long(tokenizer: Tokenizer, chunks: Iterable[str]) -> Iterator[list[int]]:
    """The ids of the joined chunks, a piece at a time.

    A tokenizer treats the two ends of its input specially. So each piece is tokenized after the end of the
    one before, whose ids are then dropped, and is cut only where the text that follows changes no id.
    """
    lead = text = ""
    skip = 0
    for chunk in (each[at : at + _PIECE] for each in chunks for at in range(0, len(each), _PIECE)):
        text += chunk
        if len(text) < _PIECE:
            continue
        whole = encode(tokenizer, lead + text)
        for cut in _cuts(text):
            ids = encode(tokenizer, lead + text[:cut])
            next_lead = text[cut - _OVERLAP : cut]
            lead_ids = encode(tokenizer, next_lead)
            if ids == whole[: len(ids)] and encode(tokenizer, next_lead + text[cut:]) == lead_ids + whole[len(ids) :]:
                yield ids[skip:]
                lead, text, skip = next_lead, text[cut:], len(lead_ids)
                break
    yield encode(tokenizer, lead + text)[skip:]


def _cuts(text: str) -> list[int]:
    last = len(text) - _OVERLAP
    word_ends = [match.start() for match in _WORD_END.finditer(text, last - 4 * _OVERLAP, last)]
    return word_ends[:-5:-1] or list(range(last, last - 8, -1))


def start_token(tokenizer: Tokenizer, configured: int | None) -> int:
    known = (configured, tokenizer.bos_token_id, tokenizer.eos_token_id)
    token = next((token for token in known if token is not None), None)
    if token is None:
        raise ShardwiseError("A prompt is empty, and the model has no start token. Give some text.")
    return int(token)


def require_template(tokenizer: Tokenizer) -> None:
    if not tokenizer.chat_template:
        raise ShardwiseError(
            "This model has no chat template, so it cannot take messages.\n"
            "Use generate with plain text, a chat model, or this one after training it on chats."
        )


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    if isinstance(prompt, str):
        if len(prompt) <= _PIECE:
            return encode(tokenizer, prompt, special=True)
        before, after = added_around(tokenizer)
        return [*before, *(token for ids in encode_long(tokenizer, [prompt]) for token in ids), *after]
    items: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(items, Sequence) and all(isinstance(item, Integral) for item in items):
        return [int(item) for item in items]
    if not (isinstance(items, Sequence) and all(isinstance(item, Mapping) for item in items)):
        raise ShardwiseError(f"{prompt!r:.60} is not a prompt. Give a string, token ids or a list of messages.")
    require_template(tokenizer)
    form = ChatFormat(tokenizer)
    try:
        messages = [replace(message_of(item), supervised=False) for item in items]
        return form.tokens(form.render(messages, generation_prompt=True, strict=False))[0]
    except BadRow as error:
        raise ShardwiseError(f"A prompt cannot be used: {error}.") from error


def encode_pair(tokenizer: Tokenizer, context: str, continuation: str) -> tuple[list[int], list[int]]:
    """The ids of the joined text, cut before the first token that holds any of the continuation."""
    before, _ = added_around(tokenizer)
    whole = encode(tokenizer, context + continuation)
    cut = shared_length(encode(tokenizer, context), whole)
    if continuation and cut == len(whole):  # the tokenizer swallowed it, as some do with spaces
        cut = max(cut - 1, 0)
    return before + whole[:cut], whole[cut:]
