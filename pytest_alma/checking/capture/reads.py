"""Watch what a model takes out of tensors into Python while it is traced. The tracer freezes all of that."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch

from . import frozen, lines
from .dependence import Dependence, Source, operation
from .lines import Line

_CONVERSIONS = ("__bool__", "is_nonzero", "__int__", "__index__", "__float__", "__complex__", "tolist", "numpy")
# It compares sizes that come from packed lengths only to raise, and ONNX cannot hold those.
_ONLY_VALIDATES = torch.nn.modules.rnn.__file__


@dataclass(frozen=True, eq=False)
class Read:
    """`tensor` is a traced copy of what was read, and `how` the method that read it."""

    tensor: torch.Tensor
    how: str
    source: Source
    line: Line | None


class Reads:
    """Make it at the start of a traced call."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        self.dependence = Dependence(inputs)
        self._numbers: dict[int, Read] = {}  # by the tensors that stand in for floats
        self._reads: list[Read] = []
        self._indices: dict[int, tuple[Any, Read, int, list[Any]]] = {}

    @contextmanager
    def watched(self) -> Iterator[None]:
        tensor: Any = torch.Tensor
        twins: dict[str, Callable[..., torch.Tensor]] = {
            "equal": lambda a, b: (a == b).all() if a.shape == b.shape else torch.tensor(False),
            "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
            "is_nonzero": lambda given: given,
        }
        patches = [
            *((tensor, name, self._noting(name, getattr(tensor, name))) for name in _CONVERSIONS),
            *((owner, name, _as_bool(twin)) for name, twin in twins.items() for owner in (torch, tensor)),
            (torch, "_nested_tensor_from_mask_left_aligned", _as_bool(_is_padded_at_the_end)),
            (torch._VF, "_pad_packed_sequence", self._padding(torch._pad_packed_sequence)),
            (tensor, "item", self._item(tensor.item)),
            (tensor, "__iter__", _counting(tensor.__iter__)),
            # The tracer takes `x.data` for a constant.
            (tensor, "data", property(torch.Tensor.detach, tensor.data.__set__)),
        ]
        with ExitStack() as stack:
            for owner, name, replacement in patches:
                stack.enter_context(patch.object(owner, name, replacement))
            yield

    def found(self) -> list[Read]:
        for key in list(self._indices):
            self._settle(key)
        return self._reads

    def _noting(self, how: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def noted(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if (read := self._read(tensor, how)) is not None:
                if how == "__index__":
                    self._note_index(torch._C._get_value_trace(tensor), read)  # type: ignore[attr-defined]
                else:
                    self._reads.append(read)
            return method(tensor, *args, **kwargs)

        return noted

    def _item(self, method: Callable[..., Any]) -> Callable[..., Any]:
        noted = self._noting("item", method)

        def item(tensor: torch.Tensor) -> Any:
            """A float stays in the graph, where arithmetic and comparisons with it are traced."""
            if tensor.is_floating_point() and (read := self._read(tensor.reshape(()), "item")) is not None:
                self._numbers[id(read.tensor)] = read
                return read.tensor
            return noted(tensor)

        return item

    def _padding(self, unpack: Callable[..., Any]) -> Callable[..., Any]:
        def pad(data: torch.Tensor, sizes: torch.Tensor, batch_first: bool, value: float, total: Any) -> Any:
            """ONNX would pad as far as the batch was padded, where torch ends with the longest sequence."""
            padded, lengths = unpack(data, sizes, batch_first, value, total)
            if torch.is_tensor(total) and self.dependence.of(total) is Source.VALUES:
                longest = lengths.float().max().long()  # ONNX's lengths have 32 bits, and the tracer does not know
                padded = padded[:, :longest] if batch_first else padded[:longest]
            return padded, lengths

        return pad

    def _read(self, tensor: torch.Tensor, how: str) -> Read | None:
        reader = sys._getframe(2).f_code
        is_shown = reader.co_name == "__format__" or reader.co_filename.endswith("_tensor_str.py")
        if not torch._C._is_tracing() or is_shown or reader.co_filename == _ONLY_VALIDATES:
            return None
        # torch pauses the tracer while it reads the elements of a list, as in `torch.tensor([x.max()])`.
        with torch._C._SetExcludeDispatchKeyGuard(torch._C._dispatch_key_parse("Tracer"), False):
            source = self.dependence.of(tensor)
            # A float that the model returns is read after its last line.
            number = self._numbers.get(id(tensor)) if reader.co_filename == frozen.__file__ else None
            line = number.line if number else lines.running()
            return Read(tensor.clone(), how, source, line) if source else None

    def _note_index(self, value: Any, read: Read) -> None:
        """A slice's bound and an operator's argument are read too, but are then traced. The next nodes show that."""
        self._settle(value.unique())
        # The tracer turns an argument into a number before it is read, and a bound after.
        waiting = [number for number in _numbers_of(value) if not number.uses()]
        self._indices[value.unique()] = value, read, _slices_by(value), waiting

    def _settle(self, key: int) -> None:
        if key in self._indices:
            value, read, before, waiting = self._indices.pop(key)
            if _slices_by(value) == before and not any(map(_is_traced, waiting)):
                self._reads.append(read)


def _numbers_of(value: Any) -> list[Any]:
    return [use.user.output() for use in value.uses() if operation(use.user) == "Int"]


def _is_traced(number: Any) -> bool:
    """Not by an operator such as `chunk`, as the graph fixes the number of its pieces."""
    return any("[]" not in str(use.user.schema()).rpartition("->")[2] for use in number.uses())


def _slices_by(value: Any) -> int:
    return sum(operation(use.user) == "slice" for number in _numbers_of(value) for use in number.uses())


def _is_padded_at_the_end(_: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """nn.TransformerEncoder asks this before it drops the padding."""
    return (mask[:, 1:] <= mask[:, :-1]).all()


def _as_bool(twin: Callable[..., torch.Tensor]) -> Callable[..., bool]:
    return lambda *args, **kwargs: bool(twin(*args, **kwargs))


def _counting(iterate: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor], Any]:
    @wraps(iterate)
    def counted(tensor: torch.Tensor) -> Any:
        if tensor.ndim:
            len(tensor)
        return iterate(tensor)

    return counted
