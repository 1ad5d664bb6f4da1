"""Watch a callable at work: which modules it runs, with which arguments, and for how much of its time."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from ..jobs import trees
from ..jobs.calls import Call
from ..system import clock, torch_state
from ..worker.finishing import finished
from . import caches, names, stand_ins

MOST_BYTES = 2**30


@dataclass(eq=False)
class Site:
    """A method of a module that ran. `path` names the module.

    `calls` are copies of a few of its `count` calls, from before it ran and after the module's own pre-hooks.
    `inner` holds the sites that it called directly, in the order in which they first ran. `share` includes theirs.
    `outermost_seconds` are those of its `seconds` in which no other watched site had called it.
    It `has_cache` if some call gave it a key-value cache, and `is_differentiated` if one was made for gradients.
    `set_outside` names the attributes within the module that other code changed, or read after a change.
    It is known only if all sites were watched.
    """

    path: str
    module: nn.Module
    method: str
    count: int = 0
    seconds: float = 0.0
    outermost_seconds: float = 0.0
    share: float = 0.0
    has_cache: bool = False
    is_differentiated: bool = False
    calls: list[Call] = field(default_factory=list)
    inner: dict[str, Site] = field(default_factory=dict)
    set_outside: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        """Such as `unet` or `vae.decode`. The outermost module's own is `forward`."""
        return self.path if self.path and self.method == "forward" else names.joined(self.path, self.method)

    @property
    def function(self) -> Callable[..., Any]:
        """What `calls` are calls of."""
        return getattr(self.module, self.method)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Recording:
    """`outermost` are the sites that the callable itself called. `sites` has all, by name.

    It `is_complete` unless the copies of calls ran out of room.
    """

    outermost: dict[str, Site]
    sites: dict[str, Site]
    seconds: float
    is_complete: bool


def record(
    function: Callable[..., Any],
    calls: Iterable[Call],
    *,
    only: Collection[str] | None = None,
    wanted: Callable[[Site], bool] = lambda _: True,
    most_calls: int = 2,
    most_bytes: int = MOST_BYTES,
) -> Recording:
    """Make the calls, each with the same random numbers as in the output check.

    `only` names the sites to watch, if not all. A `wanted` site keeps up to `most_calls` calls of different shapes,
    as many from all over the run, and as many that are of a new kind or vary a new dimension.
    Once the copies fill `most_bytes`, no further one is made: record again with fewer sites wanted.
    """
    recorder = _Recorder(only, wanted, most_calls, most_bytes)
    with recorder.watching(names.modules_of(function)), torch_state.random_state_kept():
        for call in calls:
            torch_state.seed()
            recorder.run(function, call.clone())
    return recorder.recording()


class _Sample:
    """Thins itself out as calls come, so that the last steps of a loop count as much as the first."""

    def __init__(self, most: int) -> None:
        self._most, self._stride, self._seen = most, 1, 0
        self._by_shape: dict[Hashable, tuple[int, Call]] = {}
        self._first_sizes: dict[Hashable, list[int]] = {}
        self._telling: dict[Hashable, tuple[int, Call]] = {}
        self._spread: list[tuple[int, Call]] = []
        self.size = 0

    def offer(self, call: Call) -> None:
        keys = ((self._by_shape, call.signature()), (self._telling, self._variation(call)))
        new = [(table, key) for table, key in keys if key not in table and len(table) < self._most]
        is_due = self._seen % self._stride == 0
        if new or is_due:
            kept = self._seen, caches.kept(call)
            for table, key in new:
                table[key] = kept
            if is_due:
                self._spread.append(kept)
            if len(self._spread) > self._most:
                self._spread, self._stride = self._spread[::2], 2 * self._stride
            self.size = sum(
                {id(x): x.numel() * x.element_size() for one in self.calls() for x in one.tensors()}.values()
            )
        self._seen += 1

    def _variation(self, call: Call) -> Hashable:
        kind, sizes = call.signature(sizes=False), [size for array in call.arrays() for size in array.shape]
        first = self._first_sizes.setdefault(kind, sizes) if len(self._telling) < self._most else sizes
        return kind, *map(operator.eq, sizes, first)

    def calls(self) -> list[Call]:
        kept = dict([*self._by_shape.values(), *self._telling.values(), *self._spread])
        return [kept[number] for number in sorted(kept)]


class _Recorder:
    def __init__(
        self, only: Collection[str] | None, wanted: Callable[[Site], bool], most_calls: int, most_bytes: int
    ) -> None:
        self._only, self._is_complete = only, True
        self._wanted, self._most_calls, self._room = wanted, most_calls, most_bytes
        self._top = Site("", nn.Module(), "")
        self._sites: dict[str, Site] = {}
        self._samples: dict[Site, dict[bool, _Sample]] = {}
        self._running: dict[int, list[Site]] = {}
        self._changes: dict[nn.Module, list[tuple[str, set[Site]]]] = {}
        self._own_seconds = 0.0

    @contextmanager
    def watching(self, modules: dict[str, nn.Module]) -> Iterator[None]:
        """Hooks would miss a direct call of `forward`, and turn torch's fused attention off."""
        with ExitStack() as replaced:
            for path, module in modules.items():
                for method in filter(partial(hasattr, module), names.entry_points(module)):
                    site = Site(path, module, method)
                    if self._only is not None and site.name not in self._only:
                        continue
                    replaced.enter_context(
                        names.method_replaced(module, method, partial(self._see, site, site.function))
                    )
            if self._only is None:
                replaced.enter_context(self._noting_changes(modules.values()))
            yield

    @contextmanager
    def _noting_changes(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """Each assignment to a module and each later reading, with the running sites, and each write into a tensor."""
        assign, assigned, patches = nn.Module.__setattr__, dict[type, set[tuple[int, str]]](), ExitStack()

        def note(module: nn.Module, name: str) -> None:
            self._changes.setdefault(module, []).append((name, set(self._running.get(threading.get_ident(), ()))))

        def watch(kind: Any) -> None:
            """Only the few classes that are assigned to, since it slows every attribute down."""
            get, assigned[kind] = kind.__getattribute__, set()

            def read(module: nn.Module, name: str) -> Any:
                if (id(module), name) in assigned[kind]:
                    note(module, name)
                return get(module, name)

            patches.enter_context(patch.object(kind, "__getattribute__", read))

        def noted(module: nn.Module, name: str, value: Any) -> None:
            # What a property stores is noted in turn. transformers sets one in each `eval()`, which stores nothing.
            if name != "training" and not isinstance(getattr(type(module), name, None), property):
                if type(module) not in assigned:
                    watch(type(module))
                assigned[type(module)].add((id(module), name))
                note(module, name)
            assign(module, name, value)

        held = [
            (module, name, tensor, tensor._version)
            for module in modules
            for name, tensor in (*vars(module).items(), *module._buffers.items(), *module._parameters.items())
            if isinstance(tensor, torch.Tensor) and not nn.parameter.is_lazy(tensor) and not tensor.is_inference()
        ]
        with patch.object(nn.Module, "__setattr__", noted), patches:
            yield
        for module, name, tensor, version in held:
            if tensor._version != version:
                self._changes.setdefault(module, []).append((name, set()))

    def run(self, function: Callable[..., Any], call: Call) -> None:
        start = self._now()
        finished(names.looked_up_again(function)(*call.args, **call.kwargs))
        self._top.seconds += self._now() - start

    def recording(self) -> Recording:
        # A method that ran no module is a helper of its caller.
        sites = {
            name: site for name, site in self._sites.items() if site.method == "forward" or site.inner or self._only
        }
        for site in (self._top, *sites.values()):
            site.inner = {name: inner for name, inner in site.inner.items() if name in sites}
            site.share = min(site.seconds / (self._top.seconds or 1), 1)
            site.calls = [call for sample in self._samples.get(site, {}).values() for call in sample.calls()]
            within = site.module.named_modules() if self._changes else ()
            changes = ((names.joined(path, n), by) for path, one in within for n, by in self._changes.get(one, ()))
            site.set_outside = list(dict.fromkeys(name for name, running in changes if site not in running))
        return Recording(self._top.inner, sites, self._top.seconds, self._is_complete)

    def _see(self, site: Site, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        start = self._now()
        running = self._running.setdefault(threading.get_ident(), [self._top])
        is_own_helper = site.method != "forward" and any(outer.module is site.module for outer in running)
        if site in running or is_own_helper or (site.method != "forward" and not trees.tensors((args, kwargs))):
            return function(*args, **kwargs)
        running[-1].inner[site.name] = self._sites[site.name] = site
        site.count += 1
        cache = caches.given_to(Call(args, kwargs))
        site.has_cache |= cache is not None
        site.is_differentiated |= bool(stand_ins.to_differentiate((args, kwargs)))
        if self._wanted(site) and self._room <= 0:
            self._is_complete = False
        elif self._wanted(site):
            # A decoder's first steps are few among its later ones, and have a graph of their own to calibrate.
            is_later = cache is not None and bool(cache.get_seq_length())
            sample = self._samples.setdefault(site, {}).setdefault(is_later, _Sample(self._most_calls))
            self._room += sample.size
            sample.offer(Call(args, kwargs))
            self._room -= sample.size
        self._own_seconds += self._now() - start
        running.append(site)
        try:
            return function(*args, **kwargs)
        finally:
            running.pop()
            seconds = self._now() - start
            site.seconds += seconds
            site.outermost_seconds += seconds if running == [self._top] else 0

    def _now(self) -> float:
        """A clock that stands still while the recorder works."""
        if torch.cuda.is_initialized():  # not yet run on a GPU
            torch.cuda.synchronize()
        return clock.now() - self._own_seconds
