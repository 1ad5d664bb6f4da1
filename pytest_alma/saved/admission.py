"""Hold a call to its file's domain, and say what to measure for a call that is outside it."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ..errors import UnsupportedInput
from . import domain as domains
from .domain import Domain, Range
from .manifest import Build, shown

_MORE_SIZES = (
    "To take such a call, measure a batch of its sizes: among the others with dynamic_shapes=False, which saves a file"
    " for each shape, or in a test of its own whose batches are all like it."
)
_OTHER_VALUES = (
    "To take such a call, measure batches like it in a test of their own. To take every call, write the decision with"
    " torch.where, or name that module in keep=."
)


class Admission:
    def __init__(self, build: Build, domain: Domain) -> None:
        self._domain = domain
        self._varying = [port.name for port in build.inputs if None in port.shape]
        self._fits = domains.predicate(domains.all_of(one.test for one in domain.sizes) or "1")
        self._was_measured = domains.predicate(" or ".join(domain.measured) or "0")
        self._names = ", ".join(port.name for port in build.inputs)

    def check(self, tensors: Mapping[str, torch.Tensor]) -> None:
        has_all_sizes = not any(0 in tensors[name].shape for name in self._varying)
        if not ((has_all_sizes and self._fits(tensors)) or self._was_measured(tensors)):
            raise UnsupportedInput(f"the saved model cannot take this call: {self._misfit(tensors)}. {_MORE_SIZES}")
        for one in self._domain.ranges:
            _require_within(one, tensors[one.name])

    def refusal(self, error: Exception) -> UnsupportedInput | None:
        """For an error of the file. It may fail on the wrong path before it gets to its own check."""
        decisions = self._domain.decisions
        if not decisions:
            return None
        broken = domains.broken_decision(error, decisions)
        needed = broken or " and ".join(map(str, decisions))
        found = "they are not" if broken else f"either they are not, or the original fails too ({_cause(error)})"
        return UnsupportedInput(
            f"the saved model cannot take this call: it is right only for values of {self._names} for which"
            f" {needed}, and {found}. {_OTHER_VALUES}"
        )

    def _misfit(self, tensors: Mapping[str, torch.Tensor]) -> str:
        broken = next((one for one in self._domain.sizes if not domains.predicate(one.test)(tensors)), None)
        names = domains.names_in(broken.test) if broken else self._varying
        sizes = " and ".join(f"{name} is {shown(tensors[name].shape)}" for name in names)
        return f"it is right only where {broken or 'no size is 0'}, and {sizes}"


def _cause(error: Exception) -> str:
    """TorchScript puts it after a traceback."""
    return str(error).strip().rpartition("\n")[2] or type(error).__name__


def _require_within(allowed: Range, tensor: torch.Tensor) -> None:
    if not tensor.numel():
        return
    least, most = tensor.aminmax()
    low, high = least.item(), most.item()
    if low < allowed.low or high > allowed.high:
        place = f" ({allowed.line})" if allowed.line else ""
        raise UnsupportedInput(
            f"the saved model cannot take this call: {allowed.name} holds {low if low < allowed.low else high:,}, and"
            f" must lie between {allowed.low:,} and {allowed.high:,}{place}. {allowed.reason}"
        )
