"""The tables below a test's ranking, and the legends of all. Each report draws them in its own way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..results import Part, Result, figures, units
from ..scenarios import SPECS
from ..search.ranking import Ranking
from ..search.rows import Row
from . import request_rates, searches
from .columns import MISSING, optional

_PHASE_HEADINGS = {phase: text for spec in SPECS.values() for phase, text in spec.headings.items()}
_QUALITY = {"agreement": figures.TOKEN_AGREEMENT, "KL": figures.KL_DIVERGENCE}
_TIMES = "By phase: the median time of each part of a call, and that part's own speed-up."
_WITHOUT_QUEUE = "No phase includes the wait in the queue."
_AGREEMENT = "Agreement: the share of next tokens that are eager's. KL: the divergence from eager's probabilities."
_SCALING = (
    "Scaling efficiency: throughput over that of as many single ranks with the same threads, with its interval."
    " Communication: the share of a call in which a collective is under way."
)
_PARTS = "By part: each module's share of the unconverted call's time, and its own speed-up and error."
_SEARCH = "Tried by AUTO: the winner was measured afresh, and most others only briefly."
_MOST_RANKS_LISTED = 2
_MOST_PARTS_LISTED = 6


class Table(NamedTuple):
    """Each row starts with its label. A table that `is_dense` has many short cells. Nothing is escaped yet."""

    title: str
    headings: list[str]
    rows: list[list[str]]
    legend: str
    is_dense: bool = False


def below(ranking: Ranking) -> list[Table]:
    found = (_by_phase(ranking.measured), _by_part(ranking.measured), _on_ranks(ranking.timed), _probed(ranking.timed))
    searched = (of_search(row.result) for row in ranking.timed if row.result.trials)
    return [table for table in (*found, *searched) if table.headings]


def of_search(result: Result) -> Table:
    """The candidates that were timed. Why they and the others lost is too long for a cell."""
    timed = [one for one in result.trials if one.speedup]
    shown: dict[str, tuple[str, Callable[[float], str]]] = {
        "speed-up": ("speedup", units.ratio),
        "error": ("output_error", units.error),
        "agreement": ("token_agreement", figures.TOKEN_AGREEMENT.show),
        "metric": ("metric", figures.METRIC.show),
        "took": ("seconds", "{:.0f} s".format),
    }
    shown = {text: one for text, one in shown.items() if any(getattr(tried, one[0]) is not None for tried in timed)}
    body = [
        [searches.name_of(tried), *(optional(show, getattr(tried, name)) for name, show in shown.values())]
        for tried in timed
    ]
    return Table("tried by AUTO", list(shown), body, _SEARCH)


def legends(results: Sequence[Result]) -> list[str]:
    """Those that these results need."""
    queue = request_rates.LEGEND if any(result.arrivals for result in results) else ""
    parts = _PARTS if any(result.parts for result in results) else ""
    return list(filter(None, [queue, _phase_legend(results), parts, _SCALING if any(map(scaling, results)) else ""]))


def scaling(result: Result) -> dict[str, str]:
    """How well several ranks scale, and what each costs. Empty for a single one."""
    if len(result.ranks) < 2:
        return {}
    efficiency = optional(units.share, result.scaling_efficiency)
    if bounds := result.scaling_efficiency_interval:
        efficiency += f" ({units.share(bounds.low).rstrip('%')}-{units.share(bounds.high)})"
    sizes = [size for size in memory_per_rank(result) if size is not None]
    memory = ", ".join(map(units.size, sizes)) or MISSING
    if len(sizes) > _MOST_RANKS_LISTED:
        memory = f"{units.size(min(sizes))} to {units.size(max(sizes))}"
    communication = optional(units.share, result.communication_share)
    return {"scaling efficiency": efficiency, "communication": communication, "memory per rank": memory}


def memory_per_rank(result: Result) -> list[int | None]:
    """That of the device which holds the model."""
    return [getattr(rank, figures.memory_on(result.device).name) for rank in result.ranks]


def _by_phase(rows: Sequence[Row]) -> Table:
    """A call's parts, each with its own speed-up, and a generation's quality."""
    names = list(dict.fromkeys(name for row in rows for name in row.shown.phases))
    quality = {text: one for text, one in _QUALITY.items() if any(one.of(row.result) is not None for row in rows)}

    def cells(result: Result) -> list[str]:
        timed = [cell for name in names for cell in _phase_cells(result, name)]
        return [*timed, *(optional(figure.show, figure.of(result)) for figure in quality.values())]

    headings = [heading for name in names for heading in (_PHASE_HEADINGS.get(name, name), "speed-up")]
    body, legend = [[row.label, *cells(row.shown)] for row in rows], _phase_legend([row.result for row in rows])
    return Table("by phase" if names else "quality", [*headings, *quality], body, legend, is_dense=True)


def _phase_cells(result: Result, name: str) -> list[str]:
    if (phase := result.phases.get(name)) is None:
        return [MISSING, MISSING]
    return [units.duration(phase.latency.p50), optional(units.ratio, phase.speedup)]


def _phase_legend(results: Sequence[Result]) -> str:
    said = [_TIMES] if any(result.phases for result in results) else []
    said += [_WITHOUT_QUEUE] if any(result.phases and result.arrivals for result in results) else []
    return " ".join([*said, _AGREEMENT] if any(result.token_agreement is not None for result in results) else said)


def _by_part(rows: Sequence[Row]) -> Table:
    body = []
    for row in rows:
        largest = sorted(row.result.parts, key=lambda part: -part.share)[:_MOST_PARTS_LISTED]
        body += [_part_cells(row, part) for part in row.result.parts if part in largest]
        if rest := [part.share for part in row.result.parts if part not in largest]:
            body.append([f"{row.label}: {len(rest)} more", units.share(sum(rest)), MISSING, MISSING])
    return Table("by part", ["share", "speed-up", "error"] if body else [], body, _PARTS)


def _part_cells(row: Row, part: Part) -> list[str]:
    other = "" if part.conversion == row.result.ran else f" ({part.conversion})"
    own = optional(units.ratio, part.speedup), optional(units.error, part.output_error)
    return [f"{row.label}: {part.name}{other}", units.share(part.share), *own]


def _probed(rows: Sequence[Row]) -> Table:
    shown = [one for one in figures.PROBED.values() if any(one.name in row.result.probed for row in rows)]
    body = [[row.label, *(optional(one.show, one.of(row.result)) for one in shown)] for row in rows]
    return Table("other figures", [one.label for one in shown], body, "")


def _on_ranks(rows: Sequence[Row]) -> Table:
    spread = [(row, cells) for row in rows if (cells := scaling(row.result))]
    body = [[_with_threads(row), *cells.values()] for row, cells in spread]
    return Table("on several ranks", list(spread[0][1]) if spread else [], body, _SCALING)


def _with_threads(row: Row) -> str:
    """With each rank's share of the CPUs, if that is not what eager had."""
    threads, eager = row.result.threads, row.result.eager_threads
    return f"{row.label} ({units.counted(threads, 'thread')} each)" if threads and threads != eager else row.label
