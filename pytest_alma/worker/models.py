"""Whatever the user calls a model, as an nn.Module that steps can work on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import Any

import torch
from torch import nn

from ..conversions.step import Form
from ..errors import UsageError
from ..jobs import trees
from ..jobs.calls import Call
from ..jobs.reachable import modules_used_by
from ..system import torch_state
from .ranks.shard import Spread

_PRECISIONS = {torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


class Method(nn.Module):
    """A module's method other than `forward`."""

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__()
        self.module = module
        self.name = name

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.module, self.name)(*args, **kwargs)


class Function(nn.Module):
    """A plain callable. The modules that it uses become children, so that they move and cast with it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.used = nn.ModuleList(dict.fromkeys(modules_used_by(function)))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def as_module(model: Any) -> tuple[nn.Module, Form]:
    if isinstance(model, type) or not callable(model):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise UsageError(f"the model must be an nn.Module, a callable or lazyload(factory), not {given}.")
    owner = getattr(model, "__self__", None)
    if isinstance(model, nn.Module):
        return model, Form.MODULE
    if isinstance(owner, nn.Module) and getattr(owner, model.__name__, None) == model:
        return (owner, Form.MODULE) if model.__name__ == "forward" else (Method(owner, model.__name__), Form.METHOD)
    return Function(model), Form.FUNCTION


def unwrapped(model: Any) -> Any:
    """The user's own callable, so that no wrapper of ours is timed."""
    if isinstance(model, Method):
        return getattr(model.module, model.name)
    return model.function if isinstance(model, Function) else model


def set_mode(model: nn.Module, *, training: bool) -> None:
    with suppress(NotImplementedError):  # an exported module refuses, and has its mode baked in
        model.train() if training else model.eval()


def initialise_lazy_layers(model: nn.Module, calls: Sequence[Call]) -> None:
    """Give lazy layers their weights, the same ones in every worker, before anything measures or converts them."""

    def lazy() -> list[Any]:
        return [tensor for tensor in (*model.parameters(), *model.buffers()) if nn.parameter.is_lazy(tensor)]

    for call in calls:
        if not lazy():
            return
        torch_state.seed()
        try:
            call.on(model)
        except Exception:
            return  # it comes again at the first call, which explains it
    # No batch reaches these, and exporters refuse a weight without a shape.
    for tensor in lazy():
        tensor.materialize((0,))


def native_precision(model: nn.Module, inputs: Any) -> str | None:
    """The coarsest floating type among the weights, or else the inputs."""
    for candidates in (model.parameters(), trees.tensors(inputs)):
        found = {tensor.dtype for tensor in candidates}
        if names := [name for dtype, name in _PRECISIONS.items() if dtype in found]:
            return names[-1]
    return None


def weights_size(model: Any) -> int | None:
    """The bytes of a torch module's tensors, looking inside quantised ones. None if it has none."""
    if not isinstance(model, nn.Module):
        return None
    if isinstance(model, Spread):
        return model.whole_size
    held = [*model.parameters(), *model.buffers()]
    with suppress(Exception):  # packed quantised weights show only here, and not every module has one
        held = trees.tensors(model.state_dict()) or held
    plain = {(part.data_ptr(), part.nbytes) for tensor in held for part in _plain_parts(tensor)}
    return sum(size for _, size in plain) or None


def _plain_parts(tensor: Any) -> Iterator[torch.Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain_parts(getattr(tensor, name))
    elif tensor.layout is torch.strided and not nn.parameter.is_lazy(tensor):
        yield tensor


def fingerprint(model: nn.Module) -> str:
    starts = [
        part.detach().flatten()[:8].tolist() for parameter in model.parameters() for part in _plain_parts(parameter)
    ]
    return sha256(repr(starts).encode()).hexdigest()


@contextmanager
def without_fused_attention() -> Iterator[None]:
    """nn.TransformerEncoder's fast path is one private operator, which no other runtime knows."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)
