"""Every call of a private part of pytest, cloudpickle or torch's global state. A new release has one file to break."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any


def ini_values(config: Any) -> Mapping[str, Any]:
    """The ini keys that are set, known or not. pytest 9 renamed the attribute."""
    values: Mapping[str, Any] = config._inicfg if hasattr(config, "_inicfg") else config.inicfg
    return values


def short_failure(item: Any, excinfo: Any) -> Any:
    """A failure as `--tb=short` shows it."""
    return item._repr_failure_py(excinfo, style="short")


def junit_writer(config: Any) -> Any:
    """None without `--junitxml`."""
    from _pytest.junitxml import xml_key

    return config.stash.get(xml_key, None)


def expression_holds(text: str, matcher: Callable[..., bool]) -> bool:
    """Evaluate the text of `-k` or `-m`."""
    from _pytest.mark.expression import Expression

    return Expression.compile(text).evaluate(matcher)


def tear_down_for(item: Any) -> None:
    """End the fixtures of earlier tests that this item does not share."""
    item.session._setupstate.teardown_exact(item)


def run_unlogged(item: Any) -> list[Any]:
    """An item's reports, past the plugins that retry or time out. Fixtures wider than the test stay."""
    from _pytest.runner import runtestprotocol

    return runtestprotocol(item, log=False, nextitem=item.parent)


def reduce_by_value(pickler: Any, function: Callable[..., Any]) -> Any:
    """Have cloudpickle store an importable function's code and globals, and not its name."""
    return pickler._dynamic_function_reduce(function)


def torch_modes_and_global_hooks() -> list[str]:
    """The names of those that are active and can change what a model does. A default device is not among them."""
    from torch.nn.modules import module
    from torch.nn.utils import parametrize
    from torch.overrides import _get_current_function_mode_stack
    from torch.utils._device import DeviceContext
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    modes = [*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]
    found = [f"the torch mode {type(mode).__name__}" for mode in modes if not isinstance(mode, DeviceContext)]
    if module._global_forward_hooks or module._global_forward_pre_hooks:
        found.append("a global forward hook")
    if parametrize._cache_enabled:
        found.append("parametrize.cached()")
    return found


def keep_compiled_code_in_order() -> None:
    """dynamo moves the code that a call used to the front of its list, past any thread that is searching that list."""
    from torch._C._dynamo import eval_frame

    if switch := getattr(eval_frame, "_set_lru_cache", None):  # torch 2.9 lacks it
        switch(False)


def profiled_spans(profiler: Any) -> list[tuple[int, int, int, str]]:
    """The thread, start, end and name of each range on the host. torch takes 20 times as long to make its objects."""
    return [
        (event.start_thread_id(), event.start_ns(), event.end_ns(), event.name())
        for event in profiler.profiler.kineto_results.events()
        if not event.is_async() and event.start_thread_id() == event.end_thread_id()
    ]


def profiler_without_operators() -> AbstractContextManager[Any]:
    """A profiler that starts in this block records only named ranges, such as gloo's, and a GPU's kernels."""
    from unittest.mock import patch

    from torch._C._profiler import RecordScope
    from torch.autograd import profiler

    enable: Any = profiler._enable_profiler
    return patch.object(profiler, "_enable_profiler", lambda *given: enable(*given, {RecordScope.USER_SCOPE}))
