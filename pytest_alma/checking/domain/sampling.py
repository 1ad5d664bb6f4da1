"""The symbolic result of an operator that has no rule for it, such as an LSTM, from calls on zeros of two sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, free_symbols

from ...jobs import trees


def result_of(call: Callable[[list[Any]], Any], given: list[Any], mode: FakeTensorMode) -> Any:
    """A size of the result is constant, or one of the arguments' sizes, or else a new symbol."""
    environment: Any = mode.shape_env
    leaves = [leaf for _, leaf in trees.leaves(given)]
    sizes = [size for leaf in leaves for size in getattr(leaf, "shape", [leaf]) if isinstance(size, torch.SymInt)]
    first = {symbol: environment.create_symintnode(symbol, hint=None).node.hint for symbol in free_symbols(sizes)}
    # Far enough to outlast any stride, and unequal, so that sizes can be told apart.
    points = first, {symbol: 2 * size + 67 + place for place, (symbol, size) in enumerate(first.items())}
    known = {tuple(_at(point, size) for point in points): size for size in sizes}
    results = [call(trees.map_leaves(lambda leaf, point=point: _at(point, leaf), given)) for point in points]  # type: ignore[misc]

    def symbolic(seen: tuple[int, ...]) -> Any:
        if seen[0] != seen[1] and seen not in known:
            source = ConstantSource(f"sampled_{len(environment.var_to_range)}")
            symbol = environment.create_symbol(seen[0], source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
            known[seen] = environment.create_symintnode(symbol, hint=seen[0])
        return known.get(seen, seen[0])

    with mode:
        made = [
            torch.empty(
                list(map(symbolic, zip(one.shape, other.shape, strict=True))), dtype=one.dtype, device=one.device
            )
            for one, other in zip(*map(trees.tensors, results), strict=True)
        ]
    return trees.with_tensors(results[0], made)


def _at(point: dict[Any, int], value: Any) -> Any:
    if isinstance(value, FakeTensor):
        return torch.zeros([_at(point, size) for size in value.shape], dtype=value.dtype, device=value.device)
    return int(value.node.expr.xreplace(point)) if isinstance(value, torch.SymInt) else value
