"""Convert, check and time PyTorch models in pytest."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import ConversionError, LimitExceeded, OutputMismatch, ThroughputRegression, UnsupportedInput, UsageError

if TYPE_CHECKING:
    from .api import (
        BenchmarkConfig,
        ConversionOption,
        benchmark_model,
        display_all_results,
        load_model,
        parse_benchmark_args,
        save_dict_to_json,
        setup_device,
        setup_logging,
    )
    from .conversions.registry import register_step
    from .jobs.lazyload import lazyload
    from .results import Result
    from .saved.loading import load

# pytest imports this package at every start, so these names, and those of `api`, load on first use.
_HOMES = {
    "Result": ".results",
    "lazyload": ".jobs.lazyload",
    "load": ".saved.loading",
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
    "register_step",
    "save_dict_to_json",
    "setup_device",
    "setup_logging",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, ".api"), __name__), name)
