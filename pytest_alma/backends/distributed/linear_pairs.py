"""A plan for tensor parallelism, from what one call does with the outputs of each linear layer."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ...jobs import trees

# Each gives the same for a slice of the features as for that slice of all of them.
_ELEMENTWISE = {
    *("relu", "relu6", "gelu", "silu", "mish", "elu", "selu", "celu", "leaky_relu", "softplus", "tanh", "sigmoid"),
    *("hardtanh", "hardswish", "hardsigmoid", "dropout", "mul", "add", "sub", "pow", "square", "erf", "neg", "div"),
    *("radd", "rmul", "rsub", "iadd", "imul", "truediv"),
}


def plan(model: nn.Module, call_model: Callable[[], Any], ranks: int) -> dict[str, str]:
    """Layers whose outputs reach the next by elementwise steps alone are split by columns, and that one by rows.

    Such a pair needs one all-reduce. In a model without any, each layer is split by itself and gathers its output.
    """
    layers = {name: layer for name, layer in model.named_modules() if type(layer) is nn.Linear and name}
    flow = _Flow()
    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(flow.enter))
            hooks.enter_context(layer.register_forward_hook(flow.leaving(name)))
        with flow:
            outputs = call_model()
    flow.spoil(outputs)
    found: dict[str, str] = {}
    for row, inputs in flow.inputs.items():
        columns = inputs[0]
        is_only_use = all(not columns & other for name in flow.inputs.keys() - {row} for other in flow.inputs[name])
        is_free = not (columns | {row}) & (found.keys() | flow.exposed) and not columns & (flow.spoiled | {row})
        if columns and set(inputs) == {columns} and is_only_use and is_free and not layers[row].in_features % ranks:
            found |= dict.fromkeys(sorted(columns), "colwise") | {row: "rowwise"}
    return found or dict.fromkeys((name for name in flow.inputs if name not in flow.exposed), "colwise_gather_output")


class _Flow(TorchFunctionMode):
    """`inputs` has, for each call of a layer, the layers that its input came from by elementwise steps.

    The outputs of `spoiled` layers were also used in some other way, and so were the weights of `exposed` ones.
    """

    def __init__(self) -> None:
        super().__init__()
        self.inputs: dict[str, list[frozenset[str]]] = {}
        self.spoiled: set[str] = set()
        self._layers: dict[str, nn.Module] = {}
        self._used_outside: set[int] = set()
        # Each tensor is kept, so that no later one gets its id.
        self._sources: dict[int, tuple[torch.Tensor, frozenset[str]]] = {}
        self._is_inside = False

    @property
    def exposed(self) -> set[str]:
        return {name for name, layer in self._layers.items() if id(layer.weight) in self._used_outside}

    def enter(self, *_: Any) -> None:
        self._is_inside = True

    def leaving(self, name: str) -> Callable[..., None]:
        def leave(layer: nn.Module, args: tuple[Any, ...], output: torch.Tensor) -> None:
            self._layers[name] = layer
            self.inputs.setdefault(name, []).append(self._of(args[0]) if args else frozenset())
            self._sources[id(output)] = output, frozenset([name])
            self._is_inside = False

        return leave

    def spoil(self, used: Any) -> None:
        self.spoiled.update(*map(self._of, trees.tensors(used)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_about_type = func.__name__ in ("__get__", "is_floating_point") and not isinstance(
            result, tuple | torch.Tensor
        )
        if self._is_inside or is_about_type:
            return result
        given = trees.tensors((args, kwargs))
        self._used_outside.update(id(tensor) for tensor in given if isinstance(tensor, nn.Parameter))
        sources = [self._of(tensor) for tensor in given]
        is_elementwise = func.__name__.strip("_") in _ELEMENTWISE
        if is_elementwise and given and all(sources) and len({tensor.shape for tensor in given}) == 1:
            self._sources[id(result)] = result, frozenset[str]().union(*sources)
        else:
            self.spoil(given)
        return result

    def _of(self, tensor: torch.Tensor) -> frozenset[str]:
        return self._sources[id(tensor)][1] if id(tensor) in self._sources else frozenset()
