"""Record a folder's self-check. Of the user's data it keeps only shapes, types and orders of magnitude."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import torch

from ..checking.outputs import comparing
from ..conversions.step import TOLERANCES
from ..errors import one_line
from ..jobs import trees
from ..jobs.calls import Call
from ..saved import manifest as manifests
from ..saved import self_check, structures
from ..saved.engine import Engine, Tokens
from ..saved.forms import NoFile
from ..saved.manifest import Build, Node
from ..saved.self_check import Input, Output, Runner, SelfCheck
from .context import Context
from .runnable import same_values

# How far another machine's kernels may round an output apart, before its sensitivity is known.
_LEAST_TOLERANCES = {"fp64": 1e-3, "fp32": 1e-3, "tf32": 5e-3, "fp16": 0.01, "int8": 0.01}
_LEAST_FOR_OTHERS = 0.05
_LEAST_FOR_LABELS = 0.25
_MOST_TOLERANCE = 0.5
_ENOUGH_VALUES, _MOST_CALLS = 128, 4
_VALUES_PER_CALL, _LEAST_PER_OUTPUT = 4096, 256
_PROMPT_TOKENS, _NEW_TOKENS = 8, 4
_TEXT = "the quick brown fox jumps over the lazy dog"

Answers = list[list[torch.Tensor]]


@dataclass(frozen=True)
class _Subject:
    """`original` is the unconverted model. `names` are those of the outputs, as far as they are known.

    `most_cost` limits how much of its distance from the original another machine may add again.
    """

    file: str
    run: Runner
    original: Runner
    names: Sequence[str]
    precision: str
    call: Node | None = None
    most_cost: float = _MOST_TOLERANCE / 2


def of_build(
    build: Build, opened: Any, original: Callable[..., Any], place: torch.device, measured: Call, context: Context
) -> SelfCheck | None:
    """`original` is on `place`, and `measured` is a call that the build serves."""
    call = None
    if build.arguments is None:
        try:
            call = _without_data(measured, context)
        except NoFile as refusal:
            print(f"no self-check: {refusal}")
            return None

    def unconverted(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        placed = [tensor.to(place) for tensor in tensors]
        if call:
            return self_check.of_model(original, call)(*placed)
        return trees.tensors(Call(*trees.with_tensors((measured.args, measured.kwargs), placed)).on(original))

    run = self_check.runner(build, opened, torch.empty(0, device=context.device).device, call)
    precision = context.report.precision or "fp32"
    if precision == "fp32" and context.device.type != "cpu":  # the serving process chooses whether to use TF32
        precision = "tf32"
    subject = _Subject(build.file, run, unconverted, [port.name for port in build.outputs], precision, call)
    if _rounds_only_weights(context.edits):  # they are the same everywhere, and the arithmetic is bfloat16 at worst
        subject = replace(subject, most_cost=TOLERANCES["bf16"])
    return _first_usable(subject, list(map(_like, measured.tensors())))


def add_for_generator(
    folder: Path, saved: Engine, original: Engine, prompt: Tokens, new_tokens: int, precision: str | None
) -> None:
    """It is no longer than a measured call, which the engine is known to take."""
    file, highest = manifests.read(folder).builds[0].file, _rounded(max(prompt))
    lengths = min(len(prompt), _PROMPT_TOKENS), min(new_tokens, _NEW_TOKENS)
    run, unconverted = map(self_check.of_engine, (saved, original))
    subject = _Subject(file, run, unconverted, ["logits"], precision or "fp32")
    add(folder, [_first_usable(subject, [Input("int64", (length,), 0, highest) for length in lengths])])


def add(folder: Path, checks: Sequence[SelfCheck | None]) -> None:
    """To a folder that has its manifest."""
    if found := [check for check in checks if check]:
        self_check.write(folder, found)
        written = manifests.read(folder)
        files = written.files | {self_check.FILE: manifests.checksum_of(folder / self_check.FILE)}
        manifests.write(folder, manifests.sealed(msgspec.structs.replace(written, files=files)))


def _rounds_only_weights(edits: Sequence[dict[str, Any]]) -> bool:
    schemes = [scheme for edit in edits if edit["edit"] == "torchao" for scheme in edit["schemes"].values()]
    activations = [edit["activations"] for edit in edits if edit["edit"] == "quanto"]
    return bool(schemes or activations) and not any(activations) and all(s.endswith("weight_only") for s in schemes)


def _without_data(measured: Call, context: Context) -> Node:
    """The call with its tensors' positions, generated text and rounded numbers. Optional strings are left out."""
    optional = {one.name for one in context.parameters if one.default is not one.empty}
    names = [one.name for one in context.parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
    positional = dict(zip(names, measured.args, strict=False))

    def is_option(name: str, value: Any) -> bool:
        return name in optional and isinstance(value, str)

    def replaced(leaf: Any) -> Any:
        if type(leaf) in (int, float) and math.isfinite(leaf):
            return type(leaf)(_rounded(leaf))
        return _TEXT if isinstance(leaf, str) else leaf

    end = next((at for at, item in enumerate(positional.items()) if is_option(*item)), len(measured.args))
    named = [*list(positional.items())[end:], *measured.kwargs.items()]
    call = trees.map_leaves(replaced, (measured.args[:end], dict(item for item in named if not is_option(*item))))
    positions: Iterator[Any] = count()
    return structures.describe(call, positions, "the call", with_texts=True)


def _like(tensor: torch.Tensor) -> Input:
    """Bounds are rounded towards zero, so that integers still index whatever the measured ones did."""
    kind = structures.type_name(tensor.dtype), tuple(tensor.shape)
    values = tensor.detach().to_dense().cpu().flatten()
    values = (values.real if values.is_complex() else values).double()
    values = values[values.isfinite() & (values > comparing.LEAST_MASK)]
    if bool(((values == 0) | (values == 1)).all()):  # a mask: its usual value hides nothing from the model
        usual = float(2 * values.sum() > len(values))
        return Input(*kind, usual, usual)
    low, high = map(float, values.aminmax())
    if not _is_continuous(tensor.dtype):
        return Input(*kind, _rounded(max(low, min(high, 0))), _rounded(high))
    mean, reach = float(values.mean()), math.sqrt(3) * float(values.std(correction=0))
    low, high = _rounded(max(low, mean - reach)), _rounded(min(high, mean + reach))
    return Input(*kind, *(sorted((low / 2, low)) if low == high else (low, high)))


def _rounded(value: float) -> float:
    """To a power of two."""
    return math.copysign(2.0 ** math.floor(math.log2(abs(value))), value) if value else 0.0


def _is_continuous(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _first_usable(subject: _Subject, inputs: Sequence[Input]) -> SelfCheck | None:
    for chosen, with_original in dict.fromkeys(_candidates(inputs)):
        try:
            if check := _recorded(subject, chosen, with_original=with_original):
                return check
        except Exception as error:
            print(f"a generated input does not suit the model: {one_line(error)}")
    return None


def _candidates(inputs: Sequence[Input]) -> Iterator[tuple[tuple[Input, ...], bool]]:
    """From the most lifelike to the tamest, each with whether the unconverted model has to take it too."""

    def changed(change: Callable[[Input, bool], tuple[float, float]]) -> tuple[Input, ...]:
        kinds = ((one, _is_continuous(structures.type_named(one.dtype))) for one in inputs)
        return tuple(Input(one.dtype, one.shape, *change(one, continuous)) for one, continuous in kinds)

    def is_mask(one: Input) -> bool:
        return one.low == one.high and one.low in (0, 1)

    def scaled(factor: float, one: Input, real: bool) -> tuple[float, float]:
        return (one.low * factor, one.high * factor) if real and not is_mask(one) else (one.low, one.high)

    if not inputs or not all(map(is_mask, inputs)):
        yield tuple(inputs), True
    yield changed(lambda one, _: (0, 1) if is_mask(one) else (one.low, one.high)), True
    # For columns of categories with tables of their own, and for logarithms.
    yield changed(lambda one, real: (0.25, 0.75) if real else (one.low, min(one.high, one.low + 1))), True
    for factor in (4, 0.25):  # for a file that refuses the other side of a decision on values
        yield changed(partial(scaled, factor)), True
    lowest = changed(lambda one, real: (one.low, one.high if real else one.low))
    yield lowest, True
    yield lowest, False


def _recorded(subject: _Subject, inputs: tuple[Input, ...], *, with_original: bool) -> SelfCheck | None:
    least = _LEAST_TOLERANCES.get(subject.precision, _LEAST_FOR_OTHERS)
    given: Answers = []
    originals: Answers = []
    while len(given) < _MOST_CALLS and (not given or _fewest_values(given) < _ENOUGH_VALUES):
        # The original goes first: it raises for an index that compiled code would read past a table with.
        if with_original:
            originals.append(self_check.answer(subject.original, self_check.generated(inputs, len(given))))
        given.append(self_check.answer(subject.run, self_check.generated(inputs, len(given))))
    again = [self_check.answer(subject.run, self_check.generated(inputs, 0)), *given[1:]]
    nudged = [self_check.answer(subject.run, _nudged(inputs, seed, least / 4)) for seed in range(len(given))]
    if len({len(one) for one in (*given, *originals, *again, *nudged)}) > 1:
        return None
    outputs, sample = [], max(_LEAST_PER_OUTPUT, _VALUES_PER_CALL // (len(given[0]) or 1))
    for position in range(len(given[0])):
        runs = ([one[position] for one in answers] for answers in (given, again, nudged, originals))
        name = subject.names[position] if position < len(subject.names) else f"output {position}"
        with suppress(_Unsteady):
            outputs.append(_output(name, position, sample, subject, *runs))
    # A label flips at a tie, so labels are compared only for want of numbers.
    outputs = [output for output in outputs if not output.discrete] or outputs
    repeatable = all(map(same_values, given[0], again[0]))
    return SelfCheck(subject.file, inputs, len(given), tuple(outputs), repeatable, subject.call) if outputs else None


class _Unsteady(Exception):
    """An output that a right file might not give again, or that shows nothing."""


def _output(name: str, position: int, sample: int, subject: _Subject, *runs: list[torch.Tensor]) -> Output:
    """Another machine may round anew all that the conversion rounds, so it may be off by twice what that costs."""
    given, again, nudged, originals = runs
    shapes, discrete = tuple(tuple(one.shape) for one in given), not _is_continuous(given[0].dtype)
    expected = self_check.sampled(given, sample)
    expected = expected.where(comparing.unmasked(expected), math.nan)  # a mask would drown the rest
    if any(tuple(one.shape for one in run) != shapes for run in runs if run) or not len(expected):
        raise _Unsteady

    def off(run: list[torch.Tensor]) -> float:
        return self_check.distance(self_check.sampled(run, sample), expected, discrete=discrete)

    least = _LEAST_FOR_LABELS if discrete else _LEAST_TOLERANCES.get(subject.precision, _LEAST_FOR_OTHERS)
    if not off(again) <= least / 10 or not off(nudged) <= _MOST_TOLERANCE / 2:
        raise _Unsteady
    cost = min(off(originals) if originals else TOLERANCES.get(subject.precision, math.inf), subject.most_cost)
    tolerance = max(least, 2 * cost, 2 * off(nudged))
    return Output(name, position, shapes, discrete, tolerance, sample, expected.numpy().astype("<f4").tobytes())


def _nudged(inputs: Sequence[Input], seed: int, share: float) -> list[torch.Tensor]:
    """Shows an output that magnifies rounding, such as boxes in the order of their scores."""
    tensors = self_check.generated(inputs, seed)
    for position, (one, tensor) in enumerate(zip(inputs, tensors, strict=True)):
        if tensor.is_floating_point() and one.low != one.high:
            factors = 1 + share * (2 * self_check.fractions("nudge", tensor.numel()) - 1)
            tensors[position] = (tensor.double() * factors.reshape(tensor.shape)).to(tensor.dtype)
    return tensors


def _fewest_values(answers: Answers) -> int:
    return min((sum(output.numel() for output in same) for same in zip(*answers, strict=False)), default=0)
