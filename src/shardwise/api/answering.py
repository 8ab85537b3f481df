"""Runs a call's requests on the shared engine of each process, and shows its progress."""

import logging
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain

from shardwise.api.sharing import SharedEngine
from shardwise.machine.rates import bytes_from_disk
from shardwise.progress import progress
from shardwise.tasks.generation.capacity import Capacity
from shardwise.tasks.generation.completions import Completion, Delta
from shardwise.tasks.generation.engine import Output
from shardwise.tasks.generation.settings import Request
from shardwise.tasks.generation.stats import GenerationStats

logger = logging.getLogger(__name__)

Numbered = Iterable[tuple[int, Request]]
Results = Iterator[tuple[int, list[Completion] | Exception]]
_MOST_AHEAD = 64  # results, of the slowest process


def _outputs(shared: SharedEngine, requests: Numbered, capacity: Capacity) -> Generator[list[tuple[int, Output]]]:
    """Shows how far a single prompt is read, and tells the planner whether streamed weights missed the page cache."""
    with closing(shared.run(requests, capacity)) as steps, ExitStack() as bar:
        yield next(steps, [])
        shown, before = 0, bytes_from_disk()
        advance = bar.enter_context(progress("Reading the prompt", capacity.tokens)) if capacity.prompts == 1 else None
        for outputs in steps:
            for _, output in outputs:
                if advance and output.read < capacity.tokens and not output.ended:
                    advance(output.read - shown, f"{shared.stats.reading_rate:,.1f} tokens/s")
                    shown = output.read
                else:
                    bar.close()
            yield outputs
    if (passes := shared.stats.passes) > 3 and (streamed := shared.model.planner.on_disk(shared.model.plan)):
        shared.model.planner.note_cache(missed=bytes_from_disk() - before > streamed * (1 + passes / 4))


def stream(shared: SharedEngine, request: Request) -> Generator[Delta]:
    with closing(_outputs(shared, [(0, replace(request, streamed=True))], Capacity.of(request))) as steps:
        for _, output in (each for outputs in steps for each in outputs):
            if output.error:
                raise output.error
            yield from output.deltas


def answer(shared: SharedEngine, requests: Numbered, capacity: Capacity, first: int, keep_going: bool) -> Results:
    """Each process takes a share of the requests, and gets all results as they finish."""
    group, count = shared.model.site.group, capacity.prompts

    def passes(steps: Iterable[list[tuple[int, Output]]]) -> Iterator[list[tuple[int, list[Completion] | Exception]]]:
        shown = 0
        for outputs in steps:
            rate = group.size * stats.tokens / max(stats.seconds, 1e-9)
            remark = f"{rate:,.1f} tokens/s" if rate else f"{stats.prompt_tokens:,} tokens read"
            advance(stats.tokens - shown if by_tokens else 0, remark)
            shown = stats.tokens
            if not keep_going and (error := next((output.error for _, output in outputs if output.error), None)):
                raise error
            yield [(index, output.error or output.completions or []) for index, output in outputs if output.ended]

    with closing(_outputs(shared, group.share(requests), capacity)) as steps:
        planned, stats, batch = next(steps), shared.stats, shared.model.plan.settings.limit.prompts
        by_tokens = group.size == 1 and count <= batch
        most = count * capacity.new_tokens * (1 if capacity.beams else capacity.rows)
        with progress("Tokens", most) if by_tokens else progress("Prompts", first + count, first) as advance:
            for result in group.pooled(passes(chain([planned], steps)), lead=max(batch, _MOST_AHEAD)):
                if not by_tokens:
                    advance(1, "")
                yield result
    shared.stats = stats = GenerationStats.of_ranks(group.all_gather(stats))
    if stats.short:
        logger.warning(
            "For %s of %s prompts the search found fewer completions than were asked for, as %s.",
            *(f"{stats.short:,}", f"{count:,}"),
            "the schema allows so few" if capacity.schema_bytes else "too many tokens are banned",
        )
    logger.info("Generated %s.", stats)
