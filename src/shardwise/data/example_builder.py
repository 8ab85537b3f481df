"""From records to examples: token ids, with labels on what is to be learned."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, chain, compress, islice
from typing import Any

from shardwise.data import tokenizing
from shardwise.data.chat.template import check_count
from shardwise.data.forms.messages import inline_reasoning
from shardwise.data.readers.containers import TextFile
from shardwise.data.readers.rows import BadRow, Chat, Choice, Message, PaddedExample, Pair, Prompt, Record, Wanted
from shardwise.data.remarks import Remarks
from shardwise.data.tokens import MOST_TOKENS, start_token
from shardwise.data.vocabulary import Vocabulary
from shardwise.errors import ShardwiseError
from shardwise.model.languages import has_target_pieces
from shardwise.runtime.examples import IGNORED, Example, Preference, Question, shared_length

_CHARACTERS_A_TOKEN = 64  # at most; text past this many for each allowed token would be cut anyway
_SHORT_CHAT = 16  # messages, which are rendered whole sooner than they are measured
_HISTORY = 200  # the last messages that an encoder reads, where no length limits them

Divide = Callable[[Iterable[int], int, int], Iterable[list[int]]]
"""Divides a text's ids into blocks, given the length of a block and the number of start tokens."""


@dataclass(frozen=True)
class Limits:
    """Says what the model can take."""

    max_length: int
    encoder_decoder: bool
    vocabulary: int
    wanted: Wanted = "replies"
    block: int = MOST_TOKENS
    """This is the length of a block of plain text, if it is below `max_length`."""
    max_target: int = MOST_TOKENS
    """This is the context of a decoder, if it has its own and that is below `max_length`."""
    divide_file: Divide | None = None
    """This makes the blocks of a text file begin at other places than the usual ones."""


class CutExample(Example):
    """Marks an example whose input has lost its beginning to the length limit."""


class ExampleBuilder:
    def __init__(self, vocabulary: Vocabulary, limits: Limits, encoding: str) -> None:
        self.vocabulary, self._tokenizer = vocabulary, vocabulary.tokenizer
        self.limits, self._encoding = limits, encoding
        self._frame = tokenizing.added_around(self._tokenizer)
        self._end: int = self._tokenizer.eos_token_id
        self._most = limits.max_length * _CHARACTERS_A_TOKEN
        self._cut_side: str = self._tokenizer.truncation_side if limits.encoder_decoder else "right"
        self._ready: dict[tuple[str, bool], list[int]] = {}
        self._characters: set[str] = set()

    def within(self, **limits: Any) -> "ExampleBuilder":
        """Returns a builder with the same vocabulary, and with these limits changed."""
        return ExampleBuilder(self.vocabulary, replace(self.limits, **limits), self._encoding)

    @cached_property
    def _target_frame(self) -> tokenizing.Frame:
        """It is found late, because data that has no text for a target needs no target language."""
        return tokenizing.added_around(self._tokenizer, target=True)

    def prepare(self, records: Iterable[Record | TextFile]) -> None:
        """Tokenizes what these records will need in one call, which is several times as fast."""
        needed = [each for record in records for each in self._texts(record) if len(each[0]) <= tokenizing.AT_ONCE]
        self._ready = {}
        for target in (False, True):
            keys = [each for each in needed if each[1] == target]
            found = tokenizing.encode_batch(self._tokenizer, [text for text, _ in keys], target)
            self._ready.update(zip(keys, found, strict=True))

    def _texts(self, record: Record | TextFile) -> list[tuple[str, bool]]:
        """Returns the texts that a record is tokenized as, each with whether it is a decoder's target."""
        target = self.limits.encoder_decoder
        if isinstance(record, Pair):
            prompt, completion = self._clipped(record.prompt), self._clipped(record.completion)
            return [(prompt, False), (completion if target else self._clipped(prompt + completion), target)]
        return [(record, target)] if isinstance(record, str) else []

    def _clipped(self, text: str) -> str:
        return text[-self._most :] if self._cut_side == "left" else text[: self._most]

    def _ids(self, text: str, target: bool = False, **options: bool) -> list[int]:
        """Returns enough ids of a clipped text to fill an example, and to show that it must be cut."""
        self._characters.update(text)
        if not options and (text, target) in self._ready:
            return self._ready[text, target]
        most = None if self._cut_side == "left" else self.limits.max_length + 2  # one may be a second start token
        return tokenizing.encode(self._tokenizer, text, special=False, most=most, target=target, **options)

    def _ended(self, ids: Iterable[int]) -> Iterator[int]:
        last = None
        for last in ids:
            yield last
        if last != self._end:
            yield self._end

    def _target(self, ids: Iterable[int]) -> list[int]:
        """Returns a decoder's labels, in the tokenizer's frame for a target. An end token is not repeated."""
        frame = self._target_frame
        inner = list(frame.inner(ids))
        if self._end not in frame.after:
            return frame.before + inner
        return frame.around(inner[:-1] if inner[-1:] == [self._end] else inner)

    def examples(self, record: Record | TextFile, remarks: Remarks) -> Iterable[Example]:
        """The examples may be longer than the limit, or have no target."""
        if isinstance(record, TextFile):
            return self._blocks(self._long(record.chunks(self._encoding)), self.limits.divide_file or self._evenly)
        if isinstance(record, str):
            if not record or record.isspace():
                return []
            (key,) = self._texts(record)
            ids = self._ids(*key) if key in self._ready else self._long([record])
            return self._blocks(self._ended(ids), self._evenly)
        if isinstance(record, Pair):
            return [self._pair(record)] if record.completion else []
        if isinstance(record, Choice):
            sides = [self._side(each, remarks) for each in (record.chosen, record.rejected)]
            if not all(sides):
                return []
            (chosen,), (rejected,) = sides
            return [Preference(chosen.input_ids, chosen.labels, rejected)]
        if isinstance(record, Prompt):
            return [Question(self._prompt(record.prompt, remarks), [], record.row)]
        return self._chat(record, remarks) if isinstance(record, Chat) else [self._given(record)]

    def _long(self, chunks: Iterable[str]) -> Iterator[int]:
        def noted(chunk: str) -> str:
            self._characters.update(chunk)
            return chunk

        pieces = tokenizing.encode_long(self._tokenizer, map(noted, chunks), target=self.limits.encoder_decoder)
        return chain.from_iterable(pieces)

    def _evenly(self, ids: Iterable[int], length: int, starts: int) -> Iterator[list[int]]:
        stream = iter(self._frame.inner(ids))
        while block := list(islice(stream, max(length - starts, 1))):
            yield block

    def _blocks(self, ids: Iterable[int], divide: Divide) -> Iterator[Example]:
        """Every block begins with the start token. An encoder-decoder model learns to continue the first half."""
        before, length = self._frame.before, min(self.limits.block, self.limits.max_length)
        for block in divide(ids, length, len(before)):
            if not self.limits.encoder_decoder:
                started = [*before, *self._frame.inner(block)][:length]
                yield Example(started, started)
            elif half := len(block) // 2:
                source = self._frame.around(tokenizing.as_source(self._tokenizer, block[:half]))
                yield Example(source, self._target(block[half:]))

    def _pair(self, pair: Pair) -> Example:
        prompt, second = (self._ids(*each) for each in self._texts(pair))
        if self.limits.encoder_decoder:
            return Example(self._frame.around(prompt) or [self._end], self._target(self._ended(second)))
        whole = list(self._frame.inner(second))
        cut = shared_length(list(self._frame.inner(prompt)), whole)
        context = self._frame.before + whole[:cut] or [start_token(self._tokenizer, None)]
        target = list(self._ended(whole[cut:]))
        return Example(context + target, [IGNORED] * len(context) + target)

    def _side(self, side: Pair | Chat, remarks: Remarks) -> list[Example]:
        examples = [self._pair(side)] if isinstance(side, Pair) else self._chat(side, remarks)
        if examples[1:]:
            raise BadRow("one side of its pair has several replies, which this model cannot read as one sequence")
        return examples

    def _prompt(self, prompt: str | Chat, remarks: Remarks) -> list[int]:
        if isinstance(prompt, Chat):
            return self.vocabulary.chat().prompt(prompt, remarks, self.limits.max_length + 1) if prompt.messages else []
        return self._frame.around(self._ids(self._clipped(prompt))) if prompt.strip() else []

    def _chat(self, chat: Chat, remarks: Remarks) -> list[Example]:
        messages = [replace(each, supervised=False) if each.is_empty else each for each in chat.messages]
        if not any(message.supervised for message in messages):
            return []
        chat, form = replace(chat, messages=messages), self.vocabulary.chat()
        self._characters.update(*(message.content for message in messages))
        if self.limits.encoder_decoder:
            check_count(messages)
            return list(self._replies(chat, remarks))
        return list(form.examples(chat, remarks, self.limits.max_length + 1, self._most))

    def _replies(self, chat: Chat, remarks: Remarks) -> Iterator[Example]:
        """For an encoder-decoder model, the end of the chat so far is the input, and each reply is a target."""
        limit, form = self.limits.max_length, self.vocabulary.chat()
        for at, history in self._histories(chat.messages):
            reply = chat.messages[at]
            if reply.calls or reply.reasoning:
                raise BadRow(
                    "an encoder-decoder model learns a reply's text, and has no place for reasoning or tool calls"
                )
            ids, is_cut = [self._end], False
            if history:
                characters = max(self._most, tokenizing.AT_ONCE)
                ids, is_cut = form.end_of_prompt(replace(chat, messages=history), remarks, characters)
            target = self._ids(self._clipped(reply.content), target=True, split_special_tokens=True)
            kind = CutExample if is_cut or len(history) < at or len(ids) > limit else Example
            yield kind(ids[-limit:], self._target([*target, self._end]))

    def _histories(self, messages: Sequence[Message]) -> Iterator[tuple[int, Sequence[Message]]]:
        """Yields the place of each reply to learn, and enough of the messages before it to fill the encoder.

        Rendering all of them for each reply would take quadratic time. The opening messages stay, and the rest go on
        from a reply, so that the template finds the roles in their usual order.
        """
        limit, replies = self.limits.max_length, [at for at, each in enumerate(messages) if each.role == "assistant"]
        measured = messages if len(messages) > _SHORT_CHAT else ()
        texts = (inline_reasoning(each.content)[1].strip() for each in measured)
        totals = [0, *accumulate(1 + len(tokenizing.encode(self._tokenizer, text, most=limit)) for text in texts)]
        for at in (at for at in replies if messages[at].supervised):
            # Twice the limit leaves room for text that the template or its tokens shorten.
            first = bisect_right(totals, totals[at] - 2 * limit) - 1 if measured else 0
            first = max(first, at - _HISTORY) if limit >= MOST_TOKENS else first
            if (earlier := bisect_right(replies, first)) > 1:
                yield at, [*messages[: min(replies[0], 2)], *messages[replies[earlier - 1] : at]]
            else:
                yield at, messages[:at]

    def _given(self, example: PaddedExample) -> Example:
        ids, labels = example.input_ids, example.labels
        if not self.limits.encoder_decoder and len(ids) != len(labels):
            raise BadRow(f"it has {len(ids)} input_ids and {len(labels)} labels, which a causal model needs to line up")
        if (highest := max((*ids, *labels), default=0)) >= max(self.limits.vocabulary, len(self._tokenizer)):
            raise BadRow(f"the token id {highest} is outside the model's vocabulary, so another tokenizer made it")
        ids = list(compress(ids, example.mask))
        if not self.limits.encoder_decoder:
            labels = list(compress(labels, example.mask))
        return Example(ids, labels if ids else [])

    def shortened(self, example: Example) -> Example:
        if isinstance(example, Preference):
            chosen, rejected = cut = tuple(map(self.shortened, example.sequences))
            return example if cut == example.sequences else Preference(chosen.input_ids, chosen.labels, rejected)
        limit, highest = self.limits.max_length, max(max(example.input_ids, default=0), max(example.labels, default=0))
        if highest >= self.limits.vocabulary and highest not in self.vocabulary.new_ids:
            raise ShardwiseError(
                f"The token id {highest} is outside the model's {self.limits.vocabulary} tokens. Use its own "
                "--tokenizer."
            )
        targets = min(limit, self.limits.max_target)
        if len(example.input_ids) <= limit and len(example.labels) <= targets:
            return example
        if not self.limits.encoder_decoder:
            return Example(example.input_ids[:limit], example.labels[:limit])
        cut_to = partial(self._frame.cut, side=self._cut_side)  # a target's frame has the shape of the input's
        return Example(cut_to(example.input_ids, limit), cut_to(example.labels, targets))

    def lost_characters(self) -> list[str]:
        """Returns the characters read since the last call that do not survive encoding and decoding."""
        sides = (False, True) if has_target_pieces(self._tokenizer) else (False,)

        def survives(character: str) -> bool:
            encoded = (tokenizing.encode(self._tokenizer, f"a{character}a", target=target) for target in sides)
            return any(character in self._tokenizer.decode(ids) for ids in encoded)

        seen, self._characters = self._characters, set()
        return sorted(character for character in seen if not survives(character))
