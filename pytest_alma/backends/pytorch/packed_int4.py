"""torch orders int4 weights for the processor's vector width. A file holds them row by row, two to a byte."""

from __future__ import annotations

import math
from functools import lru_cache

import torch


def is_packed(owner: torch.Tensor, part: str) -> bool:
    """Whether this inner tensor of torchao's or quanto's weight is in the processor's order."""
    known = (("Int4OpaqueTensor", "qdata"), ("TinyGemmPackedTensor", "_data"))
    return owner.device.type == "cpu" and (type(owner).__name__, part) in known


def in_rows(packed: torch.Tensor) -> torch.Tensor:
    rows, columns = packed.shape[0], 2 * packed.shape[1]
    values = packed.new_empty(rows * columns)
    values[_origins(rows, columns)] = _halves(packed).flatten()
    return (values[::2] | values[1::2] << 4).reshape(packed.shape)


def for_this_processor(stored: torch.Tensor) -> torch.Tensor:
    return _packed(_halves(stored))


@lru_cache(maxsize=1)
def _origins(rows: int, columns: int) -> torch.Tensor:
    """Where each packed value came from. torch cannot unpack, so it packs the positions, a hex digit at a time."""
    positions = torch.arange(rows * columns).reshape(rows, columns)
    origins = torch.zeros_like(positions)
    for shift in range(0, math.ceil(math.log2(rows * columns)), 4):
        origins |= _halves(_packed(positions >> shift & 15)).long() << shift
    return origins.flatten()


def _packed(values: torch.Tensor) -> torch.Tensor:
    return torch._convert_weight_to_int4pack_for_cpu(values.int(), 1)


def _halves(packed: torch.Tensor) -> torch.Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1)
