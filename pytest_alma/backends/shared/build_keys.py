"""A key of everything that shapes a build."""

from __future__ import annotations

import re
from collections.abc import Mapping
from enum import Enum
from hashlib import sha256
from pathlib import PurePath

import torch
from torch import fx, nn

from ...jobs import trees

# A graph names any other operator without showing its code, which a build may inline and the user may change.
_FOREIGN_OPERATOR = re.compile(
    r"torch\.ops\.(?!(aten|prims|quantized_decomposed)\."
    r"|higher_order\.(cond|while_loop|wrap_with_autocast|wrap_with_set_grad_enabled)\b)"
)
_PLAIN = (str, bytes, int, float, type(None), Enum, PurePath, torch.dtype, torch.device)


def key_of(program: torch.export.ExportedProgram, *ingredients: object) -> str | None:
    """None if the build depends on something that a key cannot follow, such as the user's own code."""
    weights = {**program.state_dict, **program.constants}
    described = _is_plain(ingredients) and all(map(_is_dense, weights.values()))
    if not described or calls_foreign_code(program.graph_module):
        return None
    # Compilers tune even a dynamic graph to its example's sizes.
    sizes = [tensor.shape for tensor in trees.tensors(program.example_inputs)]
    digest = sha256(repr((torch.__version__, program.range_constraints, sizes, ingredients)).encode())
    for module in _graphs_in(program.graph_module):
        inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        strides = [value.stride() for value in inputs if isinstance(value, torch.Tensor)]
        digest.update(repr((module.code, inputs, strides)).encode())
    for name, tensor in weights.items():
        digest.update(name.encode())
        digest.update(_bytes_of(tensor).numpy().data)
    return digest.hexdigest()


def key_of_weights(weights: Mapping[str, torch.Tensor], *ingredients: object) -> str | None:
    """For a build that reads nothing of a model but its weights and the ingredients."""
    if not _is_plain(ingredients):
        return None
    digest = sha256(repr(ingredients).encode())
    for name, tensor in weights.items():
        digest.update(repr((name, tensor.shape, tensor.dtype)).encode())
        digest.update(_bytes_of(tensor).numpy().data)
    return digest.hexdigest()


def calls_foreign_code(module: fx.GraphModule) -> bool:
    return any(_FOREIGN_OPERATOR.search(graph.code) for graph in _graphs_in(module))


def _graphs_in(module: fx.GraphModule) -> list[fx.GraphModule]:
    return [part for part in module.modules() if isinstance(part, fx.GraphModule)]


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    # `contiguous` would leave odd strides on a short tensor, and a conjugate unresolved.
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return dense.view(-1).view(torch.uint8)


def _is_plain(value: object) -> bool:
    """Whether `repr` tells all there is to know of it."""
    if isinstance(value, Mapping):
        return _is_plain(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, _PLAIN)


def _is_dense(value: torch.Tensor) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_quantized
