"""Find a few batches that stand for a whole loader, without loading or holding all of it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from ..system import clock
from . import nesting, trees

# For each batch that is wanted, this many are looked at, and this many are read from a loader that may be endless.
_CANDIDATES = 4
_READ_WITHOUT_LENGTH = 64
_SECONDS_PER_WANTED = 1.25


class Survey(NamedTuple):
    """`batches` are copies. `sizes` has an entry for each batch that was loaded, also if it was not kept."""

    batches: list[Any]
    sizes: list[int]
    reached: int
    whole: bool


def size_of(batch: Any) -> int:
    """The number of values and characters, as a stand-in for what the batch costs."""
    leaves = [leaf for _, leaf in trees.leaves(batch)]
    return sum(_values_in(leaf) for leaf in leaves if trees.is_array(leaf)) + sum(
        len(leaf) for leaf in leaves if isinstance(leaf, str | bytes)
    )


def spread(sizes: Sequence[int], count: int) -> list[int]:
    """The positions of a typical member of each of `count` equal classes by size. The largest stands for its class."""
    if len(sizes) <= count:
        return list(range(len(sizes)))
    by_size = sorted(range(len(sizes)), key=sizes.__getitem__)
    ranks = [((2 * share + 1) * len(sizes) - 1) // (2 * count) for share in range(count - 1)]
    return sorted(by_size[rank] for rank in (*ranks, -1))


def survey(batches: Iterable[Any], wanted: int) -> Survey:
    """Batches at even distances through the loader."""
    if type(batches) is DataLoader and batches.batch_sampler and not isinstance(batches.dataset, IterableDataset):
        sampler = batches.batch_sampler
        if isinstance(getattr(sampler, "sampler", sampler), Sized):
            return _by_index(batches, wanted * _CANDIDATES)
    return _by_reading(batches, wanted)


def _by_index(loader: DataLoader[Any], count: int) -> Survey:
    """The sampler's indices are cheap, so only the batches that are looked at have to be loaded."""
    indices = list(loader.batch_sampler or ())
    positions = sorted({step * (len(indices) - 1) // (count - 1) for step in range(count)}) if indices else []
    few = DataLoader(
        loader.dataset,
        batch_sampler=[indices[position] for position in positions],
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=loader.generator,
    )
    loaded = [trees.clone(nesting.vetted(batch)) for batch in few]
    return Survey(loaded, [size_of(batch) for batch in loaded], len(indices), whole=True)


def _by_reading(batches: Iterable[Any], wanted: int) -> Survey:
    """Keep every n-th batch, with n doubling as the loader goes on, and the largest."""
    most = math.inf if _has_length(batches) else wanted * _READ_WITHOUT_LENGTH
    end = clock.now() + wanted * _SECONDS_PER_WANTED
    kept: dict[int, Any] = {}
    sizes: list[int] = []
    stride, largest, whole = 1, 0, True
    for position, batch in enumerate(batches):
        if position >= most or (position >= wanted and clock.now() > end):
            whole = False
            break
        sizes.append(size_of(nesting.vetted(batch)))
        if sizes[position] > sizes[largest]:
            largest = position
        if position % stride == 0 or position == largest:
            kept[position] = trees.clone(batch)
            if position // stride >= wanted * _CANDIDATES:
                stride *= 2
            kept = {place: one for place, one in kept.items() if place % stride == 0 or place == largest}
    return Survey(list(kept.values()), sizes, len(sizes), whole)


def _has_length(batches: Any) -> bool:
    return isinstance(batches.dataset if isinstance(batches, DataLoader) else batches, Sized)


def _values_in(array: Any) -> int:
    return int(array.numel() if isinstance(array, torch.Tensor) else array.size)
