"""Translate between the calls of the user's model and those of the converted one."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

import torch
from torch import nn

from ..checking.capture import frozen
from ..checking.outputs import padding
from ..errors import ConversionError
from ..jobs import trees
from ..jobs.calls import Call
from ..saved import naming
from ..saved.forms import Names

_MADE_CONTIGUOUS = "the inputs were made contiguous before timing, so that copy is not in the figures"


class Flat(nn.Module):
    """A model that takes and gives flat tuples of tensors, which every exporter can handle."""

    def __init__(self, model: Callable[..., Any], example: Call, outputs: Any) -> None:
        super().__init__()
        self.model = model
        self.training = False
        skeleton = example.map_tensors(lambda _: torch.empty(0))
        # In a closure, the placeholders stay hidden from exporters that scan a module's attributes.
        self.nest = lambda tensors: trees.with_tensors((skeleton.args, skeleton.kwargs), tensors)
        self.tensors_of = frozen.tensors_as_in(outputs)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = self.nest(tensors)
        return tuple(self.tensors_of(self.model(*args, **kwargs)))


class CallAdapter:
    """`calls` are as the converted model will get them. Once it is flat, `names` are those of its tensors."""

    def __init__(self, calls: Sequence[Call], device: torch.device, note: Callable[[str], None]) -> None:
        self.calls = list(calls)
        self.names: Names | None = None
        self.input_names: list[str] = []
        self._note = note
        self._changes: tuple[Callable[[Call], Call], ...] = ()
        self._output_skeleton: list[Any] | None = None
        self.map_inputs(methodcaller("to", device))

    def with_calls(self, calls: list[Call]) -> CallAdapter:
        """One that goes its own way from here, for calls that are adapted so far."""
        other = copy.copy(self)
        other.calls = calls
        return other

    @property
    def example(self) -> Call:
        """A copy of a call, to trace or export with."""
        return self.calls[self.typical_position].clone()

    @property
    def dynamic_dimensions(self) -> list[list[int]]:
        """For each input tensor, the dimensions that vary between the calls."""
        return [
            [axis for axis, sizes in enumerate(zip(*(t.shape for t in same), strict=True)) if len(set(sizes)) > 1]
            for same in zip(*(call.tensors() for call in self.calls), strict=True)
        ]

    @property
    def typical_position(self) -> int:
        """That of the first call with the fewest varying sizes of 1, which exporters take for constants."""
        if len({call.signature(sizes=False) for call in self.calls}) > 1:
            return 0
        varying = self.dynamic_dimensions

        def ones(call: Call) -> int:
            pairs = zip(call.tensors(), varying, strict=True)
            return sum(tensor.shape[axis] < 2 for tensor, axes in pairs for axis in axes)

        return self.calls.index(min(self.calls, key=ones))

    def map_inputs(self, function: Callable[[torch.Tensor], Any]) -> None:
        """Change every input tensor once, outside the timed region."""
        self.map_calls(lambda call: call.map_tensors(function))

    def map_calls(self, function: Callable[[Call], Call]) -> None:
        """Change the calls, and every later one that `adapt` is given."""

        def change(call: Call) -> Call:
            changed = function(call)
            trees.keep_requires_grad(call, changed)
            return changed

        self._changes += (change,)
        self.calls = list(map(change, self.calls))

    def make_contiguous(self) -> None:
        """For a runtime that takes no other layout, and would copy the inputs in every call."""
        if not all(tensor.is_contiguous() for call in self.calls for tensor in call.tensors()):
            self._note(_MADE_CONTIGUOUS)
        self.map_inputs(torch.Tensor.contiguous)

    def adapt(self, call: Call) -> Call:
        """A call of the user's model as the converted model takes it."""
        for change in self._changes:
            call = change(call)
        return call

    def flatten(self, model: Any, parameters: Sequence[inspect.Parameter]) -> nn.Module:
        """The model with flat tensors in and out. From here on, `calls` hold only positional tensors."""
        if self._output_skeleton is not None:
            return model  # type: ignore[no-any-return]
        outputs = self.calls[0].on(model)
        if not trees.tensors(outputs):
            raise ConversionError("the model returns no tensor, so there is no graph to capture")
        frozen.require_tensor_inputs(model, self.calls[0])
        self._output_skeleton = [trees.map_tensors(lambda _: torch.empty(0), outputs)]
        self.names = naming.of(naming.arguments(parameters, self.calls[0]), outputs)
        flat, self.input_names = Flat(model, self.calls[0], outputs), padding.input_names(self.calls[0], model)
        given = [call.tensors() for call in self.calls]
        layouts = [_common_layout(same) for same in zip(*given, strict=True)]

        def flattened(call: Call) -> Call:
            return Call(tuple(arrange(tensor) for tensor, arrange in zip(call.tensors(), layouts, strict=True)), {})

        self.map_calls(flattened)
        pairs = zip(trees.tensors(given), trees.tensors(self.calls), strict=True)
        if any(new is not old and new.is_contiguous() for old, new in pairs):
            self._note(_MADE_CONTIGUOUS)
        return flat

    def restore(self, outputs: Any) -> Any:
        """The converted model's outputs in the structure that the user's model gives them."""
        if self._output_skeleton is None:
            return outputs
        given, expected = trees.tensors(outputs), trees.tensors(self._output_skeleton)
        return trees.with_tensors(self._output_skeleton[0], given) if len(given) == len(expected) else outputs


def _common_layout(tensors: Sequence[torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    """A captured graph may rely on its example's strides, so every call gets those of the first where it can."""
    if any(tensor.layout is not torch.strided for tensor in tensors):
        return lambda tensor: tensor
    for layout in (torch.contiguous_format, torch.channels_last, torch.channels_last_3d):
        if all(tensor.is_contiguous(memory_format=layout) for tensor in tensors):
            return methodcaller("contiguous", memory_format=layout)
    shape, strides = tensors[0].shape, tensors[0].stride()
    kinds = {(t.shape, *sorted((axis for axis in range(t.ndim) if t.shape[axis] > 1), key=t.stride)) for t in tensors}
    if len(kinds) > 1 or _overlaps(shape, strides):
        return torch.Tensor.contiguous
    return lambda given: given if given.stride() == strides else given.new_empty_strided(shape, strides).copy_(given)


def _overlaps(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether elements may share memory, as in an expanded tensor, so that other values would not fit."""
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False
