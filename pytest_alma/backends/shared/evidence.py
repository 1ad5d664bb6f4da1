"""What one call of a model really runs."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ...errors import ConversionError

_HEAVY_OPERATORS = (
    *("conv", "_convolution", "cudnn_convolution", "mkldnn_convolution", "mkldnn_linear"),
    *("mm", "addmm", "_addmm", "bmm", "addbmm", "baddbmm", "mv", "addmv", "linear", "bilinear", "matmul"),
    *("_int_mm", "_scaled_mm", "_grouped_mm", "_scaled_grouped_mm", "_weight_int4pack_mm", "_weight_int8pack_mm"),
    *("scaled_dot_product", "_scaled_dot_product", "_efficient_attention", "_flash_attention", "_cudnn_attention"),
    *("lstm", "gru", "rnn_", "_cudnn_rnn", "mkldnn_rnn", "_transformer_encoder", "_native_multi_head"),
)


def events_in(call_model: Callable[[], Any]) -> Counter[str]:
    """How often each operator and profiler range occurs. CPU only: a GPU profiler slows later calls."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call_model()
    return Counter(event.name for event in profile.events())


def require_no_torch_kernels(runtime: str, call_model: Callable[[], Any]) -> None:
    prefixes = tuple(f"aten::{name}" for name in _HEAVY_OPERATORS)
    if left := sorted(name for name in events_in(call_model) if name.startswith(prefixes)):
        raise ConversionError(
            f"part of the model ran in PyTorch, not in {runtime} ({', '.join(left[:3])})."
            " TORCH_LOGS=graph_breaks shows what torch.compile left out"
        )
