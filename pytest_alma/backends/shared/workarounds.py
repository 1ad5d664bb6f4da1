"""What torch's exporters get wrong or refuse, and the way around each."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...checking.capture.guards import only_excludes_one
from ...worker.models import without_fused_attention

_SPLIT: Any = torch.Tensor.split
_CUMSUM: Any = torch.cumsum
_INT: Any = torch.Tensor.__int__
_ATTENTION: Any = torch.nn.functional.scaled_dot_product_attention


@contextmanager
def for_export(*, dynamic: bool) -> Iterator[None]:
    with (
        without_fused_attention(),
        patch.object(torch, "max_pool1d", _max_pool1d) if dynamic else nullcontext(),
        patch.object(torch.nn.functional, "scaled_dot_product_attention", _paired) if dynamic else nullcontext(),
    ):
        yield


@contextmanager
def for_onnx_tracing(*, dynamic: bool) -> Iterator[None]:
    with (
        without_fused_attention(),
        patch.object(torch.nn.functional, "scaled_dot_product_attention", _attention),
        patch.object(torch, "diff", _diff),
        patch.object(torch, "cumsum", _cumsum),
        patch.object(torch.Tensor, "cumsum", _cumsum),
        patch.object(torch.Tensor, "split", _split) if dynamic else nullcontext(),
    ):
        yield


def without_ones(tensor: torch.Tensor, varying: Sequence[int]) -> torch.Tensor:
    """torch.export takes a size of 1 for a constant, and there may be no batch without one."""
    for axis in varying:
        if tensor.shape[axis] == 1:
            tensor = torch.cat([tensor, tensor], axis)
    return tensor


def mend_guards(program: ExportedProgram) -> None:
    # The program would refuse a size of 1 that it gets right. A saved file's domain says whether it does.
    kept = (code for code in program._guards_code if not only_excludes_one(code))
    # torch 2.9 looks for the members of `*tensors` under the names that the program gives them.
    program._guards_code = [re.sub(r"L\['tensors'\]\[(\d+)\]", r"L['tensors_\1']", code) for code in kept]


def with_inert_modes(module: fx.GraphModule) -> fx.GraphModule:
    """The mode is baked into the graph, so `train` and `eval` raise. Later steps call them as a matter of course."""
    for refusal in ("train", "eval"):
        vars(module).pop(refusal, None)
    return module


def reshape_instead_of_view(module: fx.GraphModule) -> None:
    """Decomposed attention gives other strides, which a later `view` may not be able to take."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
        node.target = torch.ops.aten.reshape.default
    module.recompile()


def decomposed(program: ExportedProgram, table: Any) -> ExportedProgram:
    reshape_instead_of_view(program.graph_module)
    # On CUDA, attention would become a fused operator that has no decomposition.
    with sdpa_kernel(SDPBackend.MATH):
        return program.run_decompositions(table)  # type: ignore[no-any-return]


def _max_pool1d(
    x: torch.Tensor, kernel_size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Any:
    """torch's own fixes the length."""
    given = zip((1, 1, 0, 1), (kernel_size, stride or kernel_size, padding, dilation), strict=True)
    pairs = [[first, *([size] if isinstance(size, int) else size)] for first, size in given]
    return torch.max_pool2d(x.unsqueeze(-2), pairs[0], pairs[1], pairs[2], pairs[3], ceil_mode).squeeze(-2)


def _paired(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Neither torch nor OpenVINO checks for as many values as keys, and OpenVINO stays wrong after a call without."""
    torch._check(key.size(-2) == value.size(-2))
    return _ATTENTION(query, key, value, *args, **kwargs)


def _attention(query: Any, key: Any, value: Any, *args: Any, enable_gqa: bool = False, **kwargs: Any) -> Any:
    """The tracing exporter lacks grouped-query attention, so each group's keys and values are repeated."""

    def for_each_head(shared: torch.Tensor) -> torch.Tensor:
        heads, groups = (_INT(torch.as_tensor(one.size(-3))) for one in (query, shared))
        return shared.index_select(-3, torch.arange(heads, device=shared.device) // (heads // groups))

    return _ATTENTION(query, *(map(for_each_head, (key, value)) if enable_gqa else (key, value)), *args, **kwargs)


def _diff(input: torch.Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> torch.Tensor:
    """The tracing exporter lacks it, and transformers' decoders use it in each call without a cache."""
    values = torch.cat([one for one in (prepend, input, append) if one is not None], dim).transpose(dim, 0)
    for _ in range(n):
        values = values[1:] ^ values[:-1] if values.dtype is torch.bool else values[1:] - values[:-1]
    return values.transpose(dim, 0)


def _cumsum(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch counts flags as integers, and the tracing exporter hands them to ONNX as they are."""
    return _CUMSUM(input.long() if input.dtype is torch.bool else input, *args, **kwargs)


def _split(tensor: torch.Tensor, split_size: Any, dim: int = 0) -> Sequence[torch.Tensor]:
    """Along a dimension that varies, the exporter takes the last piece to be as long as the others."""
    pieces: Sequence[torch.Tensor] = _SPLIT(tensor, split_size, dim)
    # This reads the example's size without making it a condition.
    if not isinstance(split_size, int) or not _INT(torch.as_tensor(tensor.size(dim))) % split_size:
        return pieces
    whole = len(pieces) - 1
    return tensor.split_with_sizes([*[split_size] * whole, tensor.size(dim) - split_size * whole], dim)
