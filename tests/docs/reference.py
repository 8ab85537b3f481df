"""Writes docs/options.md from the options themselves: `python -m tests.docs.reference`."""

import inspect
from collections import defaultdict
from pathlib import Path
from typing import get_args

from shardwise.cli.main import app

PAGE = Path(__file__).parents[2] / "docs/options.md"
_OPENING = """# Options

Each option can be spelt with hyphens or underscores on the command line: `--max-new-tokens` or `--max_new_tokens`.
Recipes and Python use `max_new_tokens`. A switch that is on by default is turned off with `--no-`, as in
`--no-merge`. This page is generated from the text of `shardwise COMMAND --help`.
"""


def commands():
    return [name for name in app if not name.startswith("-")]


def arguments(command):
    return [each for each in app[command].assemble_argument_collection(parse_docstring=True) if not each.children]


def _choices(argument):
    """The parser lists only the words of an option such as `bool | Literal["never"]`, which takes a boolean too."""
    words = argument.get_choices() or ()
    return (*words, "true", "false") if words and bool in get_args(argument.hint) else words


def _row(argument):
    names = ", ".join(f"`{name}`" for name in argument.parameter.name)
    words = [" ".join((argument.parameter.help or "").split())]
    if choices := _choices(argument):
        words.append(f"Choices: {', '.join(choices)}.")
    default = argument.field_info.default
    if default not in (inspect.Parameter.empty, None, (), "") and default is not False:
        words.append(f"Default: {'on' if default is True else default}.")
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
