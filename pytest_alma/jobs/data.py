"""A job's batches, by the role that they play."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from ..errors import UsageError, one_line
from ..settings import Settings
from ..system import torch_state
from . import sampling, trees
from .calls import Call

_CALIBRATION_BATCHES = 32


@dataclass(frozen=True)
class Drawn:
    """Copies of some of a loader's batches, in the loader's order.

    `sizes` counts the values in each, and `mean_size` those in the loader's average batch, as far as it was seen.
    `reached` counts the batches that they were drawn from, which are all of the loader's if `whole`.
    """

    batches: list[Any]
    sizes: list[int]
    mean_size: float
    reached: int
    whole: bool


@dataclass(frozen=True)
class Data:
    """The `timing` batches are checked and timed. They calibrate too, unless there are `calibration` batches."""

    timing: Drawn
    calibration: Drawn | None = None


def draw(batches: Iterable[Any] | Drawn, settings: Settings) -> Drawn:
    """At most `max_batches`, from the smallest to the largest and from all over the loader."""
    if isinstance(batches, Drawn):
        return batches
    if trees.is_array(batches) or isinstance(batches, Mapping | str) or not _iterable(batches):
        raise UsageError(
            f"expected a DataLoader or another iterable of batches, not a {type(batches).__name__}."
            " Put a single batch in a list."
        )
    if isinstance(batches, Dataset) and not isinstance(batches, IterableDataset):
        raise UsageError(f"a {type(batches).__name__} gives single samples, not batches. Wrap it in a DataLoader.")
    with torch_state.random_state_kept():
        seen = sampling.survey(batches, settings.max_batches)
        if not seen.batches:
            cause = "It is empty, or an iterator that was used up."
            if getattr(batches, "drop_last", False):
                cause = "It has drop_last=True and fewer samples than one batch."
            raise UsageError(f"the loader gave no batches. {cause}")
        sizes = [sampling.size_of(batch) for batch in seen.batches]
        chosen = sampling.spread(sizes, settings.max_batches)
        inputs = [_as_input(seen.batches[position], settings.inputs) for position in chosen]
    return Drawn(inputs, [sizes[position] for position in chosen], fmean(seen.sizes), seen.reached, seen.whole)


def of(batches: Iterable[Any] | Drawn | Data, settings: Settings, *, calibrates: bool) -> Data:
    if isinstance(batches, Data):
        return batches
    timing = draw(batches, settings)
    if settings.calibration is None or not calibrates:
        return Data(timing)
    more = replace(settings, max_batches=max(settings.max_batches, _CALIBRATION_BATCHES))
    try:
        return Data(timing, draw(settings.calibration, more))
    except UsageError as error:
        raise UsageError(f"calibration: {error}") from error.__cause__


def _iterable(value: Any) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _as_input(batch: Any, inputs: Callable[[Any], Any] | None) -> Any:
    if inputs is None or isinstance(batch, Call):
        return batch
    try:
        given = inputs(batch)
    except Exception as error:
        raise UsageError(f"the inputs= function raised {one_line(error)}") from error
    given = trees.clone(sampling.vetted(given))
    if isinstance(given, Mapping):
        return Call((), dict(given))
    return Call(tuple(given) if isinstance(given, tuple | list) else (given,), {})
