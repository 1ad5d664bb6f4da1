"""One side of a measurement. Each public method is a request that the parent can make."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from statistics import median
from typing import Any

import torch

from .. import clock, pickling, source, torch_state, trees
from ..calls import Call
from ..conversions.chain import Conversion
from ..conversions.step import TOLERANCES
from ..errors import AlmaError, ConversionError, Unavailable, UsageError, one_line
from ..job import BATCHES_FILE, CONVERSION_FILE, MODEL_FILE, Job
from ..lazy import LazyModel
from ..observations import Check, Facts, Loaded, Memory, OperatorCost, Turn, WarmUp
from . import converting, models, nvml, outputs, pinning, profiling, workload
from .callers import Callers
from .context import Context
from .memory import MemoryMeter
from .pacing import Pacer
from .timers import CudaEventTimer, Request, WallTimer

# TorchScript optimises after two calls and CUDA graphs replay from the third: check what will be timed.
PRIMING_CALLS = 3


class Subject:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._settings = job.settings
        self._resources = ExitStack()
        self._facts = Facts()
        self._context = Context(job, [], self._facts, self._resources)
        self._device = self._context.device

    def load(self) -> Loaded:
        job = self._job
        self._resources.enter_context(torch_state.applied(job))
        self._conversion: Conversion = pickling.load(job.folder / CONVERSION_FILE)
        self._steps = () if job.unconverted else self._conversion.steps
        batches = pickling.load(job.folder / BATCHES_FILE, self._device, everything=True)
        self._import_ahead()
        self._meter = MemoryMeter(self._device, job.folder)
        model, self._form = models.as_module(self._built_model())
        _refuse_compiled(model)
        with suppress(NotImplementedError):  # an exported module refuses, and has its mode baked in
            model.eval()
        self._model = model.to(self._device)
        self._workload = workload.build(batches, models.unwrapped(model), self._settings)
        self._context.calls = self._workload.calls
        self._context.map_inputs(lambda tensor: tensor.to(self._device))
        return self._description()

    def expect(self) -> None:
        """Store the unconverted model's outputs for the other side's check."""
        expected: list[outputs.Snapshot | None] = []
        for position in range(len(self._requests)):
            try:
                expected.append(self._outputs(position))
            except AlmaError:
                if position < len(self._workload.samples):
                    raise
                expected.append(None)  # our probe does not suit this model
        torch.save(expected, self._job.expected_file)

    def convert(self) -> Facts:
        """Apply the steps, make the first calls and collect the evidence that each backend ran."""
        facts, converts = self._facts, any(step.convert for step in self._steps)
        if converts:
            self._require_convertible()
        self._precision = models.native_precision(self._model, self._context.calls[0])
        facts.precision = (converts and self._conversion.precision) or self._precision
        with self._meter.host_peak() as peak:
            start = clock.now()
            self._variants = converting.convert(self._model, self._steps, self._context)
            facts.conversion_time = clock.now() - start
            del self._model  # a runtime with its own copy of the weights no longer needs these
            facts.first_call_time = self._first_calls()
        if converts:
            facts.conversion_time += facts.first_call_time
            facts.conversion_peak_memory = peak.size
        self._verify()
        if self._settings.tf32 and self._device.type == "cuda" and facts.precision == "fp32":
            facts.precision = "tf32"
        self._pacer = self._make_pacer()
        return facts

    def check(self) -> Check:
        expected = torch.load(self._job.expected_file)
        positions = [position for position, wanted in enumerate(expected) if wanted is not None]
        check = outputs.compare(((self._outputs(p), expected[p]) for p in positions), self._tolerance())
        if check.mismatch or not isinstance(self._pacer.timer, Callers):
            return check
        loaded = outputs.compare(
            ((actual, expected[p]) for p, actual in self._outputs_under_load(self._pacer.timer, positions)),
            self._tolerance(),
        )
        if loaded.mismatch:
            return replace(loaded, mismatch=f"with {self._settings.callers} callers at once, {loaded.mismatch}")
        return max(check, loaded, key=lambda one: one.error or 0)

    def check_alone(self) -> Check:
        """The check of an unconverted model, which is its own reference."""
        self.expect()
        expected = list(filter(None, torch.load(self._job.expected_file)))
        if not expected:
            return Check(None)
        if isinstance(self._pacer.timer, Callers):
            return self.check()
        return outputs.compare(zip(expected, expected, strict=True), 0)

    def warm_up(self, cores: list[int]) -> WarmUp:
        settled = True
        with self._running(), pinning.pin_busiest_afterwards(cores):
            self._choose_timer()
            if self._settings.warmup == "auto":
                least = 0.1 if self._device.type == "cpu" else 0.3  # a GPU's clocks take time to rise
                settled = self._pacer.warm_up(least, most=max(least, min(2.0, self._settings.max_time / 2)))
            else:
                self._pacer.make_calls(self._settings.warmup)
        return WarmUp(self._pacer.timer.name, settled)

    def turn(self, seconds: float) -> Turn:
        with self._running():
            return self._pacer.turn(seconds, lead_in=self._settings.warmup == "auto")

    def throttle_reasons(self) -> list[str]:
        return nvml.throttle_reasons(self._device) if self._device.type == "cuda" else []

    def machine_speed(self) -> float:
        """Repeats per second of a fixed, single-threaded piece of work."""
        # Too small for torch to use threads, which would start on the one core that this thread is pinned to.
        vector = torch.ones(1024, dtype=torch.float32)
        work = Request(lambda: [(vector * vector + vector).relu() for _ in range(20)], Call((), {}))
        return 1 / median(WallTimer(None).time([work], passes=100)[1])

    def memory(self) -> Memory:
        with self._running():
            return self._meter.during(
                lambda: self._pacer.make_calls(2 * self._settings.callers),
                device_allocator=self._facts.device_allocator,
            )

    def chrome_trace(self) -> str:
        with self._running():
            draft = self._job.folder / "trace.json"
            return profiling.chrome_trace(self._call_each, self._device, self._job.conversion, draft)

    def operators(self) -> dict[str, OperatorCost]:
        with self._running():
            return profiling.operators(self._call_each, len(self._workload.samples), self._device)

    def module_files(self) -> dict[str, str]:
        return source.module_files()

    def close(self) -> None:
        self._resources.close()
        vars(self).clear()
        gc.collect()

    def _call_each(self) -> None:
        for request, _ in self._requests[: len(self._workload.samples)]:
            request.ready()()
        self._wait()

    def _import_ahead(self) -> None:
        """Import code before the memory meter starts. An error here comes again where it has context."""
        for module in self._job.origin.imports:
            with suppress(Exception):
                import_module(module)
        for step in self._steps:
            with suppress(Exception):
                step.function()

    def _built_model(self) -> Any:
        model = pickling.load(self._job.folder / MODEL_FILE, self._device)
        if not isinstance(model, LazyModel):
            return model
        torch_state.seed()
        try:
            with torch.enable_grad():
                return model.build()
        except Exception as error:
            raise UsageError(f"lazyload's factory raised {one_line(error)}") from error

    def _description(self) -> Loaded:
        first = self._workload.calls[0]
        return Loaded(
            batch_size=first.batch_size(),
            inputs=tuple(dict.fromkeys(call.shapes() for call in self._workload.timed)),
            data_dtype=next((str(array.dtype) for array in first.arrays()), None),
            weights=models.fingerprint(self._model),
            gpu=getattr(torch, self._device.type).get_device_name(self._device)
            if self._device.type in ("cuda", "xpu")
            else None,
            notes=tuple(self._workload.notes),
        )

    def _require_convertible(self) -> None:
        if reason := self._conversion.refusal(self._form):
            raise Unavailable(reason)
        inputs = self._context.calls[0]
        if inputs.arrays() and not inputs.tensors() and not list(self._model.parameters()):
            raise Unavailable("the callable has no torch inputs or weights, so only EAGER applies")

    def _first_calls(self) -> float:
        """Prime each shape, and return the seconds that the first calls took."""
        requests: dict[int, tuple[Request, Context]] = {}
        seconds = 0.0
        for variant in self._variants:
            calls = variant.context.calls
            for members in workload.group(calls):
                model, first = variant.model, calls[members[0]].clone()
                with self._explained(first_call=True):
                    torch_state.seed()
                    start = clock.now()
                    model = _awaiting(model, model(*first.args, **first.kwargs))
                    self._wait()
                    seconds += clock.now() - start
                    for _ in range(PRIMING_CALLS - 1):
                        calls[members[0]].on(model)
                writes = _differ(first, calls[members[0]])
                for member in members:
                    requests[variant.positions[member]] = (
                        Request(model, calls[member], writes),
                        variant.context,
                    )
        self._requests = [requests[position] for position in sorted(requests)]
        return seconds

    def _verify(self) -> None:
        for variant in self._variants:
            request = self._requests[variant.positions[0]][0]
            for verification in variant.context.verifications:
                evidence = verification(lambda request=request: request.call.on(request.model))  # type: ignore[misc]
                if evidence and evidence not in self._facts.evidence:
                    self._facts.evidence.append(evidence)

    def _outputs(self, position: int) -> outputs.Snapshot:
        request, context = self._requests[position]
        torch_state.seed()
        with self._explained(first_call=True):
            return outputs.snapshot(context.restore(request.call.on(request.model)))

    def _outputs_under_load(self, callers: Callers, positions: list[int]) -> Iterator[tuple[int, outputs.Snapshot]]:
        for shift in range(max(PRIMING_CALLS, len(positions))):

            def answer(caller: int, shift: int = shift) -> tuple[int, Any]:
                position = positions[(caller + shift) % len(positions)]
                request = self._requests[position][0]
                return position, request.call.on(request.model)

            # Every caller holds its output until all have finished, which exposes a shared buffer.
            with self._explained():
                answers = callers.together(answer)
            for position, raw in answers:
                yield position, outputs.snapshot(self._requests[position][1].restore(raw))

    def _tolerance(self) -> float:
        if self._settings.tolerance is not None:
            return self._settings.tolerance
        precisions = (self._precision, self._conversion.precision, self._facts.precision, "fp32")
        return max(TOLERANCES.get(precision or "", 0) for precision in precisions)

    def _synchronizer(self) -> Callable[[], None] | None:
        if own := self._variants[0].context.synchronize:
            return own
        return None if self._device.type == "cpu" else getattr(torch, self._device.type).synchronize

    def _wait(self) -> None:
        if synchronize := self._synchronizer():
            synchronize()

    def _make_pacer(self) -> Pacer:
        timer = WallTimer(self._synchronizer())
        if self._settings.callers > 1:
            timer = Callers(self._settings.callers, self._device, self._synchronizer())
            self._resources.callback(timer.close)
        samples = self._workload.samples
        unit = len(samples) if len(workload.group(self._workload.timed)) > 1 else 1
        requests = [request for request, _ in self._requests[: len(samples)]]
        return Pacer(requests, samples, timer, unit, self._settings.callers)

    def _choose_timer(self) -> None:
        wanted = self._settings.timer
        if wanted == "wall" or self._device.type != "cuda" or self._settings.callers > 1:
            return
        events = CudaEventTimer()
        if not self._variants[0].context.synchronize and events.sees_all_work(self._requests[0][0]):
            self._pacer.timer = events
        elif wanted == "cuda-events":
            raise UsageError("CUDA events would miss work that this model does on another stream. Use timer=wall.")

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self._explained(), ExitStack() as guards:
            for guard in dict.fromkeys(g for variant in self._variants for g in variant.context.guards):
                guards.enter_context(guard())
            yield

    @contextmanager
    def _explained(self, *, first_call: bool = False) -> Iterator[None]:
        try:
            yield
        except AlmaError:
            raise
        except Exception as error:
            if first_call and not any(step.convert for step in self._steps):
                shapes = self._workload.calls[0].shapes() or "no arrays"
                raise UsageError(
                    f"the unconverted model rejects its inputs ({shapes}): {one_line(error)}."
                    " Pass them as the model takes them, or map each batch with inputs=."
                ) from error
            raise ConversionError(f"a call of the model failed: {one_line(error)}") from error


def _refuse_compiled(model: torch.nn.Module) -> None:
    if hasattr(model, "_orig_mod") or getattr(model, "_compiled_call_impl", None):
        raise UsageError("the model is already compiled, so EAGER would not be eager. Pass it uncompiled.")


def _awaiting(model: Callable[..., Any], sample_output: Any) -> Callable[..., Any]:
    """JAX returns before its work is done, so a call has to include the wait."""
    if not any(hasattr(leaf, "block_until_ready") for _, leaf in trees.leaves(sample_output)):
        return model
    wait = import_module("jax").block_until_ready
    wait(sample_output)
    return lambda *args, **kwargs: wait(model(*args, **kwargs))


def _differ(used: Call, original: Call) -> bool:
    if used.signature() != original.signature():
        return True
    after, before = outputs.snapshot(used), outputs.snapshot(original)
    return any(
        not bool(((value == before[name]) | (value != value)).all())
        for name, value in after.items()
        if isinstance(value, torch.Tensor)
    )
