"""Keep a saved int8 model right on a processor whose 8-bit sums overflow."""

from typing import Any

from ..shared import overflow


def safe_options() -> dict[str, Any]:
    """ONNX Runtime then makes the weights unsigned. It would with VNNI too, and leave the timed kernels."""
    return {"exact_sums": overflow.sums_can_overflow()}
