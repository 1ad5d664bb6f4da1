"""Calls of a part with sizes that were not recorded. Its user cannot control them, so its graph has to take them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any

import torch

from ..checking.domain.probing import Axis, resized
from ..jobs import sampling, trees
from ..jobs.calls import Call
from ..worker import workload
from . import caches

_LEAST_HALVED = 16
# Among more dimensions of one size, only the likeliest subsets are tried.
_MOST_COMBINED = 6


def others(function: Callable[..., Any], calls: Sequence[Call], *, is_decoder: bool = False) -> list[Call]:
    """Calls that the unconverted function takes, and that vary each further dimension that it lets vary."""
    kinds = workload.group(calls, lambda call: call.signature(sizes=False))
    vary = _of_a_decoder if is_decoder else _varied
    return [call for kind in kinds for call in vary(function, [calls[position] for position in kind])]


def are_steady(calls: Sequence[Call]) -> bool:
    """Whether they differ at most in their batch size. Token ids follow the text, even if these few are alike."""
    sizes = {tuple(tensor.shape[1:] for tensor in call.tensors()) for call in calls}
    return len(sizes) == 1 and all(tensor.is_floating_point() or tensor.ndim < 2 for tensor in calls[0].tensors())


def _of_a_decoder(function: Callable[..., Any], calls: Sequence[Call]) -> Iterator[Call]:
    """A step of one token stays so, since attention takes another path for it. A cache's tensors vary together."""
    call = max(calls, key=sampling.size_of)
    entries, tensors = caches.entries_in(call), call.tensors()
    if entries is None or not (own := trees.tensors(entries.own)):
        yield from _varied(function, calls, least=2)
        return
    cached = {id(tensor) for tensor in trees.tensors(entries)}

    def lengths(layers: Sequence[torch.Tensor], ahead: int) -> list[Axis]:
        """With those of a mask or the encoder's output, which may be `ahead` of the cache by the new token."""
        found = [(at, 2) for at, one in enumerate(tensors) if any(one is held for held in layers)]
        wanted = [(layer.shape[2] + ahead,) for layer in layers[:1]]
        return found + [(at, 1) for at, one in enumerate(tensors) if id(one) not in cached and one.shape[1:2] in wanted]

    batch = [(at, 0) for at, one in enumerate(tensors) if one.shape[:1] == own[0].shape[:1]]
    for axes in filter(None, (batch, lengths(own, 1), lengths(trees.tensors(entries.cross), 0))):
        if len({one.tensors()[axes[0][0]].shape[axes[0][1]] for one in calls}) == 1:
            other = _taken(function, call, {(at, axis): tensors[at].shape[axis] + 1 for at, axis in axes})
            yield from filter(None, [other])


def _varied(function: Callable[..., Any], calls: Sequence[Call], least: int = 1) -> Iterator[Call]:
    """Beyond the first dimension, a size under `least` stays as it is."""
    by_size: dict[int, list[Axis]] = {}
    for position, same in enumerate(zip(*(call.tensors() for call in calls), strict=True)):
        for axis, sizes in enumerate(zip(*(tensor.shape for tensor in same), strict=True)):
            if len(set(sizes)) == 1 and sizes[0] >= (least if axis else 1):
                by_size.setdefault(sizes[0], []).append((position, axis))
    for size, axes in by_size.items():
        fixed = set(axes)
        for subset in _subsets(axes):
            # Halving and doubling keep a size divisible, and halving is cheaper.
            for other in (size // 2 if size >= _LEAST_HALVED else 2 * size, 2 * size)[: 1 + (size >= _LEAST_HALVED)]:
                if fixed & set(subset) and (call := _taken(function, calls[0], dict.fromkeys(subset, other))):
                    fixed -= set(subset)
                    yield call


def _subsets(axes: list[Axis]) -> list[tuple[Axis, ...]]:
    """The largest first: one that leaves out a dimension may work only because that is broadcast."""
    found = [tuple(axes), tuple(one for one in axes if one[1])]
    found += [tuple(one for one in axes if one[1] == axis) for _, axis in axes] + [(one,) for one in axes]
    if len(axes) <= _MOST_COMBINED:
        found += [subset for length in range(2, len(axes)) for subset in combinations(axes, length)]
    return sorted(dict.fromkeys(filter(None, found)), key=len, reverse=True)


def _taken(function: Callable[..., Any], call: Call, sizes: dict[Axis, int]) -> Call | None:
    # On a GPU, an index beyond a table would end every later call of the process. Not yet run on a GPU.
    has_indices = any(tensor.is_cuda and not tensor.is_floating_point() and tensor.ndim for tensor in call.tensors())
    if has_indices and any(axis and size > call.tensors()[at].shape[axis] for (at, axis), size in sizes.items()):
        return None
    try:
        other = resized(call, sizes)
        return None if any(tensor.isnan().any() for tensor in trees.tensors(other.on(function))) else other
    except Exception:
        return None
