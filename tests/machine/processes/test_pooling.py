"""Ranks pool their results while they work."""

import time

from torch import distributed

from shardwise.machine.group import Group, in_order


def _progress_at_each_result(lead):
    """The second rank finds one result and then takes its time. Gives how many the first had found at each result."""
    group, found = Group(distributed.get_rank(), 2, distributed.group.WORLD), []

    def passes():
        for number in range(100 if group.leads else 1):
            time.sleep(0.003)
            found.append(number)
            yield [(group.rank, number)]
        for _ in range(0 if group.leads else 200):
            time.sleep(0.003)
            yield []
        yield [] if group.leads else [(1, "last")]

    return {result: (len(found), time.monotonic()) for result in group.pooled(passes(), lead)}


def test_a_result_reaches_the_first_rank_while_both_still_work(two):
    seen = two(_progress_at_each_result, lead=1000)
    assert list(seen)[-1] == (1, "last") and len(seen) == 102
    assert [seen[0, number][0] for number in range(100)] == list(range(1, 101))
    assert seen[1, "last"][1] - seen[1, 0][1] > 0.2


def test_a_rank_that_is_far_ahead_waits(two):
    assert list(two(_progress_at_each_result, lead=1))[-1] == (0, 99)


def test_results_are_put_in_order_as_soon_as_they_can_be():
    results = iter([(4, "b"), (3, "a"), (5, "c")])
    ordered = in_order(results, 3)
    assert [next(ordered), next(ordered), next(results)] == ["a", "b", (5, "c")]
