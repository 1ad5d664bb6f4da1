"""A folder's self-check: how to generate inputs, and a sample of the outputs that the checked build gave for them."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from ..errors import UsageError, one_line
from ..jobs import trees
from ..jobs.reachable import modules_used_by
from ..system import torch_state
from . import calling, structures
from .engine import Engine
from .manifest import SAVE_AGAIN, Build, Node

FILE = "self-check.json"

# From a build's input tensors to its output tensors.
Runner = Callable[..., Sequence[torch.Tensor]]


class Input(msgspec.Struct, frozen=True):
    """Its values are spread evenly from `low` to `high`."""

    dtype: str
    shape: tuple[int, ...]
    low: float
    high: float


class Output(msgspec.Struct, frozen=True):
    """`values` holds at most `sample` float32 numbers of each call. Those that are NaN are not compared.

    `tolerance` limits the relative L2 error, or the share of values that differ if they are `discrete`.
    """

    name: str
    position: int
    shapes: tuple[tuple[int, ...], ...]
    discrete: bool
    tolerance: float
    sample: int
    values: bytes


class SelfCheck(msgspec.Struct, frozen=True):
    """That of one build. `call` places the inputs, by their positions, for a file that is not flat.

    A model that is not `repeatable` draws random numbers or keeps state.
    """

    file: str
    inputs: tuple[Input, ...]
    calls: int
    outputs: tuple[Output, ...]
    repeatable: bool
    call: Node | None = None


def write(folder: Path, checks: Sequence[SelfCheck]) -> None:
    (folder / FILE).write_bytes(msgspec.json.encode(checks) + b"\n")


def read(folder: Path) -> list[SelfCheck]:
    try:
        return msgspec.json.decode((folder / FILE).read_bytes(), type=list[SelfCheck])
    except msgspec.DecodeError as error:
        raise UsageError(f"{folder / FILE} is damaged: {error}. {SAVE_AGAIN}") from None


def runner(build: Build, opened: Any, device: torch.device, call: Node | None) -> Runner:
    """The file itself, since a generated input need not meet the conditions of its domain."""
    if "generation" in build.options:
        return of_engine(opened.engine)
    run = calling.unchecked(build, opened, device)
    return run if call is None else of_model(run, call)


def of_engine(engine: Engine) -> Runner:
    def run(prompt: torch.Tensor, continuation: torch.Tensor) -> list[torch.Tensor]:
        logits = engine.follow(prompt.tolist(), continuation.tolist())
        # What all logits share means nothing, and would hide an error in the rest.
        return [logits - logits.median(-1, keepdim=True).values]

    return run


def of_model(model: Callable[..., Any], call: Node) -> Runner:
    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = structures.builder(call, {at: at for at in range(len(tensors))})(tensors)
        return trees.tensors(model(*args, **kwargs))

    return run


def problem(check: SelfCheck, run: Runner, device: torch.device) -> str | None:
    """What is wrong with the model's outputs here, if anything."""
    try:
        with torch_state.random_state_kept(), torch.no_grad(), torch.autocast(device.type, enabled=False):
            answers = [answer(run, generated(check.inputs, seed)) for seed in range(check.calls)]
    except Exception as error:
        return f"it raises {one_line(error).removesuffix('.')}"
    for output in check.outputs:
        given = [one[output.position] for one in answers if output.position < len(one)]
        if (shapes := tuple(tuple(one.shape) for one in given)) != output.shapes:
            return f"{output.name} has the shapes {list(map(list, shapes))}, not {list(map(list, output.shapes))}"
        expected = torch.from_numpy(np.frombuffer(output.values, "<f4").astype(np.float32))
        off = distance(sampled(given, output.sample), expected, discrete=output.discrete)
        if math.isinf(off):
            return f"{output.name} has NaN or infinite values"
        if off > output.tolerance:
            return f"{output.name} is off by {off:.3g}, where rounding explains at most {output.tolerance:.3g}"
    return None


@contextmanager
def state_kept(model: Any) -> Iterator[None]:
    """Undo what calls do to the attributes and buffers of the user's own modules."""
    modules = {module for outermost in modules_used_by(model) for module in outermost.modules()}
    tables = [(table, dict(table)) for module in modules for table in (vars(module), module._buffers)]
    tensors = [(held, held.clone()) for _, table in tables for held in table.values() if type(held) is torch.Tensor]
    yield
    for table, before in tables:
        table.clear()
        table.update(before)
    for tensor, values in tensors:
        if tensor.layout is torch.strided and not tensor.is_meta and not torch.equal(tensor, values):
            tensor.data = values.detach()


def generated(inputs: Sequence[Input], seed: int) -> list[torch.Tensor]:
    tensors = []
    for position, one in enumerate(inputs):
        dtype, shares = structures.type_named(one.dtype), fractions(f"{seed} {position}", math.prod(one.shape))
        if dtype.is_floating_point or dtype.is_complex:
            values = shares * (one.high - one.low) + one.low
        else:
            values = (shares * (one.high - one.low + 1)).floor() + one.low
        tensors.append(values.reshape(one.shape).to(dtype))
    return tensors


def fractions(key: str, count: int) -> torch.Tensor:
    """Numbers from 0 to below 1. Unlike a library's random ones, they are the same everywhere and in every release."""
    words = np.frombuffer(hashlib.shake_128(key.encode()).digest(4 * count), "<u4")
    return torch.from_numpy(words / 2**32)


def answer(run: Runner, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies, since a runtime may use its buffers again."""
    return [output.detach().to_dense().to("cpu", copy=True) for output in run(*tensors)]


def sampled(outputs: Sequence[torch.Tensor], most: int) -> torch.Tensor:
    parts = []
    for output in outputs:
        values = (torch.view_as_real(output.resolve_conj()) if output.is_complex() else output).flatten()
        chosen = values if len(values) <= most else values[(fractions("sample", most) * len(values)).long()]
        parts.append(chosen.float())
    return torch.cat(parts)


def distance(actual: torch.Tensor, expected: torch.Tensor, *, discrete: bool) -> float:
    compared = ~expected.isnan()
    actual, expected = actual[compared].double(), expected[compared].double()
    if discrete:
        return float((actual != expected).double().mean())
    return float(((actual - expected).norm() / expected.norm()).nan_to_num(math.inf, math.inf))
