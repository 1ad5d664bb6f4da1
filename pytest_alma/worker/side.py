"""Carry out the parent's requests on one job's model, and time it."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from statistics import median
from typing import Any

import torch

from ..errors import UsageError
from ..jobs.calls import Call
from ..jobs.job import Job
from ..probes import nvml
from ..results.cautions import NOTE, Caution
from ..system import machine
from . import loading, workload
from .observations import BuildReport, Check, Loaded, Served, Turn, WarmUp
from .protocol import Side
from .runnable import Runnable
from .stages import ConvertedModel, LoadedModel
from .timing import input_cache, scheduling
from .timing.open_loop import OpenLoop
from .timing.pacing import Pacer
from .timing.timers import Callers, CudaEventTimer, Request, WallTimer

_WARM_UP_SECONDS = 2.0


class ModelSide(Side):
    """Creating it loads the model. `runnable` and `pacer` come with `converted`, and all last as long as `resources`.

    In a process of its own, it can `answer_early` in the middle of a request, which the next request then resumes.
    """

    def __init__(self, job: Job, resources: ExitStack, answer_early: Callable[[object], None] = lambda _: None) -> None:
        self.job = job
        self.answer_early = answer_early
        self.loaded = LoadedModel(job, resources)
        self._settings = job.settings
        self._resources = resources
        self._converted: ConvertedModel | None = None
        self._pacer: Pacer | None = None
        self._cache: input_cache.Cache | None = None

    @property
    def converted(self) -> ConvertedModel:
        assert self._converted
        return self._converted

    @property
    def runnable(self) -> Runnable:
        return self.converted.runnable

    @property
    def pacer(self) -> Pacer:
        assert self._pacer
        return self._pacer

    def load(self) -> Loaded:
        return loading.describe(self.loaded.model, self.loaded.workload, self.loaded.inputs)

    def convert(self, seconds_left: float) -> BuildReport:
        self._converted = ConvertedModel(self.loaded, self.loaded.steps, seconds_left)
        self._pacer = self._make_pacer()
        return self.converted.report

    def expect(self) -> None:
        self.converted.store_outputs()

    def check(self) -> Check:
        return self.converted.check(self._callers)

    def check_alone(self) -> Check:
        return self.converted.check_alone(self._callers)

    def warm_up(self, cores: list[int], hurried: bool) -> WarmUp:
        settled, pacer = True, self.pacer
        with self.warming_up(cores) as cautions:
            if self._settings.warmup == "auto" and self.job.is_rough and self.job.spec.generates:
                # A whole call takes seconds, and the first ones have already run each step many times.
                self._trial_timer().time([self.runnable.shortened(self.runnable.timed[0])])
            elif self._settings.warmup == "auto":
                # A GPU's clocks take time to rise.
                least = 0.3 if self.loaded.device.type != "cpu" else 0.03 if hurried else 0.1
                pacer.make_calls(self.job.slow_calls)
                most = max(least, min(_WARM_UP_SECONDS, self._settings.max_time))
                for_calls = 0 if hurried or self.job.is_rough else _WARM_UP_SECONDS
                settled = pacer.warm_up(least, most, hurried=hurried, for_calls=for_calls, rough=self.job.is_rough)
            else:
                pacer.make_calls(self._settings.warmup)
            self._choose_timer()
        return WarmUp(pacer.timer.name, settled, pacer.calls, cautions)

    @contextmanager
    def warming_up(self, cores: list[int]) -> Iterator[tuple[Caution, ...]]:
        """Around the calls that warm the model. The threads that they kept busy are then pinned to the cores."""
        if self._settings.isolate:
            # The collector runs while timing. It should cost what the model's garbage costs, not what imports left.
            gc.collect()
            gc.freeze()
        if self.converted.report.exceeds_threads:
            scheduling.confine(
                cores or machine.allowed_cores()[: (self._settings.threads or 1) * self._settings.callers]
            )
        cautions = self._get_past_any_cache()
        to_pin = () if self.converted.report.restarts_threads else cores
        with self.runnable.guarded(), scheduling.pin_busiest_afterwards(to_pin):
            yield cautions

    def turn(self, seconds: float) -> Turn:
        with self.runnable.guarded():
            turn = self.pacer.turn(seconds, lead_in=self._settings.warmup == "auto")
        if self._cache:
            self._cache.require_misses(turn.latencies)
        return turn

    def serve(self, rate: float, count: int) -> Served:
        runnable = self.runnable
        loop = OpenLoop(runnable.timed, rate, count, self._callers, runnable.synchronize, runnable.phases)
        with runnable.guarded():
            self.pacer.make_calls(1)  # this worker was stopped, and another has had the caches
            served = loop.run()
        if self._cache:
            self._cache.require_misses(served.services)
        return served

    def slow_calls(self) -> int:
        return self.pacer.slow_calls

    def throttle_reasons(self) -> list[str]:
        return nvml.throttle_reasons(self.loaded.device) if self.loaded.device.type == "cuda" else []

    def machine_speed(self) -> float:
        # Too small for torch to use threads, which would start on the one core that this thread is pinned to.
        vector = torch.ones(1024, dtype=torch.float32)
        work = Request(lambda: [(vector * vector + vector).relu() for _ in range(20)], Call((), {}))
        return 1 / median(WallTimer(None).time([work], passes=100)[1])

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    @contextmanager
    def untimed_calls(self) -> Iterator[Callable[[int], object]]:
        """Gives the function that makes a number of calls, which each rank may choose for itself."""
        with self.runnable.guarded():
            yield self.pacer.call_as_a_program_would

    @property
    def _callers(self) -> Callers | None:
        return self.pacer.timer if isinstance(self.pacer.timer, Callers) else None

    def _trial_timer(self) -> WallTimer:
        return WallTimer(self.runnable.synchronize)

    def _get_past_any_cache(self) -> tuple[Caution, ...]:
        timed = self.runnable.timed
        # Without arrays only text can be varied, and a compiler would take new text for a new constant.
        if timed[0].call.arrays() or not self.loaded.steps:
            self._cache = input_cache.found(self.runnable.shortened(timed[0]), self._trial_timer())
        if self._cache is None:
            return ()
        timed[:] = [replace(request, remembers_input=True) for request in timed]
        return (Caution(NOTE, "the model has a cache for repeated inputs, so each timed call got a new one"),)

    def _make_pacer(self) -> Pacer:
        runnable, given, callers = self.runnable, self.loaded.workload, self._settings.callers
        timer = WallTimer(runnable.synchronize)
        if callers > 1:
            timer = Callers(callers, self.loaded.device, runnable.synchronize)
            self._resources.callback(timer.close)
        unit = len(runnable.timed) if len(workload.group(given.timed)) > 1 else 1
        return Pacer(runnable.timed, given.samples, timer, unit, callers, runnable.phases, runnable.untimed_work)

    def _choose_timer(self) -> None:
        wanted = self._settings.timer
        if wanted == "wall" or self.loaded.device.type != "cuda" or self._settings.callers > 1:
            return
        events = CudaEventTimer()
        if not self.runnable.has_own_queue and events.sees_all_work(self.runnable.timed[0]):
            self.pacer.timer = events
        elif wanted == "cuda-events":
            raise UsageError("CUDA events would miss work that this model does on another stream. Use timer=wall.")
