"""Trace a model so that its graph checks, at each call, the decisions that were made on values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ...errors import ConversionError
from ...saved.domain import REFUSING_SIZE, Condition
from . import frozen
from .dependence import Source
from .reads import Read, Reads
from .record import Record

# More whole numbers than this are data, and a graph that takes only the example's is of no use.
_MOST_NUMBERS = 16
_DECIDING = ("__bool__", "is_nonzero")


class Wrapper(nn.Module):
    """Hides what kind of flat module this is: exporters take any `graph` attribute for TorchScript's."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.training = False

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.module(*tensors)


class SelfChecking(Wrapper):
    """Hand a tracer this in place of a flat model. With `has_fixed_sizes`, all that follows from sizes is constant."""

    def __init__(self, module: nn.Module, record: Record, *, has_fixed_sizes: bool) -> None:
        super().__init__(module)
        self._record = record
        self._least = Source.VALUES if has_fixed_sizes else Source.TENSOR_OF_SIZES

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        reads = Reads(tensors)
        with reads.watched():
            outputs = tuple(self.module(*tensors))
        unsafe = [read for read in reads.found() if read.source >= self._least]
        for read in unsafe:
            _require_checkable(read)
        if not any(map(reads.dependence.of, outputs)):
            raise frozen.unused_inputs(unsafe[0].line if unsafe else None)
        self._record.add_trace([_condition(read) for read in unsafe])
        return _refusing(outputs, unsafe) if unsafe else outputs


def _require_checkable(read: Read) -> None:
    tensor = read.tensor
    if read.how in _DECIDING:
        return
    if read.how == "numpy" or tensor.numel() > _MOST_NUMBERS:
        raise _unchecked(read, "takes a tensor's values out of torch")
    if read.how != "__int__" and (tensor.is_floating_point() or tensor.is_complex()):
        raise _unchecked(read, "reads a number from a tensor")


def _unchecked(read: Read, action: str) -> ConversionError:
    place = f"{read.line}: in `{read.line.code}`, the model" if read.line else "the model"
    return ConversionError(
        f"{place} {action}, and tracing would have baked in a value of its example batch. Keep it a tensor, leave the"
        " line out when torch.jit.is_tracing(), or use a COMPILE_ conversion"
    )


def _as_read(read: Read) -> torch.Tensor:
    return read.tensor.bool() if read.how in _DECIDING else read.tensor.long()


def _condition(read: Read) -> Condition:
    code = f"`{read.line.code.removesuffix(':')}`" if read.line else "a line of torch"
    value = _as_read(read).tolist()
    if read.how in _DECIDING:
        return Condition(f"the test in {code} is {'true' if _as_read(read) else 'false'}", str(read.line or ""))
    return Condition(f"{code} reads {value}", str(read.line or ""))


def _refusing(outputs: Sequence[torch.Tensor], reads: Sequence[Read]) -> tuple[torch.Tensor, ...]:
    """ONNX has no assertion, and on a GPU an index that is out of range passes or ends the process.

    Every runtime refuses to join vectors of different lengths, though, and every output waits for that.
    """
    length = torch.tensor(2)
    for number, read in reversed(list(enumerate(reads))):
        value = _as_read(read).flatten().cpu()
        wanted = torch.tensor(value.tolist())
        # A list must keep its length too.
        is_same = torch.cat([value, wanted])[: len(wanted)].eq(wanted).all() & (value.shape[0] == len(wanted))
        length = torch.where(is_same, length, torch.tensor(REFUSING_SIZE + number))
    ones: Any = torch.ones
    one = (ones(length) * torch.tensor([1.0, 2.0]))[0]
    return tuple(
        out & one.to(out.device, out.dtype) if out.dtype is torch.bool else out * one.to(out) for out in outputs
    )
