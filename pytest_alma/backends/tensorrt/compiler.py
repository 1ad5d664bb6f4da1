"""Torch-TensorRT: ahead of time for an exported graph, and otherwise for each graph that torch.compile captures."""

from __future__ import annotations

import inspect
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch_tensorrt
from torch import fx, nn

from ...errors import ConversionError, UsageError, suggestion
from ...results import units
from ...worker.context import Context
from ..shared import captured, evidence, graphs
from ..shared.graphs import Graph, Runner
from . import saved

_RUNTIME = "TensorRT"
aten = torch.ops.aten


def compile_model(model: nn.Module, context: Context, **options: Any) -> Any:
    """`options` go to `torch_tensorrt.dynamo.compile`."""
    _refuse_unknown(options)
    context.require_single_caller("a TensorRT engine has one set of working buffers")
    context.report.device_allocator = True
    engines: list[Any] = []
    context.verify(lambda _: units.counted(len(engines), f"{_RUNTIME} engine"))

    def build(graph: Graph) -> Runner:
        module = _compiled(graph, context, options)
        built = [child for name, child in module.named_children() if "_run_on_acc" in name]
        engines.extend(built)
        if graph.is_whole:
            compatible = bool(options.get("hardware_compatible"))
            context.saved_form = lambda _: saved.form_of(module, hardware_compatible=compatible)
        graphs.add_size(context, sum(len(getattr(engine, "serialized_engine", None) or b"") for engine in built))
        return lambda *tensors: saved.as_sequence(module(*tensors))

    def require_engines(call_model: Any) -> None:
        if not engines:
            raise ConversionError(f"{_RUNTIME} built no engine, and left the whole model to PyTorch")
        evidence.require_no_torch_kernels(_RUNTIME, call_model)

    context.verify(require_engines)
    if not isinstance(model, fx.GraphModule):
        # The stock backend would leave the weights as inputs, which TensorRT cannot fold or repack.
        return captured.compile_for(_RUNTIME, build, model, context)
    return build(graphs.whole(model, context))


def _compiled(graph: Graph, context: Context, options: Mapping[str, Any]) -> Any:
    program = graph.decided_program()
    _zero_masked_rows(program)
    # The precision follows from the model's types, so `enabled_precisions` is never passed.
    with _timing_cache(context) as timings:
        settings = {
            "device": torch.device("cuda", context.device.index or 0),
            "min_block_size": 1,  # the default leaves small graphs to PyTorch
            "pass_through_build_failures": True,
            "disable_tf32": not context.settings.tf32,
            "attn_bias_is_causal": False,  # the default replaces any attention mask with a causal one
            "decompose_attention": True,  # the converters leave cross and grouped attention to PyTorch
            "timing_cache_path": str(timings),
            **options,
        }
        return torch_tensorrt.dynamo.compile(program, arg_inputs=list(graph.inputs()), **settings)


@contextmanager
def _timing_cache(context: Context) -> Iterator[Path]:
    """Kernel timings make later builds quick and alike. TensorRT rewrites the file in place, so it gets a copy."""
    shared = context.store.cache("tensorrt") / f"timings-{torch_tensorrt.__version__}.bin"
    with tempfile.TemporaryDirectory(dir=shared.parent) as folder:
        private = Path(folder, shared.name)
        with suppress(FileNotFoundError):
            shutil.copyfile(shared, private)
        yield private
        with suppress(FileNotFoundError):
            os.replace(private, shared)


def _refuse_unknown(options: Mapping[str, Any]) -> None:
    """Torch-TensorRT would ignore them."""
    known = inspect.signature(torch_tensorrt.dynamo.compile).parameters
    for name in options.keys() - known.keys():
        raise UsageError(f"torch_tensorrt.dynamo.compile has no option {name!r}.{suggestion(name, known)}")


def _zero_masked_rows(program: torch.export.ExportedProgram) -> None:
    """A row that is masked entirely gives zeros in torch, and NaN in the plain softmax that Torch-TensorRT uses."""
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            for node in module.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
                mask = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
                if isinstance(mask, fx.Node):
                    _guard(node, mask)
            module.recompile()


def _guard(node: fx.Node, mask: fx.Node) -> None:
    def add(operator: Any, *args: Any) -> fx.Node:
        added = node.graph.call_function(operator, args)
        added.meta["val"] = operator(*fx.map_arg(args, lambda given: given.meta["val"]))
        return added

    with node.graph.inserting_before(node):
        attended = node.graph.node_copy(node)
        visible = mask if mask.meta["val"].dtype == torch.bool else add(aten.ne.Scalar, mask, -math.inf)
        blind = add(aten.logical_not.default, add(aten.any.dim, visible, -1, True))
    # The node stays, because the program's signature may name it as an output.
    node.target, node.args, node.kwargs = aten.masked_fill.Scalar, (attended, blind, 0.0), {}
