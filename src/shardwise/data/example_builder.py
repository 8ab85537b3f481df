"""From records to examples: token ids, with labels on what is to be learned."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice

from shardwise.data import tokenizing
from shardwise.data.chat.template import check_count
from shardwise.data.formats.kinds import Choice, PaddedExample, Pair, Prompt, Record, Text, Wanted
from shardwise.data.readers.containers import TextFile
from shardwise.data.readers.rows import BadRow, Chat
from shardwise.data.readers.text_files import read_chunks
from shardwise.data.remarks import Remarks
from shardwise.data.tokens import start_token
from shardwise.data.vocabulary import Vocabulary
from shardwise.errors import ShardwiseError
from shardwise.examples import IGNORED, Example, Preference, Question, shared_length

_CHARACTERS_A_TOKEN = 64  # at most; text past this many for each allowed token would be cut anyway


@dataclass(frozen=True)
class Limits:
    """What the model can take."""

    max_length: int
    encoder_decoder: bool
    vocabulary: int
    wanted: Wanted = "replies"


class CutExample(Example):
    """An example whose input has lost its beginning to the length limit."""


class ExampleBuilder:
    def __init__(self, vocabulary: Vocabulary, limits: Limits, encoding: str) -> None:
        self.vocabulary, self._tokenizer = vocabulary, vocabulary.tokenizer
        self.limits, self._encoding = limits, encoding
        self._before, self._after = tokenizing.added_around(self._tokenizer)
        self._end: int = self._tokenizer.eos_token_id
        self._most = limits.max_length * _CHARACTERS_A_TOKEN
        self._ready: dict[str, list[int]] = {}
        self._characters: set[str] = set()

    def prepare(self, records: Iterable[Record | TextFile]) -> None:
        """Tokenize what these records will need in one call, which is several times as fast."""
        texts = [text for record in records for text in self._texts(record) if len(text) <= tokenizing.AT_ONCE]
        self._ready = dict(zip(texts, tokenizing.encode_batch(self._tokenizer, texts), strict=True))

    def _texts(self, record: Record | TextFile) -> list[str]:
        if isinstance(record, Pair):
            prompt, completion = record.prompt[: self._most], record.completion[: self._most]
            return [prompt, completion if self.limits.encoder_decoder else (prompt + completion)[: self._most]]
        return [record.text] if isinstance(record, Text) else []

    def _ids(self, text: str) -> list[int]:
        """Enough of the first ids to fill an example, and to show that it must be cut."""
        self._characters.update(text)
        if text in self._ready:
            return self._ready[text]
        return tokenizing.encode(self._tokenizer, text, most=self.limits.max_length + 1)

    def _ended(self, ids: Iterable[int]) -> Iterator[int]:
        last = None
        for last in ids:
            yield last
        if last != self._end:
            yield self._end

    def examples(self, record: Record | TextFile, remarks: Remarks) -> Iterable[Example]:
        """The examples may be longer than the limit, or have no target."""
        if isinstance(record, TextFile):
            return self._blocks(self._long(read_chunks(record.path, self._encoding)))
        if isinstance(record, Text):
            if not record.text or record.text.isspace():
                return []
            ids = self._ids(record.text) if record.text in self._ready else self._long([record.text])
            return self._blocks(self._ended(ids))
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

        return chain.from_iterable(tokenizing.encode_long(self._tokenizer, map(noted, chunks)))

    def _blocks(self, ids: Iterable[int]) -> Iterator[Example]:
        stream = chain(self._before, ids)
        while len(block := list(islice(stream, self.limits.max_length))) > 1:
            half = len(block) // 2  # an encoder-decoder model learns to continue the first half
            yield (
                Example(block[:half] + self._after, block[half:])
                if self.limits.encoder_decoder
                else Example(block, block)
            )

    def _pair(self, pair: Pair) -> Example:
        prompt, second = map(self._ids, self._texts(pair))
        if self.limits.encoder_decoder:
            return Example(self._before + prompt + self._after or [self._end], list(self._ended(self._before + second)))
        cut = shared_length(prompt, second)
        context = self._before + second[:cut] or [start_token(self._tokenizer, None)]
        target = list(self._ended(second[cut:]))
        return Example(context + target, [IGNORED] * len(context) + target)

    def _side(self, side: Pair | Chat, remarks: Remarks) -> list[Example]:
        examples = [self._pair(side)] if isinstance(side, Pair) else self._chat(side, remarks)
        if examples[1:]:
            raise BadRow("one side of its pair has several replies, which this model cannot read as one sequence")
        return examples

    def _prompt(self, prompt: str | Chat, remarks: Remarks) -> list[int]:
        if isinstance(prompt, Chat):
            return self.vocabulary.chat().prompt(prompt, remarks, self.limits.max_length + 1) if prompt.messages else []
        return self._before + self._ids(prompt[: self._most]) + self._after if prompt.strip() else []

    def _chat(self, chat: Chat, remarks: Remarks) -> list[Example]:
        messages = [replace(each, supervised=False) if each.is_empty else each for each in chat.messages]
        if not any(message.supervised for message in messages):
            return []
        chat, form = replace(chat, messages=messages), self.vocabulary.chat()
        self._characters.update(*(message.content for message in messages))
        if self.limits.encoder_decoder:
            check_count(messages)
            return [self._reply(chat, at, remarks) for at, each in enumerate(messages) if each.supervised]
        return list(form.examples(chat, remarks, self.limits.max_length + 1, self._most))

    def _reply(self, chat: Chat, at: int, remarks: Remarks) -> Example:
        """For an encoder-decoder model: the end of the chat so far is the input, and the reply is the target."""
        limit, form, reply = self.limits.max_length, self.vocabulary.chat(), chat.messages[at]
        if reply.calls or reply.reasoning:
            raise BadRow("an encoder-decoder model learns a reply's text, and has no place for reasoning or tool calls")
        ids, start = [self._end], False
        if at:
            context = replace(chat, messages=chat.messages[:at])
            ids, start = form.end_of_prompt(context, remarks, max(self._most, tokenizing.AT_ONCE))
        target = tokenizing.encode(self._tokenizer, reply.content[: self._most], most=limit, split_special_tokens=True)
        kind = CutExample if start or len(ids) > limit else Example
        return kind(ids[-limit:], [*self._before, *target, self._end])

    def _given(self, example: Example) -> Example:
        ids, labels = example.input_ids, example.labels
        if not self.limits.encoder_decoder and len(ids) != len(labels):
            raise BadRow(f"it has {len(ids)} input_ids and {len(labels)} labels, which a causal model needs to line up")
        if (highest := max((*ids, *labels), default=0)) >= max(self.limits.vocabulary, len(self._tokenizer)):
            raise BadRow(f"the token id {highest} is outside the model's vocabulary, so another tokenizer made it")
        if isinstance(example, PaddedExample):
            ids = [token for token, kept in zip(ids, example.mask, strict=True) if kept]
            if not self.limits.encoder_decoder:
                labels = [label for label, kept in zip(labels, example.mask, strict=True) if kept]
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
        if max(len(example.input_ids), len(example.labels)) <= limit:
            return example
        return Example(example.input_ids[:limit], example.labels[:limit])

    def lost_characters(self) -> list[str]:
        """The characters read since the last call that do not survive encoding and decoding."""

        def survives(character: str) -> bool:
            return character in self._tokenizer.decode(tokenizing.encode(self._tokenizer, f"a{character}a"))

        seen, self._characters = self._characters, set()
        return sorted(character for character in seen if not survives(character))
