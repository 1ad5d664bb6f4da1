"""The catalogue's rows on a GPU: which are left to run, and their place in docs/runs.tsv."""

import re
import runpy
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from . import DOCS
from .record import NOT_RUN, PASSED, Entry

PART = "catalogue"
MODELS = ("cnn", "encoder")
LANGUAGE_MODEL = "llama"
_TEST = "tests/backends/test_matrix.py::test_small"


@cache
def _script() -> SimpleNamespace:
    return SimpleNamespace(**runpy.run_path(str(DOCS / "make_catalogue.py")))


def outcomes(docs: Path) -> dict[tuple[str, str], str | None]:
    """By conversion and model: "ok", the cause of a failure, or None if the row has not run."""
    runs = _script().read_runs(docs)
    # Autoquant rightly refuses models this small. Its GPU tests use wide layers.
    names = [name for name in _script().names_on("cuda") if "AUTOQUANT" not in name]
    scenarios = {name: _script().selectors.parse(name).scenarios for name in names}
    rows = [(name, model) for model in MODELS for name in names if "inference" in scenarios[name]]
    rows += [(name, LANGUAGE_MODEL) for name in names if scenarios[name] == {"generation"}]
    rows += [(name, MODELS[0]) for name in names if scenarios[name] == {"training"}]
    return {(name, model): runs.get((name, "gpu", model)) for name, model in rows}


def arguments(again: bool, docs: Path = DOCS) -> list[str]:
    known = outcomes(docs)
    proven = {name for (name, _), outcome in known.items() if outcome == "ok"}
    left = [row for row, outcome in known.items() if again or outcome != "ok"]
    left.sort(key=lambda row: (row[0] in proven, known[row] == "ok"))
    flags = ["-m", "matrix", "--alma-check-only", "--alma-allow-device-override=false", "--alma-threads=1"]
    return [*flags, *(item(*row) for row in left)] if left else []


def item(name: str, model: str) -> str:
    only_trains = _script().selectors.parse(name).scenarios == {"training"}
    suffix = "_generation" if model == LANGUAGE_MODEL else "_training" if only_trains else ""
    return f"{_TEST}{suffix}[{model}-{name}]"


def publish(entries: Iterable[Entry], docs: Path) -> None:
    runs = _script().read_runs(docs)
    for entry in entries:
        row = re.fullmatch(rf"{re.escape(_TEST)}(?:_generation|_training)?\[(\w+)-(.+)\]", entry.item)
        if row and entry.status != NOT_RUN:
            runs[row[2], "gpu", row[1]] = "ok" if entry.status == PASSED else entry.detail
    _script().write(runs, docs)
