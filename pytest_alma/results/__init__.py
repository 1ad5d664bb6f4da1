"""What was measured: the result, its metrics and cautions, and the file that holds it."""

from .result import (
    DEFAULT_ERROR_BUDGET,
    Arrivals,
    Comparison,
    FigureChange,
    FigureOutcome,
    Interval,
    Latency,
    Machine,
    OperatorChange,
    Phase,
    RateRun,
    Result,
    Round,
    Source,
    Status,
    Verdict,
)

__all__ = [
    "DEFAULT_ERROR_BUDGET",
    "Arrivals",
    "Comparison",
    "FigureChange",
    "FigureOutcome",
    "Interval",
    "Latency",
    "Machine",
    "OperatorChange",
    "Phase",
    "RateRun",
    "Result",
    "Round",
    "Source",
    "Status",
    "Verdict",
]
