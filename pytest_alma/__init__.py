"""Convert, check and time PyTorch models in pytest."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import ConversionError, LimitExceeded, OutputMismatch, ThroughputRegression, UnsupportedInput, UsageError

if TYPE_CHECKING:
    from .api.benchmarking import benchmark_model, display_all_results, save_dict_to_json
    from .api.config import BenchmarkConfig, ConversionOption
    from .api.scripts import load_model, parse_benchmark_args, setup_device, setup_logging
    from .conversions.registry import register_step
    from .jobs.lazyload import lazyload
    from .results import Result
    from .saved.loading import load
    from .tasks.preparing import prepare

# pytest imports this package at every start, so these names load on first use.
_HOMES = {
    **dict.fromkeys(("benchmark_model", "display_all_results", "save_dict_to_json"), ".api.benchmarking"),
    **dict.fromkeys(("BenchmarkConfig", "ConversionOption"), ".api.config"),
    **dict.fromkeys(("load_model", "parse_benchmark_args", "setup_device", "setup_logging"), ".api.scripts"),
    "Result": ".results",
    "lazyload": ".jobs.lazyload",
    "load": ".saved.loading",
    "prepare": ".tasks.preparing",
    "register_step": ".conversions.registry",
}

__all__ = [
    "BenchmarkConfig",
    "ConversionError",
    "ConversionOption",
    "LimitExceeded",
    "OutputMismatch",
    "Result",
    "ThroughputRegression",
    "UnsupportedInput",
    "UsageError",
    "benchmark_model",
    "display_all_results",
    "lazyload",
    "load",
    "load_model",
    "parse_benchmark_args",
    "prepare",
    "register_step",
    "save_dict_to_json",
    "setup_device",
    "setup_logging",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
