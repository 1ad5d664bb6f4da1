"""The arguments of one call of a model."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from . import trees


@dataclass(frozen=True, eq=False)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def on(self, model: Callable[..., Any]) -> Any:
        """Call the model on a copy, since a model may write to its input."""
        fresh = self.clone()
        return model(*fresh.args, **fresh.kwargs)

    def clone(self) -> Call:
        return Call(*trees.clone((self.args, self.kwargs)))

    def tensors(self) -> list[torch.Tensor]:
        return trees.tensors(self)

    def arrays(self) -> list[Any]:
        return [leaf for _, leaf in trees.leaves(self) if trees.is_array(leaf)]

    def map_tensors(self, function: Callable[[torch.Tensor], Any]) -> Call:
        return Call(*trees.map_tensors(function, (self.args, self.kwargs)))

    def to(self, device: torch.device) -> Call:
        return self.map_tensors(lambda tensor: tensor.to(device))

    def batch_size(self) -> int | None:
        """The first dimension of the first array, or else the length of the first list."""
        sizes = [array.shape[0] for array in self.arrays() if array.ndim]
        sizes += [len(value) for value in (*self.args, *self.kwargs.values()) if isinstance(value, list)]
        return int(sizes[0]) if sizes else None

    def has_sound(self) -> bool:
        """A sound's first dimension is time, and a transcriber makes up a long text for a piece of one."""
        return any(isinstance(one, np.ndarray) and one.ndim == 1 and one.dtype.kind == "f" for one in self.arrays())

    def take(self, rows: np.ndarray[Any, Any]) -> Call:
        """These rows of every input whose first dimension is the batch size."""
        size = self.batch_size()

        def taken(value: Any) -> Any:
            if isinstance(value, list) and len(value) == size and not self.arrays():
                return [value[row] for row in rows]
            return trees.map_leaves(lambda x: x[rows] if trees.is_array(x) and x.shape[:1] == (size,) else x, value)

        part = Call(tuple(map(taken, self.args)), {name: taken(value) for name, value in self.kwargs.items()})
        trees.keep_requires_grad(self, part)
        return part

    def shapes(self) -> str:
        return ", ".join("x".join(map(str, array.shape)) or "scalar" for array in self.arrays())

    def signature(self, *, sizes: bool = True) -> Hashable:
        """Equal for calls that one captured graph can serve. Capturing bakes in all but the arrays."""

        def kind(leaf: Any) -> Hashable:
            if trees.is_array(leaf):
                return str(leaf.dtype), tuple(leaf.shape) if sizes else leaf.ndim
            return repr(leaf) if isinstance(leaf, int | float | str | None) else type(leaf).__name__

        return tuple((path, kind(leaf)) for path, leaf in trees.leaves(self))
