"""Try a build against the unconverted model, on sizes and values that were not measured."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...jobs import trees
from ...jobs.calls import Call
from ...system import torch_state
from ..outputs import comparing

Axis = tuple[int, int]  # an input's position, and one of its dimensions
Sizes = Mapping[Axis, int]

# A tie or a threshold can make one draw differ. A fault of the graph shows in all.
_DRAWS = 2
_LEAST_ERROR = 1e-3


class Prober:
    """`tolerance` is that of the build's precision. If it `refuses` calls by itself, its errors are no faults."""

    def __init__(
        self, build: Callable[..., Any], original: Callable[..., Any], example: Call, tolerance: float, *, refuses: bool
    ) -> None:
        self._build, self._original, self._example, self._refuses = build, original, example, refuses
        self._random = torch.Generator().manual_seed(0)
        self._expected = _answer(original, self._example)
        wanted = trees.tensors(self._expected)
        self._scales = [_size(tensor) for tensor in wanted]
        # Outputs that the check left out may be further off than the tolerance.
        known = self._errors(trees.tensors(_answer(build, self._example)), wanted)
        self._limits = [max(_LEAST_ERROR, tolerance, 3 * error) for error in known]
        self._is_exact = tolerance <= _LEAST_ERROR

    def call(self, sizes: Sizes) -> Call:
        """The example with these sizes, and other values of its own kind."""
        tensors = resized(self._example, sizes).tensors()
        varied = [self._varied(tensor, is_first=not position) for position, tensor in enumerate(tensors)]
        return Call(*trees.with_tensors((self._example.args, self._example.kwargs), varied))

    def is_right(self, sizes: Sizes) -> bool | None:
        """None if the original takes no such call, or the build refuses it."""
        verdict = None
        for _ in range(_DRAWS):
            try:
                call = self.call(sizes)
                expected = _answer(self._original, call)
            except Exception:
                continue
            pairs = zip(trees.tensors(expected), trees.tensors(self._expected), strict=False)
            if any(not _is_finite(new) and _is_finite(old) for new, old in pairs):
                continue
            try:
                if self._agree(_answer(self._build, call), expected):
                    return True
            except Exception:
                if self._refuses:
                    continue
            verdict = False
        return verdict

    def _agree(self, actual: Any, expected: Any) -> bool:
        given, wanted = trees.tensors(actual), trees.tensors(expected)
        if len(given) != len(wanted) or _plain_values(expected) != _plain_values(self._expected):
            return False
        # Rounding moves labels.
        judged = [self._is_exact or one.is_floating_point() for one in wanted]
        errors = zip(self._errors(given, wanted), self._limits, judged, strict=True)
        return all(error <= limit for error, limit, counts in errors if counts)

    def _errors(self, given: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor]) -> list[float]:
        def error(got: torch.Tensor, one: torch.Tensor, usual: float) -> float:
            if got.shape != one.shape:
                return math.inf
            relative = comparing.relative_error(got.cpu(), one.cpu())
            # An output that happens to be near zero has a large relative error.
            return math.inf if math.isnan(relative) else relative * min(1, _size(one) / usual if usual else 1)

        return list(map(error, given, wanted, self._scales))

    def _varied(self, tensor: torch.Tensor, *, is_first: bool) -> torch.Tensor:
        """Masks and lengths keep their values, and numbers their signs, so that the model still takes them."""
        if not tensor.ndim or tensor.layout is not torch.strided:
            return tensor
        if tensor.is_floating_point() and len(tensor.flatten()[:4096].unique()) > 2:
            return tensor * (1 - 0.3 * torch.rand(tensor.shape, generator=self._random)).to(tensor)
        return tensor[..., torch.randperm(tensor.shape[-1], generator=self._random)] if is_first else tensor


def resized(call: Call, sizes: Sizes) -> Call:
    """The call with its values cut or repeated to these sizes."""
    given, tensors = call.tensors(), call.tensors()
    for (position, axis), size in sizes.items():
        rows = torch.arange(size, device=tensors[position].device) % max(tensors[position].shape[axis], 1)
        tensors[position] = tensors[position].index_select(axis, rows)
    for (position, axis), size in sizes.items():
        for place, own in enumerate(given):
            if axis and _holds_lengths(own, given[position], axis):
                lengths = tensors[place]
                tensors[place] = lengths.masked_fill(lengths == lengths.max(), size).clamp(max=size)
    return Call(*trees.with_tensors((call.args, call.kwargs), tensors))


def _holds_lengths(tensor: torch.Tensor, padded: torch.Tensor, axis: int) -> bool:
    """Whether it says how far each sequence of a batch reaches. They have to follow when the batch is resized."""
    is_whole = tensor.dtype in (torch.int64, torch.int32)
    return is_whole and tensor.ndim == 1 and len(tensor) > 0 and int(tensor.max()) == padded.shape[axis]


def _answer(model: Callable[..., Any], call: Call) -> Any:
    torch_state.seed()
    return trees.clone(call.on(model))


def _size(tensor: torch.Tensor) -> float:
    """The root mean square of an output that holds measurements, and 0 for any other."""
    is_measure = tensor.is_floating_point() and tensor.layout is torch.strided and tensor.numel()
    return float(tensor.double().nan_to_num(0, 0, 0).square().mean().sqrt()) if is_measure else 0.0


def _is_finite(tensor: torch.Tensor) -> bool:
    return tensor.layout is not torch.strided or bool(tensor.isfinite().all())


def _plain_values(returned: Any) -> list[str]:
    """A file returns those of its example."""
    return [repr(leaf) for _, leaf in trees.leaves(returned) if isinstance(leaf, int | float | str)]
