"""Prints reference.md from the declarations in the code. A test checks that it is up to date.

python docs/make_reference.py > docs/reference.md
"""

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from forerun import theory
from forerun.cli.main import COMMANDS, root_with
from forerun.declared import Declared, declarations
from forerun.requests.options import Options
from forerun.server.metrics import Metrics
from forerun.settings import Settings

Row = tuple[str, ...]
FLAG_COLUMNS = ("flag", "default", "meaning")


def every_command() -> Iterator[tuple[str, Any]]:
    """Each command as it is typed, such as "train medusa", with its click command."""
    for name in COMMANDS:
        command = root_with(name).commands[name]
        if subcommands := getattr(command, "commands", None):
            yield from ((f"{name} {word}", each) for word, each in subcommands.items())
        else:
            yield name, command


def table(columns: Row, rows: Iterable[Row]) -> str:
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in (columns, *rows))
    head, *body = (f"| {line} |" for line in lines)
    return "\n".join([head, "|---" * len(columns) + "|", *body])


def shown(default: Any) -> str:
    return "" if default is None or default is False else f"`{default}`"


def flags_of(command: Any) -> dict[str, Row]:
    def row(flag: Any) -> Row:
        is_option = flag.param_type_name == "option"
        spelling = " / ".join([*flag.opts, *flag.secondary_opts]) if is_option else ""
        value = flag.metavar or ("" if is_option else flag.name.upper())
        default = "required" if flag.required else shown(flag.default)
        return f"`{f'{spelling} {value}'.strip()}`", default, flag.help

    return {flag.name: row(flag) for flag in command.params if not flag.hidden}


def commands() -> Iterator[str]:
    every = {name: (command, flags_of(command)) for name, command in every_command()}
    uses = Counter(row for _, flags in every.values() for row in flags.values())
    shared = {}
    for title, kind in (("model", Settings), ("sampling", Options)):
        rows = (every["generate"][1].get(field.name) for field, _ in declarations(kind))
        shared[title] = [row for row in rows if row and uses[row] > 1]
        yield f"## {title.capitalize()} flags\n\n{table(FLAG_COLUMNS, shared[title])}"
    for name, (command, flags) in every.items():
        yield f"## forerun {name}\n\n{inspect.cleandoc(command.help)}"
        own = list(flags.values())
        for title, group in shared.items():
            if len(taken := [row for row in group if row in own]) > 2:
                own = [row for row in own if row not in taken]
                lacking = [row for row in group if not any(same(row, o) for o in flags.values())]
                yield f"It takes the [{title} flags](#{title}-flags){but(lacking)}."
        if own:
            yield table(FLAG_COLUMNS, own)


def same(row: Row, other: Row) -> bool:
    return name_of(row) == name_of(other)


def name_of(row: Row) -> str:
    return row[0].strip("`").split()[0]


def but(rows: Sequence[Row]) -> str:
    return f", but for {', '.join(f'`{name_of(row)}`' for row in rows)}" if rows else ""


def keywords(kind: type[Declared]) -> str:
    rows = (
        (f"`{field.name}`", declared.bounds.wording if declared.bounds else "", declared.help)
        for field, declared in declarations(kind)
    )
    return table(("keyword", "values", "meaning"), rows)


def functions() -> Iterator[Row]:
    for name, function in inspect.getmembers(theory, inspect.isfunction):
        if function.__module__ == theory.__name__ and not name.startswith("_"):
            arguments = ", ".join(inspect.signature(function).parameters)
            yield f"`{name}({arguments})`", " ".join(str(function.__doc__).split())


def metrics() -> Iterator[Row]:
    idle: Any = SimpleNamespace(num_waiting=0, num_running=0)
    for metric in Metrics(idle).registry.collect():
        if metric.name.startswith("forerun_"):
            name = metric.name + "_total" * (metric.type == "counter")
            yield f"`{name}`", metric.type, metric.documentation


def page() -> str:
    sections = [
        "# Reference\n\n<!-- Made by make_reference.py. Edit the declarations in the code. -->",
        "`forerun COMMAND --help` gives the same flags. `python -m forerun` is the same program.",
        *commands(),
        f"## Python\n\nThe keywords of `forerun.load`:\n\n{keywords(Settings)}",
        f"The keywords of `generate`, `stream` and `generate_many`:\n\n{keywords(Options)}",
        f"## forerun.theory\n\n{table(('function', 'result'), functions())}",
        f"## Metrics\n\n{table(('metric', 'type', 'meaning'), metrics())}",
    ]
    return "\n\n".join(sections)


if __name__ == "__main__":
    print(page())
