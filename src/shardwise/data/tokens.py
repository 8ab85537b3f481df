"""Token ids for prompts, and for pairs of a context and a continuation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from shardwise.compat import Tokenizer
from shardwise.data.chat.form import ChatFormat
from shardwise.data.forms.messages import chat_of, messages_of, role_of
from shardwise.data.readers.rows import BadRow
from shardwise.data.remarks import Remarks
from shardwise.data.tokenizing import added_around, encode
from shardwise.errors import ShardwiseError
from shardwise.runtime.examples import shared_length

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

MOST_TOKENS = 1 << 18
"""This is the longest prompt for a model whose context has no limit."""


class TooLong(ShardwiseError):
    """A text is so far past the limit that its tokens were not all counted."""


def _most_counted(context: int | None) -> int:
    """Counting goes some way past the context, so that callers can report a near miss exactly."""
    return MOST_TOKENS if context is None else 2 * context + 4096


def _within_limit(ids: list[int], context: int | None) -> list[int]:
    if len(ids) > (most := _most_counted(context)):
        limit = "which is the limit" if context is None else f"and the model's context holds {context}"
        raise TooLong(f"A text has over {most:,} tokens, {limit}.\nShorten it.")
    return ids


def encode_text(
    tokenizer: Tokenizer, text: str, context: int | None, *, special: bool = False, target: bool = False
) -> list[int]:
    """A text that is far longer than `context` tokens is refused without being read to its end."""
    return _within_limit(
        encode(tokenizer, text, special=special, most=_most_counted(context) + 1, target=target), context
    )


def start_token(tokenizer: Tokenizer, configured: int | None) -> int:
    known = (configured, tokenizer.bos_token_id, tokenizer.eos_token_id)
    token = next((token for token in known if token is not None), None)
    if token is None:
        raise ShardwiseError("A prompt is empty, and the model has no start token. Give some text.")
    return int(token)


class Messages(list[Any]):
    """Holds a chat prompt, with the `tools` and `chat_template_kwargs` of its row."""

    def __init__(self, messages: Iterable[Any], row: Mapping[str, Any]) -> None:
        super().__init__(messages)
        self.row = row


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and all(isinstance(item, Mapping) for item in prompt)


def as_chat(prompt: Prompt) -> Prompt:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def with_system(prompt: Prompt, system: str, remarks: Remarks) -> Prompt:
    if not is_chat(turns := as_chat(prompt)):
        raise ShardwiseError(f"--system needs text or messages, and a prompt is {prompt!r:.60}. Leave it out.")
    if role_of(turns[0]) in ("system", "developer"):
        remarks.note("system", "A chat that has its own system message keeps that, in place of --system.")
        return turns
    return Messages([{"role": "system", "content": system}, *turns], getattr(turns, "row", {}))


def encode_prompt(
    tokenizer: Tokenizer,
    prompt: Prompt,
    context: int | None = None,
    remarks: Remarks | None = None,
    chat_format: Callable[[], ChatFormat] | None = None,
    continued: bool | None = None,
) -> list[int]:
    """`remarks` is told of any part of the messages that the model will not see.

    A last message of the assistant's is left open for the model to go on with, unless `continued` is False.
    """
    if isinstance(prompt, str):
        ids = encode_text(tokenizer, prompt, context, special=True)
        if len(ids) > 1 and ids[0] == ids[1]:  # the text may itself begin with the start token
            return added_around(tokenizer).around(encode_text(tokenizer, prompt, context))
        return ids
    items: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(items, Sequence) and all(isinstance(item, Integral) for item in items):
        return [int(item) for item in _within_limit(list(items[: _most_counted(context) + 1]), context)]
    if not (isinstance(items, Sequence) and all(isinstance(item, Mapping) for item in items)):
        raise ShardwiseError(f"{prompt!r:.60} is not a prompt. Give a string, token ids or a list of messages.")
    assert chat_format is not None, "a caller that may be given messages says how they are rendered"
    form, remarks = chat_format(), remarks or Remarks()
    try:
        chat = chat_of(messages_of(list(items), remarks, to_learn=False), getattr(prompt, "row", {}))
        is_open = chat.messages[-1].role == "assistant" and continued is not False
        if continued and not is_open:
            remarks.note("continued", "--continue-final-message has no effect where the assistant's turn is not last.")
        return _within_limit(form.prompt(chat, remarks, _most_counted(context) + 1, continued=is_open), context)
    except BadRow as error:
        raise ShardwiseError(f"A prompt cannot be used: {error}.") from error


def encode_pair(
    tokenizer: Tokenizer, context: str, continuation: str, limit: int | None = None
) -> tuple[list[int], list[int]]:
    """Returns the ids of the joined text, cut before the first token that holds any of the continuation."""
    frame = added_around(tokenizer)
    first, whole = (
        list(frame.inner(encode_text(tokenizer, text, limit))) for text in (context, context + continuation)
    )
    cut = shared_length(first, whole)
    if continuation and cut == len(whole):  # the tokenizer swallowed it, as some do with spaces
        cut = max(cut - 1, 0)
    return frame.before + whole[:cut], whole[cut:]
