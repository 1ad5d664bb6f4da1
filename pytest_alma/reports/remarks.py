"""What is said around a test's table: its setting, and each row's costs and cautions. Nothing is escaped yet."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..results import Result, cautions, counted_in, figures, units
from ..results.cautions import Caution
from ..results.units import counted, listed
from ..search import fitness
from ..search.places import device_type, hardware, threads_allowed
from ..search.ranking import Ranking
from ..search.rows import Row, usual_device
from . import columns, request_rates

COMMON_SPEED = (
    "Rows are timed at different moments, so those that share an eager model are shown at one machine speed:"
    " throughput is the speed-up times eager's median throughput, and p50 and p99 are scaled to match"
    " (p99 only upwards). Limits judge the figures as measured."
)
COMMON_LATENCY = (
    "Rows are timed at different moments, so p50 and p99 are scaled to one machine speed (p99 only upwards) for"
    " those that share an eager model. Limits judge the figures as measured."
)
# A row that is shown further than this from its measurement gives both.
_FAR = 1.10
_ALL = "All"
_MOST_REASONS = 4


@dataclass(frozen=True)
class Remark:
    """`about` is a row's label, or if the notes are shared, the words for all the rows that have them."""

    about: str
    notes: list[str]
    is_shared: bool = False


def setting(ranking: Ranking) -> str:
    """What the measured rows have in common. The device is that of most of them."""
    results = [row.result for row in ranking.measured]
    kind = usual_device(results)
    devices = {result.device for result in results if device_type(result) == kind}
    parts = [devices.pop() if len(devices) == 1 else kind]
    if size := _shared(r.batch_size for r in results):
        parts.append(f"batch size {size}")
    if threads := _shared(threads_allowed(r) for r in results):
        parts.append(counted(threads, "thread"))
    if (callers := _shared(r.callers for r in results)) and callers > 1:
        parts.append(counted(callers, "caller"))
    return ", ".join(filter(None, [*parts, request_rates.shared(results)]))


def below_table(ranking: Ranking, *, brief: bool = False, with_throughput: bool = True) -> list[Remark]:
    """Each row's own costs and notes, and then those that several rows share.

    With `brief`, what only describes a row that is out of the running is left out. No doubt about a figure is.
    """
    rows = ranking.measured
    results = [row.result for row in rows]
    contenders = {id(row) for row in (ranking.contenders if brief else rows)}
    # A noisy timing may be why a row failed.
    judged = contenders | {id(row) for row in rows if _failed_on_its_timing(row.result)}
    bearers: dict[str, list[Row]] = {}
    for row in rows:
        for note in dict.fromkeys(_cautions(row.result, with_noise=id(row) in judged, with_files=not brief)):
            bearers.setdefault(note, []).append(row)
    mixed = _has_mixed_hardware(results)
    found = []
    for row in rows:
        facts = [f"on {hardware(row.result)}"] if mixed else []
        facts += _costs(row.shown) if id(row) in contenders else []
        notes = [", ".join(facts), *_about_figures(row, with_measured=with_throughput and id(row) in judged)]
        notes += request_rates.first_token(row.result)
        notes += [] if brief else _about_error(row.result)
        notes += [note for note, those in bearers.items() if len(those) == 1 and those[0] is row]
        if any(notes):
            found.append(Remark(row.label, list(filter(None, notes))))
    for row in ranking.failures:
        unsaid = [doubt.text for doubt in doubts(row.result) if doubt.text not in bearers]
        found += [Remark(row.label, unsaid)] if unsaid else []
    shared = [(_names(those, rows), note) for note, those in bearers.items() if len(those) > 1]
    if mixed:
        shared.append((_ALL, "measured on different hardware: compare the speed-ups, not the throughput"))
    if len({(r.batch_size, r.inputs) for r in results}) > len({r.batch_size for r in results}):
        shared.append((_ALL, "measured on different inputs: compare the speed-ups, not the throughput"))
    return found + [Remark(names, [note], is_shared=True) for names, note in shared]


def doubts(result: Result) -> list[Caution]:
    """The cautions that say that a figure may not be what it seems. Every run prints them."""
    return [caution for caution in result.cautions if caution.kind in cautions.DOUBTS]


def doubts_about(ranking: Ranking) -> list[Remark]:
    """Each of a test's doubts once."""
    ran = [row for row in ranking.rows if row.result.status != "skipped"]
    bearers: dict[str, list[Row]] = {}
    for row in ran:
        for doubt in doubts(row.result):
            bearers.setdefault(doubt.text, []).append(row)
    return [Remark(_names(those, ran), [text], len(those) > 1) for text, those in bearers.items()]


def is_any_rescaled(ranked: Iterable[Ranking]) -> bool:
    return any(row.is_rescaled for ranking in ranked for row in ranking.rows)


def is_far_from_measured(row: Row) -> bool:
    for figure in (figures.THROUGHPUT, figures.P50, figures.P99):
        shown, measured = figure.of(row.shown), figure.of(row.result)
        if row.is_rescaled and shown and measured and not 1 / _FAR <= shown / measured <= _FAR:
            return True
    return False


def measured_figures(result: Result) -> str:
    values = [units.rate(result.throughput or 0, counted_in(result))]
    if result.latency:
        values += [f"{column.heading} {column.text(result)}" for column in (columns.P50, columns.P99)]
    return ", ".join(values)


def _names(some: Sequence[Row], rows: Sequence[Row]) -> str:
    """The shorter way to name them."""
    named = set(map(id, some))
    others = [row.label for row in rows if id(row) not in named]
    if len(some) == 1 or (others and len(others) >= len(some) - 1):
        return ", ".join(row.label for row in some)
    return f"{_ALL} but {', '.join(others)}" if others else _ALL


def _failed_on_its_timing(result: Result) -> bool:
    return result.status == "failed" and not fitness.misses_metric_limit(result)


def _about_error(result: Result) -> list[str]:
    place = fitness.in_worst_output(result)
    return [f"the largest error is{place}"] if place else []


def _about_figures(row: Row, *, with_measured: bool) -> list[str]:
    found = []
    # A limit's message quotes the measured figure.
    if with_measured and (is_far_from_measured(row) or (row.is_rescaled and row.result.status == "failed")):
        found.append(f"as measured: {measured_figures(row.result)}")
    if bounds := columns.vague_bounds(row.result):
        found.append(f"speed-up {bounds}")
    return found


def _costs(result: Result) -> list[str]:
    found = [result.precision] if result.precision else []
    for column, eager in (
        (columns.DEVICE_MEMORY, result.eager_peak_device_memory),
        (columns.MEMORY, result.eager_peak_memory),
        (columns.SIZE, None),
    ):
        if (value := column.figure.of(result)) is not None:
            relative = f" ({value / eager:.2f}x eager)" if eager and result.conversion != "EAGER" else ""
            each = " on the fullest rank" if len(result.ranks) > 1 and column is not columns.SIZE else ""
            found.append(f"{column.heading} {column.text(result)}{each}{relative}")
    counts = {
        "graph break": result.graph_breaks,
        "recompile": result.recompiles,
        "unconverted layer": result.layers_unconverted,
    }
    return found + [counted(count, noun) for noun, count in counts.items() if count]


def _cautions(result: Result, *, with_noise: bool, with_files: bool) -> list[str]:
    fallback = ["fell back to eager"] if result.fell_back else []
    # A disturbance gives only the cause, and the reader must be able to tie it to the row's mark.
    disturbances = cautions.of_kind(result.cautions, cautions.DISTURBED)
    noise = [f"noisy: {text}" if text in disturbances else text for text in result.warnings] if with_noise else []
    left_out = [] if with_files else [one.text for one in result.cautions if one.kind in cautions.ABOUT_FILES]
    return [*fallback, *noise, *_parts_left(result), *(note for note in result.notes if note not in left_out)]


def _parts_left(result: Result) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for part in sorted(result.parts, key=lambda part: -part.share):
        if part.reason:
            by_reason.setdefault(part.reason, []).append(part.name)
    return [f"left {listed(names)} in PyTorch: {reason}" for reason, names in by_reason.items()][:_MOST_REASONS]


def _has_mixed_hardware(results: Sequence[Result]) -> bool:
    machines = [result.machine for result in results if result.machine]
    return len({machine.cpu for machine in machines}) > 1 or len({machine.gpu for machine in machines} - {None}) > 1


def _shared(values: Iterable[int | None]) -> int | None:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None
