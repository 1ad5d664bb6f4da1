"""Keep a saved int8 model right on a processor whose 8-bit sums overflow."""

from typing import Any


def safe_options() -> dict[str, Any]:
    """ONNX Runtime then makes the weights unsigned, on such a processor only, which its kernels add exactly."""
    return {"exact_sums": True}
