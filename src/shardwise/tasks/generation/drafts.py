"""Guesses a tree of the tokens that a search will pick, and checks them all in one pass.

Each token is picked from the model's own logits, with the processors and the noise of plain decoding. A draft only
decides how many picks one pass allows, so the tokens are the same with any draft or none.
"""

import heapq
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwise.runtime.decode.decoding import Decoding, Node, Prompt, Row
from shardwise.runtime.decode.paged import PagedDecoding
from shardwise.runtime.limits import DraftLimit
from shardwise.runtime.runner import Runner
from shardwise.tasks.generation.picking import Picker
from shardwise.tasks.generation.search import Search

Path = tuple[int, ...]
"""Lists tokens that follow what a search has picked."""

_SHORTEST_MATCH, _LONGEST_MATCH, _MATCHES = 2, 8, 3
# How far a draft's logits usually are from the model's. It turns their gaps into the chances of being picked.
_SELF_ERROR, _ASSISTANT_ERROR = 0.4, 0.9
_TRIES = 4  # trees between two judgements of whether drafting pays
_SHORTEST_PAUSE, _LONGEST_PAUSE = 8, 512


def _deepest(search: Search) -> int:
    """The last token is picked from the logits of the one before it, so it need not be drafted."""
    return search.request.new_tokens - search.length - 1


def _looked_up(search: Search) -> list[Path]:
    """Finds the latest tokens earlier in the prompt or the completion, and proposes what followed them there."""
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
    return list(paths)


class Tree:
    """Numbers the paths from the last token that a search picked, which the model has not read yet."""

    def __init__(self, row: Row, search: Search, paths: Sequence[Path] = ()) -> None:
        self.nodes: dict[Path, Node] = {(): Node(row, search.rows[0].tokens[-1], (0,))}
        self.search, self._chances = search, dict.fromkeys(self.nodes, 1.0)
        for path in paths:
            self.add(path)

    def add(self, path: Path) -> Node:
        parent = self.nodes[path[:-1]]
        return self.nodes.setdefault(path, Node(parent.row, path[-1], (*parent.path, len(self.nodes))))

    def note_chances(self, parent: Path, children: Sequence[tuple[int, float]]) -> None:
        self._chances |= {(*parent, token): self._chances[parent] * chance for token, chance in children}

    def best(self, limit: DraftLimit) -> list[Path]:
        """No child is likelier than its parent, so these form a tree. The first is its root."""
        likely = (path for path, chance in self._chances.items() if chance >= limit.node_cost)
        return heapq.nlargest(limit.nodes + 1, likely, key=self._chances.__getitem__)

    def to_expand(self, limit: DraftLimit) -> list[Path]:
        """It grows where the model is likeliest to follow it."""
        leaves = [path for path in self.best(limit) if path not in self.nodes and len(path) < _deepest(self.search)]
        chosen = leaves[: limit.width]
        return chosen if sum(map(self._chances.__getitem__, chosen)) >= limit.step_cost else []


class Draft:
    def __init__(self, limit: DraftLimit, decoding: Decoding, picker: Picker, assistant: Runner | None) -> None:
        assert isinstance(decoding, PagedDecoding)
        self._limit, self._decoding, self._picker = limit, decoding, picker
        self._assistant = (assistant.decoding(), assistant.structure.vocabulary) if assistant else None
        self._steps = 0
        """Counts the passes of a draft model for the latest tree."""
        self._gains: list[float] = []
        self._resting, self._pause = 0, _SHORTEST_PAUSE

    def close(self) -> None:
        """Gives back the assistant's cache. It is not called after a pass has failed."""
        if self._assistant:
            self._assistant[0].close()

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

    def _propose(self, searches: Sequence[Search], rows: Sequence[Row]) -> list[list[Path]]:
        """Returns paths for each search. Each comes after its parent."""
        if self._assistant:
            return self._assisted(searches, *self._assistant)
        if self._limit.kind == "lookup":
            return [_looked_up(search)[: self._limit.nodes] for search in searches]
        # The model runs with its weights' drafts. It uses its usual cache, whose slots the check overwrites.
        return self._grown(searches, rows, lambda nodes: self._decoding.draft(nodes, self._limit.width), _SELF_ERROR)

    def _check(self, searches: Sequence[Search], rows: Sequence[Row], proposed: Sequence[Sequence[Path]]) -> int:
        """Returns how many drafted tokens were right."""
        trees = [Tree(*each) for each in zip(rows, searches, proposed, strict=True)]
        nodes = [node for tree in trees for node in tree.nodes.values()]
        logits, places = self._decoding.check(nodes), {node: at for at, node in enumerate(nodes)}
        reached: dict[Tree, Path] = dict.fromkeys(trees, ())
        going = dict(reached)
        while going:
            wanted = [places[tree.nodes[path]] for tree, path in going.items()]
            self._picker.advance([tree.search for tree in going], logits[wanted])
            picked = {tree: (*going[tree], tree.search.rows[0].tokens[-1]) for tree in going if tree.search.rows}
            going = {tree: path for tree, path in picked.items() if path in tree.nodes}
            reached |= going
        self._decoding.accept([tree.nodes[path] for tree, path in reached.items()])
        return sum(map(len, reached.values()))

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
        trees = [Tree(row, search) for row, search in zip(rows, searches, strict=True)]
        expanding: list[tuple[Tree, Path]] = [(tree, ()) for tree in trees if _deepest(tree.search)]
        while expanding and self._steps < self._limit.steps:
            logits = step([tree.add(path) if path else tree.nodes[()] for tree, path in expanding])
            self._steps += 1
            children = self._picker.likely_picks([(tree.search, path) for tree, path in expanding], logits, error)
            for (tree, path), own in zip(expanding, children, strict=True):
                tree.note_chances(path, own)
            expanding = [(tree, path) for tree in trees for path in tree.to_expand(self._limit)]
        return [tree.best(self._limit)[1:] for tree in trees]

    def _assisted(self, searches: Sequence[Search], decoding: Decoding, vocabulary: int) -> list[list[Path]]:
        """Runs another model. Each tree starts from the whole text, of which its own cache has all but the end."""

        def step(nodes: list[Node]) -> Tensor:
            assert isinstance(decoding, PagedDecoding)
            if len(nodes[0].path) == 1:
                logits = torch.cat([roots[node.row] for node in nodes])
            else:  # its rows end with the roots, so their numbers are left out
                logits = decoding.draft([node._replace(path=node.path[1:]) for node in nodes], self._limit.width)
            # The embeddings may have different numbers of spare rows.
            return pad(logits, (0, searches[0].settings.vocabulary - logits.shape[1]), value=-torch.inf)

        roots: dict[Row, Tensor] = {}
        texts = [chain(search.request.prompt, search.rows[0].tokens) for search in searches]
        prompts = [Prompt([min(token, vocabulary - 1) for token in text], 1) for text in texts]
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
