"""Turns a call's rows into requests, each with its own settings, and answers them in order."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

from shardwise.api import answering
from shardwise.api.session import Session
from shardwise.data.prompt_files import PromptRow
from shardwise.data.tokens import is_chat
from shardwise.errors import ShardwiseError
from shardwise.machine.group import in_order
from shardwise.machine.spool import Spool
from shardwise.options.unused import refuse_unused
from shardwise.progress import progress
from shardwise.tasks.generation.capacity import Capacity
from shardwise.tasks.generation.completions import Completion
from shardwise.tasks.generation.identity import deciding_settings
from shardwise.tasks.generation.reply import Turn
from shardwise.tasks.generation.settings import Request, Settings, seed_at


class _Checked(NamedTuple):
    prompt: "array[int]"
    turn: Turn | None
    own: Mapping[str, Any]
    """Holds the options that the row sets."""


class Requests:
    """All rows are checked at once, so that a bad one is refused before any work is done. They wait in a spool."""

    def __init__(
        self, session: Session, rows: Iterable[PromptRow], count: int, settings: Settings, skips: bool = False
    ) -> None:
        """If it `skips`, a bad row's answer is its error."""
        self._session, self._settings, self._skips, self.count = session, settings, skips, count
        self._capacity, self._sampling = Capacity(), settings
        self.digest = hashlib.sha256()
        """It covers the prompts' tokens and the rows' own settings."""
        self._spool = Spool(self._all_checked(rows, count))
        self._seed = session.group.broadcast(self._sampling.seed_of_call())
        session.refuse_unused_template(settings)

    def _all_checked(self, rows: Iterable[PromptRow], count: int) -> Iterator[_Checked | ShardwiseError]:
        with progress("Reading prompts", count) as advance:
            for number, row in enumerate(rows, 1):
                try:
                    yield self._checked(row)
                except ShardwiseError as error:
                    if not self._skips:
                        error.args = (f"Prompt {number}: {error}" if count > 1 else str(error),)
                        raise
                    self.digest.update(bytes(8))
                    yield ShardwiseError(str(error))
                advance(1, "")

    def _checked(self, row: PromptRow) -> _Checked:
        own = row.options()
        if is_chat(row.prompt) or self._settings.options.system:
            self._session.chat_format(self._settings)  # it is made once, for all rows
        settings = self._settings_with(own)
        request = self._session.request(row.prompt, settings, seed=0)  # `read` gives it its seed
        if request.turn is None:
            refuse_unused(settings.options, own.keys() & {"tool_choice", "parallel_tool_calls"}, "without messages")
        ids, needs = array("i", request.prompt), Capacity.of(request)
        self.digest.update((ids.itemsize * len(ids)).to_bytes(8) + ids.tobytes())
        if own:
            deciding = deciding_settings(settings, self._session.dtype)
            self.digest.update(json.dumps(deciding, sort_keys=True, default=str).encode())
        if request.settings.schema is not self._settings.schema:  # each running row may hold a schema of its own
            needs = replace(needs, schema_row_bytes=needs.schema_row_bytes + needs.schema_bytes)
        if settings.config.do_sample and "seed" not in own:
            self._sampling = settings
        self._capacity += needs
        return _Checked(ids, request.turn, own)

    def _settings_with(self, own: Mapping[str, Any]) -> Settings:
        return self._session.settings(replace(self._settings.options, **own), self._settings) if own else self._settings

    def read(self, first: int = 0) -> Iterator[Request]:
        """Yields the good rows from this place on. One without a seed gets one from the call's and its place."""
        for place, row in islice(enumerate(self._spool), first, None):
            if isinstance(row, _Checked):
                request = self._session.request_of(row.prompt.tolist(), self._settings_with(row.own), row.turn)
                yield replace(request, seed=row.own.get("seed", seed_at(self._seed, place)))

    def answers(self, first: int = 0, *, results_kept: bool = True) -> Iterator[list[Completion] | Exception]:
        """Yields the answer of each row from this place on."""
        session, whole = self._session, self._capacity
        done = sum(isinstance(row, _Checked) for row in islice(self._spool, first))
        results: answering.Results = iter(())
        if left := whole.prompts - done:
            needs = replace(whole, prompts=left, tokens=whole.tokens * left // whole.prompts, results_kept=results_kept)
            requests = enumerate(self.read(first), done)
            results = answering.answer(session.shared, requests, needs, done, self._skips)
        rest = in_order(results, done)
        ordered = chain(list(islice(rest, 1)), rest)  # a job that cannot run must end before any bad row is answered
        yield from (next(ordered) if isinstance(row, _Checked) else row for row in islice(self._spool, first, None))
        yield from ordered  # none is left, but the ranks must end the job together

    def close(self) -> None:
        self._spool.close()
