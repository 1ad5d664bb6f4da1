"""Every step by name: the built-in ones, those from entry points, and those that users register."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import metadata
from typing import Any, TypeVar

from .. import backends
from ..errors import UsageError, one_line, suggestion
from .chain import AUTO, coarsest
from .step import EVERY_SCENARIO, INFERENCE, TOLERANCES, TORCH_DEVICES, Form, Package, Program, Step

Convert = TypeVar("Convert", bound=Callable[..., Any])

_GROUP = "pytest_alma.steps"

_registered: dict[str, Step] = {}
_decorated: list[Callable[..., Any]] = []
_entry_points_loaded = False


def known_steps() -> dict[str, Step]:
    """All steps, by upper-case name. `register_step` must not call this: an entry point may be half imported."""
    global _entry_points_loaded
    if not _entry_points_loaded:
        for entry in metadata.entry_points(group=_GROUP):
            _load(entry)
        _entry_points_loaded = True
    return _built_in_steps() | _registered


def registered_steps() -> list[Step]:
    known_steps()
    return sorted(_registered.values(), key=lambda step: step.name)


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
    accepts: Iterable[str] | None = None,
    produces: str | None = None,
    fixes_shapes: bool | None = None,
    supports_dynamic_shapes: bool | None = None,
    calibrates: bool | None = None,
    programs: Iterable[str] = (),
    environment: Mapping[str, str] | None = None,
) -> Any:
    """Add a step that chains like a built-in one.

    Either give or decorate a function `convert(model, context, **options)` that returns the converted model,
    or name a built-in step as `base` and give it other `options`. `accepts` and `produces` name forms of a model:
    module, method, function, exported, script or finished.
    """
    _check_name(name)
    traits = _traits(name, devices, precision) | _forms(name, accepts, produces)
    traits |= _switches(
        name, fixes_shapes=fixes_shapes, supports_dynamic_shapes=supports_dynamic_shapes, calibrates=calibrates
    )
    needs = tuple(Package(package, extra="") for package in _several(packages))
    tools = tuple(Program(f"the program {tool}", (tool,), "install it on the PATH") for tool in _several(programs))
    variables = _variables(name, environment or {})

    def add(step: Step) -> None:
        merged = {**step.options, **(options or {})}
        if step.precision_by_option.keys() & (options or {}).keys():
            step = replace(step, precision=_precision_with(step, merged))
        step = replace(step, packages=step.packages + needs, programs=step.programs + tools, **traits)
        if step.supports_dynamic_shapes and not step.fixes_shapes and supports_dynamic_shapes:
            raise UsageError(f"supports_dynamic_shapes of {name} applies only to a step with fixes_shapes=True.")
        _registered[name.upper()] = replace(step, options=merged, environment={**step.environment, **variables})

    def add_function(function: Convert) -> Convert:
        if base is not None or not callable(function):
            raise UsageError(f"register_step({name!r}) takes either a function or base=, a built-in step's name.")
        summary = (function.__doc__ or "").strip().partition("\n")[0]
        # A step that is tied to its example's shapes can serve neither a growing text nor a backward pass.
        add(Step(name, function, summary, scenarios=INFERENCE if fixes_shapes else EVERY_SCENARIO))
        return function

    def decorate(function: Convert) -> Convert:
        _decorated.append(add_function(function))
        return function

    if convert is not None:
        return add_function(convert)
    if base is not None:
        add(replace(_base_step(base), name=name, summary=f"{base} with other options", recipe=None))
    return decorate


@cache
def _built_in_steps() -> dict[str, Step]:
    return {step.name.upper(): step for backend in backends.declarations() for step in backend.STEPS}


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise UsageError(f"a step's name has letters, digits and _ and starts with a letter; {name!r} does not.")
    if name.upper() == AUTO.name:
        raise UsageError("AUTO is the search for the fastest conversion. Choose another name.")
    if name.upper() in _built_in_steps():
        raise UsageError(f"{name} is a built-in step. Choose another name, and pass base={name!r} to vary it.")


def _traits(name: str, devices: Iterable[str] | None, precision: str | None) -> dict[str, Any]:
    traits: dict[str, Any] = {}
    if devices is not None:
        traits["devices"] = _several(devices)
        known = (*TORCH_DEVICES, "xla")
        if not traits["devices"] or not set(traits["devices"]) <= set(known):
            raise UsageError(f"the devices of {name} must be among {', '.join(known)}, not {devices!r}.")
    if precision is not None:
        if precision not in TOLERANCES:
            raise UsageError(f"the precision of {name} must be one of {', '.join(TOLERANCES)}, not {precision!r}.")
        traits["precision"] = precision
    return traits


def _forms(name: str, accepts: Iterable[str] | None, produces: str | None) -> dict[str, Any]:
    known = {form.name.lower(): form for form in Form}

    def form(keyword: str, word: Any) -> Form:
        if word not in list(known):
            raise UsageError(f"{keyword} of {name} takes the words {', '.join(known)}, not {word!r}.")
        return known[word]

    traits: dict[str, Any] = {}
    if accepts is not None:
        traits["accepts"] = frozenset(form("accepts", word) for word in _several(accepts) or [accepts])
    if produces is not None:
        traits["produces"] = form("produces", produces)
    return traits


def _switches(name: str, **given: bool | None) -> dict[str, Any]:
    for keyword, value in given.items():
        if not isinstance(value, bool | None):
            raise UsageError(f"{keyword} of {name} must be True or False, not {value!r}.")
    return {keyword: value for keyword, value in given.items() if value is not None}


def _variables(name: str, environment: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(environment, Mapping) or not all(
        isinstance(x, str) for x in (*environment, *environment.values())
    ):
        raise UsageError(f"the environment of {name} maps names to text, as in {{'LEVEL': '2'}}, not {environment!r}.")
    return dict(environment)


def _several(given: Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)


def _precision_with(step: Step, options: Mapping[str, Any]) -> str | None:
    """The coarsest precision that these options lead to. None if they keep the model's own."""
    found = []
    for option, precisions in step.precision_by_option.items():
        given = options[option]
        for value in given if isinstance(given, list | tuple) and given else [given]:
            if value not in list(precisions):
                known = ", ".join(map(repr, precisions))
                raise UsageError(f"the option {option} of {step.name} must be among {known}, not {value!r}.")
            found.append(precisions[value])
    return coarsest(found)


def _base_step(name: str) -> Step:
    if name.upper() not in _built_in_steps() | _registered:
        # It may be another package's. The caller's own cannot load yet, and selection reports a broken one.
        for entry in metadata.entry_points(group=_GROUP):
            with suppress(UsageError):
                _load(entry)
    steps = _built_in_steps() | _registered
    if name.upper() not in steps:
        raise UsageError(f"unknown base step {name!r}.{suggestion(name, (s.name for s in steps.values()))}")
    return steps[name.upper()]


def _load(entry: metadata.EntryPoint) -> None:
    earlier = dict(_registered)
    try:
        loaded = entry.load()
        if callable(loaded) and loaded not in _decorated and entry.name.upper() not in _registered:
            register_step(entry.name, loaded)
    except Exception as error:
        raise UsageError(
            f"the entry point {entry.name} = {entry.value} in {_GROUP} failed: {one_line(error)}."
            " Repair or uninstall its package."
        ) from error
    finally:
        _registered.update(earlier)  # a project's own step wins over a package's of the same name
