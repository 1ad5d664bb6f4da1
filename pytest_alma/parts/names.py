"""Dotted names for the modules that a callable uses, and a way to stand in for one of their methods."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from torch import nn

from ..jobs.reachable import members_of

_DEPTH = 4


def modules_of(function: Any) -> dict[str, nn.Module]:
    """Each module once, by its shortest path from the object, or from the owner of a bound method.

    A plain function's paths start at the variables that it uses. An object that is a module has the empty name.
    """
    names: dict[nn.Module, str] = {}
    waiting = deque([("", function, _DEPTH)])
    while waiting:
        path, value, depth = waiting.popleft()
        if isinstance(value, nn.Module):
            for name, module in value.named_modules(prefix=path):
                names.setdefault(module, name)
        elif depth:
            waiting += [(joined(path, name), member, depth - 1) for name, member in members_of(value)]
    return {name: module for module, name in names.items()}


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def is_within(name: str, outer: str) -> bool:
    """Whether it is `outer` itself, or lies below it."""
    return not outer or f"{name}.".startswith(f"{outer}.")


def replace_method(module: nn.Module, method: str, function: Callable[..., Any]) -> None:
    """The module keeps its class, hooks and attributes, and the method its signature, since pipelines read those."""

    @wraps(getattr(module, method), updated=())
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    vars(module)[method] = replacement


@contextmanager
def method_replaced(module: nn.Module, method: str, function: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get(method)
    replace_method(module, method, function)
    try:
        yield
    finally:
        vars(module)[method] = own
        if own is None:
            del vars(module)[method]


def looked_up_again(function: Callable[..., Any]) -> Callable[..., Any]:
    """A method that was bound before it was replaced would go on running the original."""
    owner = getattr(function, "__self__", None)
    return vars(owner).get(function.__name__, function) if isinstance(owner, nn.Module) else function  # type: ignore[no-any-return]


def entry_points(module: nn.Module) -> list[str]:
    """`forward`, and each public method that could run the module's children, such as an autoencoder's `decode`."""
    if next(module.children(), None) is None:
        return ["forward"]
    own = (base for base in type(module).__mro__ if not base.__module__.startswith(("torch.", "builtins")))
    names = dict.fromkeys(name for base in own for name in vars(base) if not hasattr(nn.Module, name))
    public = (name for name in names if not name.startswith("_"))
    return ["forward", *(name for name in public if inspect.isfunction(inspect.getattr_static(module, name)))]
