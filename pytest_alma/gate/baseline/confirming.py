"""Judge a benchmark against its stored entry, measuring again in fresh workers while a drop is suspected."""

from __future__ import annotations

from dataclasses import replace

from ...jobs.job import Job
from ...results import Comparison, Result, cautions, gated, units
from ...session.judging import Judgement, Measured
from ...session.outcome import of_trial
from ...session.trial import Trial
from ..figures import UNDER_LOAD
from ..stopping import UntilWatched
from . import figures, verdicts
from .entries import mismatches


def judge(measured: Measured, entry: Result | None, blank: Comparison, items: int) -> Judgement:
    job, trials = measured.trial.candidate.job, [measured.trial]
    resized = entry is not None and _search_ended_elsewhere(measured, entry)
    limits = measured.experiment.settings.gate_on or {}
    if entry and resized:
        job = job.with_settings(batch_size=entry.batch_size)
    # A search for the rate puts p99 at the limit whatever the code does, so p99 is compared at the stored rate.
    needs_stored_rate = job.settings.request_rate == "auto" and not UNDER_LOAD.isdisjoint(limits)
    stored_rate = entry.request_rate if entry and needs_stored_rate else None
    if stored_rate:
        job = job.with_settings(request_rate=stored_rate)
    if retaken := resized or bool(stored_rate):
        trials = [_again(measured, job)]
    decisions = gated.decisions(items, limits)
    while True:
        runs = [of_trial(trial, measured.result) for trial in trials]
        verdict, comparison = verdicts.judge(entry, runs, blank, decisions)
        if entry and comparison.change is not None:
            # A search's later builds reuse the first one's work.
            found = figures.judge(entry, [*runs] if retaken else [measured.result, *runs[1:]], limits, decisions)
            comparison = replace(comparison, figures=found, watched_calls=_calls(measured.trial))
        suspected = figures.suspects(comparison.figures) and len(runs) < verdicts.MEASUREMENTS
        if not (suspected or verdicts.needs_another(verdict, comparison, runs)):
            break
        trials.append(_again(measured, replace(job, build=len(trials)) if "conversion_time" in limits else job))
    if verdict == "slower":
        comparison = replace(comparison, notes=(*comparison.notes, f"confirmed in {len(runs) - 1} fresh workers"))
    if resized or stored_rate:
        said = [f"compared at the baseline's batch size, {job.settings.batch_size}"] if resized else []
        said += [f"latency was compared at the baseline's {units.requests(stored_rate)}"] if stored_rate else []
        return Judgement(verdict, comparison, cautions.notes(said))
    is_cleared = len(trials) > 1 and verdict in ("unchanged", "faster")
    # The fastest gave the verdict. It need not be the last, if another figure asked for more measurements.
    fastest = max(zip(runs, trials, strict=True), key=lambda pair: pair[0].throughput or 0)[1]
    return Judgement(verdict, comparison, cleared_by=fastest if is_cleared or retaken else None)


def _search_ended_elsewhere(measured: Measured, entry: Result) -> bool:
    """The search may settle on another size from run to run, which is no change of the benchmark."""
    result = measured.result
    searched = measured.experiment.settings.batch_size == "auto"
    return searched and entry.batch_size != result.batch_size and len(mismatches(entry, result)) == 1


def _again(measured: Measured, job: Job) -> Trial:
    paired = measured.trial.reference is not None
    return Trial.take(job, measured.bench, paired=paired, rule=UntilWatched).succeeded()


def _calls(trial: Trial) -> int | None:
    timing = trial.candidate.timing
    return sum(turn.cpu_usage.calls for turn in timing.all_turns) if timing else None
