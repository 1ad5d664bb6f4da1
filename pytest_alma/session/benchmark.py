"""The trials of one experiment: which to take, and which of them stands."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ..conversions import availability
from ..errors import AlmaError, ConversionError, LimitExceeded, Unavailable
from ..jobs.job import Job
from ..measure.measurement import Measurement
from ..measure.measuring import Bench, Vet
from ..measure.stability import Rule
from ..probes.profiling import TRACE
from ..results import Result, cautions
from ..results.cautions import Caution
from ..search import batch_search
from . import limits, outcome
from .advice import Explanation
from .experiment import Experiment
from .judging import Judge, Measured
from .masking import Mask
from .outcome import Outcome, Standing
from .trial import Trial

_PROBE_SECONDS = 0.25


class Benchmark:
    """Each decision returns a standing. Trials are only ever added to, so none can replace one that was judged."""

    def __init__(
        self, experiment: Experiment, bench: Bench, blank: Result, traced: bool, rule: Rule, vet: Vet | None = None
    ) -> None:
        self.trials: list[Trial] = []
        self.mask = Mask()
        self.failed: Measurement | None = None
        self.explanation = Explanation()
        self.probes: list[Trial] = []
        self._experiment = experiment
        self._settings = experiment.settings
        self._bench = bench
        self._blank = blank
        self._traced = traced
        self._rule = rule
        self._vet = vet

    def checked(self, job: Job) -> Standing:
        sized = job.with_settings(batch_size=None) if job.settings.batch_size == "auto" else job
        trial = self._trial(sized, timed=False)
        misses = limits.quality_misses(outcome.of_trial(trial, self._blank), self._settings)
        return Standing(trial, error=LimitExceeded(misses[0]) if misses else None)

    def measured(self, job: Job) -> Standing:
        if job.settings.batch_size != "auto":
            return self._against_limits(job)
        size, reason = batch_search.search(partial(self._probe, job), job.settings, trains=job.spec.trains)
        while True:
            standing = self._against_limits(job.with_settings(batch_size=size))
            # A probe is too brief to see the rare slow calls that a full measurement does.
            too_costly = limits.budget_misses(self._result(standing), self._settings)
            if size == 1 or not too_costly:
                chosen = Caution(cautions.SEARCHED_BATCH_SIZE, f"chose batch size {size}: {reason}")
                return replace(standing, cautions=(chosen, *standing.cautions))
            size, reason = size // 2, f"at {size}, {too_costly[0]}"

    def judged(self, standing: Standing, judge: Judge) -> Standing:
        assert standing.trial is not None
        try:
            judgement = judge(Measured(self._experiment, standing.trial, self._result(standing), self._bench))
        except AlmaError as error:
            return replace(standing, error=error)
        trial, later = standing.trial, judgement.cleared_by
        # Whichever trial is reported, the limits have judged that very one.
        if later and not standing.error and not self._missed(later):
            trial = later
        return Standing(trial, standing.cautions + judgement.cautions, judgement.error or standing.error, judgement)

    def outcome(self, standing: Standing) -> Outcome:
        result, error = outcome.masked(self._result(standing), self.mask), standing.error
        if error:
            loaded = standing.trial.candidate.loaded if standing.trial else None
            is_fault = not isinstance(error, Unavailable | LimitExceeded) and result.throughput is None
            if loaded and loaded.binding and is_fault:
                error.args = (f"{str(error).removesuffix('.')}. Note that {'; '.join(loaded.binding)}.",)
            if isinstance(error, ConversionError) and result.device:
                error.args = (f"{error}{availability.untested_versions(self._experiment.conversion, result.device)}",)
            error.args = (self.explanation.around(str(error)),)
            self.mask.error(error)
            result = error.result = outcome.ended_by(error, result)
        return Outcome(
            result, error, next((TRACE.of(t.candidate) for t in self.trials[::-1] if TRACE.of(t.candidate)), None)
        )

    def _against_limits(self, job: Job) -> Standing:
        first = self._trial(job)
        if (miss := self._missed(first)) is None:
            return Standing(first)
        if limits.quality_misses(outcome.of_trial(first, self._blank), self._settings):
            return Standing(first, error=miss)
        second = self._trial(job)
        if (again := self._missed(second)) is None:
            return Standing(second, cautions.notes([f"passed on a second measurement; in the first, {miss}"]))
        return Standing(second, error=type(again)(f"{again} (confirmed in a fresh worker)"))

    def _missed(self, trial: Trial) -> LimitExceeded | None:
        return limits.missed(outcome.of_trial(trial, self._blank), self._settings)

    def _trial(self, job: Job, *, timed: bool = True) -> Trial:
        paired, probes = not self._experiment.conversion.is_eager, [TRACE] if self._traced else []
        trial = Trial.take(job, self._bench, paired=paired, timed=timed, probes=probes, rule=self._rule, vet=self._vet)
        self.trials.append(trial)
        return self._succeeded(trial)

    def _probe(self, job: Job, size: int) -> Result:
        budget = min(job.settings.max_time, _PROBE_SECONDS)
        brief = job.with_settings(batch_size=size, max_time=budget, n_samples=None, check=False, request_rate=None)
        rough = replace(brief, saves=False, is_rough=True)
        self.probes.append(self._succeeded(Trial.take(rough, self._bench, paired=False)))
        return outcome.of_trial(self.probes[-1], self._blank)

    def _succeeded(self, trial: Trial) -> Trial:
        self.failed = trial.candidate if trial.candidate.error else None
        return trial.succeeded()

    def _result(self, standing: Standing) -> Result:
        folder = standing.trial and standing.trial.candidate.job.built_folder
        builders = (one.candidate for one in (*self.probes, *self.trials))
        first = next((one.facts for one in builders if one.facts and one.job.built_folder == folder), None)
        return outcome.of_standing(standing, self._blank, self._experiment, first, self._bench.deadline.elapsed)
