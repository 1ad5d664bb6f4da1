"""The values of whole-number inputs that a runtime gets right. They show in one run of the unconverted model."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...errors import ConversionError
from ...jobs import trees
from ...saved.domain import Range
from ..capture import lines

# OpenVINO's CPU kernels compute whole numbers in float32 or int32, without a word.
_EXACT = 2**24 - 1
_NARROW = "OpenVINO computes in 32 bits, which loses larger numbers. Measure ONNX_CPU or EXPORT to take them."
_NO_ROW = "It looks up a row of an embedding, and the original model refuses it too."
# A sum may run over more elements than the example has.
_LONG_SUM = 4096
_COPIES = ("to_copy", "clone", "unsafe_view")

Rule = Callable[[Sequence[float]], float]


class Integers(TorchDispatchMode):
    """Follows whole numbers from the inputs through a call. `inputs` must be the very tensors that the model gets."""

    def __init__(self, inputs: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._inputs = {name: tensor for name, tensor in inputs.items() if _is_whole(tensor) and tensor.numel()}
        self._places = {_storage(tensor): place for place, tensor in enumerate(self._inputs.values())}
        # Each result's magnitude follows by a rule from earlier ones, given by their places, and from constants.
        self._steps: list[tuple[Rule, list[int | float], str]] = []
        self._kept: list[torch.Tensor] = []
        self._copied: dict[int, int] = {}  # the place of each copy's original
        self._rows: dict[str, Range] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.strip("_")
        if name == "embedding":
            self._note_rows(*args[:2])
        operands = [self._operand(one) for one in _operands(name, args)]
        result = func(*args, **(kwargs or {}))
        if any(isinstance(one, int) for one in operands) and not func.is_view:
            for tensor in filter(_is_whole, trees.tensors(result)):
                self._kept.append(tensor)  # so that no other tensor gets its address
                self._places[_storage(tensor)] = len(self._inputs) + len(self._steps)
                if name in _COPIES and isinstance(source := operands[0], int):
                    self._copied[self._places[_storage(tensor)]] = self._copied.get(source, source)
                self._steps.append((_rule(name, args), operands, str(lines.running() or "")))
        return result

    def ranges(self, measured: Mapping[str, float], *, is_narrow: bool) -> list[Range]:
        """`measured` holds each input's largest magnitude in the user's batches."""
        found = dict(self._rows)
        if not is_narrow:
            return list(found.values())
        least = [max(measured[name], 1) for name in self._inputs]
        if (line := self._overflow(least)) is not None:
            raise ConversionError(
                f"{line or 'the model'}: whole numbers can pass {_EXACT:,} with inputs as large as the measured ones,"
                " and OpenVINO computes them in 32 bits. Use ONNX_CPU or EXPORT"
            )
        bounds = self._raised(least, range(len(least)))
        for place, name in enumerate(self._inputs):
            bounds = self._raised(bounds, [place])
            beyond = self._overflow([*bounds[:place], bounds[place] + 1, *bounds[place + 1 :]])
            own, limit = found.get(name), int(bounds[place])
            if (own is None or own.high > limit) and torch.iinfo(self._inputs[name].dtype).max > limit:
                found[name] = Range(name, 0 if own else -limit, limit, _NARROW, beyond or "")
        return list(found.values())

    def _raised(self, bounds: Sequence[float], places: Sequence[int]) -> list[float]:
        """With those at these places scaled up as far as no result overflows."""

        def scaled(factor: float) -> list[float]:
            return [math.floor(bound * factor) if at in places else bound for at, bound in enumerate(bounds)]

        low, high = 1.0, 2.0 * _EXACT
        for _ in range(56):
            middle = (low + high) / 2
            low, high = (middle, high) if self._overflow(scaled(middle)) is None else (low, middle)
        return scaled(low)

    def _overflow(self, bounds: Sequence[float]) -> str | None:
        """The first line at which a number can get too large."""
        known = list(map(float, bounds))
        for rule, operands, line in self._steps:
            given = [known[one] if isinstance(one, int) else one for one in operands]
            known.append(rule(given))
            if max(known[-1], *given) > _EXACT:
                return line
        return "" if max(bounds, default=0) > _EXACT else None

    def _operand(self, value: Any) -> int | float:
        """The place of what follows from the inputs, as an int, or a constant's magnitude, as a float."""
        if not isinstance(value, torch.Tensor):
            return float(abs(value))
        if not _is_whole(value) or not value.numel():
            return 1.0
        place = self._places.get(_storage(value))
        return magnitude(value) if place is None else place

    def _note_rows(self, weight: torch.Tensor, ids: torch.Tensor) -> None:
        """Runtimes answer for a row that does not exist, with zeros or with another row."""
        place = self._places.get(_storage(ids), len(self._inputs))
        place = self._copied.get(place, place)
        for name, tensor in list(self._inputs.items())[place : place + 1]:
            if ids.numel() == tensor.numel():
                rows = Range(name, 0, len(weight) - 1, _NO_ROW, str(lines.running() or ""))
                self._rows[name] = min(rows, self._rows.get(name, rows), key=lambda one: one.high)


def magnitude(tensor: torch.Tensor) -> float:
    return float(tensor.double().abs().max()) if tensor.numel() else 0.0


def _operands(name: str, args: Sequence[Any]) -> list[Any]:
    """Those whose values can reach the result. Indices and sizes cannot."""
    if name in ("index", "gather", "index_select", "embedding", "repeat", "sum", "cumsum", "prod", "cumprod"):
        return [args[0]]
    if name.startswith(("arg", "new_")) or name.endswith("_like"):
        return []
    leaves = [leaf for _, leaf in trees.leaves(list(args))]
    takes_numbers = name in ("add", "sub", "rsub", "mul", "pow", "lshift", "remainder", "fmod", "masked_fill", "where")
    return [leaf for leaf in leaves if torch.is_tensor(leaf) or (takes_numbers and type(leaf) is int)]


def _rule(name: str, args: Sequence[Any]) -> Rule:
    length = max(_LONG_SUM, *(max(tensor.shape, default=1) for tensor in trees.tensors(list(args))))
    if name in ("add", "sub", "rsub", "xor", "or", "bitwise_xor", "bitwise_or"):
        return sum
    if name in ("sum", "cumsum"):
        return lambda given: given[0] * length
    if name in ("prod", "cumprod"):
        return lambda given: _power(given[0], args[0].shape[args[1]] if len(args) > 1 else args[0].numel())
    rules: dict[str, Rule] = {
        "mul": math.prod,
        "pow": lambda given: _power(*given),
        "lshift": lambda given: given[0] * _power(2, given[1]),
        "remainder": lambda given: given[1],
        "fmod": min,
    }
    return rules.get(name, max)


def _power(base: float, exponent: float) -> float:
    return float(min(base, _EXACT + 1) ** min(exponent, 32))


def _is_whole(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8) and not tensor.is_sparse


def _storage(tensor: torch.Tensor) -> int:
    """Equal for a tensor and its views."""
    return tensor.untyped_storage().data_ptr()
