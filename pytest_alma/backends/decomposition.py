"""Lower an exported graph to core ATen operators."""

import torch
from torch import fx, nn

from ..worker.context import Context
from . import export


def decompose(model: fx.GraphModule, context: Context) -> nn.Module:
    # Decomposed attention gives other strides, which a later `view` may not be able to take.
    for node in model.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
        node.target = torch.ops.aten.reshape.default
    model.recompile()
    module = export.module_of(export.program_of(model, context).run_decompositions())
    operators = sum(node.op == "call_function" for node in module.graph.nodes)
    context.verify(lambda _: f"decomposed into {operators} operators")
    return module
