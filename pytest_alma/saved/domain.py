"""The inputs that a file is right for."""

from __future__ import annotations

import msgspec


class Condition(msgspec.Struct, frozen=True, omit_defaults=True):
    """`test` is an expression in Python's syntax, and `line` the place in the model that made it."""

    test: str
    line: str = ""


class Domain(msgspec.Struct, frozen=True, omit_defaults=True):
    """What must hold for a call, besides the types and the fixed sizes of its tensors."""

    sizes: tuple[Condition, ...] = ()
