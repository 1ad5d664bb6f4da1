"""What each value of a graph that is being traced depends on."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import Any

import torch

# The tracer makes tensors of sizes. These are the operators on them that have a twin for plain numbers.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "mul", "neg", "pow", "abs")},
    "add": lambda a, b, alpha: a + alpha * b,
    "sub": lambda a, b, alpha: a - alpha * b,
    "rsub": lambda a, b, alpha: b - alpha * a,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "div": lambda a, b, rounding=None: a // b if rounding else a / b,
    **dict.fromkeys(("NumToTensor", "Int", "ScalarImplicit", "clone", "detach"), lambda number, *_: number),
}
SIZES = ("size", "numel")
_TAKE_ONLY_SIZES = (
    *("zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"),
)
_SIZED_BY_VALUES = (
    *("nonzero", "nonzero_numpy", "argwhere", "masked_select", "bincount", "_pack_padded_sequence"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
)


class Source(IntEnum):
    CONSTANT = 0
    SIZE = 1  # a number that follows from sizes by arithmetic
    TENSOR_OF_SIZES = 2  # such as a range of positions
    VALUES = 3


def operation(node: Any) -> str:
    """As `add`, also for its form that works in place."""
    return str(node.kind()).partition("::")[2].removesuffix("_")


class Dependence:
    """Make it at the start of a traced call."""

    def __init__(self, inputs: Iterable[torch.Tensor]) -> None:
        values = [torch._C._get_value_trace(tensor) for tensor in inputs]  # type: ignore[attr-defined]
        self._sources = {value.unique(): Source.VALUES for value in values}
        self._sized_by_values: set[int] = set()
        self._nodes = _nodes_in(torch._C._get_tracing_state().graph())

    def of(self, tensor: torch.Tensor) -> Source:
        # This adds a node, which marks how far the graph has grown. An iterator that reached the end would stay there.
        value = torch._C._get_value_trace(tensor.detach())  # type: ignore[attr-defined]
        for node in self._nodes:
            self._follow(node)
            if any(output.unique() == value.unique() for output in node.outputs()):
                break
        return self._source(value)

    def _source(self, value: Any) -> Source:
        return self._sources.get(value.unique(), Source.CONSTANT)

    def _follow(self, node: Any) -> None:
        name, given = operation(node), list(node.inputs())
        sources = [self._source(value) for value in given]
        if not any(sources):
            return
        unsteady = any(value.unique() in self._sized_by_values for value in given)
        if name in SIZES or name in _TAKE_ONLY_SIZES:
            own = Source.SIZE if name in SIZES else Source.TENSOR_OF_SIZES
            source = Source.VALUES if unsteady else max([own, *sources[1:]])
        else:
            source = max(*sources, Source.SIZE if name in ARITHMETIC else Source.TENSOR_OF_SIZES)
        for output in node.outputs():
            self._sources[output.unique()] = source
            if source is Source.VALUES and (unsteady or _takes_size_from_values(node, name, given, sources)):
                self._sized_by_values.add(output.unique())
        if node.kind().endswith("_") and source is not Source.SIZE:
            self._spread_to_bases(given[0], source)

    def _spread_to_bases(self, value: Any, source: Source) -> None:
        """The graph does not show that a write to a view changes the tensor behind it."""
        while value is not None:
            self._sources[value.unique()] = max(source, self._source(value))
            value = next(value.node().inputs(), None) if _is_view(value.node()) else None


def _nodes_in(block: Any) -> Iterator[Any]:
    """The tracer gives each call of a module a block. This also yields the nodes that are added while it waits."""
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes_in(inner)


def _is_view(node: Any) -> bool:
    return "Tensor(a" in node.schema() or node.kind() == "prim::ListUnpack"


def _takes_size_from_values(node: Any, name: str, given: list[Any], sources: list[Source]) -> bool:
    if name == "index":
        return any(index.type().str().startswith(("Bool", "Byte")) for index in given[1].node().inputs())
    if name == "repeat_interleave":
        return "Tensor repeats" in node.schema() and sources["Tensor self" in node.schema()] is Source.VALUES
    is_opaque = not node.kind().startswith(("aten::", "prim::")) or name in ("CallMethod", "CallFunction", "PythonOp")
    return is_opaque or name in (*_SIZED_BY_VALUES, "Int", "ScalarImplicit") or (name == "where" and len(given) == 1)
