"""One test item per conversion. Collection depends on no hardware or package, so xdist workers agree."""

from __future__ import annotations

import inspect
import re
import unittest
from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import product
from typing import Any

import pytest

from ..conversions import selectors
from ..conversions.chain import Conversion
from ..errors import UsageError
from ..settings import SWEEP_LABELS
from . import MARKER, ini, markers
from .options import as_usage_error

LACKS_FIXTURE = f"it has the {MARKER} marker but not the fixture. Add the argument `alma`, and call it."
_MISTAKEN_NAMES = ("alma", "pytest_alma")


@dataclass(frozen=True)
class Case:
    """The parameter of the `alma` fixture. `swept` holds this item's values from the marker's lists.

    `siblings` are all the conversions that its test runs on.
    """

    conversion: Conversion
    swept: dict[str, Any] = field(default_factory=dict, compare=False)
    siblings: frozenset[Conversion] = field(default=frozenset(), compare=False, repr=False)

    @property
    def id(self) -> str:
        values = {name: f"{value:g}" if isinstance(value, float) else value for name, value in self.swept.items()}
        return "-".join([*(f"{SWEEP_LABELS[name]}{value}" for name, value in values.items()), self.conversion.name])


def case_of(item: pytest.Item) -> Case | None:
    case = getattr(getattr(item, "callspec", None), "params", {}).get("alma")
    return case if isinstance(case, Case) else None


def stable_id(item: pytest.Item) -> str:
    """The node id, without the `@group` that xdist's loadgroup mode appends."""
    return re.sub(r"\]@[^\]]*$", "]", item.nodeid)


def test_id(item: pytest.Item, case: Case) -> str:
    """The id that all conversions and sweep values of one test share."""
    nodeid = stable_id(item)
    if nodeid.endswith(f"[{case.id}]"):
        return nodeid.removesuffix(f"[{case.id}]")
    before, found, after = nodeid.rpartition(f"-{case.id}")
    return before + after if found else nodeid


def parametrize(metafunc: pytest.Metafunc) -> None:
    test = metafunc.definition
    try:
        if "alma" in metafunc.fixturenames:
            cases = _cases(test)
            metafunc.parametrize("alma", cases, indirect=True)
        else:
            _require_fixture(test)
    except UsageError as error:
        raise pytest.Collector.CollectError(f"{test.nodeid}: {error}") from None


def select_items(config: pytest.Config, items: list[pytest.Item]) -> None:
    """A test that is refused for its marker counts as a benchmark, so that --alma-only cannot hide it."""
    option = config.option
    wanted = None if option.alma_select is None else ini.split_selectors(option.alma_select)
    with as_usage_error("--alma-select: "):
        if wanted == []:
            raise UsageError("name at least one conversion.")
        for selector in wanted or ():
            if not any(case and selectors.matches(selector, case.conversion.name) for case in map(case_of, items)):
                selectors.select(selector)  # raises if it is misspelt

    def keep(item: pytest.Item) -> bool:
        case = case_of(item)
        if case is None:
            return not (option.alma_skip if idle_mark(item) else option.alma_only)
        return not option.alma_skip and (not wanted or any(selectors.matches(s, case.conversion.name) for s in wanted))

    if dropped := [item for item in items if not keep(item)]:
        items[:] = filter(keep, items)
        config.hook.pytest_deselected(items=dropped)


def _cases(test: pytest.Item) -> list[Any]:
    cases = []
    choices = markers.chosen(test) or _ini_choices(test.config)
    siblings = frozenset(choice.conversion for choice in choices)
    for conversion, marks in choices:
        lists = sweeps(test, conversion, marks)
        for values in product(*lists.values()):
            case = Case(conversion, dict(zip(lists, values, strict=True)), siblings)
            cases.append(pytest.param(case, id=case.id, marks=marks))
    return cases


def sweeps(test: pytest.Item, conversion: Conversion, marks: Iterable[Any]) -> dict[str, list[Any]]:
    """The settings that the marks give a list of values for."""
    nearest: dict[str, Any] = {}
    for layer in reversed(markers.layers(test, conversion, marks)):
        nearest.update(layer)
    lists = {name: nearest[name] for name in SWEEP_LABELS if isinstance(nearest.get(name), list)}
    if len(lists.get("batch_size", ())) > 1 and nearest.get("samples_per_call"):
        raise UsageError("samples_per_call is one number, so it cannot follow a list of batch sizes.")
    return lists


def _ini_choices(config: pytest.Config) -> list[markers.Choice]:
    try:
        return markers.choices(ini.conversions(config))
    except UsageError as error:
        raise UsageError(f"ini key {ini.CONVERSIONS}: {error}") from None


def _require_fixture(test: pytest.Item) -> None:
    """A mark on a class or module is for those of its tests that take the fixture, if any does."""
    owner, _ = next(test.iter_markers_with_node(MARKER))
    if owner is test or not mentions_fixture(getattr(owner, "obj", None)):
        raise UsageError(LACKS_FIXTURE)


def mentions_fixture(scope: Any) -> bool:
    for part in scope.__mro__[:-1] if isinstance(scope, type) else [scope]:
        try:
            if re.search(r"\balma\b", inspect.getsource(part)):
                return True
        except (OSError, TypeError):
            return True
    return False


def idle_mark(item: pytest.Item) -> str | None:
    """Why a mark on this item would do nothing, and what to do about it. Parametrizing never sees such a mark."""
    if not isinstance(item, pytest.Function):
        return None
    case = case_of(item)
    try:
        return (_misspelt(item) or _too_late(item, case)) if case else _without_fixture(item)
    except UsageError as error:
        return str(error)


def _without_fixture(item: pytest.Function) -> str | None:
    owner, _ = next(item.iter_markers_with_node(MARKER), (None, None))
    if owner and item.cls and issubclass(item.cls, unittest.TestCase):
        if isinstance(owner, pytest.Module) and mentions_fixture(owner.obj):
            return None
        return (
            f"the {MARKER} marker has no effect on a unittest.TestCase, whose methods pytest can neither parametrize"
            " nor give a fixture. Move the benchmark to a function or a plain class, with the argument `alma`."
        )
    if hasattr(item, "callspec") and any(mark.name == MARKER for mark in item.callspec.marks):
        return LACKS_FIXTURE
    return None


def _misspelt(item: pytest.Function) -> str | None:
    declared = {line.partition(":")[0].partition("(")[0].strip() for line in item.config.getini("markers")}
    for mark in item.iter_markers():
        name = mark.name.lower()
        is_near = name in _MISTAKEN_NAMES or get_close_matches(name, [MARKER], cutoff=0.8)
        if is_near and mark.name not in declared and (mark.args or mark.kwargs):
            return f"the unknown marker {mark.name!r} has no effect. Did you mean {MARKER!r}?"
    return None


def _too_late(item: pytest.Function, case: Case) -> str | None:
    """Marks from another parameter, a hook or a fixture arrive when the items are already made."""
    names = [choice.conversion.name for choice in markers.chosen(item) if choice.conversion not in case.siblings]
    names += sorted(sweeps(item, case.conversion, item.callspec.marks).keys() - case.swept.keys())
    if not names:
        return None
    return (
        f"the {MARKER} marker that names {names[0]} was added after this test's items were made, so it has no effect."
        " Put conversions and lists of values in a marker on the function, its class or its module."
    )
