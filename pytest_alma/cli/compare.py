"""`pytest-alma compare OLD.json NEW.json`."""

from __future__ import annotations

import argparse
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from .. import settings
from ..gate.baseline import figures, verdicts
from ..gate.baseline.entries import Baseline, is_measured
from ..gate.outcome import Outcome
from ..reports import terminal
from ..reports.text import printable
from ..results import Comparison, Result, results_file
from ..results.gated import described

HELP = "Compare two results files, and fail if the second is slower."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD.json", help="a baseline, or the results of an earlier run")
    parser.add_argument("new", type=Path, metavar="NEW.json", help="the results to judge")
    parser.add_argument("--max-regression", metavar="FRACTION", help=settings.DEFINITIONS["max_regression"].help)
    parser.add_argument("--gate-on", metavar="FIGURE=LIMIT,...", help=settings.DEFINITIONS["gate_on"].help)
    parser.add_argument("--strict", action="store_true", help="fail on anything that is lost or undecided")


def run(arguments: argparse.Namespace) -> int:
    given = arguments.max_regression
    limit = None if given is None else settings.from_text("max_regression", given)
    gate_on = None if arguments.gate_on is None else settings.from_text("gate_on", arguments.gate_on)
    old, new = Baseline(results_file.read(arguments.old)), results_file.read(arguments.new)
    reference = str(arguments.old)
    results = [_judged(result, old, reference, limit, gate_on, len(new)) for result in new]
    outcome = _outcome(results, old, reference, strict=arguments.strict)
    if arguments.old.samefile(arguments.new):
        outcome.failures.append(f"{reference} was compared with itself. Name two files.")
    lines = terminal.render_comparison(results, shutil.get_terminal_size((120, 24)).columns)
    remarks = [*outcome.notices, *(f"FAILED: {failure}" for failure in outcome.failures)]
    print(*lines, *map(printable, remarks), sep="\n")
    return int(bool(outcome.failures))


def _judged(
    result: Result, old: Baseline, reference: str, limit: float | None, gate_on: Mapping[str, float] | None, items: int
) -> Result:
    if not is_measured(result):
        return replace(result, verdict=None, comparison=None)
    if limit is None:
        limit = (result.comparison or settings.Settings()).max_regression
        limit = settings.checked({"max_regression": limit})["max_regression"]
    entry = old.nearest(result)
    verdict, comparison = verdicts.judge(entry, [result], Comparison(reference, limit), items)
    if entry and comparison.change is not None:
        comparison = replace(comparison, figures=figures.judge(entry, [result], gate_on or {}, items))
    return replace(result, verdict=verdict, comparison=comparison)


def _outcome(results: Sequence[Result], old: Baseline, reference: str, *, strict: bool) -> Outcome:
    outcome, lost = Outcome(strict), _lost(results, old)
    outcome.add_lost(lost, reference, None)
    outcome.add_advice(results)
    outcome.add_blind_spots(results, lost)
    outcome.require_comparison(results, lost, reference, "Compare runs of the same tests on the same hardware.")
    for verdict in ("slower", "inconclusive", "incomparable", "new") if strict else ("slower",):
        if count := sum(result.verdict == verdict for result in results):
            outcome.failures.append(f"{count} of {len(results)} {verdict}.")
    failing = ("worse", "inconclusive", "incomparable") if strict else ("worse",)
    for result in results:
        found = result.comparison.figures if result.comparison else ()
        outcome.failures += [f"{result.nodeid}: {described(one)}" for one in found if one.outcome in failing]
    return outcome


def _lost(results: Sequence[Result], old: Baseline) -> dict[str, str]:
    hosts = {result.machine: result for result in results}.values()
    lost = {nodeid: "is missing now" for host in hosts for nodeid in old.expected_on(host)}
    for result in results:
        if is_measured(result):
            lost.pop(result.nodeid, None)
        elif result.nodeid in lost:
            lost[result.nodeid] = f"was not measured now ({result.status}: {result.reason})"
    return lost
