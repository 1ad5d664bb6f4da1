"""A torch.compile backend that hands each captured graph, with its weights as constants, to another runtime."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from hashlib import sha256
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from ...checking.capture.tracing import Wrapper
from ...errors import AlmaError, ConversionError, one_line
from ...jobs import trees
from ...jobs.calls import Call
from ...results import units
from ...saved.forms import NoFile, SavedForm
from ...worker.context import Context
from ...worker.models import without_fused_attention
from . import dynamo, evidence, graph_edits
from .graphs import Graph, Runner


def compile_for(
    runtime: str,
    build: Callable[[Graph], Runner],
    model: nn.Module,
    context: Context,
    forms: Mapping[str, SavedForm] | None = None,
) -> Any:
    """If `build` puts each graph's file into `forms`, by the graph's name, a model that is one graph can be saved."""
    if isinstance(model, fx.GraphModule) and not all(t.is_contiguous() for t in context.calls[0].tensors()):
        # The runtime would copy them in every call. The edited graph has no views that rely on their strides.
        model = graph_edits.without_assertions(model)
        context.adapter.make_contiguous()
    backend = _Backend(runtime, build, model)
    context.report.model_size = None  # each graph adds its own
    if context.settings.dynamic_shapes and len({call.signature() for call in context.calls}) > 1:
        context.note(f"compiled once for each input shape, as torch.compile gives {runtime} no dynamic shapes")
    compiler = dynamo.Compiler(runtime, lambda module, _: backend.take(module))
    compiled = dynamo.compile_with(model, context, compiler, dynamic=False)
    context.verify(backend.verify)
    called = unfused(compiled)
    if forms is not None:
        context.saved_form = lambda call: backend.saved_form(called, call, forms)
    return called


def unfused(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Keep fused attention off during calls, which is when dynamo captures, and leave it on for other models."""
    lock, switch, active = threading.Lock(), ExitStack(), 0

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal active
        with lock:
            if not active:
                switch.enter_context(without_fused_attention())
            active += 1
        try:
            return compiled(*args, **kwargs)
        finally:
            with lock:
                active -= 1
                if not active:
                    switch.close()

    return call


class _Run(NamedTuple):
    name: str
    inputs: Sequence[torch.Tensor]
    outputs: Sequence[torch.Tensor]
    writes: bool


def _places(tensors: Sequence[torch.Tensor], among: Sequence[torch.Tensor]) -> list[int] | None:
    known = list(map(id, among))
    return [known.index(id(tensor)) for tensor in tensors] if set(map(id, tensors)) <= set(known) else None


class _Backend:
    def __init__(self, runtime: str, build: Callable[[Graph], Runner], model: nn.Module) -> None:
        self._runtime = runtime
        self._build = build
        self._weights = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        self._numbers = count(1)
        self._runs = 0
        self._watched: list[_Run] | None = None

    def take(self, module: fx.GraphModule) -> Runner:
        """Dynamo passes weights as inputs, and reuses one graph for equal layers: build once per set of weights."""
        runners: dict[tuple[int, ...], Runner] = {}
        weights = self._weights

        def identify(inputs: Sequence[Any]) -> tuple[int, ...]:
            return tuple([key if key in weights else 0 for key in map(id, inputs)])

        def run(*inputs: Any) -> Sequence[torch.Tensor]:
            runner = runners.get(identify(inputs))
            if runner is None:
                runner = self._runner(module, inputs)
                runners[identify(inputs)] = runner
            return runner(*inputs)

        return run

    def verify(self, call_model: Callable[[], Any]) -> str:
        before = self._runs
        evidence.require_no_torch_kernels(self._runtime, call_model)
        graphs = self._runs - before
        if not graphs:
            raise ConversionError(f"{self._runtime} ran no graph: torch.compile left the model to PyTorch")
        return f"{self._runtime} ran {units.counted(graphs, 'graph')} per call, and PyTorch no convolution or matmul"

    def saved_form(self, model: Callable[..., Any], call: Call, forms: Mapping[str, SavedForm]) -> SavedForm:
        """The file of the one graph that takes this call's own tensors and gives all of its outputs."""
        runs = self._watched = list[_Run]()
        try:
            returned = trees.tensors(model(*call.args, **call.kwargs))
        finally:
            self._watched = None
        if len(runs) != 1:
            raise NoFile(f"torch.compile split the model into {len(runs)} graphs, with Python between them")
        takes, gives = _places(runs[0].inputs, call.tensors()), _places(returned, runs[0].outputs)
        # An output that is not returned is one that Python goes on with, as in a decision.
        if runs[0].writes or takes is None or gives is None or len(set(gives)) < len(runs[0].outputs):
            raise NoFile(f"part of the model's work or state is outside the graph that {self._runtime} runs")
        return replace(forms[runs[0].name], takes=takes, gives=gives)

    def _runner(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Runner:
        written, outputs = _try_out(module, inputs)
        if not trees.tensors(outputs) and not written:
            return module
        for position in written:
            self._weights.pop(id(inputs[position]), None)  # state, not a constant
        constants = {position: value for position, value in enumerate(inputs) if self._is_constant(value)}
        fed = [position for position in range(len(inputs)) if position not in constants]
        frozen = _Frozen(graph_edits.without_assertions(module), constants, written)
        name = self._name(module)
        run = self._built(Graph(name, frozen, tuple(inputs[position] for position in fed)))
        returned = len(outputs)

        def call(*given: Any) -> Sequence[torch.Tensor]:
            self._runs += 1
            results = run(*[given[position] for position in fed])
            if self._watched is not None:
                self._watched.append(_Run(name, [given[position] for position in fed], results, bool(written)))
            for position, value in zip(written, results[returned:], strict=True):
                given[position].copy_(value)
            return results[:returned]

        return call

    def _is_constant(self, value: Any) -> bool:
        if not isinstance(value, torch.Tensor):
            raise ConversionError(f"{self._runtime} takes only tensors, and a graph needs a {type(value).__name__}")
        # A KV cache starts as an empty vector, which the runtimes join to other shapes only as a constant.
        return id(value) in self._weights or value.shape == (0,)

    def _name(self, module: fx.GraphModule) -> str:
        return f"graph-{next(self._numbers)}-{sha256(module.code.encode()).hexdigest()[:12]}"

    def _built(self, graph: Graph) -> Runner:
        try:
            return self._build(graph)
        except AlmaError:
            raise
        except Exception as error:
            raise ConversionError(f"{self._runtime} cannot take this model: {one_line(error)}") from error


class _Frozen(Wrapper):
    """A captured graph that holds its weights, and returns the inputs that it writes to after its outputs."""

    def __init__(self, module: fx.GraphModule, constants: Mapping[int, torch.Tensor], written: Sequence[int]) -> None:
        super().__init__(module)
        self.positions = sorted(constants)
        self.written = list(written)
        for position, tensor in constants.items():
            self.register_buffer(f"weight_{position}", tensor.detach())

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = list(tensors)
        for position in self.positions:
            inputs.insert(position, getattr(self, f"weight_{position}"))
        for position in self.written:
            inputs[position] = inputs[position].clone()
        return (*self.module(*inputs), *(inputs[position] for position in self.written))


def _try_out(module: fx.GraphModule, inputs: Sequence[Any]) -> tuple[list[int], Sequence[Any]]:
    """The positions of the inputs that the graph writes to, and its outputs."""
    copies = [x.clone() if isinstance(x, torch.Tensor) and not isinstance(x, nn.Parameter) else x for x in inputs]
    before = [getattr(value, "_version", 0) for value in copies]
    outputs = module(*copies)
    return [index for index, value in enumerate(copies) if getattr(value, "_version", 0) != before[index]], outputs
