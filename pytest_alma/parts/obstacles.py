"""Why a module cannot be a part as a whole. A part only turns tensors into tensors, so all else would be lost."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from ..checking.outputs import comparing
from ..errors import UnsupportedInput, one_line
from ..jobs import trees
from ..jobs.calls import Call
from ..results import units
from ..system import torch_state
from ..worker import workload
from ..worker.runnable import differ
from . import caches, setups
from .recording import Site
from .selection import below

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_MOST_KINDS = 8
_SAME = 1e-5


def wraps_a_decoder(site: Site) -> bool:
    """Around a decoder lie only its head, which is a part of its own, and perhaps an encoder that others call too."""
    return site.has_cache and any(
        one.has_cache and hasattr(one.module, "base_model_prefix") for one in site.inner.values()
    )


def generates(site: Site) -> bool:
    return any(one.method == "generate" for one in (site, *below(site)))


def first(site: Site) -> str | None:
    """The site needs its `calls`."""
    if hooked := setups.hooked(site.module):
        return f"the hook on its {units.listed(hooked)} would not run"
    if site.is_differentiated:
        return "the pipeline needs its gradient"
    with torch_state.random_state_kept():
        if site.has_cache and (found := _in_its_cache(site)):
            return found
        graph = _on_tensors(site) if site.has_cache else site
        found = _in_its_arguments(graph) or _in_its_effects(graph) or _state(graph)
    if not found and site.set_outside:
        return f"each call changes its {units.listed(site.set_outside)}, which a converted copy would not follow"
    return found


def takes_a_size(site: Site) -> bool:
    """Any whole number may be a length or a count that follows the pipeline's inputs, although these calls agree."""
    calls = map(caches.as_tensors, site.calls)
    return any(type(leaf) is int and leaf > 0 for call in calls for _, leaf in trees.leaves(call))


def _on_tensors(site: Site) -> Site:
    graph, calls = caches.as_graph(site.module, site.method), list(map(caches.as_tensors, site.calls))
    return dataclasses.replace(site, module=graph, method="forward", calls=calls)


def _in_its_cache(site: Site) -> str | None:
    """With the cache as tensors, each kind of call has to give the same outputs and leave the same cache."""
    through_tensors = caches.around(caches.as_graph(site.module, site.method))
    try:
        kinds = {caches.as_tensors(call).signature(sizes=False): call for call in site.calls}
        for call in (call for call in kinds.values() if caches.given_to(call) is not None):
            if caches.entries_in(expected := caches.unfolded(call.on(site.function))) is None:
                return "it updates a key-value cache and does not return it, as a whole decoder does"
            actual = caches.unfolded(call.on(through_tensors))
            if comparing.compare([(comparing.snapshot(actual), comparing.snapshot(expected))], _SAME).mismatch:
                return "it does more with its key-value cache than to add entries"
    except UnsupportedInput as refusal:
        return str(refusal)
    except Exception as error:
        return f"it cannot run with its key-value cache as tensors: {one_line(error)}"
    return None


def _in_its_arguments(site: Site) -> str | None:
    numbers: dict[str, set[float]] = {}
    for call in site.calls:
        for one in _objects((call.args, call.kwargs)):
            return f"it takes a {type(one).__name__}, which is no tensor"
        if not call.tensors():
            return "it takes no tensor"
        for path, leaf in trees.leaves(call):
            if type(leaf) in (int, float):
                numbers.setdefault(path, set()).add(leaf)
    if any(len(values) > 1 for values in numbers.values()):
        return "it takes a number that changes from call to call, which is no tensor"
    if numbers and any(inner.count > site.count for inner in site.inner.values()):
        return "it takes a number and runs a loop, whose length a graph would fix"
    kinds = len(workload.group(site.calls, lambda call: call.signature(sizes=False)))
    return f"it is called in over {_MOST_KINDS} different ways" if kinds > _MOST_KINDS else None


def _in_its_effects(site: Site) -> str | None:
    used, numbers = site.calls[0].clone(), torch.get_rng_state()
    outputs = site.function(*used.args, **used.kwargs)
    if differ(used, site.calls[0]):
        return "it changes its arguments in place"
    if not torch.equal(numbers, torch.get_rng_state()):
        return "it draws random numbers"
    for one in _objects(outputs):
        if not caches.is_cache(one):  # many models return one that nobody asked for
            return f"it returns a {type(one).__name__}, which is no tensor"
    return None if trees.tensors(outputs) else "it returns no tensor"


def _state(site: Site) -> str | None:
    """Other code may read it. What a module only caches is settled after the first round."""
    one = site.calls[0]
    other = one.map_tensors(lambda x: x / 2 if x.is_floating_point() else x.roll(1))
    seen = []
    with suppress(Exception):  # our call need not suit the module
        for call in (other, one, other):
            call.on(site.function)
            seen.append(_attributes(site))
        if changed := [name for name, value in seen[2].items() if differ(value, seen[1].get(name, value))]:
            return f"it keeps something of each call, in {units.listed(changed)}"
    return None


def _attributes(site: Site) -> dict[str, Call]:
    return {
        f"{path}.{name}".lstrip("."): Call((value,), {}).clone()
        for path, module in site.module.named_modules()
        for name, value in (*vars(module).items(), *module.named_buffers(recurse=False))
        if name not in ("_parameters", "_buffers", "_modules")
        and (isinstance(value, torch.Tensor) or (isinstance(value, list | tuple | dict) and trees.tensors(value)))
    }


def _objects(node: Any) -> Iterator[Any]:
    """All but tensors, plain values, and the containers that a saved file can build again."""
    if isinstance(node, Mapping | tuple | list) or (dataclasses.is_dataclass(node) and not isinstance(node, type)):
        for child in (trees.children_of(node) or {}).values():
            yield from _objects(child)
    elif not isinstance(node, torch.Tensor) and type(node) not in _PLAIN:
        yield node
