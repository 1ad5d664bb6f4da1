"""Memory formats."""

import torch
from torch import nn

from ...errors import Unavailable
from ...worker.context import Context

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def channels_last(model: nn.Module, context: Context) -> nn.Module:
    weights = [weight for weight in model.parameters() if weight.dim() in _FORMATS]
    if not weights:
        raise Unavailable("the model has no 2D or 3D convolution, so channels-last would change nothing")
    reorder_weights(model)
    context.record_edit("channels_last")
    ranks = {weight.dim() for weight in weights}
    context.adapter.map_inputs(lambda tensor: _reordered(tensor) if tensor.dim() in ranks else tensor)
    context.verify(lambda _: f"{len(weights)} weights are channels-last")
    return model


def reorder_weights(model: nn.Module) -> nn.Module:
    for weight in model.parameters():
        if weight.dim() in _FORMATS:
            weight.data = _reordered(weight.data)
    return model


def _reordered(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(memory_format=_FORMATS[tensor.dim()])
