"""Guesses a tree of the tokens that a search will pick, and checks them all in one pass.

Each token is picked from the model's own logits, with the processors and the noise of plain decoding. A draft only
decides how many picks one pass allows, so the tokens are the same with any draft or none.
"""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from shardwise.runtime.decode.decoding import Decoding, Node, Prompt, Row
from shardwise.runtime.decode.paged import PagedDecoding
from shardwise.runtime.limits import DraftLimit
from shardwise.runtime.runner import Runner
from shardwise.tasks.generation.picking import Picker
from shardwise.tasks.generation.search import Search

Path = tuple[int, ...]
"""Lists tokens that follow what a search has picked."""

_SHORTEST_MATCH, _LONGEST_MATCH, _MATCHES = 2, 8, 3
_BRANCHES = 6
# How far a draft's logits usually are from the model's. It turns their gaps into the chances of being picked.
_SELF_ERROR, _ASSISTANT_ERROR = 0.4, 0.9
_TRIES = 4  # trees between two judgements of whether drafting pays
_SHORTEST_PAUSE, _LONGEST_PAUSE = 8, 512


class Tree:
    """Numbers the paths from the last token that a search picked, which the model has not read yet."""

    def __init__(self, row: Row, search: Search, paths: Sequence[Path] = ()) -> None:
        self.nodes: dict[Path, Node] = {(): Node(row, search.rows[0].tokens[-1], (0,))}
        for path in paths:
            self.add(path)

    def add(self, path: Path) -> Node:
        parent = self.nodes[path[:-1]]
        return self.nodes.setdefault(path, Node(parent.row, path[-1], (*parent.path, len(self.nodes))))


def _deepest(search: Search) -> int:
    """The last token is picked from the logits of the one before it, so it need not be drafted."""
    return search.request.new_tokens - search.length - 1


class _Growth:
    """Grows a tree where the model is likeliest to follow it."""

    def __init__(self, row: Row, search: Search, limit: DraftLimit) -> None:
        self.search, self.tree, self._limit = search, Tree(row, search), limit
        self._chances: dict[Path, float] = {(): 1.0}

    def add(self, parent: Path, children: Sequence[tuple[int, float]]) -> None:
        self._chances |= {(*parent, token): self._chances[parent] * chance for token, chance in children}

    def best(self) -> list[Path]:
        """No child is likelier than its parent, so these form a tree. The first is its root."""
        likely = (path for path, chance in self._chances.items() if chance >= self._limit.node_cost)
        return heapq.nlargest(self._limit.nodes + 1, likely, key=self._chances.__getitem__)

    def to_expand(self) -> list[Path]:
        leaves = [path for path in self.best() if path not in self.tree.nodes and len(path) < _deepest(self.search)]
        chosen = leaves[: self._limit.width]
        return chosen if sum(map(self._chances.__getitem__, chosen)) >= self._limit.step_cost else []


class Draft(ABC):
    def __init__(self, limit: DraftLimit, decoding: Decoding, picker: Picker) -> None:
        assert isinstance(decoding, PagedDecoding)
        self._limit, self._decoding, self._picker = limit, decoding, picker
        self._steps = 0
        """Counts the passes of a draft model for the latest tree."""
        self._gains: list[float] = []
        self._resting, self._pause = 0, _SHORTEST_PAUSE

    @abstractmethod
    def _propose(self, searches: Sequence[Search], rows: Sequence[Row]) -> list[list[Path]]:
        """Returns paths for each search. Each comes after its parent."""

    def close(self) -> None:  # noqa: B027
        """Gives back any cache of its own. It is not called after a pass has failed."""

    def step(self, searches: Sequence[Search], rows: Sequence[Row]) -> bool:
        """Advances each search by a token or more. Returns False, and advances none, if nothing was drafted."""
        if self._resting:
            self._resting -= 1
            return False
        if any(each.settings.rows > 1 or each.settings.against_drafts for each in searches):
            return False
        if not self._decoding.reserve(rows, self._limit.slots):
            return False
        self._steps = 0
        proposed = self._propose(searches, rows)
        accepted = self._check(searches, rows, proposed) if any(proposed) else 0
        if any(proposed) or self._steps:
            cost = sum(map(len, proposed)) * self._limit.node_cost + self._steps * self._limit.step_cost
            self._judge(accepted - cost)
        return any(proposed)

    def _check(self, searches: Sequence[Search], rows: Sequence[Row], proposed: Sequence[Sequence[Path]]) -> int:
        """Returns how many drafted tokens were right."""
        trees = [Tree(*each) for each in zip(rows, searches, proposed, strict=True)]
        nodes = [node for tree in trees for node in tree.nodes.values()]
        logits, places = self._decoding.check(nodes), {node: at for at, node in enumerate(nodes)}
        reached: list[Path] = [()] * len(searches)
        going = list(range(len(searches)))
        while going:
            wanted = [places[trees[row].nodes[reached[row]]] for row in going]
            self._picker.advance([searches[row] for row in going], logits[wanted])
            picked = {row: (*reached[row], searches[row].rows[0].tokens[-1]) for row in going if searches[row].rows}
            going = [row for row, path in picked.items() if path in trees[row].nodes]
            for row in going:
                reached[row] = picked[row]
        self._decoding.accept([tree.nodes[path] for tree, path in zip(trees, reached, strict=True)])
        return sum(map(len, reached))

    def _judge(self, gain: float) -> None:
        """While drafts cost more than they gain, plain steps come between them, twice as many each time."""
        self._gains.append(gain)
        if len(self._gains) == _TRIES:
            self._resting = self._pause if sum(self._gains) < 0 else 0
            self._gains, self._pause = [], min(2 * self._resting, _LONGEST_PAUSE) or _SHORTEST_PAUSE

    def _grown(
        self, searches: Sequence[Search], rows: Sequence[Row], step: Callable[[list[Node]], Tensor], error: float
    ) -> list[list[Path]]:
        """Proposes the likeliest paths under a draft model, which `step` runs."""
        growths = [_Growth(row, search, self._limit) for row, search in zip(rows, searches, strict=True)]
        expanding: list[tuple[_Growth, Path]] = [(growth, ()) for growth in growths if _deepest(growth.search)]
        for _ in range(self._limit.steps):
            if not expanding:
                break
            logits = step([growth.tree.add(path) if path else growth.tree.nodes[()] for growth, path in expanding])
            self._steps += 1
            histories = [(growth.search, path) for growth, path in expanding]
            children = self._picker.likely_picks(histories, logits, _BRANCHES, error)
            for (growth, path), own in zip(expanding, children, strict=True):
                growth.add(path, own)
            expanding = [(growth, path) for growth in growths for path in growth.to_expand()]
        return [growth.best()[1:] for growth in growths]


class LookupDraft(Draft):
    """Finds the latest tokens earlier in the prompt or the completion, and proposes what followed them there."""

    def _propose(self, searches: Sequence[Search], rows: Sequence[Row]) -> list[list[Path]]:
        return [self._paths(search) for search in searches]

    def _paths(self, search: Search) -> list[Path]:
        ids = np.array([*search.request.prompt, *search.rows[0].tokens])
        ends = np.flatnonzero(ids[:-1] == ids[-1])[::-1]
        back = np.arange(min(_LONGEST_MATCH, len(ids)))
        same = (ends[:, None] >= back) & (ids[np.maximum(ends[:, None] - back, 0)] == ids[-1 - back])
        lengths = np.logical_and.accumulate(same, 1).sum(1)
        paths: dict[Path, None] = {}
        for at in np.argsort(-lengths, kind="stable")[:_MATCHES]:
            if lengths[at] >= max(_SHORTEST_MATCH, lengths.max() - 1):
                # A longer match is trusted further. One that runs into the end of the text is taken to repeat.
                tokens = np.resize(ids[ends[at] + 1 :], min(2 * lengths[at], _deepest(search))).tolist()
                paths |= dict.fromkeys(tuple(tokens[:size]) for size in range(1, len(tokens) + 1))
        return list(paths)[: self._limit.nodes]


class SelfDraft(Draft):
    """Runs the model with its weights' drafts. It shares the model's cache, whose slots the check overwrites."""

    def _propose(self, searches: Sequence[Search], rows: Sequence[Row]) -> list[list[Path]]:
        return self._grown(searches, rows, lambda nodes: self._decoding.draft(nodes, self._limit.width), _SELF_ERROR)


class AssistantDraft(Draft):
    """Runs another model. Each tree starts from the whole text, of which its own cache has all but the end."""

    def __init__(self, limit: DraftLimit, decoding: Decoding, picker: Picker, assistant: Runner, size: int) -> None:
        """`size` is that of the main model's vocabulary."""
        super().__init__(limit, decoding, picker)
        self._own, self._own_vocabulary, self._vocabulary = assistant.decoding(), assistant.structure.vocabulary, size

    def _propose(self, searches: Sequence[Search], rows: Sequence[Row]) -> list[list[Path]]:
        def step(nodes: list[Node]) -> Tensor:
            assert isinstance(decoding, PagedDecoding)
            if len(nodes[0].path) == 1:
                logits = torch.cat([roots[node.row] for node in nodes])
            else:  # its rows end with the roots, so their numbers are left out
                logits = decoding.draft([node._replace(path=node.path[1:]) for node in nodes], self._limit.width)
            # The embeddings may have different numbers of spare rows.
            return torch.nn.functional.pad(logits, (0, self._vocabulary - logits.shape[1]), value=-torch.inf)

        decoding, roots = self._own, dict[Row, Tensor]()
        texts = [chain(search.request.prompt, search.rows[0].tokens) for search in searches]
        prompts = [Prompt([min(token, self._own_vocabulary - 1) for token in text], 1) for text in texts]
        own = [row for prompt in prompts if decoding.holds(prompt) and (row := decoding.admit(prompt))]
        paths: list[list[Path]] = [[] for _ in searches]
        if len(own) == len(searches):
            while unread := [row for row in own if row.unread]:
                roots |= decoding.read(unread)
            if decoding.reserve(own, self._limit.slots):
                paths = self._grown(searches, own, step, _ASSISTANT_ERROR)
        for row in own:
            decoding.free(row)
        return paths

    def close(self) -> None:
        self._own.close()


def draft_for(
    runner: Runner, decoding: Decoding, picker: Picker, assistant: Callable[[], Runner] | None
) -> Draft | None:
    """Makes the draft that the runner's plan has chosen, if any."""
    if (limit := runner.limit.draft) is None:
        return None
    if limit.kind != "assistant":
        return (LookupDraft if limit.kind == "lookup" else SelfDraft)(limit, decoding, picker)
    assert assistant is not None
    return AssistantDraft(limit, decoding, picker, assistant(), runner.structure.vocabulary)
