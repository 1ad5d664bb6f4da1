"""One step of a conversion: what it needs, what it takes, and the function that does it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from importlib import import_module
from typing import Any, Literal

from .. import scenarios

TORCH_DEVICES = ("cpu", "cuda", "mps", "xpu")

INFERENCE = frozenset({scenarios.INFERENCE.name})
GENERATION = frozenset({scenarios.GENERATION.name})
TRAINING = frozenset({scenarios.TRAINING.name})
EVERY_SCENARIO = frozenset(name for name, spec in scenarios.SPECS.items() if not spec.steps_of)

Spreading = Literal["data", "model"]

# The relative L2 error beyond which a conversion at this precision counts as broken.
TOLERANCES = {
    "fp64": 1e-4,
    "fp32": 1e-4,
    "tf32": 5e-3,
    "fp16": 0.01,
    "bf16": 0.05,
    "int8-weights": 0.15,
    "int8": 0.5,
    "fp8": 0.5,
    "int4": 0.5,
    "int2": float("inf"),
}


class Form(Enum):
    """What a model is between two steps."""

    MODULE = "an nn.Module"
    METHOD = "a bound method"
    FUNCTION = "a plain callable"
    EXPORTED = "an exported graph"
    SCRIPT = "a TorchScript module"
    FINISHED = "a compiled model"


PYTHON = frozenset({Form.MODULE, Form.METHOD, Form.FUNCTION})
CAPTURABLE = PYTHON | {Form.EXPORTED}


@dataclass(frozen=True)
class Package:
    """A distribution that a step needs on `devices` (all, if empty), and the extra that installs it.

    `tested` is the range of versions that the step was written for, run or not. Any of `alternatives`
    serves in place of `name`.
    """

    name: str
    extra: str
    tested: str = ""
    devices: tuple[str, ...] = ()
    alternatives: tuple[str, ...] = ()


@dataclass(frozen=True)
class Program:
    """An executable that a step needs on `devices` (all, if empty). `variable` can name it instead."""

    description: str
    commands: tuple[str, ...]
    install: str
    devices: tuple[str, ...] = ()
    variable: str | None = None


CXX = Program(
    "a C++ compiler",
    ("g++", "clang++", "cl"),
    "apt install g++ (macOS: xcode-select --install)",
    devices=("cpu",),
    variable="CXX",
)

# For `Step.preload`. torch imports the later ones only once it compiles.
DYNAMO_MODULES = ("torch._dynamo", "torch.export._trace", "torch.distributed.tensor.experimental")
INDUCTOR_MODULES = (
    *DYNAMO_MODULES,
    *("torch._inductor.compile_fx", "torch.utils.cpp_extension", "pytest_alma.backends.inductor.start_up"),
)


@dataclass(frozen=True)
class Backend:
    """A function in `pytest_alma.backends`, which is imported only in the worker."""

    module: str
    function: str

    def load(self) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(import_module(f"pytest_alma.backends.{self.module}"), self.function)
        return function


@dataclass(frozen=True, eq=False)
class Step:
    """`convert(model, context, **options)` returns the converted model. None changes nothing.

    `torch` is the range of torch's releases with which its packages can be imported, where they do not declare that.
    `produces` is None when the form stays the same, and `precision` when the arithmetic does.
    `precision_by_option` gives the precision that each value of an option leads to, for users' variants.
    After a step that `fixes_shapes`, the model takes only the shapes of its example, so this step and the
    later ones run once for each shape. `supports_dynamic_shapes` says that it honours
    `context.dynamic_dimensions` instead. A step that `calibrates` shapes the model by `context.calibration`.
    `preload` names modules that are slow to import and safe to fork after. `environment` holds defaults
    for variables that must be set before the backend is imported. Nothing that ends in a finished model without
    `has_file` can be saved. For such a conversion, each step's `recipe` is plain code that does the same: it may rebind
    `model`, `args` and `kwargs`, and is formatted with the options and the values in `recipes.py`. With
    `recipe_alone`, that code does not hold in a chain.
    An item of another scenario than the step's `scenarios` is skipped.
    A step that `spreads` the model over ranks gives each its own `data`, or its own part of the `model`. Among the
    steps that give anything but a module, only those that set `compiles_ranks` chain with it.
    `in_plain_torch` rounds as `convert` does without its library, to check a precision that no tolerance suits.
    `other_exporter` names the step that reaches the same runtime in another way, to try after an `ExportFailed`.
    """

    name: str
    convert: Backend | Callable[..., Any] | None
    summary: str = ""
    devices: tuple[str, ...] = TORCH_DEVICES
    packages: tuple[Package, ...] = ()
    programs: tuple[Program, ...] = ()
    torch: str = ""
    precision: str | None = None
    precision_by_option: Mapping[str, Mapping[Any, str | None]] = field(default_factory=dict)
    accepts: frozenset[Form] = CAPTURABLE
    produces: Form | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    fixes_shapes: bool = False
    supports_dynamic_shapes: bool = False
    calibrates: bool = False
    preload: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    has_file: bool = True
    recipe: str | None = None
    recipe_alone: bool = False
    scenarios: frozenset[str] = INFERENCE
    spreads: Spreading | None = None
    compiles_ranks: bool = False
    in_plain_torch: Backend | None = None
    other_exporter: str | None = None

    def function(self) -> Callable[..., Any] | None:
        return self.convert.load() if isinstance(self.convert, Backend) else self.convert
