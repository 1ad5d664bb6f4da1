"""One benchmark from start to end: pack, measure, judge, and make the result."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from ..conversions import availability, recipes
from ..errors import AlmaError, ConversionError, LimitExceeded, Unavailable
from ..jobs.job import Job
from ..measure.measuring import Bench, Probe
from ..measure.stability import Rule, UntilStable
from ..results import DEFAULT_ERROR_BUDGET, Result, Status, cautions
from ..results.cautions import Caution
from ..search import batch_search
from . import limits, reference_metric
from .artifacts import Destination
from .experiment import Experiment
from .judging import Judge, Judgement, Measured
from .masking import Mask
from .trial import Trial

_PROBE_SECONDS = 0.25


@dataclass(frozen=True)
class Outcome:
    """With an `error`, the result holds what was measured before it."""

    result: Result
    error: AlmaError | None = None
    trace: str | None = None

    def result_or_raise(self) -> Result:
        if self.error:
            raise self.error
        return self.result


@dataclass(frozen=True)
class _Standing:
    """The trial to report, what to say of how it came about, and what went wrong."""

    trial: Trial | None
    cautions: tuple[Caution, ...] = ()
    error: AlmaError | None = None
    judgement: Judgement | None = None


def run(
    experiment: Experiment,
    bench: Bench,
    blank: Result,
    *,
    check_only: bool = False,
    traced: bool = False,
    judge: Judge | None = None,
    destination: Destination | None = None,
    rule: Rule = UntilStable,
) -> Outcome:
    """`blank` says whose result this is, and `rule` when timing stops. `destination` stages a model that passes."""
    benchmark = _Benchmark(experiment, bench, blank, traced, rule)
    try:
        with experiment.packed(bench.pool) as packed:
            try:
                job = replace(reference_metric.added_to(packed, bench, blank.test), saves=destination is not None)
                standing = benchmark.checked(job) if check_only else benchmark.judged(benchmark.measured(job), judge)
            finally:
                benchmark.mask.learn(packed)
            if destination and not standing.error and standing.trial and (draft := standing.trial.candidate.draft):
                outcome = benchmark.outcome(standing)
                draft = replace(draft, reason=benchmark.mask.remark(draft.reason))
                return replace(outcome, result=destination.stage(draft, outcome.result))
    except AlmaError as error:
        standing = _Standing(benchmark.trials[-1] if benchmark.trials else None, error=error)
    return benchmark.outcome(standing)


class _Benchmark:
    """Each decision returns a standing. Trials are only ever added to, so none can replace one that was judged."""

    def __init__(self, experiment: Experiment, bench: Bench, blank: Result, traced: bool, rule: Rule) -> None:
        self.trials: list[Trial] = []
        self.mask = Mask()
        self._probes: list[Trial] = []
        self._experiment = experiment
        self._settings = experiment.settings
        self._bench = bench
        self._blank = blank
        self._traced = traced
        self._rule = rule

    def checked(self, job: Job) -> _Standing:
        sized = job.with_settings(batch_size=None) if job.settings.batch_size == "auto" else job
        trial = self._trial(sized, timed=False)
        misses = limits.quality_misses(trial.result(self._blank), self._settings)
        return _Standing(trial, error=LimitExceeded(misses[0]) if misses else None)

    def measured(self, job: Job) -> _Standing:
        if job.settings.batch_size != "auto":
            return self._against_limits(job)
        size, reason = batch_search.search(partial(self._probe, job), job.settings, trains=job.scenario == "training")
        while True:
            standing = self._against_limits(job.with_settings(batch_size=size))
            # A probe is too brief to see the rare slow calls that a full measurement does.
            too_costly = limits.budget_misses(self._result(standing), self._settings)
            if size == 1 or not too_costly:
                chosen = Caution(cautions.SEARCHED_BATCH_SIZE, f"chose batch size {size}: {reason}")
                return replace(standing, cautions=(chosen, *standing.cautions))
            size, reason = size // 2, f"at {size}, {too_costly[0]}"

    def judged(self, standing: _Standing, judge: Judge | None) -> _Standing:
        if judge is None or standing.trial is None:
            return standing
        try:
            judgement = judge(Measured(self._experiment, standing.trial, self._result(standing), self._bench))
        except AlmaError as error:
            return replace(standing, error=error)
        trial, later = standing.trial, judgement.cleared_by
        # Whichever trial is reported, the limits have judged that very one.
        if later and not standing.error and not self._missed(later):
            trial = later
        return _Standing(trial, standing.cautions + judgement.cautions, judgement.error or standing.error, judgement)

    def outcome(self, standing: _Standing) -> Outcome:
        result, error = self.mask.result(self._result(standing)), standing.error
        if error:
            loaded = standing.trial.candidate.loaded if standing.trial else None
            if loaded and loaded.binding and _status(error) == "error" and result.throughput is None:
                error.args = (f"{str(error).removesuffix('.')}. Note that {'; '.join(loaded.binding)}.",)
            if isinstance(error, ConversionError) and result.device:
                error.args = (f"{error}{availability.untested_versions(self._experiment.conversion, result.device)}",)
            self.mask.error(error)
            result = error.result = replace(result, status=_status(error), reason=str(error), log=error.log or None)
        return Outcome(result, error, next((t.candidate.trace for t in self.trials[::-1] if t.candidate.trace), None))

    def _against_limits(self, job: Job) -> _Standing:
        first = self._trial(job)
        if (miss := self._missed(first)) is None:
            return _Standing(first)
        if limits.quality_misses(first.result(self._blank), self._settings):
            return _Standing(first, error=miss)
        second = self._trial(job)
        if (again := self._missed(second)) is None:
            return _Standing(second, cautions.notes([f"passed on a second measurement; in the first, {miss}"]))
        return _Standing(second, error=type(again)(f"{again} (confirmed in a fresh worker)"))

    def _missed(self, trial: Trial) -> LimitExceeded | None:
        return limits.missed(trial.result(self._blank), self._settings)

    def _trial(self, job: Job, *, timed: bool = True) -> Trial:
        paired, probes = not self._experiment.conversion.is_eager, [Probe.TRACE] if self._traced else []
        self.trials.append(Trial.take(job, self._bench, paired=paired, timed=timed, probes=probes, rule=self._rule))
        return self.trials[-1].succeeded()

    def _probe(self, job: Job, size: int) -> Result:
        budget = min(job.settings.max_time, _PROBE_SECONDS)
        brief = job.with_settings(batch_size=size, max_time=budget, n_samples=None, check=False, request_rate=None)
        self._probes.append(
            Trial.take(replace(brief, saves=False, is_rough=True), self._bench, paired=False).succeeded()
        )
        return self._probes[-1].result(self._blank)

    def _result(self, standing: _Standing) -> Result:
        result = self._unmeasured()
        if trial := standing.trial:
            result = self._with_conversion(trial.result(result, result.cautions + standing.cautions), trial)
        if judgement := standing.judgement:
            result = replace(result, verdict=judgement.verdict, comparison=judgement.comparison)
        return replace(result, total_elapsed_time=self._bench.deadline.elapsed)

    def _unmeasured(self) -> Result:
        try:
            placement = self._experiment.placement
        except Unavailable:
            return self._blank
        tolerance = self._settings.tolerance
        return replace(
            self._blank,
            device=placement.device,
            callers=self._settings.callers,
            processes=self._settings.processes,
            versions=self._experiment.versions(),
            error_budget=DEFAULT_ERROR_BUDGET if tolerance is None else min(tolerance, 1e300),
            **cautions.as_fields(cautions.notes(filter(None, [placement.note]))),
        )

    def _with_conversion(self, result: Result, trial: Trial) -> Result:
        job, loaded = trial.candidate.job, trial.candidate.loaded
        # Later workers reuse what the first one built, so only that one shows what converting costs and chooses.
        builders = (one.candidate for one in (*self._probes, *self.trials))
        first = next((one.facts for one in builders if one.facts and one.job.built_folder == job.built_folder), None)
        if first is None:
            return result
        if loaded and loaded.is_module and job.scenario != "training":
            write = partial(
                recipes.recipe,
                dynamic=loaded.dynamic_shapes,
                choices=first.choices,
                generates=job.scenario == "generation",
            )
            result = replace(result, recipe=write(self._experiment.conversion, job.device, result.threads, loaded.call))
        return replace(
            result,
            conversion_time=first.conversion_time,
            first_call_time=first.first_call_time,
            conversion_peak_memory=first.conversion_peak_memory,
        )


def _status(error: AlmaError) -> Status:
    if isinstance(error, Unavailable):
        return "skipped"
    return "failed" if isinstance(error, LimitExceeded) else "error"
