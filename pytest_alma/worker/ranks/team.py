"""One rank's bond with the others: the process group, and a way to agree on a number."""

from __future__ import annotations

import datetime
import os

import psutil
import torch
import torch.distributed as dist

from ...errors import Unavailable
from ...jobs.job import Job

# The parent enforces the item's timeout, and stops all ranks while another side works.
_NEVER = datetime.timedelta(days=30)


class Team:
    """Creating it joins the default process group, and waits for the other ranks."""

    def __init__(self, job: Job) -> None:
        assert job.rank is not None
        self.rank, self.count = job.rank.number, job.settings.processes
        self.device = device = torch.device(job.device)
        backend = "nccl" if device.type == "cuda" else "gloo"
        if not dist.is_available() or not dist.is_backend_available(backend):
            raise Unavailable(f"this build of torch has no {backend} backend for torch.distributed")
        os.environ.update(self._variables(device))
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group(
            backend,
            store=dist.FileStore(str(job.rank.meeting_file), self.count),
            rank=self.rank,
            world_size=self.count,
            timeout=_NEVER,
            device_id=device if device.type == "cuda" else None,
        )
        # Apart from the model's collectives, so that a rank that skips one of those cannot be paired with these.
        self._own_group = dist.new_group(backend="gloo", timeout=_NEVER)

    def each(self, value: float) -> list[float]:
        """Every rank's value, once all of them have asked."""
        values = torch.zeros(self.count, dtype=torch.float64, device="cpu")
        values[self.rank] = value
        dist.all_reduce(values, group=self._own_group)
        return values.tolist()

    def largest(self, value: float) -> float:
        return max(self.each(value))

    def _variables(self, device: torch.device) -> dict[str, str]:
        """Those that torchrun sets, and those that keep all traffic on this machine."""
        interfaces = psutil.net_if_addrs().items()
        loopback = next((name for name, own in interfaces if any(one.address == "127.0.0.1" for one in own)), None)
        if loopback is None:
            raise Unavailable("ranks talk over the loopback interface, and this machine has none with 127.0.0.1")
        return {
            **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(self.count)),
            "RANK": str(self.rank),
            "LOCAL_RANK": str(self.rank if device.index is None else device.index),
            # Its monitor would take a rank that is stopped between turns for a hung one.
            "TORCH_NCCL_ENABLE_MONITORING": "0",
        }
