"""The layers that a quantiser can change: which of them run, and how many were changed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import nn

from ...errors import ConversionError, UsageError
from ...worker.context import Context

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_WEIGHTED = (nn.Linear, nn.Bilinear, nn.modules.conv._ConvNd, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)


@dataclass
class Layer:
    """A module that multiplies by weights. `shapes` counts its inputs over all of the workload's calls."""

    name: str
    module: Any
    shapes: Counter[tuple[int, ...]] = field(default_factory=Counter)

    def is_plain(self, *kinds: type[nn.Module]) -> bool:
        """Whether it computes exactly what one of these classes does, so that it can be replaced."""
        module = self.module
        return (
            any(isinstance(module, kind) and type(module).forward is kind.forward for kind in kinds)
            and "forward" not in vars(module)
            and type(module._parameters.get("weight")) is nn.Parameter
            and not (module._forward_hooks or module._forward_pre_hooks)
        )


def survey(model: nn.Module, context: Context) -> list[Layer]:
    """Make the model's layers ordinary, and return those that the workload runs."""
    if make_ordinary(model):
        context.note("transformers' Conv1D layers were turned into Linear layers first")
    layers: dict[nn.Module, Layer] = {
        m: Layer(name, m) for name, m in model.named_modules() if isinstance(m, _WEIGHTED)
    }

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        first = next(iter((*args, *kwargs.values())), None)
        layers[module].shapes[tuple(getattr(first, "shape", ()))] += 1

    run_watching(model, context, layers, record)
    return [layer for layer in layers.values() if layer.shapes]


def make_ordinary(model: nn.Module) -> bool:
    """Make the model call its layers as ordinary modules. Returns whether it had any of transformers' Conv1D."""
    had_any = False
    for module in model.modules():
        _leave_fused_path(module)
        if type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers."):
            become(module, _as_linear(module))
            had_any = True
    return had_any


def run_watching(
    model: nn.Module,
    context: Context,
    modules: Iterable[nn.Module] = (),
    watch: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None] = lambda *_: None,
) -> None:
    """Run every calibration call, and tell `watch` what each of the modules is called with."""
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(watch, with_kwargs=True))
        for call in context.calibration:
            call.on(model)


def become(module: nn.Module, replacement: nn.Module) -> None:
    """Replace a module in place, which also reaches a model's root, aliases and a function's own references."""
    try:
        module.__class__ = type(replacement)
    except TypeError:
        module.__class__ = _with_module_layout(type(replacement))  # type: ignore[arg-type]
    module.__dict__ = replacement.__dict__


def named(model: nn.Module, name: str) -> Any:
    try:
        return model.get_submodule(name)
    except AttributeError:
        raise UsageError(f"the model is not the one that was saved: it has no layer {name}.") from None


def count(layers: Iterable[Layer]) -> int:
    """Attention multiplies by its input and its output weights without calling a module."""
    return sum(2 if isinstance(layer.module, nn.MultiheadAttention) else 1 for layer in layers)


def require_some(converted: int, total: int, wanted: str = "a convolution or a matmul with constant weights") -> None:
    if not converted:
        raise ConversionError(
            f"no layer was quantised: this step needs {wanted}, and the model runs none (layers with weights: {total})"
        )


def report(context: Context, converted: int, total: int, how: str) -> None:
    context.report.layers_converted = converted
    context.report.layers_unconverted = total - converted
    context.verify(lambda _: f"{converted} of {total} layers {how}")


def report_kernels(context: Context, runtime: str, converted: int, total: int) -> str:
    """A file only asks for int8. `converted` counts the layers that the runtime gave an integer kernel."""
    if not converted:
        raise ConversionError(f"{runtime} used no int8 kernel, so int8 would only be simulated")
    total = max(total, converted)
    context.report.layers_converted, context.report.layers_unconverted = converted, total - converted
    return f"{converted} of {total} layers on int8 kernels"


class _ModuleLayout(nn.Module):
    pass


@cache
def _with_module_layout(kind: type) -> type[nn.Module]:
    """Python changes an object's class only to one with the same layout, which the first base decides."""
    return type(kind.__name__, (_ModuleLayout, kind), {})


def _leave_fused_path(module: nn.Module) -> None:
    """The fused encoder kernel reads its layers' weights instead of calling them. This switch is per module."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False


def _as_linear(transposed: Any) -> nn.Linear:
    inputs, outputs = transposed.weight.shape
    linear = nn.Linear(inputs, outputs, device=torch.device("meta"))
    linear.weight = nn.Parameter(transposed.weight.t().contiguous(), requires_grad=False)
    linear.bias = transposed.bias
    return linear.eval()
