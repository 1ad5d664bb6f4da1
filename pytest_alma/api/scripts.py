"""The helpers that alma-torch's example scripts call around `benchmark_model`."""

from __future__ import annotations

import argparse
import logging
import os
import pdb
import sys
import traceback
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any

from ..errors import UsageError
from .config import BenchmarkConfig, ConversionOption, chosen, device_override


def parse_benchmark_args() -> tuple[argparse.Namespace, list[ConversionOption]]:
    """Read alma-torch's flags from the command line. The conversions are also in `args.conversions`."""
    parser = argparse.ArgumentParser(description="Benchmark conversions of a PyTorch model.")
    parser.add_argument("--conversions", default="*", help="names, ids, globs or @groups, with commas (default: all)")
    parser.add_argument("--batch-size", type=int, default=64, help="samples in one call (default: 64)")
    parser.add_argument("--n-samples", type=int, default=2048, help="the least number to time (default: 2048)")
    parser.add_argument("--model-path", type=Path, help="a file of weights, for the script to load")
    parser.add_argument("--data-dir", help="a folder of samples, for the script to load")
    parser.add_argument("--no-cuda", action="store_true", help="do not use CUDA")
    parser.add_argument("--no-mps", action="store_true", help="do not use MPS")
    parser.add_argument("--no-device-override", action="store_true", help="move no conversion to another device")
    parser.add_argument("--ipdb", action="store_true", help="open pdb on an uncaught exception")
    args = parser.parse_args()
    try:
        args.conversions = [ConversionOption(conversion.name) for conversion in chosen(args.conversions.split(","))]
    except UsageError as error:
        parser.error(f"--conversions: {error}")
    if args.ipdb:
        sys.excepthook = _debug
    return args, args.conversions


def setup_logging(log_file: str | os.PathLike[str] | None = None, level: str = "INFO") -> None:
    """Send the script's own logging to stderr, and to a file if one is named."""
    to_file = [logging.FileHandler(log_file, encoding="utf-8")] if log_file else []
    logging.basicConfig(level=level, handlers=[logging.StreamHandler(), *to_file], force=True)


def setup_device(
    current_device: Any = None,
    allow_cuda: bool = True,
    allow_mps: bool = True,
    allow_device_override: bool = True,
    selected_conversion: ConversionOption | None = None,
) -> Any:
    """The best allowed `torch.device`, or the conversion's override. `current_device` has no say, as in alma-torch."""
    override = device_override(selected_conversion) if allow_device_override else None
    return BenchmarkConfig(device=override, allow_cuda=allow_cuda, allow_mps=allow_mps).device


def load_model(
    model_path: str | os.PathLike[str],
    device: Any,
    logger: object = None,
    modelArchitecture: Callable[[], Any] | None = None,
) -> Any:
    """Load a TorchScript file, or a state dict that fits `modelArchitecture()` exactly. Nothing is logged."""
    import torch

    if _is_torchscript(model_path):
        return torch.jit.load(model_path, map_location=device).eval()
    weights = torch.load(model_path, map_location=device, weights_only=True)
    if modelArchitecture is None:
        raise UsageError(f"{model_path} holds only weights. Pass the model's class as modelArchitecture.")
    model = modelArchitecture()
    model.load_state_dict(weights)
    return model.to(device).eval()


def _is_torchscript(path: str | os.PathLike[str]) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _debug(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    traceback.print_exception(kind, error, trace)
    pdb.post_mortem(trace)
