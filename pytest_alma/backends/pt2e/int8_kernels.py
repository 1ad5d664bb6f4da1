"""PT2E int8 on oneDNN's kernels, which inductor puts in when it freezes the weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config
from torch import fx

from ...errors import ConversionError
from ...worker.context import Context
from ..inductor import compiler
from ..shared import evidence
from . import quantizer

# This import installs a pass for every later compilation. The patch takes it out again.
with torch._inductor.config.patch(pre_grad_custom_pass=None):
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86


def compile_int8(model: fx.GraphModule, context: Context, **config: Any) -> Any:
    """`config` holds inductor's options."""
    # Without VNNI, the kernels add pairs of products in 16 bits, which full-range inputs overflow.
    settings = x86.get_default_x86_inductor_quantization_config(reduce_range=not torch.cpu._is_vnni_supported())
    x86_quantizer = x86.X86InductorQuantizer().set_global(settings)
    # Products of two activations have no int8 kernel to gain from, and would only lose accuracy.
    x86_quantizer.set_function_type_qconfig(torch.matmul, None)
    quantized = quantizer.quantized(model, context, x86_quantizer)
    config = {"freezing": True, "pre_grad_custom_pass": x86.quant_lift_up, **config}
    compiled = compiler.compile_model(quantized, context, **config)
    expected = context.report.layers_converted or 0

    def verify(call_model: Callable[[], Any]) -> str:
        events = evidence.events_in(call_model)
        kernels = sum(count for name, count in events.items() if name.startswith(("onednn::qconv", "onednn::qlinear")))
        if not kernels:
            raise ConversionError("inductor used none of oneDNN's int8 kernels, so int8 would only be simulated")
        if kernels < expected:
            context.note(f"int8 is only simulated in {expected - kernels} of the layers")
        return f"{kernels} oneDNN int8 kernels per call"

    context.verify(verify)
    return compiled
