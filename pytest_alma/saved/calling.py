"""A saved model's files behind the original's signature."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..errors import UnsupportedInput
from ..jobs import trees
from . import attributes, naming, structures
from . import domain as domains
from .domain import Domain, Range
from .manifest import Build, Manifest, Node, Port, shown
from .structures import Mismatch

_HALF_TYPES = (torch.float16, torch.bfloat16)
_OTHER_SHAPES = "To take other sizes, save it with dynamic_shapes=True and batches whose sizes differ."
_MORE_SIZES = (
    "To take such a call, measure a batch of its sizes: among the others with dynamic_shapes=False, which saves a file"
    " for each shape, or in a test of its own whose batches are all like it."
)
_OTHER_VALUES = (
    "To take such a call, measure batches like it in a test of their own. To take every call, write the decision with"
    " torch.where, or name that module in keep=."
)
_FOR_A_PART = "To take such a call, measure one like it among the batches, or name this part in keep=."


def for_a_part(refusal: str) -> str:
    """`dynamic_shapes` does not choose a part's sizes, so advice on it would lead nowhere."""
    return refusal.replace(_OTHER_SHAPES, _FOR_A_PART).replace(_MORE_SIZES, _FOR_A_PART)


class SavedModel(nn.Module):
    """Takes the original model's arguments, returns its outputs' structure, and has its plain attributes.

    It has no parameters, so a module that holds it cannot move or cast what was checked.
    """

    def __init__(self, manifest: Manifest, opened: Sequence[Callable[..., Any]], device: torch.device) -> None:
        super().__init__()
        self.training, self._conversion = False, manifest.conversion
        router = _Router(manifest, opened, device)
        own = {"forward": router, "__signature__": router.__signature__, "device": device}
        vars(self).update(attributes.rebuilt(manifest.attributes) | own)

    def __repr__(self) -> str:
        return f"<saved model: {self._conversion}>"


class _Router:
    """Finds the build that takes a call."""

    __name__ = "forward"

    def __init__(self, manifest: Manifest, opened: Sequence[Callable[..., Any]], device: torch.device) -> None:
        self.__signature__ = _signature(manifest)
        parameters = self.__signature__.parameters.values()
        self._is_open_ended = not parameters or any(p.kind is p.VAR_POSITIONAL for p in parameters)
        self._positional = naming.positional_names(parameters, sum(p.kind < p.VAR_POSITIONAL for p in parameters))
        defaults = {p.name: p.default for p in manifest.parameters if p.default}
        pairs = list(zip(manifest.builds, opened, strict=True))
        self._whole = _with_adapted_inputs(*pairs[0], device) if manifest.builds[0].arguments is None else None
        self._builds = [] if self._whole else [_FlatBuild(build, run, defaults, device) for build, run in pairs]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._whole:
            return self._whole(*args, **kwargs)
        given, refusals = self._by_name(args, kwargs) if args else kwargs, []
        for build in self._builds:
            try:
                tensors = build.tensors(given)
            except Mismatch as refusal:
                refusals.append(refusal)
            else:
                return build.run(tensors)
        raise UnsupportedInput(self._explanation(refusals))

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        names = self._positional
        if len(args) > len(names):
            if not self._is_open_ended:
                raise TypeError(f"the model takes {len(names)} positional arguments, and got {len(args)}")
            names = naming.positional_names(self.__signature__.parameters.values(), len(args))
        given = dict(zip(names, args, strict=False))
        if twice := kwargs.keys() & given.keys():
            raise TypeError(f"the model got multiple values for the argument {twice.pop()!r}")
        return given | kwargs

    def _explanation(self, refusals: list[Mismatch]) -> str:
        sizes = [refusal for refusal in refusals if isinstance(refusal, _OtherShape)]
        if not sizes:
            return f"the saved model cannot take this call: {refusals[0]}."
        known = " or for ".join(build.shapes for build in self._builds)
        return f"the saved model was built for {known}, and {sizes[0]}. {_OTHER_SHAPES}"


class _OtherShape(Mismatch):
    pass


class _FlatBuild:
    def __init__(self, build: Build, run: Callable[..., Any], defaults: dict[str, Node], device: torch.device) -> None:
        assert build.arguments is not None and build.returns is not None  # noqa: PT018
        self.shapes = build.shapes
        self._arguments, self._defaults, self._run = build.arguments, defaults, run
        self._inputs = [_Input(port, device, build.in_float32) for port in build.inputs]
        self._fed = [self._inputs[build.inputs.index(port)] for port in in_file_order(build.inputs)]
        self._types = [structures.type_named(port.dtype) for port in build.outputs] if build.in_float32 else None
        self._positions = [port.position for port in build.outputs]
        self._admission = None if build.domain is None else Admission(build, build.domain)
        self._nest = structures.builder(build.returns, {port.name: at for at, port in enumerate(build.outputs)})

    def tensors(self, given: dict[str, Any]) -> dict[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = {}
        if given.keys() != self._arguments.keys():
            self._require_defaults(given)
        for name, node in self._arguments.items():
            if name in given:
                structures.gather(node, given[name], name, found)
        for one in self._inputs:
            one.check(found[one.name])
        return found

    def run(self, tensors: dict[str, torch.Tensor]) -> Any:
        if self._admission:
            self._admission.check(tensors)
        try:
            return self._nest(self.outputs(tensors))
        except Exception as error:
            if self._admission and (refusal := self._admission.refusal(error)):
                raise refusal from error
            raise

    def outputs(self, tensors: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        results = self._run(*[one.prepared(tensors[one.name]) for one in self._fed])
        outputs = [results[position] for position in self._positions]
        if self._types:
            outputs = [output.to(dtype) for output, dtype in zip(outputs, self._types, strict=True)]
        return outputs

    def _require_defaults(self, given: dict[str, Any]) -> None:
        """To leave an argument out and to pass its default are the same call."""
        for name in self._arguments.keys() - given.keys():
            if self._arguments[name] != self._defaults.get(name):
                raise Mismatch(f"{name} is missing; it takes {', '.join(self._arguments)}")
        for name in given.keys() - self._arguments.keys():
            if name not in self._defaults or not structures.is_value(self._defaults[name], given[name]):
                raise Mismatch(f"it was converted without {name}, and takes {', '.join(self._arguments)}")


class _Input:
    def __init__(self, port: Port, device: torch.device, in_float32: bool) -> None:
        self.name, self._port, self._device = port.name, port, device
        self._dtype = structures.type_named(port.cast or port.dtype)
        self._accepted = (structures.type_named(port.dtype), self._dtype)
        self._widen = in_float32 and self._dtype in _HALF_TYPES
        self._layout = getattr(torch, port.layout)

    def check(self, tensor: torch.Tensor) -> None:
        wanted, shape = self._port.shape, tensor.shape
        if tensor.dtype not in self._accepted:
            raise Mismatch(f"{self.name} must be {self._port.dtype}, not {structures.type_name(tensor.dtype)}")
        if shape != wanted and (
            len(shape) != len(wanted) or any(size not in (None, got) for size, got in zip(wanted, shape, strict=True))
        ):
            raise _OtherShape(f"{self.name} is {shown(shape)}")

    def prepared(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype is not self._dtype or tensor.device != self._device:
            tensor = tensor.to(self._device, self._dtype)
        if self._widen:
            tensor = tensor.float()
        if strides := self._port.strides:
            same = tensor.stride() == strides
            return tensor if same else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
        return tensor.contiguous(memory_format=self._layout)


def unchecked(build: Build, run: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """A build's file without the checks of a call. A flat one takes a tensor for each input, and lists its outputs."""
    if build.arguments is None:
        return _with_adapted_inputs(build, run, device)
    flat, names = _FlatBuild(build, run, {}, device), [port.name for port in build.inputs]
    return lambda *tensors: flat.outputs(dict(zip(names, tensors, strict=True)))


def in_file_order(ports: Sequence[Port]) -> list[Port]:
    return sorted((port for port in ports if port.position is not None), key=lambda port: port.position or 0)


def _with_adapted_inputs(build: Build, model: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """For a file that takes any call: its tensors are treated as those were that it was measured with."""
    cast = next((structures.type_named(port.cast) for port in build.inputs if port.cast), None)
    layouts = {len(p.shape): getattr(torch, p.layout) for p in build.inputs if p.layout != "contiguous_format"}

    def adapted(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return cast if cast and isinstance(leaf, torch.dtype) and leaf.is_floating_point else leaf
        dtype = cast if cast and leaf.is_floating_point() else leaf.dtype
        return leaf.to(device, dtype, memory_format=layouts.get(leaf.ndim, torch.preserve_format))

    if not cast and not layouts and device.type == "cpu":
        return model

    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = trees.map_leaves(adapted, (args, kwargs))
        return model(*args, **kwargs)

    return call


def _signature(manifest: Manifest) -> inspect.Signature:
    def default(node: Node | None) -> Any:
        return (
            inspect.Parameter.empty
            if node is None
            else ...
            if node.kind in ("code", "digest")
            else structures.leaf_value(node)
        )

    return inspect.Signature(
        [
            inspect.Parameter(one.name, getattr(inspect.Parameter, one.kind), default=default(one.default))
            for one in manifest.parameters
        ]
    )


class Admission:
    def __init__(self, build: Build, domain: Domain) -> None:
        self._domain = domain
        self._varying = [port.name for port in build.inputs if None in port.shape]
        self._fits = domains.predicate(domains.all_of(one.test for one in domain.sizes) or "1")
        self._was_measured = domains.predicate(" or ".join(domain.measured) or "0")
        self._names = ", ".join(port.name for port in build.inputs)

    def check(self, tensors: Mapping[str, torch.Tensor]) -> None:
        has_all_sizes = not any(0 in tensors[name].shape for name in self._varying)
        if not ((has_all_sizes and self._fits(tensors)) or self._was_measured(tensors)):
            raise UnsupportedInput(f"the saved model cannot take this call: {self._misfit(tensors)}. {_MORE_SIZES}")
        for one in self._domain.ranges:
            _require_within(one, tensors[one.name])

    def refusal(self, error: Exception) -> UnsupportedInput | None:
        """For an error of the file. It may fail on the wrong path before it gets to its own check."""
        decisions = self._domain.decisions
        if not decisions:
            return None
        broken = domains.broken_decision(error, decisions)
        needed = broken or " and ".join(map(str, decisions))
        found = "they are not" if broken else f"either they are not, or the original fails too ({_cause(error)})"
        return UnsupportedInput(
            f"the saved model cannot take this call: it is right only for values of {self._names} for which"
            f" {needed}, and {found}. {_OTHER_VALUES}"
        )

    def _misfit(self, tensors: Mapping[str, torch.Tensor]) -> str:
        broken = next((one for one in self._domain.sizes if not domains.predicate(one.test)(tensors)), None)
        names = domains.names_in(broken.test) if broken else self._varying
        sizes = " and ".join(f"{name} is {shown(tensors[name].shape)}" for name in names)
        return f"it is right only where {broken or 'no size is 0'}, and {sizes}"


def _cause(error: Exception) -> str:
    """TorchScript puts it after a traceback."""
    return str(error).strip().rpartition("\n")[2] or type(error).__name__


def _require_within(allowed: Range, tensor: torch.Tensor) -> None:
    if not tensor.numel():
        return
    least, most = tensor.aminmax()
    low, high = least.item(), most.item()
    if low < allowed.low or high > allowed.high:
        place = f" ({allowed.line})" if allowed.line else ""
        raise UnsupportedInput(
            f"the saved model cannot take this call: {allowed.name} holds {low if low < allowed.low else high:,}, and"
            f" must lie between {allowed.low:,} and {allowed.high:,}{place}. {allowed.reason}"
        )
