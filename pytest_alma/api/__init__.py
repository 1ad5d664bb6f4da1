"""Benchmarks without pytest, on the same engine, with the names that alma-torch uses."""

from .benchmarking import benchmark_model
from .config import BenchmarkConfig, ConversionOption
from .entries import display_all_results, save_dict_to_json
from .scripts import load_model, parse_benchmark_args, setup_device, setup_logging

__all__ = [
    "BenchmarkConfig",
    "ConversionOption",
    "benchmark_model",
    "display_all_results",
    "load_model",
    "parse_benchmark_args",
    "save_dict_to_json",
    "setup_device",
    "setup_logging",
]
