"""A converted model bound to its inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ..checking.outputs import comparing
from ..errors import AlmaError, ConversionError, UsageError, one_line, ran_out_of_memory
from ..jobs.calls import Call
from ..results.cautions import QUESTIONABLE, Caution
from ..system import clock, torch_state
from . import batch_dimension, finishing
from .converting import Converted, Variant
from .timing.pacing import Phases, UntimedWork
from .timing.timers import Request
from .workload import Workload, group

# TorchScript optimises after two calls and CUDA graphs replay from the third: check what will be timed.
PRIMING_CALLS = 3


class Runnable:
    """Creating it makes the first calls. `timed` holds a request for each call that is timed, in order."""

    _CALL = "a call of the model"
    _REJECTION = (
        "the unconverted model rejects its inputs ({shapes}): {cause}."
        " Pass them as the model takes them, or map each batch with inputs=."
    )

    def __init__(self, converted: Converted, workload: Workload) -> None:
        self.converted = converted
        self.workload = workload
        self._variants = variants = converted.variants
        context = variants[0].context
        self.has_own_queue = context.synchronize is not None
        self.synchronize: Callable[[], None] | None = context.synchronize
        if self.synchronize is None and context.device.type != "cpu":
            self.synchronize = getattr(torch, context.device.type).synchronize
        self.first_call_time = 0.0
        self.phases = Phases()
        self.untimed_work: UntimedWork | None = None
        self.cautions: list[Caution] = []
        self._requests = {position: request for variant in variants for position, request in self._prime(variant)}
        self.timed = [self._requests[position] for position in range(len(workload.samples))]

    def shortened(self, request: Request) -> Request:
        """The cheapest form of it that reads all of its input."""
        return request

    def evidence(self) -> list[str]:
        found = []
        for variant in self._variants:
            request = self._requests[variant.positions[0]]
            found += [verified(verify, request) for verify in variant.context.verifications]
        return list(dict.fromkeys(filter(None, found)))

    def kept_bytes(self) -> int:
        """Host memory that it holds for its untimed work, and that is no part of the model's."""
        return 0

    def call_each(self) -> None:
        for request in self.timed:
            request.ready()()
        self.wait()

    def wait(self) -> None:
        if self.synchronize:
            self.synchronize()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Around calls that are measured."""
        with self.explained(), ExitStack() as guards:
            for guard in dict.fromkeys(guard for variant in self._variants for guard in variant.context.guards):
                guards.enter_context(guard())
            yield

    def _prime(self, variant: Variant) -> Iterator[tuple[int, Request]]:
        calls = variant.context.calls
        for members in group(calls):
            original = calls[members[0]]
            used = original.clone()
            torch_state.seed()
            with self.explained(original):
                start = clock.now()
                model, given = variant.model, variant.model(*used.args, **used.kwargs)
                if (lazy := finishing.unfinished_part(given)) is not None:
                    model, given = finishing.including_the_wait(model), finishing.finished(given)
                    variant.context.note(f"each call includes the wait for the {type(lazy).__name__} that it returns")
                self.wait()
                self.first_call_time += clock.now() - start
                if variant.positions[members[0]] == 0:
                    self._doubt_the_count(variant.context.adapter.restore(given))
                del given
                # A call on texts or sounds is a whole pipeline, which is slow, and whose parts the timed calls warm up.
                is_only_checked = variant.positions[members[0]] >= len(self.workload.samples) and not used.tensors()
                for _ in range(0 if is_only_checked else PRIMING_CALLS - 1):
                    original.on(model)
            writes = differ(used, original)
            yield from ((variant.positions[member], Request(model, calls[member], writes)) for member in members)

    def _doubt_the_count(self, given: Any) -> None:
        first = self.workload.calls[0]
        if self.workload.by_first_dimension and (doubt := batch_dimension.doubt(first, given)):
            text = (
                f"a call counts as {first.batch_size()} samples, its first dimension, but {doubt}; set samples_per_call"
            )
            self.cautions.append(Caution(QUESTIONABLE, text))

    @contextmanager
    def explained(self, new_input: Call | None = None) -> Iterator[None]:
        try:
            yield
        except AlmaError:
            raise
        except Exception as error:
            if new_input and self.converted.is_eager and not ran_out_of_memory(error):
                shapes = new_input.shapes() or "no arrays"
                raise UsageError(self._REJECTION.format(shapes=shapes, cause=one_line(error))) from error
            refusal = next(
                filter(None, (variant.context.store.record.refusal(error) for variant in self._variants)), None
            )
            raise refusal or ConversionError(f"{self._CALL} failed: {one_line(error)}") from error


def verified(verify: Callable[[Callable[[], Any]], str | None], request: Request) -> str | None:
    try:
        evidence = verify(partial(request.call.on, request.model))
    except AlmaError:
        raise
    except Exception as error:
        raise ConversionError(f"a step's proof that it took effect failed: {one_line(error)}") from error
    if not isinstance(evidence, str | None):
        raise ConversionError(
            f"a check given to context.verify returned {evidence!r:.60}. Return the evidence as text, or raise"
        )
    return evidence


def differ(used: Call, original: Call) -> bool:
    if used.signature() != original.signature():
        return True
    after, before = comparing.snapshot(used), comparing.snapshot(original)
    return any(not same_values(value, before[name]) for name, value in after.items() if isinstance(value, torch.Tensor))


def same_values(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.is_sparse:
        return torch.equal(one.indices(), other.indices()) and same_values(one.values(), other.values())
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())
