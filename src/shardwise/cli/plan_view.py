"""Draws a plan in the terminal."""

from itertools import groupby
from typing import IO

from rich.console import Console
from rich.table import Table

from shardwise.hardware import UNLIMITED
from shardwise.planning.plan import Place, Plan
from shardwise.sizes import format_size

_BAR = 30


def show_plan(plan: Plan, stream: IO[str]) -> None:
    console = Console(file=stream, markup=False, highlight=False, emoji=False)
    verdict = "" if plan.fits else ", does not fit"
    console.print(f"Plan: {plan.strategy}{verdict}. {plan.parameters:,} parameters, {_pieces(plan)}.", style="bold")
    table = Table.grid(padding=(0, 2), pad_edge=True)
    full, empty = "█░" if console.encoding.startswith("utf") else "#."
    for device, peak in plan.peak_bytes.items():
        budget = plan.budgets[device]
        filled = min(round(_BAR * peak / max(budget, 1)), _BAR)
        limit = f" of {format_size(budget)}" if budget < UNLIMITED else ""
        table.add_row(device, f"{full * filled}{empty * (_BAR - filled)} {format_size(peak)}{limit}")
        items = sorted(plan.bills[device].items(), key=lambda item: -item[1])
        table.add_row("", ", ".join(f"{name} {format_size(size)}" for name, size in items), style="dim")
    for place in dict.fromkeys(plan.places.values()):
        table.add_row(_label(place), _ranges([name for name, spot in plan.places.items() if spot == place]))
    console.print(table)
    for note in plan.notes:
        console.print(note)


def _pieces(plan: Plan) -> str:
    piece = plan.method.piece
    parts = [f"up to {piece.tokens} tokens a pass"]
    parts += [f"{piece.prompts} prompts at once"] * (piece.prompts > 1)
    return ", ".join(parts + ["gradient checkpointing"] * plan.method.checkpointing)


def _label(place: Place) -> str:
    return f"{place.stored} to {place.computes}" if place.streamed else f"kept on {place.stored}"


def _ranges(names: list[str]) -> str:
    """`h.0, h.1, h.2` becomes `h.0-2`."""

    def run(item: tuple[int, str]) -> object:
        stack, _, number = item[1].rpartition(".")
        return (stack, int(number) - item[0]) if number.isdigit() else item

    runs = [[name for _, name in members] for _, members in groupby(enumerate(names), run)]
    return ", ".join(each[0] + (f"-{each[-1].rpartition('.')[2]}" if each[1:] else "") for each in runs)
