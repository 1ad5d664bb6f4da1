"""Choose a quantisation scheme for each Linear layer by timing the candidates."""

from __future__ import annotations

import copy
import math
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.benchmark import Timer

from ...worker.context import Context
from ..inductor import compiler
from ..shared.layers import Layer

Quantize = Callable[[nn.Linear, str], bool]
Seconds = Callable[[nn.Linear, tuple[int, ...]], float]


def fastest(layers: Iterable[Layer], schemes: Sequence[str], quantize: Quantize, seconds: Seconds) -> dict[str, str]:
    """The best scheme by layer name, without the layers that are fastest as they are."""
    winners: dict[Hashable, str | None] = {}
    chosen = {}
    for layer in layers:
        weight = layer.module.weight
        kind = weight.shape, weight.dtype, layer.module.bias is None, frozenset(layer.shapes.items())
        if kind not in winners:
            winners[kind] = _winner(layer, schemes, quantize, seconds)
        if winner := winners[kind]:
            chosen[layer.name] = winner
    return chosen


def _winner(layer: Layer, schemes: Sequence[str], quantize: Quantize, seconds: Seconds) -> str | None:
    def total(linear: nn.Linear) -> float:
        return sum(calls * seconds(linear, shape) for shape, calls in layer.shapes.items())

    costs: dict[str | None, float] = {None: total(layer.module)}
    for scheme in schemes:
        candidate = copy.deepcopy(layer.module)
        if quantize(candidate, scheme):
            try:
                costs[scheme] = total(candidate)
            except RuntimeError:  # a kernel that refuses these shapes is out of the race
                traceback.print_exc()
    print(f"autoquant: {layer.name or 'the model'} takes, in seconds: {costs}")
    return min(costs, key=costs.__getitem__)


@contextmanager
def compiled_timer(context: Context) -> Iterator[Seconds]:
    """Time layers compiled, since quantised ones only pay once their scaling is fused."""
    compiler.configure(context, {})
    compiled = torch.compile(_linear, dynamic=False)

    def seconds(linear: nn.Linear, shape: tuple[int, ...]) -> float:
        rows = torch.randn(math.prod(shape[:-1]), shape[-1], dtype=linear.weight.dtype, device=context.device)
        compiled(rows, linear.weight, linear.bias)
        return _time(lambda: compiled(rows, linear.weight, linear.bias), context)

    with torch._dynamo.config.patch(recompile_limit=4096, accumulated_recompile_limit=4096):
        yield seconds


def _linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return nn.functional.linear(rows, weight, bias)


def _time(call: Callable[[], Any], context: Context) -> float:
    if context.device.type == "cuda":
        from triton.testing import do_bench_cudagraph

        # Replayed as a CUDA graph, as the model will be: launching costs more than most of these kernels.
        return float(do_bench_cudagraph(call, rep=10, return_mode="median")) / 1000
    timer = Timer("call()", globals={"call": call}, num_threads=context.threads)
    return float(timer.blocked_autorange(min_run_time=0.05).median)
