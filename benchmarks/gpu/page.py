"""Fill in the generated passages of docs/gpu.md. Each lies between `<!-- PART -->` and `<!-- end -->`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

from . import ROOT, record, rows
from .parts import PARTS
from .record import FAILED, NOT_RUN, PASSED, Entry, Row

_PASSAGE = re.compile(r"(<!-- (?!end )(\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def publish(new: Sequence[Entry], docs: Path) -> None:
    rerun = {entry.part: entry.time for entry in sorted(new, key=lambda entry: entry.time)}
    known = [entry for entry in record.read(docs / record.FILE) if _still_applies(entry, rerun)]
    entries = record.merged([*known, *new], [name for name, part in PARTS.items() if part.benchmark])
    record.write(docs / record.FILE, entries)
    rows.publish(entries, docs)
    (docs / "gpu.md").write_text(render(docs))


def render(docs: Path) -> str:
    entries = record.read(docs / record.FILE)

    def filled(passage: re.Match[str]) -> str:
        own = [entry for entry in entries if entry.part == passage[2]]
        if passage[2] == rows.PART:
            blocks = _catalogue(own, docs)
        else:
            blocks = _benchmark(own) if PARTS[passage[2]].benchmark else _tests(own)
        return passage[1] + "\n".join(filter(None, blocks)) + passage[3]

    return _PASSAGE.sub(filled, (docs / "gpu.md").read_text())


def figures(entries: Iterable[Entry]) -> str:
    """Rows with the same texts become one, with the median and range of each number and a count of each flag."""
    repeats: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in (row for entry in entries for row in entry.rows):
        repeats[tuple(value for value in row.values() if isinstance(value, str))].append(row)
    columns = list(dict.fromkeys(name for same in repeats.values() for name in same[0]))
    lines = [[_cell([row[name] for row in same if name in row]) for name in columns] for same in repeats.values()]
    if any(len(same) > 1 for same in repeats.values()):
        columns.append("Runs")
        lines = [[*line, str(len(same))] for line, same in zip(lines, repeats.values(), strict=True)]
    return _table(columns, lines)


def _still_applies(entry: Entry, rerun: dict[str, str]) -> bool:
    """A test that is gone leaves the record. So does a fault of a whole file or run, once its part has run again."""
    file, _, name = entry.item.partition("[")[0].partition("::")
    if not name:
        return entry.time >= rerun.get(entry.part, "")
    return (ROOT / file).is_file() and f"def {name.rpartition('::')[2]}(" in (ROOT / file).read_text()


def _tests(entries: Sequence[Entry]) -> list[str]:
    by_test = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry.item):
        by_test[_test(entry)].append(entry.status)
    lines = [
        [f"`{test}`", *(str(found.count(status) or "") for status in (PASSED, FAILED, NOT_RUN))]
        for test, found in by_test.items()
    ]
    return [_where(entries), _table(["Test", "Passed", "Failed", "Not run"], lines), _problems(entries)]


def _benchmark(entries: Sequence[Entry]) -> list[str]:
    return [_where(entries), figures(entries), _problems(entries)]


def _catalogue(entries: Sequence[Entry], docs: Path) -> list[str]:
    outcomes, details = rows.outcomes(docs), {entry.item: entry.detail for entry in entries}
    counts = []
    for model in (*rows.MODELS, rows.LANGUAGE_MODEL):
        found = [outcome for (_, other), outcome in outcomes.items() if other == model]
        passed, absent = found.count("ok"), found.count(None)
        counts.append([model, *map(str, (passed, len(found) - passed - absent, absent))])
    problems: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (name, model), outcome in outcomes.items():
        if outcome != "ok":
            cause = outcome or details.get(rows.item(name, model)) or "no run is recorded"
            problems[FAILED if outcome else NOT_RUN, cause][name].append(model)
    lines = [
        [status, _code(cause), ", ".join(_row_name(name, models) for name, models in names.items())]
        for (status, cause), names in sorted(problems.items())
    ]
    return [
        _where(entries) if entries else "",
        _table(["Model", "Rows that passed", "Failed", "Not run"], counts),
        _table(["Outcome", "Cause", "Rows"], lines),
    ]


def _row_name(name: str, models: Sequence[str]) -> str:
    return f"`{name}`" if len(models) == len(rows.MODELS) else f"`{name}` ({', '.join(models)})"


def _where(entries: Sequence[Entry]) -> str:
    runs = sorted({(entry.time[:10], entry.setup) for entry in entries if entry.status != NOT_RUN})
    if not runs:
        return "**This part has not yet run on a GPU.**\n"
    return f"This part ran {' and '.join(f'on {day} ({setup})' for day, setup in runs)}.\n"


def _problems(entries: Sequence[Entry]) -> str:
    items = defaultdict(list)
    for entry in entries:
        if entry.status != PASSED:
            items[entry.status, entry.detail].append(entry)
    lines = [[status, _code(cause), _names(found)] for (status, cause), found in sorted(items.items())]
    return _table(["Outcome", "Cause", "Items"], lines)


def _names(entries: Sequence[Entry]) -> str:
    if len(entries) <= 4:
        return ", ".join(f"`{entry.item.rpartition('::')[2]}`" for entry in entries)
    return f"{len(entries)} of " + ", ".join(dict.fromkeys(f"`{_test(entry)}`" for entry in entries))


def _test(entry: Entry) -> str:
    return entry.item.partition("[")[0].rpartition("::")[2]


def _cell(values: Sequence[str | float | bool]) -> str:
    if not values or isinstance(values[0], str):
        return "".join(map(str, values[:1]))
    if isinstance(values[0], bool):
        return f"{values.count(True)} of {len(values)}"
    numbers = [float(value) for value in values]
    spread = f" ({_number(min(numbers))} to {_number(max(numbers))})" if len(set(numbers)) > 1 else ""
    return _number(median(numbers)) + spread


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _code(text: str) -> str:
    return f"`{text.replace('|', '/').replace('`', '')}`"


def _table(columns: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in (columns, ["---"] * len(columns), *lines)) if lines else ""
