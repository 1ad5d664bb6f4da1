"""What every conversion through torch.compile shares."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
from torch import nn

from ...errors import ConversionError
from ...scenarios.generation.generating import Generating
from ...system import private_apis
from ...worker import models
from ...worker.context import Context
from ...worker.ranks.shard import Spread
from . import build_cache

# Past dynamo's default of 8, a function silently runs eagerly.
_RECOMPILE_LIMIT = 256


class Compiler:
    """One conversion's backend. Dynamo reuses code between equal backends, and this equals only itself."""

    def __init__(self, name: str, compile_graph: Callable[..., Any] | None = None) -> None:
        self.__name__ = name
        self.graphs = 0
        self.operators = Counter[str]()
        self._compile_graph = compile_graph or torch._dynamo.lookup_backend(name)

    def __call__(self, module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        operators = [str(node.target) for node in module.graph.nodes if node.op == "call_function"]
        # This cache goes by operators' names, so it would keep the old code of one that the user has changed.
        options = {"enable_autograd_cache": False} if build_cache.calls_foreign_code(module) else {}
        with torch._functorch.config.patch(options):
            compiled = self._compile_graph(module, inputs)
        self.graphs += 1
        self.operators.update(operators)
        return compiled

    def reset(self) -> None:
        """`torch.compiler.reset` frees CUDA graphs through this."""
        if hasattr(self._compile_graph, "reset"):
            self._compile_graph.reset()


def compile_with(
    model: nn.Module, context: Context, compiler: Compiler, *, fallback: bool = False, **options: Any
) -> Any:
    """`torch.compile(model, **options)`, guarded against recompiles. The caller proves that its backend ran."""
    context.keep(
        torch._dynamo.config.patch(
            suppress_errors=fallback,
            recompile_limit=_RECOMPILE_LIMIT,
            accumulated_recompile_limit=16 * _RECOMPILE_LIMIT,
        )
    )
    if context.settings.callers > 1:
        private_apis.keep_compiled_code_in_order()
    compiler.operators = context.compiled_operators
    context.guard(_no_recompile)
    _record_breaks_and_recompiles(context)
    if not fallback:
        context.verify(lambda _: _require_graph(compiler))
    options = {"backend": compiler, "dynamic": context.settings.dynamic_shapes, **options}
    if generating := context.brief(Generating):
        return _for_generation(model, context, generating, options)
    if isinstance(model, Spread):
        model.compile_part(partial(torch.compile, **options))
        return model
    # `generate` is a Python loop around `forward`, and compiling `forward` is how its users speed it up.
    if isinstance(model, models.Method) and model.name == "generate":
        model.module.forward = torch.compile(model.module.forward, **options)
        context.note("compiled `forward`, which `generate` calls for each token")
        return model
    return torch.compile(model, **options)


def _for_generation(model: nn.Module, context: Context, generation: Generating, options: dict[str, Any]) -> Any:
    options["dynamic"] = not generation.static_cache  # another cache grows with each token
    if generation.static_cache:
        generation.for_prompt = model
        context.note("only decoding is compiled, as transformers does it with a static cache")
    else:
        generation.wrap_encoder(partial(torch.compile, **options))
    return torch.compile(model, **options)


def counted(group: str, key: str | None = None) -> Callable[[], int]:
    """A function that tells how far one of dynamo's counters, or a whole group, has risen since now."""

    def read() -> int:
        counter = torch._dynamo.utils.counters[group]
        return int(counter[key] if key else sum(counter.values()))

    start = read()
    return lambda: read() - start


def _require_graph(compiler: Compiler) -> None:
    if not compiler.graphs:
        raise ConversionError(f"{compiler.__name__} ran no graph: the model fell back to eager")


def _record_breaks_and_recompiles(context: Context) -> None:
    breaks = counted("graph_break")
    compiles = torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER
    before = Counter(compiles)

    def record(_: Callable[[], Any]) -> None:
        most_compiles = max((Counter(compiles) - before).values(), default=1)
        context.report.graph_breaks = breaks()
        context.report.recompiles = max(context.report.recompiles or 0, most_compiles - 1)

    context.verify(record)


@contextmanager
def _no_recompile() -> Iterator[None]:
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            yield
    except RuntimeError as error:
        if "fail_on_recompile" not in str(error):
            raise
        raise ConversionError(
            "torch.compile recompiled during timing, so the figure would include compilation."
            " Something that the model reads changes between calls; TORCH_LOGS=recompiles shows what"
        ) from error
