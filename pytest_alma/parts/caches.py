"""transformers' key-value caches as tensors, so that a step of a decoder can be a graph.

The cache object stays with the caller, who may reorder or crop it between steps. A graph reads what it holds, and
returns only the entries to add. Nothing here imports transformers before a cache has been seen.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from ..errors import UnsupportedInput
from ..jobs import trees
from ..jobs.calls import Call

# Each layer's keys and values, or nothing if it has none.
Layers = tuple[tuple[torch.Tensor, ...], ...]


class Entries(NamedTuple):
    """Those of self-attention, and in an encoder-decoder model those of cross-attention."""

    own: Layers
    cross: Layers | None


def is_cache(value: Any) -> bool:
    return hasattr(value, "get_seq_length")


def given_to(call: Call) -> Any:
    """The cache among the arguments, or None."""
    return next(filter(is_cache, (*call.args, *call.kwargs.values())), None)


def kept(call: Call) -> Call:
    """A copy that shares the cache's tensors. A growing cache never writes to them, and they are most of a call."""

    def copied(value: Any) -> Any:
        with suppress(UnsupportedInput):
            if is_cache(value) and entries_of(value):
                return trees.map_tensors(lambda tensor: tensor, value)
        return trees.clone(value)

    return _map_arguments(copied, call) if given_to(call) is not None else call.clone()


def as_tensors(call: Call) -> Call:
    """The call as `as_graph` takes it."""
    return _map_arguments(lambda one: entries_of(one) if is_cache(one) else one, call)


def unfolded(outputs: Any) -> Any:
    """A decoder's outputs, with all the entries of its cache in place of that."""
    return _map_caches(entries_of, outputs)


def entries_in(tree: Any) -> Entries | None:
    """Among a call's arguments or a decoder's outputs."""
    members = (
        (*tree.args, *tree.kwargs.values()) if isinstance(tree, Call) else (trees.children_of(tree) or {}).values()
    )
    return next((one for one in members if isinstance(one, Entries)), None)


def entries_of(cache: Any) -> Entries:
    """Raises UnsupportedInput for a cache that holds more than these tensors say."""
    if type(cache).__name__ != "EncoderDecoderCache":
        return Entries(_layers(cache), None)
    cross = _layers(cache.cross_attention_cache)
    if any(bool(layer) != bool(cache.is_updated.get(number)) for number, layer in enumerate(cross)):
        raise UnsupportedInput("its cache has cross-attention keys that are marked as out of date")
    return Entries(_layers(cache.self_attention_cache), cross)


def around(graph: Callable[..., Any]) -> Callable[..., Any]:
    """What takes and updates a cache object as the decoder does, from what `as_graph` made or a conversion of that."""

    def decoder(*args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs)
        cache, call = given_to(call), as_tensors(call)
        return _map_caches(lambda added: _extended(cache, added), graph(*call.args, **call.kwargs))

    return decoder


def as_graph(module: nn.Module, method: str) -> nn.Module:
    """The method with `Entries` in place of a cache. Those that it returns are the new ones."""
    from . import traced_cache

    class Step(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.module, self.training = module, False

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            call = _map_arguments(
                lambda one: traced_cache.holding(*one) if isinstance(one, Entries) else one, Call(args, kwargs)
            )
            own, outputs = given_to(call), getattr(self.module, method)(*call.args, **call.kwargs)
            return _map_caches(
                lambda one: Entries(*traced_cache.added(one)) if one is own else entries_of(one), outputs
            )

    parameters = inspect.signature(getattr(module, method)).parameters.values()
    first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(Step.forward)["__signature__"] = inspect.Signature([first, *parameters])
    return Step()


def _layers(cache: Any) -> Layers:
    kinds = [type(cache).__name__, *(type(layer).__name__ for layer in getattr(cache, "layers", ()))]
    if other := next((kind for kind in kinds if kind not in ("DynamicCache", "DynamicLayer")), None):
        raise UnsupportedInput(f"it keeps its keys in a {other}, and a part takes only a DynamicCache without a window")
    if cache.offloading:
        raise UnsupportedInput("it offloads its cache, which a part cannot do")
    return tuple((layer.keys, layer.values) if layer.get_seq_length() else () for layer in cache.layers)


def _extended(cache: Any, added: Entries) -> Any:
    """A decoder that was given no cache may start one."""
    if cache is None:
        from transformers import DynamicCache, EncoderDecoderCache

        cache = DynamicCache() if added.cross is None else EncoderDecoderCache(DynamicCache(), DynamicCache())
    own = cache if added.cross is None else cache.self_attention_cache
    for number, layer in enumerate(added.own):
        if layer:
            own.update(*layer, number)
    for number, layer in enumerate(added.cross or ()):
        if layer:
            cache.cross_attention_cache.update(*layer, number)
            cache.is_updated[number] = True
    return cache


def _map_arguments(function: Callable[[Any], Any], call: Call) -> Call:
    return Call(tuple(map(function, call.args)), {name: function(value) for name, value in call.kwargs.items()})


def _map_caches(function: Callable[[Any], Any], outputs: Any) -> Any:
    """Decoders return their cache as a field or a member of a tuple."""
    children = trees.children_of(outputs) or {}
    found = {key: function(one) for key, one in children.items() if isinstance(one, Entries) or is_cache(one)}
    return trees.with_children(outputs, children | found) if found else outputs
