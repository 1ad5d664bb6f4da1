"""The positions that an attention mask hides, and the outputs whose dimensions line up with them.

Shapes alone cannot tell: a classifier may have as many classes as its input has tokens. So the unconverted model is
called with other tokens at the hidden positions, and an output lines up if it changes there and nowhere else.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from itertools import permutations
from typing import Any

import torch
from torch import nn

from ...jobs import trees
from ...jobs.calls import Call
from .snapshots import Snapshot

# For each output that lines up, its dimensions of samples and of positions.
Axes = dict[str, tuple[int, int]]

_MASK = "attention_mask"
_TOKENS = ("input_ids", "inputs_embeds")
_CHANGED = 1e-4


def visible(call: Call, model: Callable[..., Any]) -> torch.Tensor | None:
    """The call's attention mask, if it has one of ones and zeros that hides something."""
    mask = _by_name(call, model).get(_MASK)
    if mask is None or mask.ndim != 2 or not ((mask == 0) | (mask == 1)).all() or mask.all() or not mask.any():
        return None
    return mask.bool().cpu()


def masks_of(calls: Sequence[Call], model: Callable[..., Any]) -> dict[int, torch.Tensor]:
    """By the positions of the calls that hide something."""
    return {at: mask for at, call in enumerate(calls) if (mask := visible(call, model)) is not None}


def axes_of(
    calls: Sequence[Call],
    model: Callable[..., Any],
    answers: Mapping[int, Snapshot],
    answer: Callable[[Call], Snapshot],
) -> Axes:
    """`answers` are the model's to the calls at these positions. The one that hides most is made with other padding."""
    masks = {at: mask for at, mask in masks_of(calls, model).items() if at in answers}
    at = max(masks, key=lambda at: int((~masks[at]).sum()), default=None)
    if at is None or (other := _with_other_padding(calls[at], model, masks[at])) is None:
        return {}
    try:
        after = answer(other)
    except Exception:
        return {}  # our call need not suit the model
    return _lined_up(answers[at], after, masks[at])


def _with_other_padding(call: Call, model: Callable[..., Any], shown: torch.Tensor) -> Call | None:
    """The call with a visible token in each hidden position. None if no input has the mask's positions."""
    fitting = {
        name: tensor
        for name, tensor in _by_name(call, model).items()
        if tensor.shape[:2] == shown.shape and not any(word in name for word in ("mask", "decoder", "label"))
    }
    tokens = next((fitting[name] for name in (*_TOKENS, *fitting) if name in fitting), None)
    if tokens is None:
        return None
    changed, shown = tokens.clone(), shown.to(tokens.device)
    seen = tokens[shown]
    changed[~shown] = seen[len(seen) // 2]
    return call.map_tensors(lambda tensor: changed if tensor is tokens else tensor)


def with_other_mask(call: Call, model: Callable[..., Any]) -> Call | None:
    """The call with nothing hidden, or with one position hidden if nothing was. None if it has no mask."""
    mask = _by_name(call, model).get(_MASK)
    if mask is None or mask.ndim != 2:
        return None
    other = torch.ones_like(mask)
    other[0, -1] = not mask.all()
    return call.map_tensors(lambda tensor: other if tensor is mask else tensor)


def _lined_up(before: Snapshot, after: Snapshot, shown: torch.Tensor) -> Axes:
    """From the outputs with the given padding, and with other padding."""
    found = {}
    for name, old in before.items():
        new: Any = after.get(name)
        if not (_is_dense(old) and _is_dense(new)) or old.shape != new.shape:
            continue
        fitting = [(a, b) for a, b in permutations(range(old.ndim), 2) if (old.shape[a], old.shape[b]) == shown.shape]
        if not fitting:
            continue
        changed = _changed(old, new)
        sure = [axes for axes in fitting if not changed.movedim(axes, (0, 1))[shown].any()]
        if changed.any() and len(sure) == 1:
            found[name] = sure[0]
    return found


def without_hidden(value: Any, axes: tuple[int, int], shown: torch.Tensor) -> Any:
    """A row for each visible position. A value that does not fit stays as it is."""
    if not _is_dense(value) or value.ndim <= max(axes) or tuple(value.shape[axis] for axis in axes) != shown.shape:
        return value
    return value.movedim(axes, (0, 1))[shown]


def input_names(call: Call, model: Callable[..., Any]) -> list[str]:
    """A distinct name for each of the call's tensors. Under these, flat inputs can be given to the functions above."""
    call = call.map_tensors(torch.Tensor.detach)  # one tensor may be given twice
    names = {id(tensor): name for name, tensor in _by_name(call, model).items()}
    return [names.get(id(tensor), f"input {position}") for position, tensor in enumerate(call.tensors())]


def _changed(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    if not old.is_floating_point():
        return old != new
    typical = float(old.flatten()[:: max(1, old.numel() // 1000)].abs().nan_to_num(0, 0).median())
    return ~torch.isclose(old, new, rtol=_CHANGED, atol=_CHANGED * typical, equal_nan=True)


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_sparse


def _by_name(call: Call, model: Callable[..., Any]) -> dict[str, torch.Tensor]:
    """The call's tensors under the names of their parameters or keys. A name that two have is left out."""
    try:
        parameters = inspect.signature(model.forward if isinstance(model, nn.Module) else model).parameters.values()
        names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError):
        names = []
    positional = {names[index] if index < len(names) else index: value for index, value in enumerate(call.args)}
    found = [(path.rpartition(".")[2], leaf) for path, leaf in trees.leaves(positional | call.kwargs)]
    every = [name for name, _ in found]
    return {name: leaf for name, leaf in found if isinstance(leaf, torch.Tensor) and every.count(name) == 1}
