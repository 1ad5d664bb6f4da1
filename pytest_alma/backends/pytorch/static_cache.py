"""A key-value cache of a fixed size, which gives every step of decoding the same shapes."""

from torch import nn

from ...scenarios.generation.generating import Generating
from ...worker.context import Context


def static_cache(model: nn.Module, context: Context) -> nn.Module:
    Generating.of(context).static_cache = True
    return model
