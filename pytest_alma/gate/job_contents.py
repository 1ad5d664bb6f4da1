"""What a file of a job holds, read without running any of its code, in terms that two processes agree on."""

from __future__ import annotations

import io
import marshal
import os
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from reprlib import recursive_repr
from types import CodeType
from typing import Any

import numpy as np

_SAMPLED = 4096
_STORAGES = {"Float": "f4", "Double": "f8", "Half": "f2", "Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1"}
_CODE = ("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_filename", "co_name")
# The globals of pytest's rewritten asserts, which the ref lacks, and transformers' `hash` of a config's text.
_IDLE_KEYS = ("@pytest_ar", "@py_builtins", "_original_object_hash")
# cloudpickle gives each class that goes by value a random id.
_CLASS_ID = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True)
class Array:
    digest: bytes
    sample: np.ndarray[Any, Any]

    @classmethod
    def of(cls, data: bytes, kind: str) -> Array:
        values = np.frombuffer(data, "u2" if kind == "bfloat16" else kind)
        # An odd step does not stay in one column.
        sample = values[:: len(values) // _SAMPLED | 1]
        return cls(
            sha256(data).digest(), (sample.astype("u4") << 16).view("f4") if kind == "bfloat16" else sample.copy()
        )


@dataclass(frozen=True)
class Contents:
    """`outline` is a digest of all but the values in the `arrays`."""

    outline: bytes
    arrays: tuple[Array, ...]

    @classmethod
    def of(cls, file: Path, placeless: Callable[[str], str]) -> Contents:
        """`placeless` takes the place of the checkout out of a text."""
        with zipfile.ZipFile(file) as archive:
            folder = archive.namelist()[0].partition("/")[0]
            value = _Reader(io.BytesIO(archive.read(f"{folder}/data.pkl"))).load()
            walk = _Walk(lambda key: archive.read(f"{folder}/data/{key}"), placeless)
            outline = sha256()
            for token in walk.tokens(value):
                outline.update(f"{len(token)}:{token}".encode(errors="backslashreplace"))
        return cls(outline.digest(), tuple(walk.arrays))


class _Thing:
    """Stands for any class, function or object, and keeps all that the pickle does with it."""

    def __init__(self, name: str, maker: Any = None, arguments: tuple[Any, ...] = ()) -> None:
        self.name, self.maker, self.arguments = name, maker, arguments
        self.additions: list[Any] = []

    def __call__(self, *arguments: Any, **keywords: Any) -> _Thing:
        made = _Thing("", self, (*arguments, keywords) if keywords else arguments)
        # A function that sets an object's state is called like this, and its result is dropped.
        if len(arguments) == 2 and isinstance(arguments[0], _Thing):
            arguments[0].additions.append(made)
        return made

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        """A pickle also calls this on what it takes for a class."""
        return cls(*arguments, **keywords) if isinstance(cls, _Thing) else super().__new__(cls)

    @recursive_repr()
    def __repr__(self) -> str:
        """It orders the members of a set."""
        return f"{self.name}{self.maker!r}{self.arguments!r}"

    def __setstate__(self, state: Any) -> None:
        self.additions.append(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.additions.append((key, value))

    def append(self, value: Any) -> None:
        self.additions.append(value)


class _Reader(pickle._Unpickler):
    """The unpickler that is written in C insists on real classes."""

    def find_class(self, module: str, name: str) -> _Thing:
        return _Thing(f"{module}.{name}")

    def persistent_load(self, pid: Any) -> _Thing:
        return _Thing("storage", None, pid)


class _Walk:
    def __init__(self, read: Callable[[str], bytes], placeless: Callable[[str], str]) -> None:
        self.arrays: list[Array] = []
        self._read = read
        self._placeless = placeless
        self._storages: set[str] = set()
        self._seen: dict[int, tuple[int, Any]] = {}

    def tokens(self, root: Any) -> Iterator[str]:
        waiting = [root]
        while waiting:
            value = waiting.pop()
            if isinstance(value, _Thing | list | dict | set):
                if id(value) in self._seen:
                    yield f"again {self._seen[id(value)][0]}"
                    continue
                self._seen[id(value)] = len(self._seen), value
            if isinstance(value, _Thing | list | dict | set | frozenset | tuple | CodeType):
                parts = self._parts(value)
                waiting += reversed(parts)
                yield f"{type(value).__name__} of {len(parts)}"
            else:
                yield self._placeless(repr(value))

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, _Thing):
            return self._parts_of_thing(value)
        if isinstance(value, CodeType):
            return [getattr(value, name) for name in _CODE]
        if isinstance(value, dict):
            return [entry for entry in value.items() if entry[0] not in _IDLE_KEYS]
        # The order of a set of texts differs between processes.
        return sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value)

    def _parts_of_thing(self, thing: _Thing) -> list[Any]:
        maker, arguments, additions = getattr(thing.maker, "name", ""), thing.arguments, thing.additions
        if thing.name == "storage":
            self._add_storage(arguments[1].name, arguments[2])
        elif maker.endswith("pickling._load_code"):
            arguments = (marshal.loads(arguments[0]), *arguments[1:])
        elif maker.startswith("pathlib.") and arguments:
            arguments = (os.path.join(*arguments),)
        elif maker.startswith("cloudpickle.") and "_make_skeleton" in maker:
            arguments = tuple(one for one in arguments if not (isinstance(one, str) and _CLASS_ID.fullmatch(one)))
        elif maker.startswith("numpy.") and maker.endswith("._reconstruct"):
            *layout, data = additions[0]
            if isinstance(data, bytes) and (kind := layout[2].arguments[0])[0] in "biuf":
                self.arrays.append(Array.of(data, kind))
                additions = [layout, *additions[1:]]
        return [thing.name, thing.maker, arguments, additions]

    def _add_storage(self, name: str, key: str) -> None:
        if key not in self._storages:
            self._storages.add(key)
            kind = name.removeprefix("torch.").removesuffix("Storage")
            self.arrays.append(
                Array.of(self._read(key), "bfloat16" if kind == "BFloat16" else _STORAGES.get(kind, "u1"))
            )
