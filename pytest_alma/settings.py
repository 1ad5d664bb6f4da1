"""Each setting, defined once. The marker, flags, ini keys and BenchmarkConfig derive from this."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from fractions import Fraction
from numbers import Integral, Real
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from .errors import UsageError, suggestion


class Kind(NamedTuple):
    """The values that a setting takes. `ini_type` is None for those that cannot be written as text.

    `units` gives the worth of each unit that may follow a number.
    """

    expected: str
    accepts: Callable[[Any], bool]
    ini_type: Literal["bool", "int", "float", "string"] | None
    units: Mapping[str, Fraction | int] = MappingProxyType({})


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and not math.isnan(value)


def _is_count(value: Any, least: int = 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _is_device(value: Any) -> bool:
    return bool(re.fullmatch(r"cpu|mps|xla|(cuda|xpu)(:\d+)?", str(value)))


def _is_batches(value: Any) -> bool:
    return (isinstance(value, Iterable) or hasattr(value, "__getitem__")) and not isinstance(value, Mapping | str)


def _is_names(value: Any) -> bool:
    names = value if isinstance(value, list | tuple) else [value]
    return bool(names) and all((isinstance(name, str) and name) or _is_count(name, least=0) for name in names)


def _is_parts(value: Any) -> bool:
    if isinstance(value, Mapping):
        return _is_names(list(value)) and all(isinstance(name, str) for name in value.values())
    return _is_names(value)


SWITCH = Kind("true or false", lambda v: isinstance(v, bool), "bool")
COUNT = Kind("a whole number of at least 1", _is_count, "int")
POSITIVE = Kind("a number above 0", lambda v: _is_number(v) and 0 < v < math.inf, "float")
NOT_NEGATIVE = Kind("a number of at least 0", lambda v: _is_number(v) and v >= 0, "float")
RATE = NOT_NEGATIVE._replace(expected="a plain number of samples per second, at least 0")
FACTOR = NOT_NEGATIVE._replace(expected="a factor of at least 0, such as 1.5", units={"x": 1})
SECONDS = POSITIVE._replace(
    expected="a time above 0: seconds, or a number with us, ms, s, min or h, such as 20ms",
    units={"us": Fraction(1, 10**6), "ms": Fraction(1, 1000), "s": 1, "min": 60, "h": 3600},
)
BYTES = POSITIVE._replace(
    expected="a size above 0: bytes, or a number with kB, MB, GB, KiB, MiB or GiB, such as 500MB",
    units={"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30},
)
FRACTION = Kind(
    "a fraction from 0 to below 1 (0.05 is 5%)",
    lambda v: _is_number(v) and 0 <= v < 1,
    "float",
    {"%": Fraction(1, 100)},
)
SHARE = FRACTION._replace(expected="a share from 0 to 1 (0.95 is 95%)", accepts=lambda v: _is_number(v) and 0 <= v <= 1)
DEVICE = Kind("cpu, cuda, cuda:N, mps, xpu or xla", _is_device, "string")
TIMER = Kind("auto, cuda-events or wall", lambda v: v in ("auto", "cuda-events", "wall"), "string")
WARMUP = Kind("auto or a number of calls", lambda v: v == "auto" or _is_count(v, least=0), "string")
BATCH_SIZE = Kind("auto or a whole number of at least 1", lambda v: v == "auto" or _is_count(v), "string")
REQUEST_RATE = Kind(
    "auto or a number of calls per second above 0", lambda v: v == "auto" or POSITIVE.accepts(v), "string"
)
NAMES = Kind("one or more names, such as ['logits']", _is_names, "string")
PARTS = Kind("auto, names such as ['unet'], or a mapping such as {'unet': 'OPENVINO'}", _is_parts, "string")
FUNCTION = Kind("a function from a batch to the model's input", callable, None)
SCORING = Kind("a function from a model to a number", callable, None)
BATCHES = Kind("a DataLoader or another iterable of batches", _is_batches, None)
FIGURES = Kind(
    "a limit for each figure, such as {'peak_memory': 0.1} or peak_memory=0.1,graph_breaks=0",
    lambda v: isinstance(v, Mapping),
    "string",
)
NUMBER = Kind("a number", lambda v: _is_number(v) and math.isfinite(v), "float")


class Definition(NamedTuple):
    kind: Kind
    help: str
    command_line_first: bool = False
    per_conversion: bool = False
    sweeps: bool = False


def _setting(default: Any, kind: Kind, help: str, **traits: bool) -> Any:
    return field(default=default, metadata={"definition": Definition(kind, help, **traits)})


def _execution(default: Any, kind: Kind, help: str) -> Any:
    return _setting(default, kind, help, command_line_first=True)


def _limit(default: Any, kind: Kind, help: str) -> Any:
    return _setting(default, kind, help, per_conversion=True)


@dataclass(frozen=True, eq=False, repr=False)
class Settings:
    """The settings of one item, with every layer and mapping resolved."""

    device: str | None = _execution(None, DEVICE, "where the model runs (default: the best present)")
    allow_device_override: bool = _setting(True, SWITCH, "run a conversion elsewhere if it cannot use the device")
    batch_size: int | Literal["auto"] | None = _setting(
        None, BATCH_SIZE, "cut or repeat the inputs to this size; auto finds the best", sweeps=True
    )
    samples_per_call: int | None = _setting(None, COUNT, "samples in one call (default: the batch size)")
    max_batches: int = _setting(8, COUNT, "batches drawn from all over the loader (default: 8)")
    max_shapes: int = _setting(4, COUNT, "input shapes used without dynamic_shapes (default: 4)")
    n_samples: int | None = _setting(None, COUNT, "the least number of samples to time")
    warmup: int | Literal["auto"] = _setting("auto", WARMUP, "untimed calls before timing (default: until stable)")
    max_time: float = _execution(5.0, SECONDS, "seconds to spend on timing (default: 5, and 20 in generation)")
    threads: int | None = _execution(None, COUNT, "threads for every runtime (default: the CPUs allowed)")
    callers: int = _setting(1, COUNT, "threads that call the model at once", sweeps=True)
    request_rate: float | Literal["auto"] | None = _setting(
        None,
        REQUEST_RATE,
        "calls per second that arrive at random; auto finds the most within max_latency",
        sweeps=True,
    )
    processes: int = _setting(1, COUNT, "ranks that run the model together, one device each", sweeps=True)
    timer: str = _execution("auto", TIMER, "auto, cuda-events or wall")
    tf32: bool = _setting(False, SWITCH, "let every runtime use TF32 on CUDA")
    dynamic_shapes: bool = _setting(False, SWITCH, "build one model for all input shapes")
    cold_cache: bool = _setting(False, SWITCH, "convert with empty compile caches")
    parts: Literal["auto"] | Sequence[str] | Mapping[str, str] | None = _setting(
        None, PARTS, "the modules to convert: auto, names or globs, or unet=OPENVINO (default: auto for a pipeline)"
    )
    keep: Sequence[str] | None = _setting(None, NAMES, "names or globs of modules that stay as they are")
    inputs: Callable[[Any], Any] | None = _setting(None, FUNCTION, "a function from a batch to the model's input")
    check: bool = _setting(True, SWITCH, "compare outputs with the unconverted model's")
    outputs: Sequence[str] | None = _setting(None, NAMES, "the outputs to compare, by name (default: all)")
    calibration: Iterable[Any] | None = _setting(None, BATCHES, "the batches that calibrate a quantised model")
    metric: Callable[[Any], Any] | None = _setting(None, SCORING, "a function that scores a model; higher is better")
    max_metric_drop: float | None = _limit(None, NOT_NEGATIVE, "fail if the metric is further below eager's than this")
    min_metric: float | None = _limit(None, NUMBER, "fail below this value of the metric")
    tolerance: float | None = _limit(None, NOT_NEGATIVE, "the output error allowed (default: by precision)")
    min_throughput: float | None = _limit(None, RATE, "fail below this many samples per second")
    min_speedup: float | None = _limit(None, FACTOR, "fail below this speed-up over eager")
    max_latency: float | None = _limit(None, SECONDS, "fail if the p99 time of a call is above this, such as 20ms")
    max_time_to_first_token: float | None = _limit(None, SECONDS, "fail if the first token's p99 time is above this")
    min_token_agreement: float | None = _limit(None, SHARE, "fail below this share of tokens that match eager's")
    max_memory: float | None = _limit(None, BYTES, "fail if peak memory on the device is above this, such as 500MB")
    max_load_time: float | None = _limit(None, SECONDS, "fail if the saved model takes longer to start and answer")
    max_regression: float = _limit(0.05, FRACTION, "the drop in throughput that the gate allows (default: 0.05)")
    gate_on: Mapping[str, float] | None = _setting(
        None, FIGURES, "limits on other figures in the gate, such as peak_memory=0.1,graph_breaks=0"
    )
    search_time: float = _execution(300.0, SECONDS, "seconds in which AUTO finds its conversion (default: 300)")
    timeout: float = _execution(600.0, SECONDS, "seconds for one item, conversion included (default: 600)")
    isolate: bool = _execution(True, SWITCH, "run in a worker process; false is for debuggers")
    fail_on_error: bool = _setting(True, SWITCH, "if false, a conversion that breaks is an xfail")

    def metric_limit(self, reference: float) -> float | None:
        """The least value of the metric that passes, given the unconverted model's."""
        by_drop = None if self.max_metric_drop is None else reference - self.max_metric_drop
        bounds = [bound for bound in (by_drop, self.min_metric) if bound is not None]
        # A drop of exactly the limit passes, also when the metric is a rounded float32.
        return max(bounds) - 2e-7 * abs(max(bounds)) if bounds else None


DEFINITIONS: dict[str, Definition] = {entry.name: entry.metadata["definition"] for entry in fields(Settings)}

# What stands before a swept setting's value in an item's id and a row's label, in their order.
SWEEP_LABELS = {"batch_size": "bs", "callers": "callers", "request_rate": "rate", "processes": "ranks"}


def from_text(name: str, text: str) -> Any:
    """The checked value of a setting as it is written in a flag or an ini file."""
    if DEFINITIONS[name].kind in (NAMES, PARTS):
        words = text.replace(",", " ").split()
        is_mapping = DEFINITIONS[name].kind is PARTS and any("=" in word for word in words)
        return _checked_value(name, dict(word.partition("=")[::2] for word in words) if is_mapping else words)
    if DEFINITIONS[name].kind is FIGURES:
        return _checked_value(name, text)
    word = text.strip().lower()
    if DEFINITIONS[name].kind is SWITCH:
        truths = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
        return _checked_value(name, truths.get(word, text))
    for number_type in (int, float):
        try:
            number = number_type(word)
        except ValueError:
            continue
        return _checked_value(name, number)
    return _checked_value(name, word if DEFINITIONS[name].kind.accepts(word) else text.strip())


def checked(given: Mapping[str, Any], *, sweeps: bool = False) -> dict[str, Any]:
    """Validate one layer of settings. Lists of values pass only with `sweeps`."""
    return {name: _checked_setting(name, value, sweeps) for name, value in given.items()}


def resolve(
    conversion: str,
    nearest_first: Iterable[Mapping[str, Any]],
    command_line: Mapping[str, Any],
    ini: Mapping[str, Any],
) -> Settings:
    """Merge checked layers for one conversion. A mapping that does not match it leaves the next layer."""
    from .conversions.selectors import look_up

    overriding = {name: value for name, value in command_line.items() if DEFINITIONS[name].command_line_first}
    values: dict[str, Any] = {}
    for layer in (overriding, *nearest_first, command_line, ini):
        for name, value in layer.items():
            if DEFINITIONS[name].kind is FIGURES and value is not None and values.get(name, {}) is not None:
                # The layers add up, so that a marker cannot drop a figure that the command line asks for.
                values[name] = {**value, **values.get(name, {})}
            elif not isinstance(value, Mapping) or DEFINITIONS[name].kind in (FIGURES, PARTS):
                values.setdefault(name, value)
            elif (match := look_up(value, conversion)) is not None:
                values.setdefault(name, match)
    # None asks for the default, which lets a test lift a limit that an outer layer set.
    if figures := values.get("gate_on"):
        values["gate_on"] = {name: limit for name, limit in figures.items() if limit is not None}
    return Settings(**{name: value for name, value in values.items() if value is not None})


def _checked_setting(name: str, value: Any, sweeps: bool) -> Any:
    if name not in DEFINITIONS:
        hint = suggestion(name, DEFINITIONS) or f" The settings are: {', '.join(DEFINITIONS)}."
        raise UsageError(f"unknown setting {name!r}.{hint}")
    definition = DEFINITIONS[name]
    if value is None:
        return None
    if definition.per_conversion and isinstance(value, Mapping):
        from .conversions.selectors import select

        for selector in value:
            select(selector)
        return {selector: _checked_value(name, number) for selector, number in value.items()}
    if definition.sweeps and isinstance(value, list | tuple | range):
        if not sweeps:
            raise UsageError(f"a list of {name} values makes one item each, so it belongs in the marker.")
        if not value:
            raise UsageError(f"{name} is an empty list. Give at least one value.")
        return list(dict.fromkeys(_checked_value(name, entry) for entry in value))
    return _checked_value(name, value)


def _checked_value(name: str, value: Any) -> Any:
    kind = DEFINITIONS[name].kind
    if kind is FIGURES and isinstance(value, str | Mapping):
        return _checked_figures(value)
    written, value = value, _without_unit(value, kind)
    if not kind.accepts(value):
        raise UsageError(f"{name} must be {kind.expected}, not {written!r}.")
    if kind is PARTS and isinstance(value, Mapping):
        from .conversions.selectors import parse

        if "AUTO" in (parse(conversion).name for conversion in value.values()):
            raise UsageError("AUTO can only be the conversion of the item itself, and not that of a part.")
        return {str(part): parse(conversion).name for part, conversion in value.items()}
    if kind in (NAMES, PARTS):
        names = tuple(map(str, value if isinstance(value, list | tuple) else [value]))
        return "auto" if kind is PARTS and names == ("auto",) else names
    if kind is DEVICE:
        return str(value)
    if _is_number(value):
        return int(value) if isinstance(value, Integral) else float(value)
    return value


def _checked_figures(given: str | Mapping[Any, Any]) -> dict[str, float | None]:
    from .results.gated import GATED

    if isinstance(given, str):
        entries = re.sub(r"\s*=\s*", "=", given).replace(",", " ").split()
        given = {name: limit for name, _, limit in (entry.partition("=") for entry in entries)}
    limits: dict[str, float | None] = {}
    for name, written in given.items():
        if name not in GATED:
            hint = suggestion(str(name), GATED) or f" It takes {', '.join(GATED)}."
            raise UsageError(f"gate_on has no figure {name!r}.{hint}")
        is_fraction = GATED[name].terms == "fraction"
        limit = _without_unit(written, FRACTION) if is_fraction else written
        with suppress(ValueError):
            limit = float(limit) if isinstance(limit, str) else limit
        if limit is not None and not (_is_number(limit) and 0 <= limit < math.inf):
            expected = "a fraction of at least 0 (0.1 is 10%)" if is_fraction else "a number of at least 0"
            raise UsageError(f"gate_on's limit for {name} must be {expected}, as in {name}=0, not {written!r}.")
        limits[name] = None if limit is None else float(limit)
    return limits


def _without_unit(value: Any, kind: Kind) -> Any:
    found = (
        re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?)\s*(\D+)", value.strip().lower()) if isinstance(value, str) else None
    )
    return float(Fraction(found[1]) * kind.units[found[2]]) if found and found[2] in kind.units else value
