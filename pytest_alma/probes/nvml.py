"""What NVIDIA's management library knows about a GPU. Without nvidia-ml-py, nothing is known."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cache
from typing import Any

import torch

_THROTTLE_REASONS = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20 | 0x40: "temperature",
    0x80: "power brake",
}


def process_memory(device: torch.device) -> int | None:
    """None also where the driver hides this process, as it does in some containers."""
    with suppress(Exception):
        library, handle = _open(device)
        for process in library.nvmlDeviceGetComputeRunningProcesses(handle):
            if process.pid == os.getpid():
                return int(process.usedGpuMemory)
    return None


def throttle_reasons(device: torch.device) -> list[str]:
    with suppress(Exception):
        library, handle = _open(device)
        active = library.nvmlDeviceGetCurrentClocksEventReasons(handle)
        return [name for bits, name in _THROTTLE_REASONS.items() if active & bits]
    return []


@cache
def _open(device: torch.device) -> tuple[Any, Any]:
    import pynvml

    pynvml.nvmlInit()
    # NVML ignores CUDA_VISIBLE_DEVICES, so an index could name another card.
    return pynvml, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
