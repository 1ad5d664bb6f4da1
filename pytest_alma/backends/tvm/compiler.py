"""From an exported program to a TVM library, by way of Relax operators that TVM knows and can fuse."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import tvm
from torch import fx
from tvm import relax
from tvm.relax.backend.cpu_generic import pipeline
from tvm.relax.frontend.torch import from_exported_program
from tvm.target import codegen

from ..shared import workarounds
from ..shared.processor import portable_processor
from . import cpu_kernels, scheduling

aten = torch.ops.aten


def target_for(device: torch.device) -> Any:
    # LLVM goes by the processor's model, and would use instructions that a virtual machine has switched off.
    processor = portable_processor() or codegen.llvm_get_system_cpu()
    host = tvm.target.Target({"kind": "llvm", "mtriple": codegen.llvm_get_system_triple(), "mcpu": processor})
    if device.type != "cuda":
        return host
    return tvm.target.Target.from_device(tvm.cuda(torch.cuda.current_device())).with_host(host)


def build(program: torch.export.ExportedProgram, target: Any, path: Path) -> None:
    module = relax_module(program)
    passes = _cpu_passes(target) if target.kind.name == "llvm" else relax.get_default_pipeline(target)
    tvm.compile(module, target, relax_pipeline=passes).export_library(str(path))


def _cpu_passes(target: Any) -> Any:
    steps = relax.transform
    return tvm.transform.Sequential(
        [
            *pipeline.library_dispatch_passes(target),
            steps.DecomposeOpsForInference(),
            steps.CanonicalizeBindings(),
            steps.ConvertLayout({"relax.nn.conv2d": ["NHWC", "OIHW"]}),
            steps.LegalizeOps(cpu_kernels.legalizers()),
            *pipeline.legalize_passes(target),
            steps.DeadCodeElimination(),
            tvm.transform.module_pass(lambda module, _: scheduling.scheduled(module), opt_level=0, name="Schedule"),
            *pipeline.dataflow_lower_passes(target),
            *pipeline.finalize_passes(target),
        ]
    )


def relax_module(program: torch.export.ExportedProgram) -> Any:
    table = torch.export.default_decompositions()
    table[aten._native_batch_norm_legit_no_training.default] = _batch_norm
    table[aten.linear.default] = _linear
    table[aten._safe_softmax.default] = _attention_softmax
    table[aten.squeeze.dims] = _squeeze
    converters = {
        "amax.default": _maximum,
        "cat.default": _concatenate,
        "expand.default": _expand,
        _folded.__name__: _constant,
    }
    program = workarounds.decomposed(program, table)
    _fold_constants(program)
    _move_weights_to_the_cpu(program)
    return from_exported_program(program, run_ep_decomposition=False, custom_convert_map=converters)


def _fold_constants(program: torch.export.ExportedProgram) -> None:
    """Relax would compile a kernel for each operator that it folds, which takes most of a build."""
    held = {**program.state_dict, **program.constants}
    targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    known: dict[fx.Node, Any] = {}
    for node in program.graph.nodes:
        if node.op == "placeholder" and targets[node.name] in held:
            known[node] = held[targets[node.name]].detach()
        elif node.op == "call_function" and not node.is_impure() and set(node.all_input_nodes) <= known.keys():
            args, kwargs = fx.map_arg((node.args, node.kwargs), known.get)
            known[node] = node.target(*args, **kwargs)
    for node, value in known.items():
        if node.op == "call_function" and isinstance(value, torch.Tensor):
            node.target, node.args, node.kwargs, node.meta["folded"] = _folded, (), {}, value
    program.graph.eliminate_dead_code()


def _move_weights_to_the_cpu(program: torch.export.ExportedProgram) -> None:
    """TVM hashes, folds and saves only constants in host memory. Its runtime copies them to the device."""
    for held in (program.state_dict, program.constants):
        held.update({name: value.cpu() for name, value in held.items()})


def _folded() -> None:
    """Marks a node whose value is known."""


def _constant(node: Any, _: Any) -> Any:
    values = node.meta["folded"].contiguous().numpy(force=True)
    return relax.const(values, str(values.dtype))


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float) -> Any:
    """One multiplication and one addition, by factors that fold into constants."""
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = -mean * scale if bias is None else bias - mean * scale
    shape = (1, -1, *[1] * (x.ndim - 2))
    return x * scale.view(shape) + shift.view(shape), mean, variance


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """For a transposed input, the stock rule would copy the weights once for each row of the batch."""
    if weight.ndim != 2:
        return NotImplemented
    product = x.reshape(-1, x.shape[-1]).mm(weight.t())
    return (product if bias is None else product + bias).view(*x.shape[:-1], weight.shape[0])


def _attention_softmax(x: Any, dim: int, dtype: torch.dtype | None = None) -> Any:
    """A row that is masked entirely gives zeros. Any other sums to at least 1, its largest term."""
    x = x.to(dtype or x.dtype)
    terms = (x - x.amax(dim, keepdim=True).clamp(min=torch.finfo(x.dtype).min)).exp()
    return terms / terms.sum(dim, keepdim=True).clamp(min=1.0)


def _squeeze(x: Any, dims: list[int]) -> Any:
    """Relax's layout pass crashes on a squeeze of a negative axis."""
    dropped = {dim % max(x.ndim, 1) for dim in dims}
    return x.reshape([size for dim, size in enumerate(x.shape) if size != 1 or dim not in dropped])


def _maximum(node: Any, importer: Any) -> Any:
    x, *given = importer.retrieve_args(node)
    axes, keep = given + [None, False][len(given) :]
    return importer.block_builder.emit(relax.op.max(x, axes or None, keep))


def _concatenate(node: Any, importer: Any) -> Any:
    """A KV cache starts as an empty vector, which torch joins to any shape and Relax does not."""
    parts = [part for part in node.args[0] if part.meta["val"].numel()] or node.args[0][:1]
    axis = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
    dtype = str(node.meta["val"].dtype).removeprefix("torch.")
    return importer.block_builder.emit(relax.op.concat([importer.env[part].astype(dtype) for part in parts], axis))


def _expand(node: Any, importer: Any) -> Any:
    """Every matmul expands its operands, mostly to the shape that they have. Relax would copy them."""
    x, shape = importer.env[node.args[0]], tuple(node.meta["val"].shape)
    if shape == tuple(node.args[0].meta["val"].shape):
        return x
    return importer.block_builder.emit(relax.op.broadcast_to(x, shape))
