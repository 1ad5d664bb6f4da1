"""From the user's batches to the calls that are checked and timed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from torch import nn

from ..errors import UsageError
from ..jobs import sampling
from ..jobs.calls import Call
from ..jobs.data import Data, Drawn
from ..results.cautions import NOTE, QUESTIONABLE, Caution
from ..settings import Settings
from . import batch_dimension, binding, models

# Beyond this, the timed batches are too much larger or smaller than the loader's to stand for them in silence.
_UNTYPICAL = 0.15

# Equal for calls that belong together.
Kind = Callable[[Call], Hashable]


@dataclass(frozen=True)
class Workload:
    """The first `len(samples)` calls are timed. Any further one is only for the output check.

    `binding` says what became of the batches' parts. `by_first_dimension` is true if nothing but custom
    says that the first dimension counts the samples. With `needs_dynamic_shapes`, one build must take all calls.
    `labels` describe the timed calls, where their shapes would not. Those `held_back` are not checked.
    """

    calls: list[Call]
    samples: list[int]
    batch_size: int | None
    calibration: list[Call]
    cautions: list[Caution]
    binding: list[Caution]
    by_first_dimension: bool
    needs_dynamic_shapes: bool = False
    labels: tuple[str, ...] = ()
    held_back: Sequence[int] = ()

    @property
    def timed(self) -> list[Call]:
        return self.calls[: len(self.samples)]


def build(data: Data, module: nn.Module, settings: Settings, device: torch.device) -> Workload:
    model, cautions = models.unwrapped(module), []
    calls = given = [binding.bind(batch, model) for batch in data.timing.batches]
    if isinstance(settings.batch_size, int):
        calls = [_resized(call, settings.batch_size) for call in calls]
    if any(call.batch_size() == 0 for call in calls):
        raise UsageError("a batch has no samples: its first dimension is 0.")
    example = calls[0].map_tensors(lambda tensor: tensor.to(device))
    counter = None if settings.samples_per_call else batch_dimension.inferred(module, example)
    size_of: Callable[[Call], int | None] = Call.batch_size
    if counter and settings.batch_size:
        text = f"batch_size sets the first dimension, but the samples seem to be {counter.what}; set samples_per_call"
        cautions.append(Caution(QUESTIONABLE, text))
    elif counter:
        size_of = counter.of
        cautions.append(Caution(NOTE, f"the samples that were counted are {counter.what}"))
    used, left_out = _chosen(calls, [size_of(call) or 0 for call in calls], data.timing, settings)
    if (drawn := data.calibration) and (drawn.reached > len(drawn.batches) or not drawn.whole):
        left_out.append(Caution(NOTE, f"calibrated on {_share(drawn)}"))
    timed = [calls[position] for position in used]
    return Workload(
        calls=timed + (_probes(given[used[0]], timed[0]) if len(timed) == 1 else []),
        samples=[settings.samples_per_call or size_of(call) or 1 for call in timed],
        batch_size=size_of(timed[0]),
        calibration=[binding.bind(batch, model) for batch in data.calibration.batches] if data.calibration else [],
        cautions=cautions + left_out,
        binding=binding.remarks(data.timing.batches[0], model),
        by_first_dimension=not (counter or settings.samples_per_call),
    )


def group(calls: Sequence[Call], kind: Kind = Call.signature) -> list[list[int]]:
    """The positions of the calls of each kind."""
    groups: dict[Hashable, list[int]] = {}
    for position, call in enumerate(calls):
        groups.setdefault(kind(call), []).append(position)
    return list(groups.values())


def _resized(call: Call, size: int) -> Call:
    current = call.batch_size()
    if not current:
        raise UsageError("batch_size needs an input with a batch dimension, and this call has none.")
    return call if current == size else call.take(np.arange(size) % current)


def _chosen(calls: list[Call], rows: list[int], drawn: Drawn, settings: Settings) -> tuple[list[int], list[Caution]]:
    """The positions of the calls to use, and what to say of the others."""
    used, said = list(range(len(calls))), []
    if drawn.reached > len(calls) or not drawn.whole:
        said.append(f"drew {_share(drawn)}")
    if not settings.dynamic_shapes:
        if len(set(rows[:-1])) == 1 and rows[-1] < rows[0]:
            said.append(f"the short last batch ({rows[-1]} of {rows[0]} samples) was left out")
            used.pop()
        # Without dynamic shapes, each shape costs a conversion.
        if (shapes := len(group(calls[: len(used)]))) > settings.max_shapes:
            used = sampling.spread(drawn.sizes[: len(used)], settings.max_shapes)
            count = len(group([calls[position] for position in used]))
            said.append(f"used {count} of {shapes} input shapes; max_shapes or dynamic_shapes=True allows more")
    cautions = [Caution(NOTE, text) for text in said]
    excess = fmean(drawn.sizes[position] for position in used) / (drawn.mean_size or 1) - 1
    if len(used) < drawn.reached - 1 and drawn.mean_size and abs(excess) > _UNTYPICAL:
        text = f"the timed batches' mean size is {excess:+.0%} from the loader's; raise max_batches and max_shapes"
        cautions.append(Caution(QUESTIONABLE, text))
    return used, cautions


def _share(drawn: Drawn) -> str:
    among = f"{drawn.reached:,}" if drawn.whole else f"first {drawn.reached:,}"
    return f"{len(drawn.batches)} of the loader's {among} batches; max_batches sets how many"


def _probes(given: Call, used: Call) -> list[Call]:
    """A lone batch with its rows rotated: a valid input that shows what tracing baked in."""
    rows = given.batch_size() or 0
    return [given.take((np.arange(used.batch_size() or 0) + 1) % rows)] if rows > 1 else []
