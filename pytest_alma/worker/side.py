"""Carry out the parent's requests on one job's model."""

from __future__ import annotations

import gc
import math
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch

from ..checking import coarse
from ..checking.faults.diagnosis import Diagnosis
from ..conversions import availability
from ..conversions.chain import Conversion
from ..conversions.step import TOLERANCES
from ..errors import ConversionError, SavingError, Unavailable, UsageError
from ..gate.outputs import examples, weights
from ..jobs import pickling
from ..jobs.calls import Call
from ..jobs.job import BATCHES_FILE, CONVERSION_FILE, Job
from ..probes import nvml, profiling
from ..probes.memory import MemoryMeter
from ..probes.metric.evaluator import Evaluator
from ..probes.metric.stand_in import ModelSignature
from ..results.cautions import NOTE, Caution
from ..scenarios.generation.token_chunks import TokenChunks
from ..scenarios.registry import SCENARIOS
from ..system import clock, machine, source, torch_contexts, torch_state
from . import arguments, binding, converting, loading, models, workload
from .context import BuildInputs
from .observations import (
    BuildReport,
    Check,
    Drift,
    Loaded,
    Memory,
    ModelFiles,
    OperatorCost,
    Progress,
    Score,
    Served,
    Turn,
    WarmUp,
    WeightSample,
)
from .protocol import Side
from .timing import input_cache, pinning
from .timing.callers import Callers
from .timing.open_loop import OpenLoop
from .timing.pacing import Pacer
from .timing.timers import CudaEventTimer, Request, WallTimer

_WARM_UP_SECONDS = 2.0


class ModelSide(Side):
    def __init__(self, job: Job) -> None:
        self._job = job
        self._settings = job.settings
        self._scenario = SCENARIOS[job.scenario](job.settings)
        self._resources = ExitStack()
        self._facts = BuildReport()
        self._inputs = BuildInputs.of(job, (), (), self._resources)
        self._device = self._inputs.device
        self._cache: input_cache.Cache | None = None

    def load(self) -> Loaded:
        job = self._job
        self._resources.enter_context(torch_state.applied(job.origin.torch_settings, job.device))
        self._resources.enter_context(self._scenario.mode())
        self._impose_settings()
        self._conversion: Conversion = pickling.load(job.folder / CONVERSION_FILE)
        self._steps = () if job.unconverted or self._conversion.is_eager else self._conversion.steps
        data = pickling.load(job.folder / BATCHES_FILE, self._device, everything=True)
        loading.import_ahead(job, self._steps)
        self._facts.cautions += loading.take_on_the_tests_state(job)
        self._meter = MemoryMeter(self._device, job.folder)
        self._model, self._form = loading.load_model(job, self._device)
        self._impose_settings()
        given = self._scenario.prepare(self._model, data, self._device)
        arguments.leave_texts(job.folder, given.calls, binding.parameters_of(models.unwrapped(self._model)))
        self._evaluator = Evaluator(job, self._conversion, ModelSignature.of(self._model, given.calls[0], self._device))
        self._workload, self._inputs = self._evaluator.prepare(given, self._inputs, self._facts)
        return loading.describe(self._model, self._workload, self._inputs)

    def weight_samples(self) -> dict[str, WeightSample]:
        return weights.samples(self._model)

    def leave_example(self, theirs: dict[str, WeightSample]) -> Path:
        file = self._job.folder / "example.pt"
        examples.leave(self._model, self._workload.timed, theirs, file, self._scenario.shown)
        return file

    def follow_example(self, file: Path) -> Drift:
        return examples.follow(self._model, self._workload.timed, file, self._settings.outputs, self._scenario.shown)

    def convert(self, seconds_left: float) -> BuildReport:
        steps, brief = self._scenario.adapted(self._steps), self._scenario.brief(self._job)
        self._inputs = replace(self._inputs, steps=steps, brief=brief, deadline=clock.now() + seconds_left)
        calls = [call.to(self._device) for call in self._inputs.calls]
        self._native_precision = models.native_precision(self._model, calls[0])
        if self._steps:
            self._require_convertible()
        self._diagnosis = Diagnosis(self._job, self._steps, calls, self._device, self._tolerance)
        with self._meter.host_peak() as peak:
            start = clock.now()
            with self._diagnosis.of_errors():
                converted = converting.convert(self._model, self._inputs)
            seconds = clock.now() - start
            facts, earlier = converted.report, self._facts
            facts.notes[:0], facts.cautions[:0], self._facts = earlier.notes, earlier.cautions, facts
            del self._model  # a runtime with its own copy of the weights no longer needs these
            with self._diagnosis.of_errors(converted):
                self._runnable = self._scenario.runnable(converted, self._workload)
            self._meter.left_out = self._runnable.kept_bytes
        facts.first_call_time = self._runnable.first_call_time
        # Compilers are lazy, and do their work in the first call.
        facts.conversion_time = seconds + facts.first_call_time if self._steps else 0.0
        facts.conversion_peak_memory = peak.size if self._steps else None
        facts.cautions += self._runnable.cautions
        facts.evidence = self._runnable.evidence()
        # Also if the model has turned it on for itself, while it ran.
        if facts.precision == "fp32" and torch_state.matmul_is_rounded(self._job.device):
            facts.precision = "tf32" if self._device.type == "cuda" else "bf16"
        self._timed = self._runnable.timed
        self._pacer = self._make_pacer()
        return facts

    def expect(self) -> None:
        torch.save(self._scenario.expected(self._runnable, self._tolerance()), self._job.expected_file)

    def check(self) -> Check:
        return self._diagnosis.of_check(self._check(torch.load(self._job.expected_file)), self._runnable.converted)

    def check_alone(self) -> Check:
        return self._check(None)

    def warm_up(self, cores: list[int], hurried: bool) -> WarmUp:
        self._settle(cores)
        settled, cautions = True, self._get_past_any_cache()
        with self._runnable.guarded(), pinning.pin_busiest_afterwards(cores):
            if self._settings.warmup == "auto":
                # A GPU's clocks take time to rise.
                least = 0.3 if self._device.type != "cpu" else 0.03 if hurried else 0.1
                self._pacer.make_calls(self._job.slow_calls)
                most = max(least, min(_WARM_UP_SECONDS, self._settings.max_time))
                for_calls = 0 if hurried or self._job.is_rough else _WARM_UP_SECONDS
                settled = self._pacer.warm_up(least, most, hurried=hurried, for_calls=for_calls)
            else:
                self._pacer.make_calls(self._settings.warmup)
            self._choose_timer()
        return WarmUp(self._pacer.timer.name, settled, self._pacer.calls, cautions)

    def warm_up_on_prompts(self, cores: list[int]) -> None:
        self._settle(cores)
        self._get_past_any_cache()
        with pinning.pin_busiest_afterwards(cores):
            self.first_token()

    def turn(self, seconds: float) -> Turn:
        with self._runnable.guarded():
            turn = self._pacer.turn(seconds, lead_in=self._settings.warmup == "auto")
        if self._cache:
            self._cache.require_misses(turn.latencies)
        return turn

    def serve(self, rate: float, count: int) -> Served:
        callers = self._pacer.timer if isinstance(self._pacer.timer, Callers) else None
        loop = OpenLoop(self._timed, rate, count, callers, self._runnable.synchronize, self._runnable.phases)
        with self._runnable.guarded():
            self._pacer.make_calls(1)  # this worker was stopped, and another has had the caches
            served = loop.run()
        if self._cache:
            self._cache.require_misses(served.services)
        return served

    def first_token(self) -> float:
        with self._runnable.guarded():
            return WallTimer(None).stretch([self._runnable.shortened(request).ready() for request in self._timed])

    def leg(self) -> Progress:
        legs = TokenChunks(self.answer_early)
        with self._runnable.guarded():
            for request in self._timed:
                legs.time(self._runnable.in_steps(request, legs.step).ready())
        return legs.finished()

    def slow_calls(self) -> int:
        return self._pacer.slow_calls

    def throttle_reasons(self) -> list[str]:
        return nvml.throttle_reasons(self._device) if self._device.type == "cuda" else []

    def machine_speed(self) -> float:
        # Too small for torch to use threads, which would start on the one core that this thread is pinned to.
        vector = torch.ones(1024, dtype=torch.float32)
        work = Request(lambda: [(vector * vector + vector).relu() for _ in range(20)], Call((), {}))
        return 1 / median(WallTimer(None).time([work], passes=100)[1])

    def memory(self) -> Memory:
        with self._runnable.guarded():
            return self._memory_during(self._pacer.call_as_a_program_would)

    def communication(self) -> list[float]:
        return []

    def chrome_trace(self) -> str:
        with self._runnable.guarded():
            draft = self._job.folder / f"trace-{os.getpid()}.json"
            return profiling.chrome_trace(self._call_each, self._device, self._job.conversion, draft)

    def operators(self) -> dict[str, OperatorCost]:
        with self._runnable.guarded():
            return profiling.operators(self._call_each, len(self._timed), self._device)

    def draft(self) -> ModelFiles:
        try:
            return self._scenario.draft(self._job, self._conversion, self._runnable)
        except ConversionError as error:
            raise SavingError(*error.args) from error.__cause__

    def score(self) -> Score:
        converted = self._runnable.converted
        if model := self._scenario.for_metric(self._runnable):
            return self._evaluator.score_of(model)
        if self._job.unconverted:
            return self._evaluator.reference_score(converted)
        return self._evaluator.score(converted, self._tolerance())

    def module_files(self) -> dict[str, str]:
        return source.module_files() | source.libraries()

    def close(self) -> None:
        self._resources.close()

    def _settle(self, cores: list[int]) -> None:
        if self._settings.isolate:
            # The collector runs while timing. It should cost what the model's garbage costs, not what imports left.
            gc.collect()
            gc.freeze()
        if self._facts.exceeds_threads:
            pinning.confine(cores or machine.allowed_cores()[: (self._settings.threads or 1) * self._settings.callers])

    def _memory_during(self, make_calls: Callable[[int], object]) -> Memory:
        return self._meter.during(
            make_calls, self._pacer.unit, self._settings.max_time, device_allocator=self._facts.device_allocator
        )

    def _trial_timer(self) -> WallTimer:
        return WallTimer(self._runnable.synchronize)

    def _call_each(self) -> None:
        for request in self._timed:
            request.ready()()
        self._runnable.wait()

    def _impose_settings(self) -> None:
        device, tf32 = self._job.device, self._settings.tf32
        self._facts.cautions += torch_contexts.rounding_overruled(device, tf32=tf32)
        torch_state.impose(self._settings.threads, device, tf32=tf32)

    def _get_past_any_cache(self) -> tuple[Caution, ...]:
        # Without arrays only text can be varied, and a compiler would take new text for a new constant.
        if self._timed[0].call.arrays() or not self._steps:
            self._cache = input_cache.found(self._runnable.shortened(self._timed[0]), self._trial_timer())
        if self._cache is None:
            return ()
        self._timed[:] = [replace(request, remembers_input=True) for request in self._timed]
        return (Caution(NOTE, "the model has a cache for repeated inputs, so each timed call got a new one"),)

    def _require_convertible(self) -> None:
        if reason := self._conversion.refusal(self._form):
            raise Unavailable(reason)
        if (
            isinstance(self._model, models.Method)
            and self._model.name == "generate"
            and hasattr(self._model.module, "generation_config")
        ):
            availability.require_generation(self._conversion)
        inputs = self._inputs.calls[0]
        if inputs.arrays() and not inputs.tensors() and not list(self._model.parameters()):
            raise Unavailable("the callable has no torch inputs or weights, so only EAGER applies")

    def _check(self, expected: object) -> Check:
        callers = self._pacer.timer if isinstance(self._pacer.timer, Callers) else None
        check = self._scenario.check(self._runnable, expected, self._tolerance(), callers)
        if check.mismatch or expected is None or not any(coarse.is_coarse(step.precision) for step in self._steps):
            return check
        steps = None if self._job.rank else coarse.in_plain_torch(self._steps)
        if steps is None or self._job.scenario == "training":
            return coarse.judged_alone(check, self._settings.tolerance)
        with closing(ModelSide(replace(self._job, build=-1, saves=False))) as plain:
            plain.load()
            plain._steps = steps
            plain.convert(self._inputs.seconds_left())
            rounded = plain._scenario.expected(plain._runnable, math.inf)
        against = self._scenario.check(self._runnable, rounded, math.inf, None)
        return coarse.judged(check, against, self._steps, self._native_precision)

    def _tolerance(self) -> float:
        if self._settings.tolerance is not None:
            return self._settings.tolerance
        precisions = (self._native_precision, self._conversion.precision, self._facts.precision, "fp32")
        default = max(TOLERANCES.get(precision or "", 0) for precision in precisions)
        # Where the metric judges what rounding costs, only an output that is as good as lost counts as broken.
        is_judged = self._job.metric_limit is not None and default > TOLERANCES["fp32"]
        return max(default, coarse.AS_GOOD_AS_LOST) if is_judged else default

    def _make_pacer(self) -> Pacer:
        timer = WallTimer(self._runnable.synchronize)
        if self._settings.callers > 1:
            timer = Callers(self._settings.callers, self._device, self._runnable.synchronize)
            self._resources.callback(timer.close)
        unit = len(self._timed) if len(workload.group(self._workload.timed)) > 1 else 1
        return Pacer(
            self._timed,
            self._workload.samples,
            timer,
            unit,
            self._settings.callers,
            self._runnable.phases,
            self._runnable.untimed_work,
        )

    def _choose_timer(self) -> None:
        wanted = self._settings.timer
        if wanted == "wall" or self._device.type != "cuda" or self._settings.callers > 1:
            return
        events = CudaEventTimer()
        if not self._runnable.has_own_queue and events.sees_all_work(self._timed[0]):
            self._pacer.timer = events
        elif wanted == "cuda-events":
            raise UsageError("CUDA events would miss work that this model does on another stream. Use timer=wall.")
