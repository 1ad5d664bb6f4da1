"""Lower an exported graph to core ATen operators."""

from torch import nn

from ..worker.context import Context
from . import export


def decompose(model: nn.Module, context: Context) -> nn.Module:
    module = export.module_of(export.program_of(model, context).run_decompositions())
    operators = sum(node.op == "call_function" for node in module.graph.nodes)
    context.verify(lambda _: f"decomposed into {operators} operators")
    return module
