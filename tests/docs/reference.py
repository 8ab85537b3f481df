"""Writes docs/options.md from the options themselves: `python -m tests.docs.reference`."""

import inspect
from collections import defaultdict
from pathlib import Path

from shardwise.cli.commands import app

PAGE = Path(__file__).parents[2] / "docs/options.md"
_OPENING = """# Options

Each option also takes underscores on the command line, and is a recipe's key and a Python keyword under that
spelling: `--max-new-tokens`, `--max_new_tokens`, `max_new_tokens`. A switch that is on by default is turned off
with `--no-`. `shardwise COMMAND --help` shows the same text, from which this page is made.
"""


def commands():
    return [name for name in app if not name.startswith("-")]


def arguments(command):
    return [each for each in app[command].assemble_argument_collection(parse_docstring=True) if not each.children]


def _row(argument):
    names = ", ".join(f"`{name}`" for name in argument.parameter.name)
    words = [" ".join((argument.parameter.help or "").split())]
    if choices := argument.get_choices():
        words.append(f"Choices: {', '.join(choices)}.")
    default = argument.field_info.default
    if default not in (inspect.Parameter.empty, None, ()) and default is not False:
        words.append(f"Default: {default}.")
    return f"| {names} | " + " ".join(words).replace("|", "\\|") + " |"


def page():
    tables = defaultdict(list)
    for command in commands():
        groups = defaultdict(list)
        for argument in filter(lambda each: each.show, arguments(command)):
            name = argument.parameter.group[0].name
            groups["" if name in ("Arguments", "Parameters") else name].append(_row(argument))
        for name, rows in groups.items():
            tables[name or f"`{command}`", tuple(rows)].append(f"`{command}`")
    sections = [_OPENING]
    for (name, rows), users in sorted(tables.items(), key=lambda item: not item[0][0].startswith("`")):
        used = "" if name.startswith("`") else f"For {', '.join(users)}.\n\n"
        sections.append(f"## {name}\n\n{used}| Option | Meaning |\n|---|---|\n" + "\n".join(rows) + "\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
