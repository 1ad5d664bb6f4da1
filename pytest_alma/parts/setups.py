"""How a module was set up when it was converted. Its part answers for that alone, whatever is set on it later."""

from __future__ import annotations

import dis
import inspect
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from itertools import chain
from operator import is_not, itemgetter
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from ..errors import UnsupportedInput
from ..jobs import trees
from ..jobs.reachable import names_in
from ..results import units
from . import names
from .weights import Freed

# A checksum, or for a tensor two sums, since another processor may have rounded it otherwise.
Mark = str | list[float]
# By each attribute's path from the module.
Setup = dict[str, Mark]

_CLASS = "__class__"
_PLAIN = (int, float, str, type(None), torch.dtype)
_ROUNDING = 1e-4
_TORCHS_OWN = frozenset(dir(nn.Module()))
# Their hooks compute a weight or gather outputs, which a converted copy does as well.
_LIBRARIES = ("torch", "transformers")


@contextmanager
def noted(parts: Iterable[tuple[nn.Module, str]]) -> Iterator[list[Setup]]:
    """Afterwards, the list has for each method the attributes that it read meanwhile and does not set itself."""
    holders = [(module, method, _holders(module), set[tuple[int, str]]()) for module, method in parts]
    running: list[set[tuple[int, str]]] = []

    def within(read: set[tuple[int, str]], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        running.append(read)
        try:
            return function(*args, **kwargs)
        finally:
            running.pop()

    def noting(get: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        def attribute(holder: Any, name: str) -> Any:
            for read in running:
                read.add((id(holder), name))
            return get(holder, name)

        return attribute

    found: list[Setup] = []
    kinds = {nn.Module if isinstance(one, nn.Module) else type(one) for *_, own, _ in holders for one in own.values()}
    with ExitStack() as watching:
        for kind in kinds:
            with suppress(TypeError):  # a built-in type has no attributes to read
                watching.enter_context(patch.object(kind, "__getattribute__", noting(kind.__getattribute__)))  # type: ignore[arg-type]
        for module, method, _, read in holders:
            watching.enter_context(
                names.method_replaced(module, method, partial(within, read, getattr(module, method)))
            )
        yield found
    found += [dict(_described(own, read, method)) for _, method, own, read in holders]


def from_the_start(setup: Setup, fresh: nn.Module) -> Setup:
    """Without what only the first calls set, since the code that does so may never run again."""
    later = _differing(setup, _holders(fresh))
    return {name: mark for name, mark in setup.items() if name not in later}


def hooked(module: nn.Module) -> list[str]:
    """The modules inside it with hooks of the user's, which would not run. Its own run around its part."""
    return [
        path
        for path, inner in module.named_modules()
        for hook in (*inner._forward_pre_hooks.values(), *inner._forward_hooks.values())
        if path and (getattr(getattr(hook, "func", hook), "__module__", "") or "").partition(".")[0] not in _LIBRARIES
    ]


class Guard:
    """Call it before the part. Make it once the weights are freed, since it also notices one that is replaced."""

    def __init__(self, module: nn.Module, setup: Setup) -> None:
        self._module, self._setup, self._members = module, setup, _members(module)
        self._approved: _Watch | None = None

    def __call__(self) -> None:
        if self._approved is None or self._approved.has_changed():
            self._approved = self._examined()

    def _examined(self) -> _Watch:
        holders, members = _holders(self._module), _members(self._module)
        if found := hooked(self._module):
            raise UnsupportedInput(
                f"the hook on its {units.listed(found)} would not run. Measure the call again with the hook in place."
            )
        # Tying weights again puts one freed weight in the place of another.
        others = [name for name, one in self._members.items() if members.get(name) is not one]
        if found := _differing(self._setup, holders) + [n for n in others if not isinstance(members.get(n), Freed)]:
            raise UnsupportedInput(
                f"it was converted with other values in {units.listed(found)}, and cannot follow these."
                " Set the model up as it was measured, or measure it again as it is now."
            )
        inner = list(self._module.modules())
        tables: list[Any] = [table for one in inner for table in (one._modules, one._parameters)]
        tables += [table for one in inner[1:] for table in (one._forward_pre_hooks, one._forward_hooks)]
        places = [(holders[path], name) for path, name in map(_split, self._setup) if path in holders]
        return _Watch([_table(*place) for place in places], [name for _, name in places], tables)


class _Watch:
    """Compares by identity, which is quick enough for every call: these entries of `tables`, and all of `whole`."""

    def __init__(self, tables: list[dict[str, Any]], keys: list[str], whole: list[Any]) -> None:
        self._tables, self._keys = tables, keys
        values = list(map(dict.get, tables, keys))
        self._dicts = [one for one in (*whole, *values) if isinstance(one, dict)]
        self._lists = [one for one in values if isinstance(one, list)]
        self._tensors = [one for one in trees.tensors(values) if not one.is_inference()]
        self._values, self._versions = self._now()

    def has_changed(self) -> bool:
        values, versions = self._now()
        return versions != self._versions or len(values) != len(self._values) or any(map(is_not, values, self._values))

    def _now(self) -> tuple[list[Any], list[int]]:
        values = chain(map(dict.get, self._tables, self._keys), *self._lists, *map(dict.values, self._dicts))
        return list(values), [one._version for one in self._tensors]


def _members(module: nn.Module) -> dict[str, Any]:
    return dict(chain(module.named_modules(remove_duplicate=False), module.named_parameters(remove_duplicate=False)))


def _holders(module: nn.Module) -> dict[str, Any]:
    """Its modules and their configurations."""
    found: dict[str, Any] = {
        path: one for path, one in module.named_modules() if not isinstance(one, torch.jit.ScriptModule)
    }
    configs = {id(vars(one).get("config")): (path, vars(one).get("config")) for path, one in reversed(found.items())}
    return found | {names.joined(path, "config"): one for path, one in configs.values() if hasattr(one, "__dict__")}


def _described(holders: Mapping[str, Any], read: set[tuple[int, str]], method: str) -> Iterator[tuple[str, Mark]]:
    paths = {id(holder): path for path, holder in holders.items()}
    for path, name in sorted({(paths[at], one) for at, key in read if at in paths for one in (key, _CLASS)}):
        holder = holders[path]
        kind: type = type(holder)
        if isinstance(holder, nn.Module):
            is_other = name in _TORCHS_OWN or name in holder._parameters or name in holder._modules
            is_other |= name in _assigned(kind, "forward" if path else method)
        else:
            is_other = name.startswith("_")  # such as the choice among equal kernels
        is_other |= hasattr(inspect.getattr_static(kind, name, None), "__get__")
        if (name == _CLASS or not is_other) and (mark := _mark(_value(holder, name, None))) is not None:
            yield names.joined(path, name), mark


@cache
def _assigned(kind: type, method: str) -> set[str]:
    """What the method, or one that it names, may set: a table or a flag that the module keeps for itself."""
    found, seen, waiting = set[str](), {method}, [method]
    while waiting:
        name = waiting.pop()
        members = [vars(base)[name] for base in kind.__mro__ if name in vars(base)]
        functions = (inspect.unwrap(getattr(one, "fget", one)) for one in members)
        for code in (one.__code__ for one in functions if inspect.isfunction(one)):
            found |= {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}
            if {"register_buffer", "setattr"} & set(code.co_names):
                found |= {one for one in code.co_consts if isinstance(one, str)}
            waiting += (new := set(names_in(code)) - seen - _TORCHS_OWN)
            seen |= new
    return found


def _differing(setup: Setup, holders: Mapping[str, Any]) -> list[str]:
    """What is absent is not compared, since another release of a library has other attributes."""
    places = {whole: _split(whole) for whole in setup}
    marks = {whole: _mark(_value(holders[at], name, ...)) for whole, (at, name) in places.items() if at in holders}
    return [whole for whole, mark in marks.items() if mark is not None and not _agree(mark, setup[whole])]


def _agree(one: Mark, other: Mark) -> bool:
    if isinstance(one, str) or isinstance(other, str):
        return one == other
    return math.dist(one, other) <= _ROUNDING * one[0]


def _split(path: str) -> tuple[str, str]:
    return path.rpartition(".")[::2]


def _table(holder: Any, name: str) -> dict[str, Any]:
    buffers: dict[str, Any] = vars(holder).get("_buffers", {})
    return buffers if name in buffers else vars(holder)


def _value(holder: Any, name: str, absent: Any) -> Any:
    if name == _CLASS:  # other libraries rename theirs
        return type(holder).__name__ if type(holder).__module__.startswith("torch.nn.modules") else ...
    return _table(holder, name).get(name, getattr(type(holder), name, absent))


def _mark(value: Any) -> Mark | None:
    """None for a value that cannot be compared between processes."""
    if type(value) is torch.Tensor and value.layout is torch.strided and not (value.is_meta or value.is_quantized):
        flat = (torch.view_as_real(value.resolve_conj()) if value.is_complex() else value).detach().flatten()
        flat = flat.cpu().double().nan_to_num(0, 0, 0).clamp(-1e30, 1e30)
        return [float(flat.norm()), float(flat @ torch.arange(len(flat), dtype=flat.dtype).cos())]
    if not (isinstance(value, _PLAIN) or type(value) in (list, tuple, dict) or inspect.isroutine(value)):
        return None
    leaves = [
        (path, getattr(one, "__name__", ...) if inspect.isroutine(one) else one) for path, one in trees.leaves(value)
    ]
    if not all(isinstance(one, _PLAIN) for _, one in leaves):
        return None
    return f"{zlib.crc32(ascii(sorted(leaves, key=itemgetter(0))).encode()):08x}"
