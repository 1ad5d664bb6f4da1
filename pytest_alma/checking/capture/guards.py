"""torch's guards on symbolic sizes, as conditions on the inputs."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch._guards import detect_fake_mode
from torch.fx.experimental import _config, symbolic_shapes
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from ...saved import domain
from ...saved.domain import Condition
from . import lines

_ONLY_EXCLUDES_ONE = re.compile(r"(?!.* (and|or) )(.* (!= 1|> 1|>= 2)|(1 !=|1 <|2 <=) .*)")
_LARGEST_LIMIT = 2**14


class Guards:
    """Gathers the guards that torch makes, each with the line of the model that was running."""

    def __init__(self) -> None:
        self._lines: dict[Any, str] = {}

    @contextmanager
    def gathered(self, line: Callable[[], object] = lines.running) -> Iterator[None]:
        make = symbolic_shapes.ShapeGuard

        def guard(expression: Any, *rest: Any, **named: Any) -> Any:
            self._lines.setdefault(expression, str(line() or ""))
            return make(expression, *rest, **named)

        # Otherwise torch assumes that no size is 1, and a decision on that leaves no guard.
        with (
            _config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
            patch.object(symbolic_shapes, "ShapeGuard", guard),
            patch.object(torch._C, "_select_conv_backend", _unguarded(torch._C._select_conv_backend)),  # type: ignore[attr-defined]
        ):
            yield

    def conditions(self, inputs: Mapping[str, torch.Tensor], start: int = 0) -> list[Condition]:
        """`inputs` are the symbolic tensors, by name. `start` is the number of guards to leave out."""
        sizes: dict[Any, Any] = {
            f"{name}.shape[{axis}]": size
            for name, tensor in inputs.items()
            for axis, size in enumerate(tensor.shape)
            if isinstance(size, torch.SymInt)
        }
        if not sizes:
            return []
        environment = next(iter(sizes.values())).node.shape_env
        symbols = {size.node._expr: sympy.Symbol(name, integer=True) for name, size in sizes.items()}
        asserted = (one.expr for ones in environment.deferred_runtime_asserts.values() for one in ones)
        found: dict[str, Condition] = {}
        for guard in [*(one.expr for one in environment.guards[start:]), *asserted]:
            # A symbol without an input is the size of a result that depends on values.
            if guard.free_symbols <= symbols.keys() and not _always_holds(guard):
                for test in _tests(guard, symbols, sizes):
                    found.setdefault(test, Condition(test, self._lines.get(guard, "")))
        return list(found.values())


def only_excludes_one(test: str) -> bool:
    """Libraries guard against a size of 1 to choose a layout or a kernel, which seldom changes the answer."""
    return bool(_ONLY_EXCLUDES_ONE.fullmatch(test))


def normal_form(test: str, fixed: Mapping[str, int]) -> object:
    """Equal for two comparisons that are the same at these sizes, however their products are spelt."""
    sides = re.fullmatch(r"([\w.\[\]()*/%+ -]+) ([<>]=?|[=!]=) ([\w.\[\]()*/%+ -]+)", test)
    if sides is None or re.search(r"\w\(| (and|or|if|not) ", test):
        return test
    difference = f"({sides[1]}) - ({sides[3]})"
    plain = re.sub(r"(\w+)\.shape\[(\d+)\]", lambda size: str(fixed.get(size[0], f"{size[1]}_{size[2]}")), difference)
    return sides[2], sympy.expand(sympy.sympify(plain))


def pinned(sizes: Iterable[tuple[str, int, int]]) -> list[str]:
    """The tests that hold each (input, axis) at a size."""
    return [f"{name}.shape[{axis}] == {size}" for name, axis, size in sizes]


def _unguarded(choose_kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A convolution's kernel depends on sizes, as on a batch below 16, and its answer does not."""

    def chosen(*args: Any, **kwargs: Any) -> Any:
        environment = getattr(detect_fake_mode([*args, *kwargs.values()]), "shape_env", None)
        with environment.suppress_guards() if environment else nullcontext():
            return choose_kernel(*args, **kwargs)

    return chosen


def _always_holds(guard: Any) -> bool:
    ranges = dict.fromkeys(guard.free_symbols, ValueRanges(1, int_oo))
    try:
        return bound_sympy(guard, ranges).lower is sympy.true
    except (AssertionError, KeyError, TypeError, ValueError):  # it has no rule for every function
        return False


def _reduced(guard: Any) -> Any:
    """Guards on strides repeat other sizes on both sides: `8 * n != 8` is `n != 1`."""
    if not isinstance(guard, sympy.Eq | sympy.Ne):
        return guard
    sides: list[Any] = [side.as_powers_dict() if not side.is_Number else {} for side in guard.args]
    numbers = [side.as_coeff_Mul()[0] for side in guard.args]
    shared = sympy.Mul(*(size for size in guard.free_symbols if all(side.get(size, 0) == 1 for side in sides)))
    if all(number.is_Integer and number for number in numbers):
        shared *= sympy.igcd(*numbers)
    return guard.func(guard.lhs / shared, guard.rhs / shared, evaluate=False)


def _tests(guard: Any, symbols: Mapping[Any, Any], sizes: Mapping[str, Any]) -> Sequence[str]:
    named = _reduced(guard).xreplace(symbols)
    try:
        test = ast.unparse(ast.parse(PythonPrinter().doprint(named), mode="eval")).replace("+ -1 * ", "- ")
        domain.predicate(test)
    except (ValueError, SyntaxError, NotImplementedError):
        return [f"{symbol} == {sizes[symbol.name].node.hint}" for symbol in sorted(named.free_symbols, key=str)]
    return _as_limits(test, str(*named.free_symbols)) if len(named.free_symbols) == 1 else [test]


def _as_limits(test: str, size: str) -> list[str]:
    """torch writes `n <= 512` as `n == min(512, n) or min(512, n) == 1`."""
    if "min(" not in test and "max(" not in test:
        return [test]
    holds = domain.predicate(test.replace(size, "n"))
    taken = [n for n in range(1, _LARGEST_LIMIT + 1) if holds({"n": n})]
    if not taken or taken[-1] == _LARGEST_LIMIT or len(taken) != taken[-1] - taken[0] + 1:
        return [test]
    return [*([f"{size} >= {taken[0]}"] if taken[0] > 1 else []), f"{size} <= {taken[-1]}"]
