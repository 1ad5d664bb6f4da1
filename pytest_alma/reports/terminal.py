"""The ranked table and the gate's table, as ASCII text."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from ..gate.trends import Trend
from ..results import Result, counted_in, units
from ..search.ranking import Ranking, rankings
from ..search.rows import Row
from . import columns, findings, recommendation, remarks, request_rates, searches, shapes, tables, wording
from .columns import MISSING, Column, optional
from .text import ascii_only, block, sentence

_NOISY, _FAILED, _VAGUE = "~", "!", "+-?"
_MARKS = {
    _NOISY: "noisy or unstable",
    _FAILED: "missed a limit or failed",
    _VAGUE: "a wide interval, given below the table",
}
_METRIC = "Metric: your own, with its change from eager's."
_ROOM_FOR_EVERY_COLUMN = 100
_FEW_SHAPES = 5
_LONGEST_CODE = 10


def render(results: Sequence[Result], width: int = 80, *, brief: bool = False) -> list[str]:
    """One table for each test, and then a recommendation for each. `brief` keeps to what bears on the choice."""
    ranked = rankings(results)
    if not ranked:
        return ["No benchmark ran."]
    lines = [line for ranking in ranked for line in [*_test(ranking, width, brief=brief), ""]]
    if timed := [ranking for ranking in ranked if ranking.timed]:
        lines += [*_legend(timed, width, brief=brief), ""]
    lines += [line for ranking in timed for line in [*_recommendation(ranking, width), ""]]
    return lines[:-1]


def render_doubts(results: Sequence[Result], width: int = 80) -> list[str]:
    """For a run without the table. Empty if no figure is in doubt."""
    lines = []
    for ranking in rankings(results):
        if found := remarks.doubts_about(ranking):
            lines += [*_wrap(ranking.test, width, ""), *_remarks(found, width)]
    return lines


def render_searches(results: Sequence[Result], width: int = 80) -> list[str]:
    """For a run without the table: what AUTO tried and chose."""
    lines = []
    for result in (one for one in results if one.chosen):
        table = tables.of_search(result)
        lines += [*_wrap(result.nodeid, width, ""), *_table([[table.title, *table.headings], *table.rows], width, "  ")]
        lines += ["", *(line for text in searches.lines(result) for line in _wrap(text, width)), ""]
    return lines[:-1]


def render_comparison(results: Sequence[Result], width: int = 80) -> list[str]:
    """The results that have a verdict. Empty if none has."""
    judged = [result for result in results if result.verdict]
    if not judged:
        return []
    lines = _wrap(
        f"{counted_in(*judged).capitalize()}/s against {wording.references(judged)}: {wording.gate_summary(judged)}",
        width,
        "",
    )
    for ranking in rankings(judged):
        rows = sorted(ranking.rows, key=lambda row: wording.gate_order(row.result))
        table = [["conversion", *wording.GATE_HEADINGS]]
        table += [[row.label, *wording.gate_cells(row.result)] for row in rows]
        lines += ["", *_wrap(ranking.test, width, ""), *_table(table, width, "  ")]
        lines += [line for row in rows for line in _explanation(row, width)]
    return lines


def render_trends(trends: Sequence[Trend], width: int = 80) -> list[str]:
    """Each benchmark's first and last throughput, and its steps. Empty if there are no trends."""
    lines = [f"Trends in {counted_in(*(trend.points[0] for trend in trends))}/s"] if trends else []
    for trend in trends:
        first, last = (
            f"{optional(units.number, point.throughput)} at {wording.commit(point)}"
            for point in (trend.points[0], trend.points[-1])
        )
        steps = [f"{wording.percent(s.change)} from {wording.commit(trend.points[s.index])}" for s in trend.steps]
        summary = f"{first} -> {last}, {len(trend.points)} commits; steps: {', '.join(steps) or 'none'}"
        if trend.doubtful:
            summary += f"; {units.counted(len(trend.doubtful), 'run')} too noisy to count"
        lines += [*_wrap(trend.points[0].nodeid, width), *_wrap(summary, width, "    ")]
    return lines


def _test(ranking: Ranking, width: int, *, brief: bool) -> list[str]:
    setting = remarks.setting(ranking)
    lines = _wrap(f"{ranking.test} ({setting})" if setting else ranking.test, width, "")
    if rows := ranking.measured:
        lines += [*_figures(rows, width, brief=brief), ""]
    for table in tables.below(ranking):
        body = [[row[0], *(cell.replace(" ", "") for cell in row[1:])] if table.is_dense else row for row in table.rows]
        lines += [*_table([[table.title, *table.headings], *body], width, "  "), ""]
    lines += [line for inputs in shapes.inputs(ranking) for line in _inputs(inputs, ranking, width, brief=brief)]
    lines += _remarks(remarks.below_table(ranking, brief=brief), width)
    for row in ranking.failures:
        lines += _wrap(f"{row.result.status.capitalize()}: {row.label}: {sentence(row.result.reason, 240)}", width)
    for reason, skipped in ranking.skips.items():
        lines += _wrap(f"Skipped: {', '.join(row.label for row in skipped)}: {sentence(reason)}", width)
    return lines if lines[-1] else lines[:-1]


def _remarks(found: Sequence[remarks.Remark], width: int) -> list[str]:
    return [line for each in found for line in _wrap(f"{each.about}: {'; '.join(map(sentence, each.notes))}", width)]


def _figures(rows: Sequence[Row], width: int, *, brief: bool) -> list[str]:
    with_metric = columns.has_any_metric(row.result for row in rows)
    shown: Sequence[Column] = columns.TIMED if rows[0].rank else columns.CHECKED
    if searched := request_rates.is_any_searched(row.result for row in rows):
        shown = [*shown[:2], columns.REQUEST_RATE, *shown[2:]]
    if rows[0].rank and (with_metric or searched) and brief and width < _ROOM_FOR_EVERY_COLUMN:
        shown = [column for column in shown if column is not columns.CONVERSION_TIME]

    def cells(result: Result) -> list[str]:
        return [*(_cell(column, result) for column in shown), *(columns.metric_cells(result) if with_metric else ())]

    rate = f"{counted_in(*(row.result for row in rows))}/s"
    headings = [
        *(rate if column is columns.THROUGHPUT else column.heading for column in shown),
        *(("metric", "change") if with_metric else ()),
    ]
    if not rows[0].rank:
        table = [["conversion (not timed)", *headings], *([row.label, *cells(row.shown)] for row in rows)]
        return _table(table, width, "  ")
    digits = len(str(len(rows)))
    table = [[f"{'#':>{digits}} conversion", *headings]]
    table += [[f"{row.rank or MISSING:>{digits}} {row.label}", *cells(row.shown)] for row in rows]
    return _table(table, width, "")


def _inputs(inputs: shapes.Inputs, ranking: Ranking, width: int, *, brief: bool) -> list[str]:
    shown = shapes.spread(inputs.shapes, _FEW_SHAPES) if brief else inputs.shapes
    title = inputs.title if shown == inputs.shapes else f"{inputs.title} ({len(shown)} of {len(inputs.shapes)})"
    rows = inputs.timed_by_shape
    if brief:
        wanted = set(map(id, ranking.contenders))
        rows = [row for row in rows if id(row) in wanted or row.result.conversion == "EAGER"]
    if not rows:
        return _wrap(f"{title}: {'; '.join(shown)}", width)
    numbered = list(enumerate(shown, start=1))
    lines = _wrap(f"{title}:", width)
    lines += [line for number, shape in numbered for line in _wrap(f"{number}: {shape}", width, "    ")]
    for start in range(0, len(numbered), _FEW_SHAPES):
        some = numbered[start : start + _FEW_SHAPES]
        table = [["p50 by shape", *(str(number) for number, _ in some)]]
        table += [[row.label, *(shapes.median(row, shape).replace(" ", "") for _, shape in some)] for row in rows]
        lines += _table(table, width, "    ")
    return [*lines, ""]


def _cell(column: Column, result: Result) -> str:
    if column is columns.THROUGHPUT:
        return "".join(_marks(result)) + column.text(result)
    if column is columns.SPEEDUP:
        return f"{column.text(result)} {_margin(result):<4}"
    return "0" if column.figure.of(result) == 0 else column.text(result).replace(" ", "")


def _marks(result: Result) -> list[str]:
    marks = [_FAILED] if result.status == "failed" else []
    return [*marks, _NOISY] if result.warnings else marks


def _margin(result: Result) -> str:
    if columns.is_vague(result):
        return _VAGUE
    margin = columns.speedup_margin(result)
    return "" if margin is None else f"+-{margin:.0%}"


def _legend(ranked: Sequence[Ranking], width: int, *, brief: bool) -> list[str]:
    results = [row.result for ranking in ranked for row in ranking.timed]
    used = {mark for result in results for mark in (*_marks(result), _margin(result))}
    parts = [
        "Speed-up: over eager with the same batch size, callers and device, with its interval.",
        "p50, p99: time per call. Error: relative L2, against eager.",
        *tables.legends(results),
        *([_METRIC] if columns.has_any_metric(results) else []),
        *(f"{mark} {text}." for mark, text in _MARKS.items() if mark in used),
        *(["-v adds every row's sizes and causes of noise."] if brief else []),
    ]
    lines = _wrap(" ".join(parts), width, "", "")
    if remarks.is_any_rescaled(ranked):
        lines += _wrap(remarks.COMMON_SPEED, width, "", "")
    return lines


def _recommendation(ranking: Ranking, width: int) -> list[str]:
    choice = recommendation.choice(ranking)
    lines = _wrap(f"Recommendation for {ranking.test}", width, "")
    lines += _wrap(f"Best: {choice}" if choice else "No conversion qualifies.", width)
    lines += [line for caveat in recommendation.caveats(ranking) for line in _wrap(caveat, width)]
    code = block(recommendation.code(ranking) or "").splitlines()
    if len(code) > _LONGEST_CODE:
        return [*lines, *_wrap(f"Its {len(code)} lines of code are in the Markdown and HTML reports.", width)]
    return [*lines, "", *(f"    {ascii_only(line)}" for line in code)] if code else lines


def _explanation(row: Row, width: int) -> list[str]:
    reasons = wording.gate_remarks(row.result)
    lines = [line for text in findings.lines(row.result) for line in _wrap(f"{row.label}: {sentence(text)}", width)]
    lines += _wrap(f"{row.label}: {'; '.join(map(sentence, reasons))}", width) if reasons else []
    if row.result.comparison and (operators := row.result.comparison.operators):
        table = [["operator", *wording.OPERATOR_HEADINGS]]
        table += [[operator.name, *wording.operator_cells(operator)] for operator in operators]
        lines += [*_wrap(f"{row.label}: operators that grew most, per call", width), *_table(table, width, "    ")]
    return lines


def _table(rows: Sequence[Sequence[str]], width: int, indent: str) -> list[str]:
    """Names on the left and figures on the right. A name that does not fit gets a line of its own."""
    names = [indent + ascii_only(row[0]) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][1:]
    rooms = {gap: width - sum(widths) - gap * len(widths) for gap in (2, 1)}
    gap = max(rooms, key=lambda gap: sum(len(name) <= rooms[gap] for name in names))
    room = max((len(name) for name in names if len(name) <= rooms[gap]), default=0)
    lines = []
    for name, row in zip(names, rows, strict=True):
        figures = "".join(cell.rjust(size + gap) for cell, size in zip(row[1:], widths, strict=True)).rstrip()
        lines += [name.ljust(room) + figures] if len(name) <= room else [*_fold(name, width), " " * room + figures]
    return lines


def _fold(text: str, width: int) -> list[str]:
    return [text[start : start + width] for start in range(0, len(text), width)]


def _wrap(text: str, width: int, indent: str = "  ", hanging: str = "    ") -> list[str]:
    return textwrap.wrap(
        ascii_only(text), width, initial_indent=indent, subsequent_indent=indent + hanging, break_on_hyphens=False
    ) or [""]
