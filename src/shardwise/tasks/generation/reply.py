"""Divides a chat's reply into reasoning, answer and tool calls, as its tokens come."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import regex

from shardwise.compat import Tokenizer
from shardwise.data.chat.reply_form import ReplyForm
from shardwise.tasks.generation.calls import GAP, CallReader, DeclaredReader, Tools, loose
from shardwise.tasks.generation.text import HIDDEN, Transcript

Place = Literal["start", "opened", "reasoning", "closed", "answer"]
"""Says where a reply is. It is `opened` or `closed` just after a mark of the reasoning, which drops white space."""
_AFTER: dict[str, Place] = {"opening": "opened", "closing": "closed"}
_MOST_FAILURES = 8  # each may read to the end of the reply


class Turn(NamedTuple):
    """Holds what a reply needs to know of its chat, beyond the prompt's tokens. It can be stored and hashed."""

    place: Place
    tools: str
    """The chat's tools, as JSON."""


def place_after(form: ReplyForm, prompt: str, continued: bool = False) -> Place:
    """A prompt may open the reasoning, close it to turn it off, or end in a reply that is to be `continued`."""
    if marks := form.reasoning:
        if prompt.rstrip().endswith(marks.opening):
            return "opened"
        said = prompt.rpartition(form.header)[2] if form.header else prompt
        if continued and said.rfind(marks.opening) > said.rfind(marks.closing):
            return "reasoning"
        if prompt.rstrip().endswith(marks.before_answer or marks.closing):
            return "closed" if prompt.endswith(marks.closing) else "answer"
    return "answer" if continued else "start"


@dataclass(frozen=True)
class Expected:
    """Holds what the replies to a prompt may have, and where they begin."""

    tokenizer: Tokenizer
    form: ReplyForm
    place: Place = "start"
    tools: Tools | None = None
    """Without this, calls are not looked for."""

    @cached_property
    def readers(self) -> list[CallReader | DeclaredReader]:
        if self.tools is None:
            return []
        declared = [DeclaredReader(self.tokenizer, self.form.declared, self.tools)] if self.form.declared else []
        return [*declared, *(CallReader(form, self.tools) for form in self.form.calls)]

    @cached_property
    def marks(self) -> dict[str, tuple[Any, Any]]:
        """Gives each place a pattern for the marks that count there, and one for a mark that may yet go on."""
        kinds: dict[str, dict[str, list[str]]] = {
            "start": {"call": [each.opening for each in self.readers]},
            "answer": {"call": [each.opening for each in self.readers if not each.is_bare]},
        }
        if form := self.form.reasoning:
            kinds["reasoning"] = {"closing": [GAP + loose(form.closing)]}
            kinds["start"]["opening"] = [loose(form.opening)] if form.opening else []
            if form.before_answer:
                frames = [loose(each) for each in (form.before_answer, *form.frames)]
                for place in ("start", "answer"):
                    kinds[place] |= {"opening": [loose(form.opening)], "frame": frames}
        patterns = {}
        for place, marks in kinds.items():
            either = "|".join(f"(?P<{kind}>{'|'.join(each) or '(?!)'})" for kind, each in marks.items())
            pattern = rf"\G{GAP}(?:{either})" if place == "start" else f"(?:{either})"
            patterns[place] = regex.compile(pattern), regex.compile(pattern + HIDDEN)
        return patterns


class ReplyParser(Transcript):
    """Its text is the answer alone, and stop strings bind only that.

    Text that may be the beginning of a mark is held back. So is everything from the first call on, since only the end
    of the reply shows whether that text is whole calls or a part of the answer.
    """

    def __init__(self, expected: Expected, prompt: Sequence[int], stop: Sequence[str], tidy: bool = False) -> None:
        super().__init__(expected.tokenizer, prompt, stop, tidy)
        self._expected, self._place = expected, expected.place
        self._held = self._held_shown = self._reasoning = ""
        self._from_call: list[tuple[str, str]] | None = None
        self._spelled = repr(expected.form if expected.readers else expected.form.reasoning)
        """A special token that this names is a part of a mark."""
        self._is_plain = not (expected.form.reasoning or expected.readers)
        self.calls: list[dict[str, Any]] = []
        """Each has its `name` and `arguments`. They are known once the final text is taken."""
        self.reasoning_tokens = 0

    def add(self, token: int) -> None:
        super().add(token)
        if self._place in ("opened", "reasoning"):
            self.reasoning_tokens += 1

    def take_reasoning(self) -> str:
        text, self._reasoning = self._reasoning, ""
        return text

    @property
    def _unsettled(self) -> str:
        return super()._unsettled if self._place in ("start", "answer") and not (self._held or self._from_call) else ""

    def _spells(self, special_token: str) -> bool:
        is_verbatim = self._from_call is not None or self._place in ("opened", "reasoning")
        return is_verbatim or special_token in self._spelled or super()._spells(special_token)

    def _write(self, text: str, shown: str) -> None:
        if self._is_plain:
            super()._write(text, shown)
        elif self._from_call is not None:
            self._from_call.append((text, shown))
        else:
            self._scan(self._held + text, self._held_shown + shown, final=False)

    def _end(self) -> None:
        super()._end()
        pieces = self._from_call or [(self._held, self._held_shown)]
        self._scan("".join(text for text, _ in pieces), "".join(shown for _, shown in pieces), final=True)

    def _scan(self, text: str, shown: str, *, final: bool) -> None:
        """Gives out the text between marks, as far as no later token can change where they are, and holds the rest."""
        at = failures = 0
        while at < len(text):
            if self._place in ("opened", "closed"):
                if (at := regex.compile(r"\s*").match(text, at).end()) < len(text):
                    self._place = "reasoning" if self._place == "opened" else "start"
                continue
            pattern, unfinished = self._expected.marks[self._place]
            found = pattern.search(text, at) if failures < _MOST_FAILURES else None
            held = None if final else unfinished.search(text, at, partial=True)
            sure = held.start() if held else len(text)
            if not found or found.start() >= sure:
                if self._place == "start" and sure > at:
                    self._place = "answer"
                    continue
                self._give(text[at:sure], shown[at:sure])
                at = sure
                break
            self._give(text[at : found.start()], shown[at : found.start()])
            if found.lastgroup != "call":
                at = found.end()
                self._place = _AFTER.get(found.lastgroup, "answer")
            elif not final:
                self._from_call, at = [(text[found.start() :], shown[found.start() :])], len(text)
            else:
                at, self._place = self._read_calls(text, found.start()), "answer"
                if at == found.start():  # it is no call, so it is a part of the answer, with its marks
                    at, shown, failures = found.end(), text, failures + 1
                    self._give(found[0], found[0])
        self._held, self._held_shown = text[at:], shown[at:]

    def _give(self, text: str, shown: str) -> None:
        if self._place == "reasoning":
            self._reasoning += text
        else:
            super()._write(text, shown)

    def _read_calls(self, text: str, at: int) -> int:
        """Returns the place after the calls that begin here, which is the same place if there are none."""
        for reader in self._expected.readers:
            if found := list(reader.read(text, at)):
                self.calls += [{"name": call.name, "arguments": call.arguments} for calls, _ in found for call in calls]
                end = found[-1][1]
                return len(text) if regex.compile(r"\s*\Z").match(text, end) else end
        return at
