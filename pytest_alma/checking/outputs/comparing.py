"""Compare a converted model's outputs with the unconverted model's."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from difflib import SequenceMatcher
from statistics import median_high
from typing import Any

import torch

from ...conversions.step import TOLERANCES
from ...results.units import listed
from ...worker.observations import Check
from ..coarse import AS_GOOD_AS_LOST
from . import slices
from .snapshots import PIXELS, Snapshot, snapshot

__all__ = ["Snapshot", "compare", "listed", "relative_error", "snapshot"]

# Masks hold the type's lowest number, which would drown every other value in a norm.
_MASKED = 1e30
LEAST_MASK = -9e3
# An image with no more values than this may be a map of labels.
_MOST_LABELS = 32
# An output is nearly zero if it is usually this many times as large.
_SMALL = 3


def compare(pairs: Iterable[tuple[Snapshot, Snapshot]], tolerance: float) -> Check:
    """Judge (actual, expected) pairs by their worst output."""
    checks, unread, sizes = [], {}, []
    for actual, expected in pairs:
        if problem := _structure_problem(actual, expected):
            return problem
        if tolerance > TOLERANCES["fp32"]:
            actual, expected = _in_columns(actual, expected, tolerance)
        for name, wanted in expected.items():
            if wanted is None and actual[name] is None:
                unread[name] = True
                continue
            checks.append(_judged(name, actual[name], wanted, tolerance))
            if checks[-1].error is None:
                return checks[-1]
            sizes.append((name, _size(wanted) if AS_GOOD_AS_LOST <= tolerance < math.inf else 0.0))
    checks = [_beside_its_peers(one, *own, sizes, tolerance) for one, own in zip(checks, sizes, strict=True)]
    if not checks:
        return Check(None, "the model returns nothing that can be compared. Return its result, or set check=False")
    notes = [note for check in checks for note in check.notes][-1:]
    if unread:
        notes.append(f"did not compare {listed(list(unread))}: the value of such an object cannot be read")
    return replace(max(checks, key=lambda check: (bool(check.mismatch), check.error or 0)), notes=tuple(notes))


def _size(value: Any) -> float:
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel()) or value.is_sparse:
        return 0.0
    wide = _wide(value)
    return float(wide.square().mean().sqrt()) if _is_ordinary(wide) else 0.0


def _beside_its_peers(check: Check, name: str, size: float, sizes: list[tuple[str, float]], tolerance: float) -> Check:
    """An output that is nearly zero in one call, as logits are at a tie, is lost only by the measure of the others."""
    if not (check.mismatch and size and check.error):
        return check
    usual = median_high(other for its_name, other in sizes if its_name == name)
    error = check.error * size / max(usual, size)
    return replace(check, error=error, mismatch=None) if usual > _SMALL * size and error <= tolerance / 2 else check


def _in_columns(actual: Snapshot, expected: Snapshot, tolerance: float) -> tuple[Snapshot, Snapshot]:
    """A list of records, such as a label and a score for each text, is judged as tensors of its fields would be."""
    columns: dict[str, list[str]] = {}
    for name in expected:
        columns.setdefault(re.sub(r"\[\d+\](?=.*\.\w+$)", "[:]", name), []).append(name)
    actual, expected = dict(actual), dict(expected)
    for column, names in (item for item in columns.items() if len(item[1]) > 1):
        got, wanted = [actual[name] for name in names], [expected[name] for name in names]
        if all(isinstance(one, str) for one in got + wanted):
            labels = {text: number for number, text in enumerate(dict.fromkeys(wanted + got))}
            got, wanted = ([torch.tensor(labels[text]) for text in texts] for texts in (got, wanted))
            if relative_error(torch.stack(got), torch.stack(wanted)) > tolerance:
                continue  # the first text that differs says more
        elif not all(isinstance(one, torch.Tensor) and not one.ndim for one in got + wanted):
            continue
        for name in names:
            del actual[name], expected[name]
        actual[column], expected[column] = torch.stack(got), torch.stack(wanted)
    return actual, expected


def _judged(name: str, actual: Any, expected: Any, tolerance: float) -> Check:
    def failed(error: float | None, text: str) -> Check:
        return Check(error, f"{name} {text}", worst_output=name)

    if (edits := _share_of_edits(actual, expected, tolerance)) and edits <= min(tolerance, AS_GOOD_AS_LOST):
        return Check(edits, worst_output=name)
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        same = type(actual) is type(expected) and actual == expected
        return Check(0.0) if same else failed(None, _difference(actual, expected))
    if expected.is_complex() and not actual.is_complex():
        return failed(None, f"is complex, and the conversion gave {actual.dtype}. Return torch.view_as_real of it")
    if actual.shape != expected.shape:
        return failed(None, f"has the shape {list(actual.shape)}, not {list(expected.shape)}")
    if (actual.is_floating_point(), actual.is_complex()) != (expected.is_floating_point(), expected.is_complex()):
        return failed(None, f"has the type {actual.dtype}, not {expected.dtype}")
    if actual.is_sparse or expected.is_sparse:
        actual, expected = _stored_values(actual, expected)
    elif name.endswith(f".{PIXELS}") and not expected.is_floating_point() and len(expected.unique()) > _MOST_LABELS:
        # The least difference can round a pixel to the next level.
        actual, expected = actual.where((actual.long() - expected).abs() > 1, expected) / 255, expected / 255
    if actual.dtype == expected.dtype and torch.equal(actual, expected):
        return Check(0.0)
    if problem := _non_finite_problem(actual, expected):
        return failed(None, problem)
    error = relative_error(actual, expected)
    if error > tolerance:
        return failed(error, f"has a relative error of {error:.3g}; the tolerance is {tolerance:g}")
    if error and (damage := _damage(actual, expected, tolerance)):
        return failed(damage.error, f"{damage.text}, although its error as a whole is only {error:.2g}")
    notes = (f"{name} has NaN in the unconverted model too",) if _wide(expected).isnan().any() else ()
    return Check(error, notes=notes, worst_output=name if error else None)


def _share_of_edits(actual: Any, expected: Any, tolerance: float) -> float | None:
    """Rounding can change a generated word, and so move all that follow. Ids may move only if a metric judges them."""
    pair = actual, expected
    if all(isinstance(one, str) for one in pair) and tolerance > TOLERANCES["fp32"]:
        got, wanted = (text.split(" ") for text in pair)
    elif tolerance >= AS_GOOD_AS_LOST and all(map(_holds_token_ids, pair)) and actual.shape[1] != expected.shape[1]:
        got, wanted = ([(row, one) for row, ids in enumerate(side.tolist()) for one in ids] for side in pair)
    else:
        return None
    return 1 - SequenceMatcher(None, got, wanted, autojunk=False).ratio()


def _holds_token_ids(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype is torch.int64 and value.ndim == 2 and not value.is_sparse


def _difference(actual: Any, expected: Any) -> str:
    """An output's text often holds a piece of an argument's, in a spelling that no mask knows. So none is quoted."""
    if type(actual) is type(expected):
        return "is another text than the unconverted model gives"
    return f"has the type {type(actual).__name__}, not {type(expected).__name__}"


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The relative L2 error; for ids, labels and flags, the share of elements that differ."""
    if actual.is_sparse or expected.is_sparse:
        actual, expected = _stored_values(actual, expected)
    if not expected.numel():
        return 0.0
    if not (expected.is_floating_point() or expected.is_complex()):
        return float((actual != expected).double().mean())
    actual, expected = _wide(actual), _wide(expected)
    if _is_ordinary(expected):
        return _l2_error(actual, expected)
    boundless = expected.abs() >= _MASKED
    lost_masks = float(((actual.abs() < 6e4) & boundless).any())  # 6e4 is about the largest fp16 number
    ordinary = unmasked(expected)
    masked = (expected.abs() < _MASKED) & ~ordinary
    return max(lost_masks, *(_l2_error(actual[part], expected[part]) for part in (ordinary, masked)))


def _damage(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> slices.Damage | None:
    if not (expected.is_floating_point() or expected.is_complex()):
        return slices.in_labels(actual.long(), expected.long(), tolerance)
    given = torch.float16 if torch.float16 in (actual.dtype, expected.dtype) else actual.dtype
    got, wanted = _wide(actual), _wide(expected)
    if not _is_ordinary(wanted):
        ordinary = unmasked(wanted)
        got, wanted = got.where(ordinary, 0), wanted.where(ordinary, 0)
    return slices.in_numbers(got, wanted, tolerance, given)


def _is_ordinary(values: torch.Tensor) -> bool:
    """Without NaN, infinities and mask values, as most outputs are, which spares many passes over them."""
    low, high = map(float, values.aminmax())
    return low > LEAST_MASK and high < _MASKED


def unmasked(expected: torch.Tensor) -> torch.Tensor:
    """Where the output is finite, and no stand-in for minus infinity, such as -1e9, far from all its other values."""
    finite = expected.abs() < _MASKED
    low = finite & (expected <= LEAST_MASK)
    others = expected[finite & ~low]
    apart = low.any() and others.numel() and 10 * others.abs().max() < expected[low].abs().min()
    return finite & ~low if apart else finite


def _l2_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual - expected).norm()) / (float(expected.norm()) or math.sqrt(expected.numel() or 1))


def _structure_problem(actual: Snapshot, expected: Snapshot) -> Check | None:
    missing, extra = (
        [name for name in one if name not in other] for one, other in [(expected, actual), (actual, expected)]
    )
    found = [f"{', '.join(names[:3])} {verb}" for names, verb in [(missing, "missing"), (extra, "unexpected")] if names]
    if not found:
        return None
    return Check(None, f"the outputs have another structure: {'; '.join(found)}", worst_output=(missing + extra)[0])


def _non_finite_problem(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    actual, expected = _wide(actual), _wide(expected)
    if not expected.numel() or (_is_ordinary(actual) and _is_ordinary(expected)):
        return None
    if expected.isnan().any() and not expected.isfinite().any():
        return "is NaN even in the unconverted model. Check the inputs and weights, or set check=False"
    if broken := int((~actual.isfinite() & (expected.abs() < _MASKED)).sum()):
        return f"has {broken} NaN or infinite values where the unconverted model's are finite"
    huge = expected.abs() >= _MASKED
    if (actual.isnan() != expected.isnan()).any() or (actual[huge].sign() != expected[huge].sign()).any():
        return "has its NaN or infinite values in other places than the unconverted model"
    return None


def _stored_values(actual: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The values of both at each place where either stores one."""
    depth = max(tensor.sparse_dim() for tensor in (actual, expected))
    first, second = (x if x.sparse_dim() == depth else x.to_dense().to_sparse(depth) for x in (actual, expected))
    places, rows = torch.cat([first.indices(), second.indices()], 1).unique(dim=1, return_inverse=True)

    def spread(values: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(places.shape[1], *values.shape[1:]).index_put_((chosen,), values)

    count = len(first.values())
    return spread(first.values(), rows[:count]), spread(second.values(), rows[count:])


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()
