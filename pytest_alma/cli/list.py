"""`pytest-alma list`."""

from __future__ import annotations

import argparse

from ..conversions import availability, selectors
from ..conversions.catalogue import CATALOGUE
from ..conversions.chain import Conversion
from ..errors import Unavailable
from ..system import machine

HELP = "show each conversion's id, devices and packages, and whether it runs on this machine"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("selectors", nargs="*", metavar="SELECTOR", help="a name, id, glob or @group (default: all)")


def run(arguments: argparse.Namespace) -> int:
    ids = {name: str(number) for number, name in CATALOGUE.items()}
    chosen = dict.fromkeys(found for selector in arguments.selectors or ["*"] for found in selectors.select(selector))
    rows = [("id", "conversion", "devices", "packages", "here")]
    rows += [(ids.get(c.name, "-"), c.name, ",".join(c.devices), _packages(c), _here(c)) for c in chosen]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    return 0


def _packages(conversion: Conversion) -> str:
    best = machine.best_device()
    device = best if best in conversion.devices else conversion.devices[0]
    return ",".join(package.name for package in conversion.packages(device)) or "-"


def _here(conversion: Conversion) -> str:
    try:
        return f"runs on {availability.place(conversion).device}"
    except Unavailable as error:
        return str(error)
