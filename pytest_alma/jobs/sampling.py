"""Find a few batches that stand for a whole loader, without loading or holding all of it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from ..errors import UsageError
from ..system import clock
from . import trees

# For each batch that is wanted, this many are looked at, and this many are read from a loader that may be endless.
_CANDIDATES = 4
_READ_WITHOUT_LENGTH = 64
_SECONDS_PER_WANTED = 1.25
# Copying and pickling take several frames for each level, of Python's thousand.
_DEEPEST = 150
# A part is copied once for each way to it, and the ways through a dense graph are beyond counting.
_MOST_WAYS = 100_000

Batch = TypeVar("Batch")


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
    loaded = [trees.clone(vetted(batch)) for batch in few]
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
        sizes.append(size_of(vetted(batch)))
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


def vetted(batch: Batch) -> Batch:
    """Refuse a batch that could not be copied, pickled or flattened.

    An object may refer back to one that holds it, as a child does to its parent. A list or a dict may not.
    """
    _walk(batch, "batch", [], Counter(), [])
    return batch


def _walk(node: Any, path: str, above: list[Any], ways: Counter[int], alive: list[Any]) -> None:
    """`alive` keeps each part, so that no id in `ways` is used again."""
    children = trees.children_of(node)
    if not children:
        return
    ways[id(node)] += 1
    alive.append(node)
    if len(alive) - len(ways) > _MOST_WAYS:
        _refuse(f"refers to its own parts in over {_MOST_WAYS:,} ways", path)
    if len(above) >= _DEEPEST:
        _refuse(f"is nested more than {_DEEPEST} levels deep", path)
    loop = next((above[start:] for start, holder in enumerate(above) if holder is node), None)
    if loop is None:
        for key, child in children.items():
            _walk(child, path + trees.label(key), [*above, node], ways, alive)
    elif isinstance(node, tuple) or all(isinstance(part, Mapping | Sequence) for part in loop):
        _refuse(f"holds a {type(node).__name__} that contains itself", path)


def _refuse(fault: str, path: str) -> NoReturn:
    place = path if len(path) <= 60 else f"{path[:57]}..."
    raise UsageError(
        f"an input {fault}, at {place}. Pass only the values that the model reads, or build the structure in a"
        " function that wraps the model."
    )
