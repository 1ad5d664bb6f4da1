"""Tell a wrong loss, gradient, buffer or update from one that rounding explains.

A gradient is far more sensitive to rounding than an output is: one ReLU that flips changes all that lies before it.
So besides the tolerance, a tensor may differ by a multiple of what a nudge of the weights does to the right one.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypedDict

import torch

from ...checking.outputs.comparing import listed
from ...worker.observations import Check
from .weights import Tensors, Weights

# What one step showed: its loss, gradients and buffers, each by name.
Seen = dict[str, Tensors]

_NUDGES_ALLOWED = 2
# A tensor that a nudge changes by this share is itself only noise, as is the gradient of a bias before batch norm.
_ONLY_NOISE = 0.5
# Two draws of mere noise differ in size by chance, so there only a far larger one shows a fault.
_NUDGES_ALLOWED_IN_NOISE = 4
# So few values can all cancel by chance, and one nudge says little about them. They count as a share of the whole.
_FEW_VALUES, _SHARE_OF_FEW = 16, 0.1
# Where rounding could explain more than this in a gradient, the check goes on module by module.
_COARSE = 0.01
# A gradient below this share of all is what remains of terms that cancel.
_VANISHING = 1e-5
_WORDS = {"loss": "the loss", "gradients": "the gradient of {}", "buffers": "the buffer {}"}


class Reference(TypedDict):
    """The unconverted model's step. `noise` is how far a nudge moved each tensor. Errors are relative to `sizes`."""

    values: Seen
    noise: dict[str, dict[str, float]]
    sizes: dict[str, dict[str, float]]


def reference(seen: Seen, nudged: Sequence[Seen], first: Reference | None) -> Reference:
    """A batch is soon learnt by heart, and its loss and gradients then shrink faster than their rounding errors.

    So no tensor counts as smaller than it was in the `first` step.
    """

    def sizes(kind: str) -> dict[str, float]:
        least = first["sizes"][kind] if first else {}
        inexact = {name: value for name, value in seen[kind].items() if value.is_floating_point() or value.is_complex()}
        return {name: max(_norm(value), least.get(name, 0)) for name, value in inexact.items()}

    def noise(kind: str, name: str) -> float:
        others = (other[kind].get(name) for other in nudged)
        moves = (_distance(x, seen[kind][name]) for x in others if x is not None and x.shape == seen[kind][name].shape)
        return max(filter(math.isfinite, moves), default=0.0)

    return Reference(
        values=seen,
        noise={kind: {name: noise(kind, name) for name in seen[kind]} for kind in seen},
        sizes={kind: sizes(kind) for kind in seen},
    )


def is_coarse(step: Reference, tolerance: float) -> bool:
    allowances = {name: _NUDGES_ALLOWED * noise for name, noise in step["noise"]["gradients"].items()}
    return _any_beyond(allowances, step, max(tolerance, _COARSE))


def needs_allowance(seen: Seen, right: Reference, tolerance: float) -> bool:
    """Whether a gradient that has passed is beyond the tolerance."""
    wanted = right["values"]["gradients"]
    distances = {name: _distance(got, wanted[name]) for name, got in seen["gradients"].items() if name in wanted}
    return _any_beyond(distances, right, tolerance)


def by_module(whole: Check, seen: Seen, right: Reference, tolerance: float) -> Check:
    """`whole` has passed, and the others are of a step on recorded inputs."""
    fine = _of_kind("gradients", seen["gradients"], right, tolerance)
    if fine.mismatch:
        return replace(fine, mismatch=f"with each module on its recorded inputs, {fine.mismatch}")
    note = (
        f"rounding grows through this model, so gradients were checked module by module, and differ by {fine.error:.2g}"
    )
    return replace(whole, notes=(note, *fine.notes))


def described(kind: str, name: str) -> str:
    return _WORDS[kind].format(name)


def is_finite(tensor: torch.Tensor) -> bool:
    dense = tensor.to_dense()
    return bool(dense.sum().isfinite() or dense.isfinite().all())


def of_shapes(weights: Weights, right: Tensors) -> Check | None:
    own = weights.parameters
    lost = [name for name, value in right.items() if name not in own or own[name].shape != value.shape]
    if not lost:
        return None
    return Check(None, f"the converted model has no parameter with the name and shape of {listed(lost)}", (), lost[0])


def of_step(number: int, seen: Seen, right: Reference, tolerance: float) -> Check:
    found = worst([_of_kind(kind, seen[kind], right, tolerance) for kind in seen])
    return replace(found, mismatch=f"in step {number}, {found.mismatch}") if found.mismatch else found


def of_weights(weights: Weights, right: Tensors, steps: int, tolerance: float) -> Check:
    """The error is relative to the update, which is tiny beside the weight. A weight's own rounding is allowed for."""
    for name, actual in weights.values().items():
        distance, update = _distance(actual, right[name]), _distance(right[name], weights.first_value(name))
        rounding = steps * torch.finfo(actual.dtype).eps * _norm(right[name]) if actual.is_floating_point() else 0
        if not distance <= tolerance * update + rounding:
            error = distance / update if update and math.isfinite(distance) else None
            how = f"has a relative error of {error:.3g}; the tolerance is {tolerance:g}" if error else "is not eager's"
            return Check(error, f"after {steps} steps with the same gradients, the update of {name} {how}", (), name)
    return Check(0.0)


def worst(checks: Sequence[Check]) -> Check:
    """The first mismatch, or else the largest error."""
    if failed := next((check for check in checks if check.mismatch), None):
        return failed
    by_error = sorted(checks, key=lambda check: -(check.error or 0))
    return replace(by_error[0], notes=next((check.notes for check in by_error if check.notes), ()))


def _of_kind(kind: str, actual: Tensors, step: Reference, tolerance: float) -> Check:
    """The error that is reported is that of all the kind's tensors together, unless one of them is wrong."""
    right, noise, sizes = step["values"][kind], step["noise"][kind], step["sizes"][kind]
    whole = math.hypot(*filter(math.isfinite, sizes.values()))
    distances, allowances, failures, blind = [], [], [], []
    for name in right | actual:
        got, wanted = actual.get(name), right.get(name)
        if problem := _plain_problem(kind, got, wanted):
            failures.append(Check(None, f"{described(kind, name)} {problem}", (), name))
        if problem or got is None or wanted is None or name not in sizes:
            continue
        size, distance = sizes[name], _distance(got, wanted)
        is_noise = kind != "loss" and noise[name] >= _ONLY_NOISE * size
        is_few = kind == "gradients" and wanted.numel() <= _FEW_VALUES
        scale = whole if is_noise else max(size, _SHARE_OF_FEW * whole) if is_few else size
        allowed = max(tolerance * scale, (_NUDGES_ALLOWED_IN_NOISE if is_noise else _NUDGES_ALLOWED) * noise[name])
        distances.append(distance)
        allowances.append(_NUDGES_ALLOWED * noise[name])
        if kind == "gradients" and allowed >= size > whole / 1000:
            blind.append(name)
        if distance > allowed:
            size = (whole if is_noise else size) or 1
            limit = f"the tolerance is {tolerance:g}"
            if allowed > 1.01 * tolerance * size:
                limit += f", and rounding could explain {allowed / size:.2g}"
            text = f"{described(kind, name)} has a relative error of {distance / size:.3g}; {limit}"
            failures.append(Check(distance / size, text, (), name))
    if failures:
        # The backward pass spreads a fault to all that lies before it, so the last one is nearest to the cause.
        nearest, more = failures[-1 if kind == "gradients" else 0], len(failures) - 1
        return replace(nearest, mismatch=f"{nearest.mismatch} ({more} more {kind} differ)") if more else nearest
    error = math.hypot(*distances) / (whole or 1)
    notes = []
    if blind:
        notes.append(f"rounding changes the gradients of {listed(blind)} by about their size, so their check is coarse")
    if error > tolerance and kind == "gradients":
        reach = max(error, math.hypot(*allowances) / (whole or 1))
        notes.append(
            f"the gradients differ by {error:.2g}, beyond the tolerance of {tolerance:g}; in this model rounding could"
            f" explain {reach:.2g}, so a fault of that size would pass too"
        )
    return Check(error, notes=tuple(notes), worst_output=kind if error else None)


def _any_beyond(distances: Mapping[str, float], step: Reference, share: float) -> bool:
    sizes = step["sizes"]["gradients"]
    least = _VANISHING * math.hypot(*sizes.values())
    return any(distances.get(name, 0) > share * size for name, size in sizes.items() if size > least)


def _plain_problem(kind: str, got: torch.Tensor | None, wanted: torch.Tensor | None) -> str | None:
    """To a compiler, a gradient of zeros and none at all are the same."""
    if wanted is None:
        return "exists only in the converted model" if got is not None and _norm(got) != 0 else None
    if got is None:
        return "is missing" if kind == "gradients" and _norm(wanted) != 0 else None
    if got.shape != wanted.shape and kind != "loss":
        return f"has the shape {list(got.shape)}, not {list(wanted.shape)}"
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return None if torch.equal(got, wanted) else "has other values"
    return "is NaN or infinite" if is_finite(wanted) and not is_finite(got) else None


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    """Equal infinities, as in a mask, are no distance apart."""
    if one.dtype is other.dtype is torch.float32 and one.layout is other.layout is torch.strided:
        if torch.equal(one, other):
            return 0.0
        if quick := _quick_norm(one - other):
            return quick
    one, other = _wide(one), _wide(other)
    return float(torch.linalg.vector_norm((one - other).masked_fill_((one == other) | other.isnan(), 0)))


def _norm(tensor: torch.Tensor) -> float:
    quick = tensor.dtype is torch.float32 and tensor.layout is torch.strided and _quick_norm(tensor)
    return quick or float(torch.linalg.vector_norm(_wide(tensor).nan_to_num(0, 0, 0)))


def _quick_norm(tensor: torch.Tensor) -> float | None:
    """Without a copy in float64. None where the squares leave float32's range."""
    norm = float(torch.linalg.vector_norm(tensor))
    return norm if 1e-12 < norm < math.inf else None


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.to_dense()
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).double()
