"""Find a part of an output that is destroyed, although the error of the whole is small.

Sound conversions do get small parts badly wrong: bfloat16 changes a ResNet's nearly dead channels by more than their
size. What sets a destroyed part apart is that the rounding noise in the rest of the output does not explain it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

# How far above the noise an error must be. On trained models, sound conversions stay below the worst sound slice's.
_STANDS_OUT = 10
_LOST = 0.9
_FEWEST_VALUES = 4
_MOST_LABELS = 256


@dataclass(frozen=True)
class Damage:
    """`error` is that of the part alone. `text` follows the output's name."""

    error: float
    text: str


def in_labels(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> Damage | None:
    """A rare value, such as a mask's positives, that the conversion lost or made up."""
    values, places = torch.stack([expected.flatten(), actual.flatten()]).unique(return_inverse=True)
    if tolerance >= 1 or len(values) > _MOST_LABELS:
        return None
    had, has, kept = (x.bincount(minlength=len(values)) for x in (*places, places[0][places[0] == places[1]]))
    errors = 1 - 2 * kept / (had + has)
    # A few elements near a threshold may all flip by chance, the more so at a coarse precision or among many labels.
    enough = torch.maximum(had, has) >= max(100 * tolerance, 1 if len(values) == 2 else 8)
    errors = errors * enough
    worst = int(errors.argmax())
    if errors[worst] <= max(0.5, _limit(tolerance)):
        return None
    return Damage(
        float(errors[worst]),
        f"has the value {values[worst].item()} in {int(has[worst])} places and the unconverted model's in"
        f" {int(had[worst])}, of which {int(kept[worst])} are the same",
    )


def in_numbers(actual: torch.Tensor, expected: torch.Tensor, tolerance: float, given: torch.dtype) -> Damage | None:
    """A row, column or channel that is destroyed. The tensors are finite doubles, and `given` was `actual`'s type."""
    if tolerance >= 1 or expected.numel() < 2:
        return None
    low, high = map(float, expected.aminmax())
    if low >= 0 and high <= 1 and all(((x == 0) | (x == 1)).all() for x in (expected, actual)):
        return in_labels(actual, expected, tolerance)
    errors, sizes = (actual - expected).square_(), expected.square()
    scale, precision = math.sqrt(float(sizes.mean())), torch.finfo(given)
    rounding = max(precision.eps, torch.finfo(torch.float32).eps) * scale
    # Trained models have dead channels, which underflow. A probability matters by its absolute error.
    negligible = max(precision.tiny, 1e-7 * tolerance * scale, tolerance if low >= 0 and high <= 1 else 0)
    if expected.numel() >= 2 * _FEWEST_VALUES and actual.amin() == actual.amax():
        spread = float(expected.std())
        if spread > max(_STANDS_OUT * rounding, negligible):
            return Damage(1.0, f"is {float(actual.amin()):.6g} everywhere, where the unconverted model's varies")
    for axis in (axis for axis, length in enumerate(expected.shape) if length > 1):
        others = [other for other in range(expected.ndim) if other != axis]
        error, size = ((x.mean(others) if others else x).sqrt() for x in (errors, sizes))
        wrong = (error > _limit(tolerance) * size) & (error > negligible)
        if not wrong.any():
            continue
        sound = error[~wrong]
        # A few values may be nearly exact by chance, and then say little about the noise.
        few = len(sound) * expected.numel() // len(error) < _FEWEST_VALUES
        noise = max(float(sound.max()) if len(sound) else math.inf, rounding, tolerance * scale / 100 if few else 0)
        destroyed = wrong & (error > _STANDS_OUT * noise)
        if not destroyed.any():
            destroyed = _flattened(actual, expected, axis, wrong, damaged=error > size / 4)
        if destroyed.any():
            index = int((error * destroyed).argmax())
            relative = float(error[index]) / (float(size[index]) or float(error[index]))
            return Damage(relative, f"has a relative error of {relative:.3g} {_where(axis, index, destroyed)}")
    return None


def _limit(tolerance: float) -> float:
    """The error beyond which a part is wrong: 0.02 at float32's tolerance, and 0.45 at bfloat16's."""
    return max(tolerance, min(2 * math.sqrt(tolerance), _LOST))


def _flattened(
    actual: torch.Tensor, expected: torch.Tensor, axis: int, wrong: torch.Tensor, *, damaged: torch.Tensor
) -> torch.Tensor:
    """The wrong slices that became one constant, which shows even where they are smaller than the others' noise."""
    got, wanted = (x.movedim(axis, 0)[wrong].reshape(int(wrong.sum()), -1) for x in (actual, expected))
    flat = torch.zeros_like(wrong)
    if got.shape[1] > 1:
        # A batch of equal rows has constant slices to begin with.
        is_lost = (wanted.amin(1) != wanted.amax(1)) | (got[:, 0] == 0)
        flat[wrong] = (got.amin(1) == got.amax(1)) & is_lost & ((wanted != 0).double().mean(1) > 0.75)
    # Where many slices are damaged by degrees, these are only the faintest of them.
    by_degrees = int((damaged & ~flat).sum()) > max(2, int(flat.sum()))
    by_chance = got.shape[1] < _FEWEST_VALUES and bool((expected == 0).any())
    return torch.zeros_like(flat) if by_degrees or by_chance else flat


def _where(axis: int, index: int, destroyed: torch.Tensor) -> str:
    more = int(destroyed.sum()) - 1
    return f"at index {index} of dimension {axis}" + (f" (and is destroyed at {more} more)" if more else "")
