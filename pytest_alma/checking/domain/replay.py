"""The conditions on sizes under which a trace stays the same: its graph is run again, on symbolic sizes."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import ANY

import torch
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext, free_symbols

from ...jobs import trees
from ...saved.domain import Condition
from ...worker.models import without_fused_attention
from ..capture import guards
from ..capture.dependence import ARITHMETIC, SIZES, Source, operation
from ..capture.guards import Guards
from ..capture.lines import Line, is_the_models
from ..capture.reads import Read, Reads
from ..capture.tracing import Wrapper

_Number = (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool)
_IS_CAUSAL = 5  # its place among attention's arguments


@dataclass(frozen=True)
class Trace:
    """`path` is equal for traces that compute their outputs alike.

    `decided` holds those of the `conditions` that the model's code made. The others are its operators'.
    """

    path: list[tuple[str, ...]]
    conditions: list[Condition]
    decided: set[str]
    value_reads: list[Read]


def traced(flat: nn.Module, inputs: Mapping[str, torch.Tensor], varying: Sequence[Sequence[int]]) -> Trace:
    """`varying` lists the dimensions of each input that count as unknown."""
    recorder = _Recorder(flat)
    with warnings.catch_warnings(), without_fused_attention():
        warnings.simplefilter("ignore")
        module = torch.jit.trace(recorder, tuple(tensor.clone() for tensor in inputs.values()), check_trace=False)
    graph, reads = module.inlined_graph, recorder.reads
    # The recorded reads leave each module in a tuple with its outputs, which would tie them into the path.
    torch._C._jit_pass_lower_all_tuples(graph)
    on_sizes = [read for read in reads if read.source is Source.SIZE]
    returned = list(graph.outputs())
    outputs, numbers = returned[: len(returned) - len(on_sizes)], returned[len(returned) - len(on_sizes) :]
    path = _path(_needed(graph, outputs))
    value_reads = [read for read in reads if read.source is Source.VALUES]
    # These fix the number of pieces that a tensor is split into.
    splits = [node.input() for node in graph.nodes() if node.kind() == "prim::ListUnpack"]
    if not any(varying) or not (on_sizes or splits):
        return Trace(path, [], set(), value_reads)
    nodes, sampled = _needed(graph, [*numbers, *splits]), set[str]()
    while True:
        replay = _Replay(module, inputs, varying, sampled)
        try:
            decided = replay.run(nodes, list(zip(numbers, on_sizes, strict=True)))
            return Trace(path, replay.conditions(), decided, value_reads)
        except _NotSymbolic as operator:
            sampled.add(str(operator))
        except Exception:
            # What the model decided is unknown, so only the example's sizes are safe.
            named = zip(inputs.items(), varying, strict=True)
            tests = guards.pinned((name, axis, tensor.shape[axis]) for (name, tensor), axes in named for axis in axes)
            return Trace(path, [Condition(test, replay.line()) for test in tests], set(tests), value_reads)


class _NotSymbolic(Exception):
    """This operator fails on symbolic sizes, or fixes them, although a trace of it takes any."""


class _Recorder(Wrapper):
    """Also returns each size that the model read, so that the graph keeps what leads to it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.reads: list[Read] = []

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        reads = Reads(tensors)
        with reads.watched():
            outputs = self.module(*tensors)
        self.reads += reads.found()
        return *outputs, *(read.tensor for read in self.reads if read.source is Source.SIZE)


class _Replay:
    """The sizes that the `sampled` operators give are found by running them."""

    def __init__(
        self, module: Any, inputs: Mapping[str, torch.Tensor], varying: Sequence[Sequence[int]], sampled: set[str]
    ) -> None:
        self._sampled = sampled
        self._guards, self._environment = Guards(), ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._environment, allow_non_fake_inputs=True)
        self._module, self._given, self._varying = module, inputs, varying
        self._inputs: dict[str, torch.Tensor] = {}
        self._values: dict[int, Any] = {}
        self._place: Any = None

    def line(self) -> str:
        if isinstance(self._place, Read):
            return str(self._place.line or "")
        stack = re.findall(r"^(.+)\((\d+)\): ", self._place.sourceRange() if self._place else "", re.MULTILINE)
        return next((str(Line(file, int(number))) for file, number in stack if is_the_models(file)), "")

    def conditions(self, start: int = 0) -> list[Condition]:
        return self._guards.conditions(self._inputs, start)

    def run(self, nodes: list[Any], reads: list[tuple[Any, Read]]) -> set[str]:
        """Returns the tests that the reads made."""
        with self._guards.gathered(self.line), enable_python_dispatcher():
            for (name, tensor), axes in zip(self._given.items(), self._varying, strict=True):
                sizes = [DimDynamic.DYNAMIC if axis in axes else DimDynamic.STATIC for axis in range(tensor.ndim)]
                context: Any = StatelessSymbolicContext(dynamic_sizes=sizes)
                self._inputs[name] = self._mode.from_tensor(tensor.contiguous().clone(), symbolic_context=context)
            ports = (port.unique() for port in nodes[0].owningBlock().inputs())
            self._values = dict(zip(ports, (self._module, *self._inputs.values()), strict=True))
            known = free_symbols(list(self._inputs.values()))
            for self._place in nodes:
                self._evaluate(self._place)
            start = len(self._environment.guards)
            for value, self._place in reads:
                number = self._values[value.unique()]
                if not isinstance(number, _Number) or not free_symbols(number) <= known:
                    raise ValueError("the number does not follow from the inputs' sizes")
                {"__bool__": bool, "__int__": int}.get(self._place.how, _exactly)(number)
        return {condition.test for condition in self.conditions(start)}

    def _evaluate(self, node: Any) -> None:
        given, outputs = [self._values[value.unique()] for value in node.inputs()], list(node.outputs())
        result = self._result(node, given)
        results = result if len(outputs) > 1 or operation(node).endswith("Unpack") else [result]
        self._values.update(zip((value.unique() for value in outputs), results, strict=False))

    def _result(self, node: Any, given: list[Any]) -> Any:
        name = operation(node)
        if name == "Constant":
            return node.output().toIValue()
        if name == "GetAttr":
            return getattr(given[0], node.s("name"))
        if name in ("ListConstruct", "TupleConstruct", "ListUnpack", "TupleUnpack"):
            return given if name.endswith("Construct") else given[0]
        if name in SIZES:
            return getattr(given[0], name)(*given[1:])
        numbers = [one.item() if _is_plain_scalar(one) else one for one in given]
        if name in ARITHMETIC and isinstance(numbers[0], _Number) and not any(map(torch.is_tensor, numbers)):
            return ARITHMETIC[name](*numbers)
        if node.kind() in self._sampled:
            return _sampled_result(partial(_call, node), given, self._mode)
        varying = self._varying_sizes()
        try:
            with self._mode:
                result = given[0].item() if name in ("Int", "ScalarImplicit") else _call(node, given)
        except Exception as error:
            raise _NotSymbolic(node.kind()) from error
        # A list of pieces does have a fixed length.
        if self._varying_sizes() < varying and not isinstance(result, list):
            raise _NotSymbolic(node.kind())
        return result

    def _varying_sizes(self) -> int:
        return sum(bool(free_symbols(size)) for tensor in self._inputs.values() for size in tensor.shape)


def _exactly(number: Any) -> object:
    return (bool if isinstance(number, torch.SymBool) else float if isinstance(number, torch.SymFloat) else int)(number)


def _is_plain_scalar(value: Any) -> bool:
    return type(value) is torch.Tensor and not value.ndim


def _call(node: Any, given: list[Any]) -> Any:
    schema = torch._C.parse_schema(node.schema())
    namespace, name = schema.name.split("::")
    function = getattr(getattr(getattr(torch.ops, namespace), name), schema.overload_name or "default")
    pairs = [
        (argument, _as_tensors(value) if "Tensor" in str(argument.type) else value)
        for argument, value in zip(schema.arguments, given, strict=True)
    ]
    return function(
        *(value for argument, value in pairs if not argument.kwarg_only),
        **{argument.name: value for argument, value in pairs if argument.kwarg_only},
    )


def _as_tensors(value: Any) -> Any:
    """Only the shape and the type of a number matter here."""
    if isinstance(value, list):
        return list(map(_as_tensors, value))
    if not isinstance(value, _Number):
        return value
    kinds = ((bool | torch.SymBool, torch.bool), (int | torch.SymInt, torch.int64), (object, torch.float32))
    return torch.empty((), dtype=next(dtype for kind, dtype in kinds if isinstance(value, kind)))


def _needed(graph: Any, values: Iterable[Any]) -> list[Any]:
    """The nodes that these values come from, in order."""
    wanted, nodes = {value.unique() for value in values}, []
    for node in reversed(list(graph.nodes())):
        if any(value.unique() in wanted for value in node.outputs()):
            wanted.update(value.unique() for value in node.inputs())
            nodes.append(node)
    return nodes[::-1]


def _path(nodes: Iterable[Any]) -> list[tuple[str, ...]]:
    """Each operator with its constants. A size of 1 changes only whether `contiguous` copies."""
    working = (node for node in nodes if operation(node) not in ("Constant", "clone", "contiguous"))
    return [(node.kind(), *_constants(node)) for node in working]


def _constants(node: Any) -> list[Any]:
    """With a single key, as for a prompt of one token, it makes no difference whether attention is causal."""
    given = list(node.inputs())
    found: list[Any] = [_constant(value.node()) for value in given]
    if operation(node) == "scaled_dot_product_attention" and (given[1].type().sizes() or ())[-2:-1] == [1]:
        found[_IS_CAUSAL] = ANY
    return found


def _constant(node: Any) -> str:
    if node.kind() == "prim::Constant":
        return repr(node.output().toIValue())
    return str(node.s("name")) if node.kind() == "prim::GetAttr" else ""


def _sampled_result(call: Callable[[list[Any]], Any], given: list[Any], mode: FakeTensorMode) -> Any:
    """The symbolic result of an operator that has no rule for it, such as an LSTM, from calls on zeros of two sizes.

    A size of the result is constant, or one of the arguments' sizes, or else a new symbol.
    """
    environment: Any = mode.shape_env
    leaves = [leaf for _, leaf in trees.leaves(given)]
    sizes = [size for leaf in leaves for size in getattr(leaf, "shape", [leaf]) if isinstance(size, torch.SymInt)]
    first = {symbol: environment.create_symintnode(symbol, hint=None).node.hint for symbol in free_symbols(sizes)}
    # Far enough to outlast any stride, and unequal, so that sizes can be told apart.
    points = first, {symbol: 2 * size + 67 + place for place, (symbol, size) in enumerate(first.items())}
    known = {tuple(_at(point, size) for point in points): size for size in sizes}
    results = [call(trees.map_leaves(lambda leaf, point=point: _at(point, leaf), given)) for point in points]  # type: ignore[misc]

    def symbolic(seen: tuple[int, ...]) -> Any:
        if seen[0] != seen[1] and seen not in known:
            from torch._dynamo.source import ConstantSource  # slow to import, and it can start CUDA

            source = ConstantSource(f"sampled_{len(environment.var_to_range)}")
            symbol = environment.create_symbol(seen[0], source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
            known[seen] = environment.create_symintnode(symbol, hint=seen[0])
        return known.get(seen, seen[0])

    with mode:
        made = [
            torch.empty(
                list(map(symbolic, zip(one.shape, other.shape, strict=True))), dtype=one.dtype, device=one.device
            )
            for one, other in zip(*map(trees.tensors, results), strict=True)
        ]
    return trees.with_tensors(results[0], made)


def _at(point: dict[Any, int], value: Any) -> Any:
    if isinstance(value, FakeTensor):
        return torch.zeros([_at(point, size) for size in value.shape], dtype=value.dtype, device=value.device)
    return int(value.node.expr.xreplace(point)) if isinstance(value, torch.SymInt) else value
