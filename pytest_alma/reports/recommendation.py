"""The words for the row to ship. Nothing here is escaped yet."""

from __future__ import annotations

from contextlib import suppress

from ..conversions import selectors
from ..errors import UsageError
from ..results import Result, cautions, counted_in, figures, units
from ..results.units import counted
from ..scenarios import spec_of
from ..search import fitness
from ..search.places import device_type, hardware
from ..search.ranking import Ranking, faster_eager_elsewhere, is_overtaken_in_use, loses_over_all_calls, ties_with_eager
from ..search.references import reference_device
from ..search.rows import Row
from . import columns, remarks, request_rates, searches
from .text import capital, sentence


def choice(ranking: Ranking, *, with_throughput: bool = True) -> str | None:
    """The best row with its figures. It is often quoted alone, so it says itself when eager is as fast."""
    best = ranking.best
    if best is None:
        return None
    shown = best.shown
    name = f"{shown.chosen}, by AUTO," if shown.chosen else shown.conversion
    if converted := [part.name for part in shown.parts if part.conversion == shown.ran]:
        name += f" for {units.listed(converted)}"
    if shown.batch_size:
        name += f" at batch size {shown.batch_size}"
    if (shown.callers or 1) > 1:
        name += f" with {shown.callers} callers"
    if (shown.processes or 1) > 1:
        name += f" with {shown.processes} ranks"
    if len({device_type(row.result) for row in ranking.rows} - {""}) > 1:
        name += f" on {shown.device}"
    values = [units.rate(best.throughput, counted_in(shown))] if with_throughput else []
    if shown.speedup is not None and shown.ran != "EAGER":
        values.append(f"{units.ratio(shown.speedup)} eager")
    doubts = [columns.vague_bounds(shown), _against_own_eager(best), _against_eager_elsewhere(ranking, best)]
    if any(doubts):
        values[-1:] = [" ".join([*values[-1:], f"({'; '.join(filter(None, doubts))})"])]
    under_load = f" at {units.requests(shown.request_rate)}" if shown.request_rate else ""
    if shown.time_to_first_token:
        values.append(f"first token after {units.duration(shown.time_to_first_token.p50)}{under_load}")
    elif shown.latency:
        values.append(f"p99 {units.duration(shown.latency.p99)}{under_load}")
    if metric := columns.metric_text(shown):
        values.append(f"metric {metric}")
    if shown.token_agreement is not None:
        values.append(f"agreement {figures.TOKEN_AGREEMENT.show(shown.token_agreement)}")
    elif shown.output_error is not None:
        values.append(f"error {units.error(shown.output_error)}{fitness.in_worst_output(shown)}")
    if ranking.keeps_original and shown.ran != "EAGER":
        name = f"keep the original. The best conversion is {name}"
    return f"{name.removesuffix(',')}: {', '.join(values)}"


def caveats(ranking: Ranking, *, with_throughput: bool = True) -> list[str]:
    """The best row's ties, why the faster rows were passed over, and where its file is."""
    best, found = ranking.best, []
    if best and best.result.ran == "EAGER" and any(row.result.ran != "EAGER" for row in ranking.timed):
        found.append("Keep the original: no conversion that is good enough is clearly faster.")
    if ranking.ties:
        found.append(f"Tied within the noise: {', '.join(row.label for row in ranking.ties)}.")
    if best and with_throughput and remarks.is_far_from_measured(best):
        found.append(f"As measured: {remarks.measured_figures(best.result)}.")
    if best and best.result.warnings:
        found.append("Its figure is noisy: measure again on a quiet machine.")
    if best:
        found += [f"Note: {sentence(doubt.text)}" for doubt in remarks.doubts(best.result)]
    passed_over: dict[str, list[str]] = {}
    for row in ranking.timed[: best.rank - 1 if best and best.rank else None]:
        if why := _against(ranking, row):
            passed_over.setdefault(why, []).append(row.label)
    found += [f"Not {', '.join(labels)}: {why}." for why, labels in passed_over.items()]
    eligible = [row for row in ranking.timed if not fitness.objection(row.result)]
    if best and (more := request_rates.serving_more(best, eligible)):
        found.append(more)
    found += [line for row in ranking.timed for line in searches.lines(row.result)]
    return [*found, file] if best and (file := _file(best.result)) else found


def code(ranking: Ranking) -> str | None:
    """The lines that run the best row's file, or its recipe where it has no file. Eager needs none."""
    best = ranking.best
    if best is None or best.result.ran == "EAGER":
        return None
    return best.result.snippet or best.result.recipe


def _file(best: Result) -> str | None:
    """Where --alma-save put it, why it could not, or that the run should have had that flag."""
    if said := next((one.text for one in best.cautions if one.kind in cautions.ABOUT_FILES), None):
        return f"{capital(sentence(said, 1000))}."
    with suppress(UsageError):  # a stored result may name a step that is not installed here
        if not best.snippet and not spec_of(best.scenario).trains and selectors.parse(best.ran).has_file:
            return "To get its file and the lines that run it, add --alma-save=DIR."
    return None


def _against(ranking: Ranking, row: Row) -> str | None:
    """Why a row above the best one was passed over."""
    if objection := fitness.objection(row.result):
        return objection.reason
    if is_overtaken_in_use(row, ranking.contenders):
        return "the model's own generation_config makes it several times slower than was timed"
    if doubt := _against_own_eager(row):
        return None if row in ranking.ties else f"it is {doubt}"
    return "it changes the outputs, and is not clearly faster" if row in ranking.ties else None


def _against_own_eager(best: Row) -> str | None:
    result = best.result
    if result.speedup is None or result.ran == "EAGER":
        return None
    if result.speedup >= 1 and loses_over_all_calls(result):
        return "slower than eager once its slowest calls are counted"
    if ties_with_eager(result):
        return "slower than eager, but within the noise" if result.speedup < 1 else "tied with eager"
    return "slower than eager" if result.speedup < 1 else None


def _against_eager_elsewhere(ranking: Ranking, best: Row) -> str | None:
    row = faster_eager_elsewhere(best, ranking.rows)
    return f"slower than eager {_difference(row, best)}" if row else None


def _difference(row: Row, best: Row) -> str:
    theirs, ours = row.result, best.result
    parts = []
    if reference_device(theirs) != reference_device(ours):
        parts.append(f"on {reference_device(theirs)}")
    elif hardware(theirs) != hardware(ours):
        parts.append(f"on {hardware(theirs)}")
    if theirs.batch_size != ours.batch_size:
        parts.append(f"at batch size {theirs.batch_size}")
    if theirs.callers != ours.callers:
        parts.append(f"with {counted(theirs.callers or 1, 'caller')}")
    return " ".join(parts) or f"as timed beside {row.label}"
