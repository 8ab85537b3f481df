"""Draws a plan in the terminal."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import IO

from rich.text import Text

from shardwise.machine.devices import UNLIMITED
from shardwise.machine.rates import CardRates
from shardwise.planning.demand import seconds
from shardwise.planning.plan import DiskUse, Place, Plan
from shardwise.sizes import format_duration, format_size, two_figures
from shardwise.terminal import Console

_BAR = 40
_LONG = 30  # seconds on typical hardware. A shorter run is not held up to be timed
_COLOURS = {
    "weights": "blue",
    "experts": "bright_blue",
    "draft": "bright_cyan",
    "gradients": "cyan",
    "optimizer": "magenta",
    "activations": "green",
    "cache": "yellow",
    "logits": "red",
}


def show_plan(plan: Plan, stream: IO[str], *, reasons: bool = False) -> None:
    console = Console(stream)
    limit = plan.settings.limit
    at_once = f"{limit.tokens} tokens a pass" + f", {limit.prompts} prompts at once" * (limit.prompts > 1)
    at_once += f", {limit.draft.nodes} drafted tokens ({limit.draft.kind})" if limit.draft else ""
    at_once += f", in tiles of {limit.tile}" if limit.tile else ""
    at_once = f", up to {at_once}" if limit.tokens else ""  # an export runs no tokens
    verdict = "" if plan.fits else ", which does not fit"
    active = f" ({plan.active_parameters:,} active)" if 0 < (plan.active_parameters or 0) < plan.parameters else ""
    console.print(f"Plan: {plan.kind}{verdict}. {plan.parameters:,} parameters{active}{at_once}.", style="bold")
    rows: list[tuple[str, Text]] = []
    for _, alike in groupby(plan.memory_by_use, lambda device: (plan.memory_by_use[device], plan.budgets[device])):
        device, *others = alike
        items = sorted(plan.memory_by_use[device].items(), key=lambda item: -item[1])
        label = device + (f"-{others[-1].partition(':')[2]}" if others else "")
        legend = (Text(f"{name} {format_size(size)}", _COLOURS.get(name, "dim")) for name, size in items)
        rows += [(label, _bar(items, plan.budgets[device], console)), ("", Text(", ").join(legend))]
    rows += [(label, Text(modules)) for label, modules in placements(plan)]
    if plan.fits and (reasons or plan.seconds > _LONG):
        rows.append(("time", Text(_time(plan.timed()))))
    rows += [("rejected", Text(reason)) for reason in plan.rejected if reasons]
    margin = max(len(label) for label, _ in rows) + 4
    for label, text in rows:
        for number, line in enumerate(text.wrap(console, max(console.width - margin, _BAR))):
            line.rstrip()
            console.print(Text(f"  {'' if number else label}".ljust(margin)) + line)
    for note in plan.notes:
        console.print(note)


def _time(plan: Plan) -> str:
    demand, time, rates = plan.demand, f"About {format_duration(plan.seconds)}", []
    if demand.steps > 1:
        time += f" for {demand.steps:,} steps"
        rates.append(f"{two_figures(seconds(plan.rates, *demand.each_step))} s a step")
    elif demand.steps:
        time += " for one step"
    if demand.may_stop_early:
        time += " at the full length"
    if demand.tokens and plan.seconds:
        rates.append(f"{two_figures(demand.tokens / plan.seconds)} tokens/s")
    source = "This is an estimate, from the cards' published figures." if isinstance(plan.rates, CardRates) else None
    rates.append(f"bound by {demand.bound(plan.rates)}")
    return " ".join(filter(None, [f"{time}: {', '.join(rates)}.", source, plan.advice]))


def placements(plan: Plan) -> Iterator[tuple[str, str]]:
    """Yields a label for each placement, such as "kept on cuda:0", with its modules, and then the disk's use."""
    dense = {name: replace(spot.of_dense, trained=None) for name, spot in plan.places.items()}
    for place in dict.fromkeys(dense.values()):
        label = "sharded" if plan.settings.sharding.stage == 3 else _label(place)
        yield label, _ranges([name for name, spot in dense.items() if spot == place])
    apart = {name: spot for name, spot in plan.places.items() if spot.experts or spot.kept}
    for place in dict.fromkeys(spot.of_experts for spot in apart.values()):
        blocks = {name: spot.kept for name, spot in apart.items() if spot.of_experts == place}
        kept = f"; the most used {share:.0%} are kept" if (share := max(blocks.values())) >= 0.01 else ""
        yield _label(place), f"the experts of {_ranges(list(blocks))}{kept}"
    if plan.host_rows:
        yield "computed on cpu", f"what it holds, for up to {plan.host_rows} of a pass's tokens at each matrix"
    groups: dict[str, list[str]] = {}
    for use in ("gradients", "optimizer") if plan.settings.offloading else ():
        for name, place in plan.places.items():
            if place.trained and (tier := getattr(place.trained, use)) != place.computes:
                groups.setdefault(f"{use} on {tier}", []).append(name)
    yield from ((label, _ranges(names)) for label, names in groups.items())
    if plan.disk_bytes or plan.disk.checkpoint_bytes:
        yield "disk", _disk_use(plan.disk, plan.disk_bytes)


def _disk_use(disk: DiskUse, needed: int) -> str:
    parts = [f"working file {format_size(disk.all_working_bytes)}"] if disk.working_bytes else []
    each = ""
    if disk.checkpoint_bytes:
        parts.append(f"checkpoints and result {format_size(disk.saved_bytes)}")
        each = f" A checkpoint is {format_size(disk.checkpoint_bytes)}."
    written = f" Each step writes {format_size(disk.written_bytes)}." if disk.written_bytes else ""
    return f"{format_size(needed)} needed: {', '.join(parts)}.{each}{written}"


def _bar(items: list[tuple[str, int]], budget: int, console: Console) -> Text:
    full, empty = "█░" if console.encoding.startswith("utf") else "#."
    peak, known = sum(size for _, size in items), budget < UNLIMITED // 2
    bar, total = Text(), 0
    for name, size in items:
        total += size
        bar.append(full * (round(_BAR * total / max(budget * known, peak, 1)) - len(bar)), _COLOURS.get(name, "white"))
    return bar + f"{empty * (_BAR - len(bar))} {format_size(peak)}" + (f" of {format_size(budget)}" if known else "")


def _label(place: Place) -> str:
    return f"{place.stored} to {place.computes}" if place.streamed else f"kept on {place.stored}"


def _ranges(names: list[str]) -> str:
    """`h.0, h.1, h.2` becomes `h.0-2`."""

    def run(item: tuple[int, str]) -> object:
        stack, _, number = item[1].rpartition(".")
        return (stack, int(number) - item[0]) if number.isdigit() else item

    runs = [[name for _, name in members] for _, members in groupby(enumerate(names), run)]
    return ", ".join(each[0] + (f"-{each[-1].rpartition('.')[2]}" if each[1:] else "") for each in runs)
