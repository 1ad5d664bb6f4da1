"""The inputs that a file is right for."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import msgspec

# A graph refuses a call by joining a vector of this many elements, plus the decision's number, to one of two.
REFUSING_SIZE = 73_100

_MOST_STATED = 6
_FUNCTIONS = {"min": min, "max": max, "abs": abs, "round": round, "float": float, "math": math}
_ATTRIBUTES = ("shape", "floor", "ceil", "trunc", "sqrt", "log2")
_SYNTAX = (
    *(ast.Expression, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Call, ast.Subscript),
    *(ast.Name, ast.Load, ast.boolop, ast.operator, ast.unaryop, ast.cmpop),
)


class Condition(msgspec.Struct, frozen=True, omit_defaults=True):
    """`line` is the place in the model that made the condition."""

    test: str
    line: str = ""

    def __str__(self) -> str:
        return f"{self.test} ({self.line})" if self.line else self.test


class Range(msgspec.Struct, frozen=True, omit_defaults=True):
    """The values that an input may hold, both ends included."""

    name: str
    low: int
    high: int
    reason: str
    line: str = ""

    @property
    def test(self) -> str:
        return f"{self.low} <= {self.name}.min() <= {self.name}.max() <= {self.high}"


class Domain(msgspec.Struct, frozen=True, omit_defaults=True):
    """What must hold for a call, besides the types and the fixed sizes of its tensors.

    The tests of `sizes` are Python expressions, such as `x.shape[1] <= 24`. A call may fail them, or have an empty
    dimension, only if it meets one of the expressions in `measured`. The file itself checks the `decisions`, whose
    tests are for people to read.
    """

    sizes: tuple[Condition, ...] = ()
    measured: tuple[str, ...] = ()
    ranges: tuple[Range, ...] = ()
    decisions: tuple[Condition, ...] = ()

    @property
    def size_tests(self) -> list[str]:
        """All of them must hold."""
        tests = [condition.test for condition in self.sizes]
        return [" or ".join([all_of(tests), *self.measured])] if tests and self.measured else tests

    def __str__(self) -> str:
        """A clause to follow the inputs' shapes. Empty if there is no condition."""
        values = [f"{one.name} is within {one.low:,} to {one.high:,}" for one in self.ranges]
        parts = [*map(str, self.decisions), *self.size_tests, *values]
        if len(parts) > _MOST_STATED:
            parts[_MOST_STATED - 1 :] = [f"{len(parts) - _MOST_STATED + 1} more conditions in its manifest hold"]
        return f", where {'; '.join(parts)}" if parts else ""


def all_of(tests: Iterable[str]) -> str:
    return " and ".join(f"({test})" if " or " in test or " if " in test else test for test in tests)


def names_in(test: str) -> list[str]:
    """The inputs that an expression speaks of."""
    return list(dict.fromkeys(re.findall(r"(\w+)\.shape\b", test)))


@cache
def predicate(test: str) -> Callable[[Mapping[str, Any]], bool]:
    """Whether the tensors, by name, pass the test. It may hold only arithmetic, so a manifest cannot have code run."""
    tree = ast.parse(test, mode="eval")
    for node in ast.walk(tree):
        is_number = isinstance(node, ast.Constant) and isinstance(node.value, int | float)
        if not (isinstance(node, _SYNTAX) or is_number or getattr(node, "attr", None) in _ATTRIBUTES):
            raise ValueError(f"{test!r} is no condition on sizes")
    code, scope = compile(tree, "<condition>", "eval"), {"__builtins__": {}, **_FUNCTIONS}

    def holds(tensors: Mapping[str, Any]) -> bool:
        try:
            return bool(eval(code, scope, tensors))
        except ArithmeticError:
            return False

    return holds


def broken_decision(error: BaseException, decisions: tuple[Condition, ...]) -> Condition | None:
    """The decision for which a graph raised this error. Every runtime names the sizes that do not fit."""
    numbers = (int(found) - REFUSING_SIZE for found in re.findall(r"(?<![\w.])\d{5,6}(?!\w)", str(error)))
    return next((decisions[number] for number in numbers if 0 <= number < len(decisions)), None)
