"""Count a call's samples where the first dimension is not the batch, or say that it may not be."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from ..jobs import trees
from ..jobs.calls import Call


class Counter(NamedTuple):
    """`what` names the things that `of` counts in a call."""

    of: Callable[[Call], int]
    what: str


def inferred(model: nn.Module, call: Call) -> Counter | None:
    """Only where torch's own types or layers show it. None leaves the first dimension as the batch."""
    if isinstance(_first_input(call), PackedSequence):
        return Counter(lambda one: int(_first_input(one).batch_sizes[0]), "the sequences of the packed input")
    telling = [part for part in model.modules() if _is_sequence_first(part) or isinstance(part, nn.EmbeddingBag)]
    if not telling or not call.tensors():
        return None
    found: list[Counter | None] = []

    def watch(layer: nn.Module, args: Any, kwargs: Any) -> None:
        given = trees.tensors((args, kwargs))
        found.append(_bags(layer, given, call) if isinstance(layer, nn.EmbeddingBag) else _columns(given, call))

    # If the model rejects its inputs, that shows again where there is more to say about it.
    with ExitStack() as hooks, suppress(Exception):
        for layer in telling:
            hooks.enter_context(layer.register_forward_pre_hook(watch, with_kwargs=True))
        call.on(model)
    return found[0] if found else None


def doubt(call: Call, outputs: Any) -> str | None:
    """What speaks against the first dimension being the batch."""
    size = call.batch_size()
    if size is None or not call.arrays():
        return None
    first = next(iter((*call.args, *call.kwargs.values())))
    if isinstance(first, list) and first and all(map(trees.is_array, first)):
        return f"the first input is a list of {len(first)} tensors, which may be one sample each"
    if any(_is_boundaries(tensor, size) for tensor in call.tensors()):
        return "another input looks like the boundaries of sequences that are packed into it"
    shapes = [leaf.shape for _, leaf in trees.leaves(outputs) if _is_plain_array(leaf)]
    # Rows may be flattened with time steps, and a recurrent state has its layers first.
    fitting = (shape[0] % size == 0 or (len(shape) == 3 and shape[1] == size) for shape in shapes)
    if shapes and not any(fitting) and not (isinstance(outputs, list) and len(outputs) == size):
        return f"the output has {shapes[0][0]} rows"
    return None


def _first_input(call: Call) -> Any:
    """A loss function gets the whole batch, with the input inside it."""
    first = next(iter((*call.args, *call.kwargs.values())), None)
    if isinstance(first, tuple | list | Mapping) and not isinstance(first, PackedSequence):
        return next(iter(first.values() if isinstance(first, Mapping) else first), None)
    return first


def _is_sequence_first(layer: nn.Module) -> bool:
    return isinstance(layer, nn.RNNBase | nn.MultiheadAttention) and not layer.batch_first


def _columns(given: list[torch.Tensor], call: Call) -> Counter | None:
    """A sequence-first layer that gets the input's two leading dimensions in their order."""
    shape = call.tensors()[0].shape
    if len(shape) < 2 or given[0].ndim != 3 or given[0].shape[:2] != shape[:2] or shape[0] == shape[1]:
        return None
    return Counter(lambda one: one.tensors()[0].shape[1], "the second dimension, as the model is sequence-first")


def _bags(layer: nn.EmbeddingBag, given: list[torch.Tensor], call: Call) -> Counter | None:
    """A bag layer that gets the first input as it is, and another one as its offsets."""
    inputs = call.tensors()
    if len(given) < 2 or given[0].ndim != 1 or given[0].shape != inputs[0].shape:
        return None
    position = next((i for i, one in enumerate(inputs) if i and one.tolist() == given[1].tolist()), None)
    if position is None:
        return None
    ends = int(layer.include_last_offset)
    return Counter(lambda one: len(one.tensors()[position]) - ends, "the bags that the offsets mark")


def _is_boundaries(tensor: torch.Tensor, total: int) -> bool:
    if tensor.is_nested or tensor.ndim != 1 or tensor.is_floating_point() or not 2 <= len(tensor) < total:
        return False
    values = tensor.tolist()
    return bool(values[0] == 0 and values[-1] == total and values == sorted(values))


def _is_plain_array(leaf: Any) -> bool:
    return trees.is_array(leaf) and not getattr(leaf, "is_nested", False) and leaf.ndim > 0
