"""From a source's rows to records, with an account of every row."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shardwise.data.forms import open_assistant
from shardwise.data.forms.forms import Recogniser, record_of
from shardwise.data.forms.messages import REJECTED
from shardwise.data.forms.open_assistant import FlatMessages, message_in_tree
from shardwise.data.forms.preferences import choice_after, choice_of, prompt_of
from shardwise.data.forms.values import parsed, refuse_media, truth_of
from shardwise.data.readers.containers import TextFile, parts_of
from shardwise.data.readers.json_rows import unwrapped
from shardwise.data.readers.parlai import Episode, unmarked
from shardwise.data.readers.rows import BadRow, Chat, IsPair, Record, Row, Wanted
from shardwise.data.remarks import Remarks, plain
from shardwise.errors import ShardwiseError
from shardwise.options.data import ReadingOptions

_PASSED_OVER = "deleted, rejected, outranked, unanswered or in another language"
_TOO_DEEP = "it is nested too deeply. Split it, or write a chain of replies as a list of messages"
_FORMS_WITH_A_REPLY = ("pair", "messages", "alpaca")


@dataclass(frozen=True)
class Entry:
    """Holds records that belong together, such as the paths of one tree, and so are never split for validation."""

    where: str
    records: Sequence[Record | TextFile]
    rows: int = 1
    content: Any = None
    """This is what the source holds for it, whichever columns and replies are read. A split is made by this."""
    rank: int = 0
    """This is its place in the order in which a split holds entries out."""


@dataclass
class RowCounts:
    """Rows read are rows used plus rows dropped."""

    skip_bad_rows: bool
    wanted: Wanted = "replies"
    read: int = 0
    used: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    cut: int = 0
    """Counts examples shortened to the length limit."""
    trees: int = 0
    """Counts Open-Assistant's trees, whole or in flat messages."""
    first_bad: str | None = None
    remarks: Remarks = field(default_factory=Remarks)

    def bad(self, where: str, error: BadRow | RecursionError, rows: int = 1) -> None:
        problem = f"{where}: {_TOO_DEEP if isinstance(error, RecursionError) else error}."
        if not self.skip_bad_rows:
            remedy = "" if isinstance(error, IsPair) else "\nCorrect the row, or pass --skip-bad-rows."
            raise ShardwiseError(problem + remedy) from error
        self.dropped["bad row"] += rows
        self.first_bad = self.first_bad or problem


def read_entries(source: Any, options: ReadingOptions, tally: RowCounts) -> Iterator[Entry]:
    recogniser = Recogniser(options.column_names(), tally.wanted)
    with FlatMessages() as flat:  # a tree's messages may be in several files
        for part in parts_of(source, options.encoding, recogniser.knows, tally.remarks):
            if isinstance(part, TextFile):
                if tally.wanted != "replies":
                    user = "--metric" if tally.wanted == "answers" else "this objective"
                    raise ShardwiseError(f"{part.path} is plain text, and {user} needs rows of {tally.wanted}.")
                tally.read += 1
                yield Entry(str(part.path), [part])
            else:
                rows = unwrapped(part, recogniser.knows, tally.remarks)
                yield from _from_rows(rows, recogniser, options, tally, flat)
        yield from _from_flat(flat, options, tally)


def _take_label(others: dict[Any, Any]) -> bool:
    """Says whether a row's reply is one to learn. Data for KTO marks those to avoid with `label: false`."""
    keys = [key for key in others if plain(key) in ("label", "kto_tag") and truth_of(others[key]) is not None]
    return False not in [truth_of(others.pop(key)) for key in keys]


def _record(form: str, row: dict[str, Any], others: dict[Any, Any], remarks: Remarks) -> Record:
    """In ShareGPT's pairs, the conversation is only the prompt."""
    record = choice_of(row, remarks) if form == "choice" else record_of(form, row, remarks)
    unanswered = isinstance(record, Chat) and record.messages and record.messages[-1].role != "assistant"
    if unanswered and {"chosen", "rejected"} <= set(map(plain, others)):
        raise IsPair("it is a preference pair (chosen and rejected), which needs --objective dpo")
    return record


def _from_rows(
    rows: Iterable[Row], recogniser: Recogniser, options: ReadingOptions, tally: RowCounts, flat: FlatMessages
) -> Iterator[Entry]:
    episode, marked, remarks = None, False, tally.remarks
    for where, value in rows:
        tally.read += 1
        try:
            form, row, others = recogniser.recognise(value)
            if not (form == "text" and options.dataset_text_field):  # that option picks one column on purpose
                refuse_media(others.items(), "it")
            wanted = form not in _FORMS_WITH_A_REPLY or _take_label(others)
            if wanted and tally.wanted in ("prompts", "answers"):
                yield Entry(where, [prompt_of(form, row, others, tally.wanted, remarks)], content=value)
                continue
            remarks.unused(others.items())
            if not wanted:
                tally.dropped[REJECTED] += 1
            elif form == "dialogue":
                episode = episode or Episode(where)
                if episode.add(row, remarks):
                    yield _of_episode(episode)
                    episode, marked = None, True
            elif form == "message":
                flat.add(where, row, remarks)
            elif form == "tree":
                if tree := _of_tree(where, parsed(row["prompt"], "prompt"), options, tally):
                    yield replace(tree, rows=1)
                else:
                    tally.dropped[_PASSED_OVER] += 1
            else:
                yield Entry(where, [_record(form, row, others, remarks)], content=value)
        except (BadRow, RecursionError) as error:
            tally.bad(where, error)
    if episode is not None and episode.rows:
        if episode.rows > 1 and not (marked or episode.marked):
            raise unmarked(episode.where)
        yield _of_episode(episode)


def _of_episode(episode: Episode) -> Entry:
    return Entry(episode.where, [Chat(episode.messages)], episode.rows, [each.content for each in episode.messages])


def _of_tree(where: str, root: Any, options: ReadingOptions, tally: RowCounts) -> Entry | None:
    """Returns the paths that are used, if any are, with a row for each message in them.

    A tree is known by its first message, which is the same whether it comes whole or in flat messages.
    """
    tally.trees += 1
    first, as_pairs = message_in_tree(root, Remarks()), tally.wanted == "pairs"
    if options.oasst_lang and root.get("lang") not in options.oasst_lang:
        return None
    paths = open_assistant.ranked_paths(root) if as_pairs else open_assistant.paths_through(root, options.oasst_top_k)
    nodes = {id(node): node for path in paths for node in path}  # paths share their beginnings
    messages = {key: message_in_tree(node, tally.remarks) for key, node in nodes.items()}
    chats = [[messages[id(node)] for node in path] for path in paths]
    records = [choice_after(each[:-2], each[-2:-1], each[-1:], {}) if as_pairs else Chat(each) for each in chats]
    return Entry(where, records, len(nodes), first.content) if records else None


def _from_flat(messages: FlatMessages, options: ReadingOptions, tally: RowCounts) -> Iterator[Entry]:
    left = messages.count
    for identifier, where, body in messages.children(""):
        try:
            if tree := _of_tree(where, messages.tree(identifier, body), options, tally):
                left -= tree.rows
                yield tree
        except (BadRow, RecursionError) as error:
            tally.bad(where, error, rows=0)
    if left:
        tally.dropped[_PASSED_OVER] += left
