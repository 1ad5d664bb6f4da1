"""Write the reference's tables of settings, flags and commands from the code: python docs/generate.py

They are committed, so that the pages are whole in a checkout too. Each lies between `<!-- NAME -->` and `<!-- end -->`.
"""

import argparse
import re
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import pytest

from pytest_alma import cli
from pytest_alma.plugin import pytest_addoption
from pytest_alma.settings import DEFINITIONS, Settings

REFERENCE = Path(__file__).parent / "reference"
PAGES = [REFERENCE / "settings.md", REFERENCE / "commands.md"]


def table(*rows):
    head, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body))


def sentence(text):
    """A line of help as prose, with its flags and names as code."""
    text = re.sub(
        r"--[a-z-]+|\b[a-z]+_[a-z_]+(=[\w.,=]+)?|@group|\b(auto|cuda-events|wall)\b", r"`\g<0>`", text
    ).replace("|", r"\|")
    return f"{text[0].upper()}{text[1:].rstrip('.')}."


def settings():
    rows = []
    for name, definition in DEFINITIONS.items():
        text, _, described = definition.help.partition(" (default: ")
        default = getattr(Settings, name)
        shown = described.rstrip(")") or ("" if default is None else str(default).lower())
        rows.append([f"`{name}`", shown, sentence(text)])
    return table(["Setting", "Default", "Meaning"], *rows)


def settings_that(trait):
    names = [f"`{name}`" for name, definition in DEFINITIONS.items() if trait(definition)]
    return f"{', '.join(names[:-1])} and {names[-1]}.\n"


def flags():
    parser = pytest.Parser(_ispytest=True)
    pytest_addoption(parser)
    rows = []
    for option in parser.getgroup("alma").options:
        if option.dest.removeprefix("alma_") not in DEFINITIONS:
            written = "=".join(filter(None, [option.names()[0], option.attrs().get("metavar")]))
            rows.append([f"`{written}`", sentence(option.attrs()["help"])])
    return table(["Flag", "Meaning"], *sorted(rows))


def commands():
    sections = []
    for entry in iter_modules(cli.__path__):
        command, parser = import_module(f"{cli.__name__}.{entry.name}"), argparse.ArgumentParser(add_help=False)
        command.add_arguments(parser)
        rows = [
            [f"`{'='.join(filter(None, [*action.option_strings[-1:], action.metavar]))}`", sentence(action.help)]
            for action in parser._actions
        ]
        arguments = table(["Argument", "Meaning"], *rows)
        sections.append(f"### `pytest-alma {entry.name}`\n\n{sentence(command.HELP)}\n\n{arguments}")
    return "\n".join(sections)


PASSAGES = {
    "settings": settings,
    "only in code": lambda: settings_that(lambda definition: not definition.kind.ini_type),
    "command line first": lambda: settings_that(lambda definition: definition.command_line_first),
    "per conversion": lambda: settings_that(lambda definition: definition.per_conversion),
    "sweeps": lambda: settings_that(lambda definition: definition.sweeps),
    "flags": flags,
    "commands": commands,
}


def render(page):
    def filled(found):
        return f"<!-- {found[1]} -->\n\n{PASSAGES[found[1]]()}\n<!-- end -->"

    return re.sub(r"<!-- ([\w ]+) -->\n.*?<!-- end -->", filled, page.read_text(encoding="utf-8"), flags=re.DOTALL)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(render(page), encoding="utf-8")
