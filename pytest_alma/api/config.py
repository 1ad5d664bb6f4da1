"""The `config` and `conversions` arguments of `benchmark_model`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .. import settings
from ..conversions import selectors
from ..conversions.chain import Conversion
from ..errors import UsageError, suggestion
from ..system import machine

_SWITCHES = {"allow_cuda": True, "allow_mps": True, "non_blocking": False}
_ALIASES = {"multiprocessing": "isolate"}


class BenchmarkConfig:
    """Takes every setting as a keyword, and alma-torch's names as well.

    `multiprocessing` is `isolate`. `allow_cuda` and `allow_mps` rule those devices out. `non_blocking` has no
    effect, since inputs reach the device before timing starts.
    """

    _given: dict[str, Any]

    def __init__(self, **given: Any) -> None:
        vars(self)["_given"] = {}
        for name, value in given.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        name = _ALIASES.get(name, name)
        if name in _SWITCHES:
            if not isinstance(value, bool):
                raise UsageError(f"{name} must be true or false, not {value!r}.")
            self._given[name] = value
        elif name in settings.DEFINITIONS:
            self._given.update(settings.checked({name: value}))
        else:
            known = [*settings.DEFINITIONS, *_SWITCHES, *_ALIASES]
            raise UsageError(f"unknown setting {name!r}.{suggestion(name, known)}")

    def __getattr__(self, name: str) -> Any:
        name = _ALIASES.get(name, name)
        if name == "device":
            import torch

            return torch.device(self._given.get("device") or self._best_allowed_device())
        if name in _SWITCHES:
            return self._given.get(name, _SWITCHES[name])
        if name in settings.DEFINITIONS:
            return self._given.get(name, getattr(settings.Settings, name))
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"BenchmarkConfig({', '.join(f'{name}={value!r}' for name, value in self._given.items())})"

    def _forbids(self, device: str) -> bool:
        return not self._given.get(f"allow_{machine.device_type(device)}", True)

    def _settings(self, conversion: str, defaults: dict[str, Any], override: str | None = None) -> settings.Settings:
        given = {name: value for name, value in self._given.items() if name not in _SWITCHES and value is not None}
        if override and self.allow_device_override is not False:
            given |= settings.checked({"device": override})
        if self._forbids(machine.best_device()):
            defaults = {**defaults, "device": self._best_allowed_device()}
        return settings.resolve(conversion, [given, defaults], {}, {})

    def _best_allowed_device(self) -> str:
        return next(
            kind for kind in (*machine.ACCELERATORS, "cpu") if machine.has_device(kind) and not self._forbids(kind)
        )


@dataclass(frozen=True)
class ConversionOption:
    """alma-torch's way to name a conversion. `data_dtype` has no effect, since the name decides the precision."""

    mode: str
    device_override: str | None = None
    data_dtype: Any = None


Selector = str | int | ConversionOption


def chosen(conversions: Iterable[Selector] | Selector | None) -> dict[Conversion, str | None]:
    """Each conversion once, with the device that it asks for. Any object with a `mode` counts as an option."""
    conversions = "*" if conversions is None else conversions
    is_one = isinstance(conversions, str | int) or hasattr(conversions, "mode")
    given: Any = [conversions] if is_one else conversions
    found: dict[Conversion, str | None] = {}
    for selector in given:
        device = device_override(selector)
        for conversion in selectors.select(getattr(selector, "mode", selector)):
            if found.setdefault(conversion, device) != device:
                raise UsageError(f"{conversion.name} is listed for two devices. Benchmark each in a call of its own.")
    if not found:
        raise UsageError("the list of conversions is empty. Name some, or pass None for all.")
    return found


def device_override(option: object) -> str | None:
    device = str(getattr(option, "device_override", None) or "").lower()
    # alma-torch gives its OpenXLA conversions XLA_GPU, wherever they run.
    return device if device and not device.startswith("xla_") else None
