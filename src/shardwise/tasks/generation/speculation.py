"""Checks a tree of drafted tokens in one pass.

Each token is picked from the model's own logits, with the processors and the noise of plain decoding. A draft only
decides how many picks one pass allows, so the tokens are the same with any draft or none.
"""

from collections.abc import Sequence

from shardwise.runtime.decode.decoding import Decoding, Row
from shardwise.tasks.generation.drafts import Draft, Path, Tree
from shardwise.tasks.generation.picking import Picker
from shardwise.tasks.generation.search import Search

_TRIES = 4  # trees between two judgements of whether drafting pays
_SHORTEST_PAUSE, _LONGEST_PAUSE = 8, 512


class Speculation:
    def __init__(self, decoding: Decoding, picker: Picker, draft: Draft) -> None:
        self._decoding, self._picker, self.draft = decoding, picker, draft
        self._gains: list[float] = []
        self._resting, self._pause = 0, _SHORTEST_PAUSE

    def step(self, searches: Sequence[Search], rows: Sequence[Row]) -> bool:
        """Advances each search by a token or more. Returns False, and advances none, if nothing was drafted."""
        if self._resting:
            self._resting -= 1
            return False
        if any(each.settings.rows > 1 or each.settings.against_drafts for each in searches):
            return False
        if not self._decoding.reserve(rows, self.draft.limit.slots):
            return False
        steps = self.draft.steps
        proposed = self.draft.propose(searches, rows)
        accepted = self._check(searches, rows, proposed) if any(proposed) else 0
        if any(proposed) or self.draft.steps > steps:
            limit, drafted = self.draft.limit, sum(map(len, proposed))
            self._judge(accepted - drafted * limit.node_cost - (self.draft.steps - steps) * limit.step_cost)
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
