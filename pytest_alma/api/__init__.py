"""Benchmarks without pytest, on the same engine, with the names that alma-torch uses."""

from .config import BenchmarkConfig
from .entries import display_all_results, save_dict_to_json
from .running import benchmark_model

__all__ = ["BenchmarkConfig", "benchmark_model", "display_all_results", "save_dict_to_json"]
