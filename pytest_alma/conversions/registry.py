"""Every step by name: the built-in ones, those from entry points, and those that users register."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from importlib import import_module, metadata
from pkgutil import iter_modules
from typing import Any, TypeVar

from ..errors import UsageError, one_line, suggestion
from . import steps as families
from .step import TOLERANCES, TORCH_DEVICES, Package, Step

Convert = TypeVar("Convert", bound=Callable[..., Any])

_built_in: dict[str, Step] = {}
_registered: dict[str, Step] = {}


def known_steps() -> dict[str, Step]:
    """All steps, by upper-case name."""
    if not _built_in:
        for family in iter_modules(families.__path__):
            declared = import_module(f"{families.__name__}.{family.name}").STEPS
            _built_in.update({step.name.upper(): step for step in declared})
        _load_entry_points()
    return _built_in | _registered


def registered_names() -> list[str]:
    known_steps()
    return sorted(step.name for step in _registered.values())


def register_step(
    name: str,
    convert: Callable[..., Any] | None = None,
    /,
    *,
    base: str | None = None,
    options: Mapping[str, Any] | None = None,
    devices: Iterable[str] | None = None,
    packages: Iterable[str] = (),
    precision: str | None = None,
) -> Any:
    """Add a step that chains like a built-in one.

    Either give or decorate a function `convert(model, context, **options)` that returns the converted model,
    or name a built-in step as `base` and give it other `options`.
    """
    _check_name(name)
    traits = _traits(name, devices, precision)
    needs = tuple(Package(package, extra="") for package in ([packages] if isinstance(packages, str) else packages))

    def add(step: Step) -> None:
        merged = {**step.options, **(options or {})}
        _registered[name.upper()] = replace(step, options=merged, packages=step.packages + needs, **traits)

    def decorate(function: Convert) -> Convert:
        if base is not None or not callable(function):
            raise UsageError(f"register_step({name!r}) takes either a function or base=, a built-in step's name.")
        add(Step(name, function, summary=(function.__doc__ or "").strip().partition("\n")[0]))
        return function

    if convert is not None:
        return decorate(convert)
    if base is not None:
        add(replace(_base_step(base), name=name, summary=f"{base} with other options", recipe=None))
    return decorate


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise UsageError(f"a step's name has letters, digits and _ and starts with a letter; {name!r} does not.")
    known_steps()
    if name.upper() in _built_in:
        raise UsageError(f"{name} is a built-in step. Choose another name, and pass base={name!r} to vary it.")


def _traits(name: str, devices: Iterable[str] | None, precision: str | None) -> dict[str, Any]:
    traits: dict[str, Any] = {}
    if devices is not None:
        traits["devices"] = (devices,) if isinstance(devices, str) else tuple(devices)
        known = (*TORCH_DEVICES, "xla")
        if not traits["devices"] or not set(traits["devices"]) <= set(known):
            raise UsageError(f"the devices of {name} must be among {', '.join(known)}, not {devices!r}.")
    if precision is not None:
        if precision not in TOLERANCES:
            raise UsageError(f"the precision of {name} must be one of {', '.join(TOLERANCES)}, not {precision!r}.")
        traits["precision"] = precision
    return traits


def _base_step(name: str) -> Step:
    steps = known_steps()
    if name.upper() not in steps:
        raise UsageError(f"unknown base step {name!r}.{suggestion(name, (s.name for s in steps.values()))}")
    return steps[name.upper()]


def _load_entry_points() -> None:
    for entry in metadata.entry_points(group="pytest_alma.steps"):
        try:
            loaded = entry.load()
            if callable(loaded) and all(step.convert is not loaded for step in _registered.values()):
                register_step(entry.name, loaded)
        except Exception as error:
            _built_in.clear()
            raise UsageError(
                f"the entry point {entry.name} = {entry.value} in pytest_alma.steps failed: {one_line(error)}."
                " Repair or uninstall its package."
            ) from error
