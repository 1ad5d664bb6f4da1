"""Convert, check and time PyTorch models in pytest."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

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
    from .errors import (
        ConversionError,
        LimitExceeded,
        OutputMismatch,
        ThroughputRegression,
        UnsupportedInput,
        UsageError,
    )
    from .jobs.lazyload import lazyload
    from .results import Result
    from .saved.loading import load

# pytest imports this package at every start, so each name loads on first use.
_HOMES = {
    "BenchmarkConfig": ".api",
    "ConversionError": ".errors",
    "ConversionOption": ".api",
    "LimitExceeded": ".errors",
    "OutputMismatch": ".errors",
    "Result": ".results",
    "ThroughputRegression": ".errors",
    "UnsupportedInput": ".errors",
    "UsageError": ".errors",
    "benchmark_model": ".api",
    "display_all_results": ".api",
    "lazyload": ".jobs.lazyload",
    "load": ".saved.loading",
    "load_model": ".api",
    "parse_benchmark_args": ".api",
    "register_step": ".conversions.registry",
    "save_dict_to_json": ".api",
    "setup_device": ".api",
    "setup_logging": ".api",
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
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
