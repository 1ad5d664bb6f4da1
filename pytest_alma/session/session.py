"""The one way to run an experiment, for the `alma` fixture, `benchmark_model` and commands alike."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ..conversions.chain import AUTO
from ..errors import AlmaError, Unavailable
from ..measure.stability import Rule, UntilStable
from ..probes.files import MODEL_FILES
from ..processes.deadline import Deadline, Progress
from ..processes.pool import Pool
from ..results import Result, Source
from ..system import source
from . import outcome
from .artifacts import Destination
from .outcome import Label, Outcome, Standing

if TYPE_CHECKING:
    from ..jobs.job import Job
    from ..measure.measuring import Bench
    from ..settings import Settings
    from .benchmark import Benchmark
    from .experiment import Experiment
    from .judging import Judge


@dataclass
class Session:
    """Runs any number of experiments, which share its fork servers and the unconverted model's metric.

    `root` is the project's folder. Unless they are `timed`, conversions are only checked. `rule` says when timing
    stops, `judge` is the merge gate, and `destination` takes the models that pass. If it `explains`, a failed
    conversion is searched for the module at fault.
    `dataclasses.replace` gives a session with other choices and the same pool.
    """

    root: Path = field(default_factory=Path.cwd)
    pool: Pool = field(default_factory=Pool)
    timed: bool = True
    traced: bool = False
    rule: Rule = UntilStable
    judge: Judge | None = None
    destination: Destination | None = None
    explains: bool = True

    @cached_property
    def source(self) -> Source:
        return source.describe(self.root)

    def benchmark(self, experiment: Experiment, label: Label | None = None, progress: Progress | None = None) -> Result:
        """Run the experiment and publish its model, or raise its error."""
        ended = self.run(experiment, label, progress)
        if ended.error:
            raise ended.error
        return self.destination.publish(ended.result) if self.destination else ended.result

    def run(self, experiment: Experiment, label: Label | None = None, progress: Progress | None = None) -> Outcome:
        """Pack, check, time and judge. A model that passes is only staged, for the caller to publish or discard."""
        # These import torch, which pytest should not wait for while the fork server does the same.
        from ..measure.measuring import Bench
        from ..search import auto
        from .benchmark import Benchmark

        if self.judge and "conversion_time" in (experiment.settings.gate_on or {}):
            experiment = replace(experiment, settings=replace(experiment.settings, cold_cache=True))
        label = label or Label(experiment.conversion.name)
        blank = outcome.blank(label, experiment.conversion.name, self.source, experiment.scenario)
        if experiment.conversion == AUTO:
            return auto.search(self, experiment, blank, progress)
        bench = Bench(self.pool, Deadline(experiment.settings.timeout, progress))
        benchmark = Benchmark(experiment, bench, blank, self.traced, self.rule)
        try:
            with experiment.packed(self.pool) as job:
                standing = self._standing(job, benchmark, experiment, bench, label)
                if not standing.error:
                    return self._staged(standing, benchmark, experiment)
        except AlmaError as error:
            standing = Standing(benchmark.trials[-1] if benchmark.trials else None, error=error)
        return benchmark.outcome(standing)

    def require_searching(self, settings: Settings) -> None:
        """Raises Unavailable where AUTO cannot run."""
        if self.judge:
            raise Unavailable("AUTO is for choosing, and is not gated. Run it without the gate, and pin its winner")
        if not self.timed:
            raise Unavailable("AUTO chooses by speed, and this run times nothing")
        if not settings.isolate:
            raise Unavailable("AUTO has to stop candidates that hang, which isolate=False rules out")

    def close(self) -> None:
        self.pool.close()
        self.pool.timing_lock.close()
        if self.destination:
            self.destination.close()

    def _standing(self, job: Job, benchmark: Benchmark, experiment: Experiment, bench: Bench, label: Label) -> Standing:
        from . import advice, reference_metric

        try:
            job = replace(reference_metric.added_to(job, bench, label.test), saves=self.destination is not None)
            if not self.timed:
                return benchmark.checked(job)
            standing = benchmark.measured(job)
            return benchmark.judged(standing, self.judge) if self.judge else standing
        except AlmaError as error:
            if self.explains and benchmark.failed and benchmark.failed.error is error:
                benchmark.explanation = advice.explain(benchmark.failed, experiment, bench)
            raise
        finally:
            benchmark.mask.learn(job)

    def _staged(self, passed: Standing, benchmark: Benchmark, experiment: Experiment) -> Outcome:
        """While the job's folder, which holds the model's files, still exists."""
        from . import advice

        ended, trial = benchmark.outcome(passed), passed.trial
        if not (self.destination and trial and (files := MODEL_FILES.of(trial.candidate))):
            return ended
        reason = benchmark.mask.remark(files.reason)
        if not files.folder and (
            relative := advice.relative_with_a_file(ended.result, trial.candidate.job, experiment)
        ):
            reason += f"; it ran as one graph, and its nearest relative with a file is {relative} (not tried)"
        return replace(ended, result=self.destination.stage(replace(files, reason=reason), ended.result))
