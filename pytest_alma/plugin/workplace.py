"""What the benchmark items of one pytest process share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import pytest

from ..conversions.chain import Conversion
from ..measure.stability import Rule, UntilStable
from ..processes.pool import Pool
from ..results import Result, Source
from ..settings import Settings
from ..system import source
from . import parallel, saving

if TYPE_CHECKING:
    from ..measure.measuring import Bench
    from ..session.benchmark import Outcome
    from ..session.experiment import Experiment
    from ..session.judging import Judge

# Does the work of one `alma` call.
CarryOut = Callable[["Experiment", "Bench", Result], "Outcome"]


class Workplace:
    """The gate passes a `judge` and a `rule`. The ref's pytest passes its own `carry_out` and `pool`."""

    def __init__(
        self,
        config: pytest.Config,
        *,
        judge: Judge | None = None,
        rule: Rule = UntilStable,
        carry_out: CarryOut | None = None,
        pool: Pool | None = None,
    ) -> None:
        self._config = config
        self._judge = judge
        self.destination = config.stash.get(saving.DESTINATION, None)
        self._rule = rule
        self.xdist_worker = parallel.xdist_worker(config)
        self.pool = pool or Pool(self.xdist_worker.lock() if self.xdist_worker else None)
        self.carry_out = carry_out or self._benchmark

    @cached_property
    def source(self) -> Source:
        return source.describe(self._config.rootpath)

    def with_own_gpu(self, settings: Settings, conversion: Conversion) -> Settings:
        wants_any_gpu = settings.device in (None, "cuda") and "cuda" in conversion.devices and settings.processes == 1
        gpu = self.xdist_worker.gpu() if self.xdist_worker and wants_any_gpu else None
        return replace(settings, device=gpu) if gpu else settings

    def close(self) -> None:
        self.pool.close()
        self.pool.timing_lock.close()

    def _benchmark(self, experiment: Experiment, bench: Bench, blank: Result) -> Outcome:
        from ..session import benchmark

        check_only, traced = self._config.option.alma_check_only, bool(self._config.option.alma_profile)
        if self._judge and "conversion_time" in (experiment.settings.gate_on or {}):
            experiment = replace(experiment, settings=replace(experiment.settings, cold_cache=True))
        return benchmark.run(
            experiment,
            bench,
            blank,
            check_only=check_only,
            traced=traced,
            judge=self._judge,
            rule=self._rule,
            destination=self.destination,
        )
