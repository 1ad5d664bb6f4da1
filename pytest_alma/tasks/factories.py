"""The user's own function that makes a model, named as FILE.py:FUNCTION."""

from __future__ import annotations

import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import UsageError, one_line, suggestion


@dataclass(frozen=True)
class Factory:
    file: Path
    function: str

    @classmethod
    def named(cls, given: str) -> Factory:
        file, _, function = given.rpartition(":")
        if not (file.endswith(".py") and function.isidentifier()):
            raise UsageError(f"{given!r} is not FILE.py:FUNCTION. Name the function that makes the model.")
        if not Path(file).expanduser().is_file():
            raise UsageError(f"{given!r} names no file. Check the path before the colon.")
        return cls(Path(file).expanduser(), function)

    def __str__(self) -> str:
        return f"{self.file}:{self.function}"

    def __call__(self) -> Any:
        try:
            known = vars(self._module())
            if self.function in known:
                return known[self.function]()
        except (Exception, SystemExit) as error:
            raise UsageError(f"{self} raised {one_line(error)}") from error
        raise UsageError(f"{self.file} has no function {self.function!r}.{suggestion(self.function, known)}")

    def _module(self) -> ModuleType:
        """Under its own name where that is free, so that workers import its classes and errors name its lines."""
        file, name = self.file.resolve(), self.file.stem
        taken = sys.modules.get(name)
        if taken and getattr(taken, "__file__", None) == str(file):
            return taken
        if str(file.parent) not in sys.path:
            sys.path.insert(0, str(file.parent))
        spec = importlib.util.spec_from_file_location(f"{name}_of_the_model" if taken else name, file)
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
