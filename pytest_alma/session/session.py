"""The one way to run an experiment, for the `alma` fixture, `benchmark_model` and commands alike."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import AlmaError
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
        from . import advice, reference_metric
        from .benchmark import Benchmark

        if self.judge and "conversion_time" in (experiment.settings.gate_on or {}):
            experiment = replace(experiment, settings=replace(experiment.settings, cold_cache=True))
        label = label or Label(experiment.conversion.name)
        blank = outcome.blank(label, experiment.conversion.name, self.source, experiment.scenario)
        bench = Bench(self.pool, Deadline(experiment.settings.timeout, progress))
        benchmark = Benchmark(experiment, bench, blank, self.traced, self.rule)
        try:
            with experiment.packed(self.pool) as packed:
                try:
                    job = reference_metric.added_to(packed, bench, label.test)
                    job = replace(job, saves=self.destination is not None)
                    standing = benchmark.measured(job) if self.timed else benchmark.checked(job)
                    if self.timed and self.judge:
                        standing = benchmark.judged(standing, self.judge)
                except AlmaError as error:
                    if self.explains and benchmark.failed and benchmark.failed.error is error:
                        benchmark.explanation = advice.explain(benchmark.failed, experiment, bench)
                    raise
                finally:
                    benchmark.mask.learn(packed)
                ended = benchmark.outcome(standing)
                if (
                    self.destination
                    and not ended.error
                    and (trial := standing.trial)
                    and (files := MODEL_FILES.of(trial.candidate))
                ):
                    relative = (
                        None if files.folder else advice.relative_with_a_file(trial.candidate.job, experiment, bench)
                    )
                    hint = f"; its nearest relative with a file is {relative}" if relative else ""
                    files = replace(files, reason=benchmark.mask.remark(files.reason) + hint)
                    return replace(ended, result=self.destination.stage(files, ended.result))
                return ended
        except AlmaError as error:
            failed = Standing(benchmark.trials[-1] if benchmark.trials else None, error=error)
        return benchmark.outcome(failed)

    def close(self) -> None:
        self.pool.close()
        self.pool.timing_lock.close()
        if self.destination:
            self.destination.close()
