"""What this machine has. torch is imported only to ask about accelerators."""

from __future__ import annotations

import math
import os
import platform
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import platformdirs

from ..results import Machine

ACCELERATORS = ("cuda", "xpu", "mps")


def device_type(device: str) -> str:
    return device.partition(":")[0]


@cache
def device_count(kind: str) -> int:
    if kind == "cpu":
        return 1
    if kind == "xla":
        return int(installed_version("torch-xla") is not None)
    import torch

    # Unlike is_available(), counting leaves CUDA uninitialised.
    return int(_mps_works() if kind == "mps" else getattr(torch, kind).device_count())


def _mps_works() -> bool:
    """Hosted macOS runners are virtual machines that report MPS, and then have no memory on it."""
    import torch

    if not torch.backends.mps.is_available():
        return False
    try:
        torch.ones(1, dtype=torch.float32, device="mps").cpu()
    except RuntimeError:
        return False
    return True


def has_device(device: str) -> bool:
    kind, _, index = device.partition(":")
    return device_count(kind) > int(index or 0)


def best_device() -> str:
    return next((kind for kind in ACCELERATORS if has_device(kind)), "cpu")


@cache
def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def versions(distributions: Iterable[str]) -> dict[str, str]:
    found = {name: installed_version(name) for name in ("pytest-alma", "torch", *distributions)}
    return {"python": platform.python_version()} | {name: version for name, version in found.items() if version}


def allowed_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def allowed_cpus() -> int:
    """The cores that this process may run on, capped by its container's CPU quota."""
    quotas = [max(1, math.floor(quota)) for quota in map(cpu_quota, control_groups()) if quota]
    return min([len(allowed_cores()), *quotas])


def control_groups(root: Path = Path("/")) -> Iterator[Path]:
    """The folders of this process's CPU control group and its ancestors, for cgroup v1 and v2."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                relative = Path(group.lstrip("/"))
                for folder in (relative, *relative.parents):
                    yield root / "sys/fs/cgroup" / controllers / folder


def cpu_quota(group: Path) -> float | None:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in files for word in (group / name).read_text().split())
            return quota / period if quota > 0 else None
    return None


@cache
def cpu_name() -> str:
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
        # Virtual machines give one name to several generations; the numbers tell them apart.
        if "model name" in facts and "cpu family" in facts:
            return f"{facts['model name']} (family {facts['cpu family']}, model {facts.get('model')})"
        if "CPU part" in facts:
            return f"Arm (implementer {facts.get('CPU implementer')}, part {facts['CPU part']})"
    if platform.system() == "Darwin":
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    return platform.processor() or platform.machine()


def describe() -> Machine:
    return Machine(platform.node(), platform.system(), platform.machine(), cpu_name(), allowed_cpus())


def cache_folder() -> Path:
    """Where builds are kept between runs: PYTEST_ALMA_CACHE, or else the user's cache folder."""
    folder = Path(os.environ.get("PYTEST_ALMA_CACHE") or platformdirs.user_cache_dir("pytest-alma")).absolute()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        return folder
    # Containers often run as a user without a home.
    folder = Path(tempfile.gettempdir(), f"pytest-alma-cache-{getattr(os, 'getuid', str)()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder
