"""From an exported program to a pure JAX function. Importing this changes torch for the whole process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torchax.tensor
from torch import fx, nn
from torch.export.graph_signature import OutputKind

from ...errors import ConversionError, one_line
from ..shared import graph_edits, workarounds


@dataclass(frozen=True)
class Pure:
    """`function(weights, *inputs)` returns the new values of what the model changes, and then its outputs.

    `changes` has an entry for each of those values: the position of the weight that it replaces, or None for an input.
    """

    function: Callable[..., Sequence[Any]]
    weights: list[torch.Tensor]
    changes: list[int | None]


def pure(program: torch.export.ExportedProgram) -> Pure:
    # torchax knows the core operators best, and none of them changes a tensor in place.
    decompositions = torch.export.default_decompositions()
    decompositions.pop(torch.ops.aten.linear.default)  # its parts would transpose the weight in every call
    program = workarounds.decomposed(program, decompositions)
    signature, held = program.graph_signature, {**program.state_dict, **program.constants}
    names = [spec.target for spec in signature.input_specs if spec.target]
    module = graph_edits.moved(program.graph_module, torch.device("jax"))

    def function(weights: Sequence[Any], *inputs: Any) -> Sequence[Any]:
        environment = torchax.tensor.Environment()  # its random state would carry one trace into the next
        tensors = environment.j2t_iso([*weights, *inputs])
        with environment:
            outputs = _Typed(module, environment).run(*tensors)
        arrays: Sequence[Any] = environment.t2j_iso(outputs)
        return arrays

    changed = [spec for spec in signature.output_specs if spec.kind is not OutputKind.USER_OUTPUT]
    changes = [None if spec.kind is OutputKind.USER_INPUT_MUTATION else names.index(spec.target) for spec in changed]
    return Pure(function, [held[name] for name in names], changes)


class _Typed(fx.Interpreter):
    """Gives each value the type that it has in torch. JAX promotes by other rules, as far as to float64."""

    def __init__(self, module: nn.Module, environment: Any) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._environment = environment

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """torchax has a `linear` without a transpose only under the function's name."""
        is_linear = target is torch.ops.aten.linear.default
        return super().call_function(nn.functional.linear if is_linear else target, args, kwargs)

    def run_node(self, n: fx.Node) -> Any:
        try:
            value = self._environment.v2t_iso(super().run_node(n))
        except Exception as error:
            raise ConversionError(f"torchax cannot run {n.target}: {one_line(error)}") from error
        expected = n.meta.get("val")
        if isinstance(expected, torch.Tensor) and isinstance(value, torch.Tensor) and value.dtype != expected.dtype:
            return value.to(expected.dtype)
        return value
