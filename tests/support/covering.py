"""Keeps a covering subset of a parametrised test in `make test`, and leaves the other cases to `make test-slow`."""

from collections import Counter, defaultdict
from itertools import combinations

import pytest


def covering(cases, strength):
    """The indices of a few cases, in which every combination of `strength` parameters' values occurs."""
    tuples = [set(combinations(sorted(case.items()), strength)) for case in cases]
    uses, chosen = Counter(), set()
    while wanted := [index for index, own in enumerate(tuples) if not own <= uses.keys()]:
        # Among equally useful cases, the one with the least used values spreads the coverage.
        best = min(wanted, key=lambda at: (len(tuples[at] & uses.keys()), sum(uses[each] for each in tuples[at])))
        uses.update(tuples[best])
        chosen.add(best)
    return chosen


def mark_the_rest_slow(items):
    by_test = defaultdict(list)
    for item in items:
        if item.get_closest_marker("covering") and not (
            item.get_closest_marker("gpu") or item.get_closest_marker("slow")
        ):
            by_test[item.path, item.originalname].append(item)
    for group in by_test.values():
        (strength,) = group[0].get_closest_marker("covering").args or (1,)
        kept = covering(
            [{name: repr(value) for name, value in item.callspec.params.items()} for item in group], strength
        )
        for index, item in enumerate(group):
            if index not in kept:
                item.add_marker(pytest.mark.slow)
