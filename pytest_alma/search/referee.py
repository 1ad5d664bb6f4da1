"""The measurements of `AUTO`. All candidates share one packed model, and are screened beside one eager worker."""

from __future__ import annotations

import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from ..conversions.step import TOLERANCES
from ..errors import AlmaError, ConversionError, LimitExceeded, OutputMismatch, UsageError, ran_out_of_memory
from ..jobs import pickling
from ..jobs.data import Data
from ..jobs.job import BATCHES_FILE, Job
from ..measure.measurement import Measurement, as_rounds
from ..measure.measuring import Bench, Participant, measure, resident
from ..measure.rounds import Taken, by_side
from ..measure.stability import UntilStable
from ..probes import Probe
from ..probes.files import MODEL_FILES
from ..probes.memory import MEMORY, Memory
from ..probes.metric import METRIC
from ..processes.deadline import Deadline, Progress
from ..results import Result, statistics, units
from ..session import limits, outcome, reference_metric
from ..session.benchmark import Benchmark
from ..session.experiment import Experiment, LastCheck
from ..session.masking import Mask
from ..session.outcome import Outcome, Standing
from ..session.trial import Trial
from ..settings import Settings
from ..system import atomic, clock
from ..worker.observations import ModelFiles
from . import batches, fitness, last_checks, survey
from .candidates import EAGER, Candidate
from .contest import Showing

if TYPE_CHECKING:
    from ..session.session import Session

# The most seconds to time a candidate in the screening, and the winner as a share of the budget.
_SCREENING_SECONDS = 1.5
_CONFIRMING_SHARE = 1 / 15
# The share of the budget that one pass of the eager model over the timed batches may take. Parts need many passes.
_PASS_SHARE, _PASS_SHARE_OF_A_PIPELINE = 0.015, 0.004
# A candidate below this share of the best speed-up is neither its rival nor its tie.
_IN_THE_RUNNING = 0.85
_ROUNDS_TO_LOSE = 4
# The system's answer to a full host is to kill any process, so a candidate is stopped when only this share is free.
_LEAST_FREE = 0.04
# What a full measurement adds to a brief one: a longer warm-up, and the memory.
_FURTHER_PASSES = 3
_AFTER_THE_CHECK = ("warming up", "timing", METRIC.phase)
# To start an interpreter and import a runtime, for the load time.
_START_SECONDS = 5.0


class UntilRanked(UntilStable):
    """Until the speed-up is known roughly, or is clearly too low."""

    throughput_precision, speedup_precision = 0.1, 0.025

    def __init__(self, settings: Settings, least: float) -> None:
        super().__init__(settings)
        self._least = least

    def enough(self, rounds: Sequence[Taken], *, late: bool) -> Sequence[Taken] | None:
        interval = len(rounds) >= _ROUNDS_TO_LOSE and statistics.speedup_interval(as_rounds(*by_side(rounds)))
        return super().enough(rounds, late=late or bool(interval and interval.high < self._least))


class Referee:
    """`prepare` comes first. `resources` keeps the jobs' folders.

    `outcomes` and `files` are those of each candidate's last full measurement. `misuse` is the first error that may be
    the user's and no conversion's.
    """

    def __init__(
        self, session: Session, experiment: Experiment, blank: Result, progress: Progress, resources: ExitStack
    ) -> None:
        self.mask = Mask()
        self.outcomes: dict[Candidate, Outcome] = {}
        self.files: dict[Candidate, ModelFiles] = {}
        self.misuse: UsageError | None = None
        self.screened: dict[Candidate, Trial] = {}
        self._session, self._experiment, self._blank = session, experiment, blank
        self._settings, self._progress, self._resources = experiment.settings, progress, resources
        self._start, self._waited = clock.now(), 0.0
        self._resident: Participant | None = None
        self._of_resident = Deadline(0, lambda *_: self._deadline.tick())
        self._residence = resources.enter_context(ExitStack())

    @property
    def needs_files(self) -> bool:
        return self._base.needs_files

    def now(self) -> float:
        return clock.now() - self._start - self._waited

    def prepare(self) -> Showing:
        """Survey and time the unconverted model. There is no answer without that, so only `timeout` limits it."""
        settings = self._settings
        more = replace(settings, max_batches=settings.max_batches + batches.CALIBRATING)
        with self._bench(settings.timeout) as bench:
            packed = self._resources.enter_context(replace(self._experiment, settings=more).packed(bench.pool))
            packed = replace(packed, saves=self._session.destination is not None)
            data: Data = pickling.load(packed.folder / BATCHES_FILE)
            with self._job(packed, EAGER, batches.first_only(data)) as job:
                self.survey = survey.of(job, bench)
            share = _PASS_SHARE_OF_A_PIPELINE if self.survey.is_pipeline else _PASS_SHARE
            affordable = int(share * settings.search_time / max(self.survey.call_seconds, 1e-6))
            self.division = batches.divided(data, settings.max_batches, affordable, has_metric=packed.has_metric)
            with self._job(packed, EAGER, self.division.screening) as job:
                start = bench.deadline.elapsed
                self._base = reference_metric.added_to(job, bench, self._blank.test)
                self._metric_seconds = bench.deadline.elapsed - start
            return self._time_eager(bench)

    def screen(self, candidate: Candidate, seconds: float, bar: float, most: float) -> Showing:
        start = self.now()
        try:
            with self._bench(seconds, most) as bench, self._job(self._base, candidate, self.division.screening) as job:
                self._take_over_export(candidate, job)
                trial = self._screened(candidate, self._rough(job), bench, _IN_THE_RUNNING * bar)
        except AlmaError as error:
            if isinstance(error, UsageError):
                self.misuse = self.misuse or error
            is_fault = isinstance(error, ConversionError | OutputMismatch) and not ran_out_of_memory(error)
            return Showing(None, self._masked(error), broke=is_fault and self.now() - start < seconds)
        result = outcome.of_trial(trial, self._start_of(candidate))
        objection = self._objection_at_screening(result, MEMORY.of(trial.candidate))
        if objection and not candidate.export:
            shutil.rmtree(job.folder, ignore_errors=True)  # it may be as large as the model
        reused = (result.conversion_time or 0) * (1 if job.built_folder.exists() else 0.5)
        confirming = self._confirming(self.now() - start - reused, with_file=self.needs_files)
        confirming += self._metric_seconds / (result.speedup or 1)
        if last_check := self._experiment.last_check:
            confirming += 2 * _START_SECONDS + last_check.seconds / (result.speedup or 1)
        return Showing(result, objection, confirming=confirming)

    def confirm(self, candidate: Candidate, seconds: float) -> Showing:
        start = self.now()
        self._dismiss_resident()
        experiment, earlier = self._as(candidate), self.screened.get(candidate)
        max_time = min(self._settings.max_time, _CONFIRMING_SHARE * self._settings.search_time, seconds / 4)
        try:
            with self._bench(seconds) as bench, self._job(self._base, candidate, self.division.confirming) as job:
                if not candidate.is_lossless:
                    self._require_no_early_objection(candidate, bench)
                job = job.with_settings(max_time=max_time)
                start_of, vet = self._start_of(candidate), partial(self._require_quality, candidate)
                benchmark = Benchmark(experiment, bench, start_of, self._session.traced, UntilStable, vet)
                if earlier:
                    _take_over_build(earlier.candidate.job, job)
                    benchmark.probes.append(Trial(replace(earlier.candidate, job=job)))
                standing = benchmark.measured(job)
                benchmark.mask.learn(job)
        except AlmaError as error:
            # The first figures of the unconverted model stand, so running out of time is nothing against it.
            return Showing(None, self._masked(error)) if earlier else self._first_of_eager
        ended = self.outcomes[candidate] = benchmark.outcome(standing)
        objection = str(ended.error) if ended.error else None
        if earlier and not objection:
            objection = self._objection_to_winner(candidate, ended.result, standing)
        if earlier and not objection and (check := experiment.last_check):
            objection = self._objection_in_last_check(candidate, check, seconds - (self.now() - start))
        return Showing(ended.result, objection)

    def _time_eager(self, bench: Bench) -> Showing:
        """From here on there is an answer, whatever becomes of the candidates."""
        start, job = bench.deadline.elapsed, self._rough(self._base)
        probes = [MEMORY] if job.settings.max_memory else []
        try:
            (side,) = measure([], UntilStable(job.settings), bench, probes, beside=self._eager_worker())
        finally:
            self.mask.learn(job)
        trial, experiment = Trial(side, paired=False).succeeded(), self._as(EAGER)
        result = outcome.of_standing(Standing(trial), self._start_of(EAGER), experiment, side.facts, self.now())
        # It has not been checked, and agrees with itself.
        missed = limits.missed(result, replace(self._settings, min_token_agreement=None))
        self.outcomes[EAGER] = Outcome(outcome.masked(result, self.mask), missed)
        self.holds_out = not self.division.holds_back or len(side.loaded.labels if side.loaded else ()) > 1
        one_pass = min(turn.seconds for turn in side.timing.turns) if side.timing else 0.0
        self._eager_seconds = bench.deadline.elapsed - start + _FURTHER_PASSES * one_pass
        self._first_of_eager = Showing(
            result, str(missed) if missed else None, confirming=self._confirming(0.0, with_file=False)
        )
        return self._first_of_eager

    def _screened(self, candidate: Candidate, job: Job, bench: Bench, least: float) -> Trial:
        eager = self._eager_worker()
        atomic.link(self._base.expected_file, job.expected_file)
        own, reference = measure([job], UntilRanked(job.settings, least), bench, checked=True, beside=eager)
        if reference.error:
            self._dismiss_resident()
        trial = self.screened[candidate] = Trial(own, reference).succeeded()
        # Outputs that differ only by float32's rounding will score as eager's do, which confirming then shows.
        is_exact = own.check is not None and own.check.error is not None and own.check.error <= TOLERANCES["fp32"]
        is_scored = job.has_metric and not (is_exact and candidate.is_lossless)
        wanted: dict[Probe[Any], object] = {METRIC: is_scored, MEMORY: job.settings.max_memory}
        probes = [probe for probe, is_wanted in wanted.items() if is_wanted]
        if not probes or statistics.speedup(own.rounds(reference)) < least:
            return trial
        # In a worker that reuses the build, and so holds nothing that converting left.
        (again,) = measure([job], None, bench, probes)
        return Trial(replace(own, found=again.found, error=again.error), reference).succeeded()

    def _objection_at_screening(self, result: Result, memory: Memory | None) -> str | None:
        if result.token_agreement is not None:
            # One of these few tokens must not decide, so the candidate gets one standard error in its favour.
            error = math.sqrt(result.token_agreement * (1 - result.token_agreement) / self.division.screened_tokens)
            lenient = replace(result, token_agreement=result.token_agreement + error)
            result = result if limits.quality_misses(lenient, self._settings) or fitness.objection(lenient) else lenient
        return self._objection_before_timing(result, memory)

    def _objection_before_timing(self, result: Result, memory: Memory | None) -> str | None:
        """Limits on time wait for the full measurement, and so does a metric that has not been run."""
        misses = limits.quality_misses(result, self._settings)
        if memory:
            known = replace(result, peak_memory=memory.host, peak_device_memory=memory.device)
            misses += limits.memory_misses(known, self._settings)
        if misses or (self._base.has_metric and result.metric is None):
            return misses[0] if misses else None
        return _in_words(fitness.objection(result))

    def _require_quality(self, candidate: Candidate, sides: Sequence[Measurement]) -> None:
        """What the check already shows spares the timing and the saving."""
        if candidate is not EAGER and sides[0].check:
            result = outcome.of_trial(Trial(sides[0], sides[1]), self._start_of(candidate))
            if objection := self._objection_before_timing(result, None):
                raise LimitExceeded(objection)

    def _objection_to_winner(self, candidate: Candidate, result: Result, standing: Standing) -> str | None:
        if (found := fitness.objection(result)) or not self._base.saves:
            return _in_words(found)
        assert standing.trial is not None
        files = MODEL_FILES.of(standing.trial.candidate)
        if not (files and files.folder):
            return self.mask.reason(f"it was {files.reason}") if files else "it has no file to save"
        self.files[candidate] = files
        return _in_words(fitness.objection_to_file(result))

    def _require_no_early_objection(self, candidate: Candidate, bench: Bench) -> None:
        check, built = self._experiment.last_check, self.screened[candidate].candidate.job
        if check and built.has_metric and (objection := last_checks.early_objection(check, built, bench)):
            raise LimitExceeded(objection)

    def _objection_in_last_check(self, candidate: Candidate, check: LastCheck, seconds: float) -> str | None:
        folder = self.files[candidate].folder
        assert folder is not None
        try:
            with self._bench(seconds) as bench:
                found = last_checks.finding(check, folder, self._base, bench)
        except AlmaError as error:
            return self._masked(error)
        self.outcomes[candidate] = replace(self.outcomes[candidate], finding=found)
        return self.mask.reason(found.objection)

    def _confirming(self, own_seconds: float, *, with_file: bool) -> float:
        """Both sides start afresh and are timed for longer. Saving tries a graph on many further inputs."""
        timing = min(self._settings.max_time, _CONFIRMING_SHARE * self._settings.search_time)
        both = self._eager_seconds + own_seconds
        saving = both * (0.5 if self._base.spec.generates else 2) + _START_SECONDS if with_file else 0.0
        return both * self.division.ratio + timing + saving

    def _take_over_export(self, candidate: Candidate, job: Job) -> None:
        """Only between builds for the same calls. One that calibrates may have needed dynamic shapes."""
        has_one_shape = not (job.has_metric or job.settings.batch_size) and batches.are_alike(self.division.screening)
        has_one_build = has_one_shape or job.settings.dynamic_shapes
        for other, trial in self.screened.items():
            facts = trial.candidate.facts
            is_whole = not (other.by_parts or candidate.by_parts or self._settings.keep or (facts and facts.parts))
            is_alike = has_one_build or other.conversion.calibrates == candidate.conversion.calibrates
            if candidate.export and other.export == candidate.export and is_whole and is_alike:
                _take_over_build(trial.candidate.job, job, only=candidate.export)
                return

    def _eager_worker(self) -> Participant:
        # Renewed for each use, since it also runs during the waits for other tests.
        self._of_resident.timeout = self._of_resident.elapsed + self._settings.timeout + self._settings.search_time
        if self._resident is None:
            bench = Bench(self._session.pool, self._of_resident)
            self._resident = self._residence.enter_context(resident(self._rough(self._base).as_eager(), bench))
        return self._resident

    def _dismiss_resident(self) -> None:
        self._resident = None
        self._residence.close()

    def _as(self, candidate: Candidate) -> Experiment:
        settings = replace(self._settings, parts="auto") if candidate.by_parts else self._settings
        return replace(self._experiment, conversion=candidate.conversion, settings=settings)

    def _start_of(self, candidate: Candidate) -> Result:
        return replace(self._blank, conversion=candidate.name, error_budget=outcome.error_budget(self._settings))

    def _rough(self, job: Job) -> Job:
        brief = job.with_settings(max_time=min(job.settings.max_time, _SCREENING_SECONDS), n_samples=None)
        return replace(brief.with_settings(request_rate=None), is_rough=True, holds_back=self.division.holds_back)

    @contextmanager
    def _job(self, packed: Job, candidate: Candidate, data: Data) -> Iterator[Job]:
        if (drawn := data.calibration) and not candidate.conversion.calibrates:
            # These still shape a build, which others can then share. A note on how many calibrated would be untrue.
            data = replace(data, calibration=replace(drawn, reached=len(drawn.batches), whole=True))
        folder = self._resources.enter_context(self._session.pool.folder("job"))
        job = self._as(candidate).repacked(packed, folder, data)
        try:
            yield job
        finally:
            self.mask.learn(job)

    @contextmanager
    def _bench(self, seconds: float, once_checked: float = 0.0) -> Iterator[Bench]:
        """Its deadline also expires when the machine's memory is about to run out."""
        start, memory = clock.now(), psutil.virtual_memory()
        least_free = min(_LEAST_FREE * memory.total, memory.available / 2)

        def tick(phase: str, _: float) -> None:
            if psutil.virtual_memory().available < least_free:
                deadline.timeout = 0
            elif deadline.timeout and phase in _AFTER_THE_CHECK:
                deadline.timeout = max(deadline.timeout, min(once_checked, self._settings.timeout))
            self._progress(phase, clock.now() - self._start)

        self._deadline = deadline = Deadline(min(seconds, self._settings.timeout), tick, counts_start_up=True)
        try:
            yield Bench(self._session.pool, deadline)
        except ConversionError as error:
            if deadline.timeout == 0:
                error.args = (f"it ran the machine out of memory while {deadline.phase}",)
            elif deadline.expired and seconds < self._settings.timeout:
                error.args = (
                    f"it was still {deadline.phase} after its {units.duration(deadline.timeout)} of search_time",
                )
            raise
        finally:
            self._waited += clock.now() - start - deadline.elapsed

    def _masked(self, error: AlmaError) -> str:
        self.mask.error(error)
        return str(error)


def _in_words(objection: fitness.Objection | None) -> str | None:
    if objection is None:
        return None
    return objection.reason + (f"; to accept that, set {objection.remedy}" if objection.remedy else "")


def _take_over_build(source: Job, job: Job, only: str | None = None) -> None:
    """All of it, or `only` one artifact with the record of what capturing assumed."""

    def others(folder: str, names: list[str]) -> list[str]:
        # An artifact is a folder with a file of the same name.
        return [name for name in names if only and name != only and Path(folder, name, name).exists()]

    if source.built_folder.exists():
        shutil.copytree(source.built_folder, job.built_folder, ignore=others, copy_function=atomic.link)
