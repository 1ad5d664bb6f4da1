"""A pull-request comment: the gate and the failures first, the rest folded."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Iterator, Sequence

from ..gate.trends import Trend
from ..results import Result, counted_in
from ..results.units import counted
from ..search.ranking import Ranking, rankings
from ..search.rows import Row
from . import columns, findings, recommendation, remarks, request_rates, shapes, tables, wording
from .contents import Contents
from .text import block, capital, printable, sentence

# GitHub refuses a comment of more than 65,536 characters.
MAX_CHARACTERS = 65_000
# Hidden when rendered. A CI job finds its earlier comment by it.
MARKER = "<!-- pytest-alma -->"
_CUT = "\n*The rest does not fit into a comment. The HTML and CSV outputs have every result.*\n"
_ROWS_ON_TOP = 50
_ROWS_IN_A_FOLD = 100
_TIMED_HEADER = ["Samples/s", "Speed-up", "p50", "p99", "Error", "Conversion time"]
_GATE_HEADER = ["Benchmark", *map(capital, wording.GATE_HEADINGS)]

_SAFE_IN_BACKTICKS = re.compile(r"(?! )(?:(?!\]\()[^`|<>&\\])+(?<! )")
_SAFE_AS_PROSE = re.compile(r"(?:(?!www\.)[A-Za-z0-9 .,;()%+=/'-]|: |(?<= -)>|(?<=[A-Za-z0-9])_(?=[A-Za-z0-9]))*", re.I)
_ACTIVE = re.compile(r"[`|<>&\\*_~\[\]$@:.]")


def render(contents: Contents) -> str:
    """Whole rows and folds are added until the comment is full, so that a cut never leaves one open."""
    pieces: list[str] = []
    ending = f"\n{MARKER}\n"
    room = MAX_CHARACTERS - len(_CUT) - len(ending) - 1
    for piece in _pieces(contents):
        room -= len(piece) + 1
        if room < 0:
            return "\n".join([*pieces, _CUT, ending])
        pieces.append(piece)
    return "\n".join([*pieces, ending])


def _pieces(contents: Contents) -> Iterator[str]:
    results, judged = contents.results, wording.by_verdict(contents.results)
    notable = list(filter(wording.is_notable, judged[:_ROWS_ON_TOP]))
    yield f"## pytest-alma: {_prose(sentence(contents.headline, 1000))}"
    yield from _verdicts(judged, notable)
    yield from (f"\n> **Notice:** {_prose(sentence(notice, 4000))}" for notice in contents.notices)
    yield from filter(None, map(_why, notable))
    yield from _failures(results)
    yield from _steps(contents.trends)
    for start in range(len(notable), len(judged), _ROWS_IN_A_FOLD):
        rows = judged[start : start + _ROWS_IN_A_FOLD]
        table = _table(_GATE_HEADER, list(map(_gate_row, rows)))
        found = [f"- {_code(r.nodeid)}: {_prose(sentence(text))}" for r in rows for text in findings.lines(r)]
        yield _fold(wording.verdict_counts(rows), [*table, "", *found] if found else table)
    ranked = rankings(results)
    if timed := [ranking for ranking in ranked if ranking.timed]:
        yield "\n### Best conversions\n"
        yield from _table(["Test", "Best"], [[_code(r.test), _best(r)] for r in timed], figures=0)
    if remarks.is_any_rescaled(ranked):
        yield f"\n*{remarks.COMMON_LATENCY if all(map(_is_gated, timed)) else remarks.COMMON_SPEED}*"
    yield from (f"\n*{legend}*" for legend in tables.legends(results))
    yield from map(_test, ranked)
    if machines := wording.machines(results):
        yield _fold(
            "Machines and versions", [f"- {_code(', '.join(filter(None, facts.values())))}" for facts in machines]
        )


def _verdicts(judged: Sequence[Result], notable: Sequence[Result]) -> Iterator[str]:
    if not judged:
        return
    references = _code(wording.references(judged))
    yield f"\nThroughput in {counted_in(*judged)}/s against {references}: {wording.verdict_counts(judged)}.\n"
    if notable:
        yield from _table(_GATE_HEADER, list(map(_gate_row, notable)))


def _why(result: Result) -> str | None:
    found = findings.lines(result)
    lines = [f"- {_prose(sentence(remark))}" for remark in [*found, *wording.gate_remarks(result)]]
    if result.comparison and (operators := result.comparison.operators):
        rows = [[_code(operator.name), *wording.operator_cells(operator)] for operator in operators]
        lines += ["", *_table(["Operator, per call", *map(capital, wording.OPERATOR_HEADINGS)], rows)]
    name, word = f"<code>{_html(result.nodeid)}</code>", wording.standing(result)
    title = f"What else was found in {name}" if found and word in ("unchanged", "faster") else f"Why {name} is {word}"
    return _fold(title, lines, unfolded=bool(found) or word == "slower") if lines else None


def _gate_row(result: Result) -> list[str]:
    *figures, verdict = wording.gate_cells(result)
    is_bold = wording.standing(result) in wording.TROUBLES or findings.loosened(result)
    return [_code(result.nodeid), *figures, f"**{verdict}**" if is_bold else verdict]


def _failures(results: Sequence[Result]) -> Iterator[str]:
    if failures := [r for r in results if wording.outcome(r) in ("failed", "error")]:
        yield "\n### Failures\n"
        yield from (f"- {_code(r.nodeid)}: {_prose(sentence(r.reason))}" for r in failures)


def _is_gated(ranking: Ranking) -> bool:
    """The gate's table then has each row's throughput. It was timed apart, so a second figure would disagree."""
    return all(row.result.verdict for row in ranking.timed)


def _steps(trends: Sequence[Trend]) -> Iterator[str]:
    if not trends:
        return
    rows = [
        [_code(trend.points[0].nodeid), _code(wording.commit(trend.points[step.index])), wording.percent(step.change)]
        for trend in trends
        for step in trend.steps
    ]
    yield f"\n### Trends\n\n{counted(len(rows), 'step')} in the throughput of {counted(len(trends), 'benchmark')}.\n"
    yield from _table(["Benchmark", "From commit", "Change"], rows) if rows else ()
    if doubtful := sum(len(trend.doubtful) for trend in trends):
        yield f"\nLeft out as too noisy: {counted(doubtful, 'result')}."


def _best(ranking: Ranking) -> str:
    """A doubt about the best row must not be folded away."""
    doubts = remarks.doubts(ranking.best.result) if ranking.best else []
    choice = recommendation.choice(ranking, with_throughput=not _is_gated(ranking))
    parts = [choice or "no conversion qualifies", *(sentence(doubt.text) for doubt in doubts)]
    return "; ".join(map(_prose, parts))


def _test(ranking: Ranking) -> str:
    lines = []
    with_throughput = not (ranking.timed and _is_gated(ranking))
    if rows := ranking.measured:
        shown = dict(zip(_TIMED_HEADER, columns.TIMED, strict=True))
        if request_rates.is_any_searched(row.result for row in rows):
            shown["Requests/s"] = columns.REQUEST_RATE
        if not with_throughput:
            del shown["Samples/s"]
        rate = f"{counted_in(*(row.result for row in rows)).capitalize()}/s"
        titles = [rate if column is columns.THROUGHPUT else title for title, column in shown.items()]
        header, body = ["#", "Conversion", *titles], [_ranked_row(row, shown.values()) for row in rows]
        if columns.has_any_metric(row.result for row in rows):
            header.append("Metric")
            for cells, row in zip(body, rows, strict=True):
                cells.append(columns.metric_text(row.result) or columns.MISSING)
        lines += [_prose(remarks.setting(ranking)), "", *_table(header, body, figures=len(header) - 2), ""]
    for table in tables.below(ranking):
        header = [_prose(capital(text)) for text in (table.title, *table.headings)]
        lines += [*_table(header, [[_code(label), *cells] for label, *cells in table.rows]), ""]
    lines += [line for inputs in shapes.inputs(ranking) for line in _inputs(inputs)]
    lines += [f"- {_prose(caveat)}" for caveat in recommendation.caveats(ranking, with_throughput=with_throughput)]
    for remark in remarks.below_table(ranking, with_throughput=with_throughput):
        about = _prose(remark.about) if remark.is_shared else _code(remark.about)
        lines.append(f"- {about}: {'; '.join(_prose(sentence(note)) for note in remark.notes)}")
    lines += [f"- {_code(row.label)}: {wording.outcome(row.result)}, see above" for row in ranking.failures]
    for reason, skipped in ranking.skips.items():
        lines.append(f"- Skipped {', '.join(_code(row.label) for row in skipped)}: {_prose(sentence(reason))}")
    if code := recommendation.code(ranking):
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
        lines += ["", f"{fence}python", block(code), fence]
    return _fold(f"<code>{_html(ranking.test)}</code>", lines)


def _inputs(inputs: shapes.Inputs) -> list[str]:
    rows = inputs.timed_by_shape
    if not rows:
        return [f"{_prose(inputs.title)}: {'; '.join(map(_code, inputs.shapes))}", ""]
    body = [[_code(shape), *(shapes.median(row, shape) for row in rows)] for shape in inputs.shapes]
    table = _table(["Shape", *(_code(row.label) for row in rows)], body)
    return [f"{_prose(inputs.title)}, with the p50 of each:", "", *table, ""]


def _ranked_row(row: Row, shown: Iterable[columns.Column]) -> list[str]:
    name = _code(row.label)
    if wording.outcome(row.result) != "passed":
        name += f" ({wording.outcome(row.result)})"
    if row.result.warnings:
        name += " (noisy)"
    cells = [
        columns.speedup_with_bounds(row.shown) if column is columns.SPEEDUP else column.text(row.shown)
        for column in shown
    ]
    return [str(row.rank or columns.MISSING), name, *cells]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], figures: int | None = None) -> list[str]:
    """The last `figures` columns are aligned right: by default all but the first."""
    right = len(header) - 1 if figures is None else figures
    rule = [":--"] * (len(header) - right) + ["--:"] * right
    return [f"| {' | '.join(cells)} |" for cells in (header, rule, *rows)]


def _fold(title: str, lines: Sequence[str], *, unfolded: bool = False) -> str:
    opening = "<details open>" if unfolded else "<details>"
    return "\n".join(["", f"{opening}<summary>{title}</summary>", "", *lines, "", "</details>"])


def _html(text: str) -> str:
    return html.escape(printable(text))


def _code(text: str) -> str:
    """As code, a text links to nothing and mentions nobody."""
    text = printable(text)
    if _SAFE_IN_BACKTICKS.fullmatch(text):
        return f"`{text}`"
    return f"<code>{_ACTIVE.sub(lambda match: f'&#{ord(match[0])};', text)}</code>"


def _prose(text: str) -> str:
    return text if _SAFE_AS_PROSE.fullmatch(text) else _code(text)
