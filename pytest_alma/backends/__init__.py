"""A folder for each runtime. Its `steps.py` declares its steps and file formats, and must not import torch."""

from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType


def declarations() -> list[ModuleType]:
    return [import_module(f"{__name__}.{one.name}.steps") for one in iter_modules(__path__) if one.name != "shared"]
