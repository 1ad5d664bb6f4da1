"""Read and fill a tensor of which each rank holds a share."""

from __future__ import annotations

import sys
from typing import Any

import torch


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """If it is shared out, every rank must ask."""
    shared: Any = tensor
    return shared.full_tensor() if _is_shared_out(tensor) else tensor


def cut_like(tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """The whole `value`, which every rank has, in a form that can be copied into `tensor`."""
    if not _is_shared_out(tensor):
        return value
    from torch.distributed.tensor import distribute_tensor

    shared: Any = tensor
    return distribute_tensor(value, shared.device_mesh, shared.placements, src_data_rank=None)


def _is_shared_out(tensor: torch.Tensor) -> bool:
    """DTensor is slow to import, and without that import there is none."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))
