"""The contexts that a test may have entered around its call, and that no worker can enter for it."""

from __future__ import annotations

import torch

from ..errors import UsageError
from ..results.cautions import NOTE, Caution
from . import private_apis, torch_state


def vet(device: str, *, isolate: bool, tf32: bool, trains: bool) -> tuple[Caution, ...]:
    """Refuse those under which the model would compute something else, and return what to say of the others."""
    if torch.is_autocast_enabled("cpu" if device == "xla" else device):
        raise UsageError(
            "the test calls alma under torch.autocast, which does not reach the model's process. Use the conversion"
            " AUTOCAST_BF16 or AUTOCAST_FP16, or enter the context inside the model."
        )
    if not isolate:
        return rounding_overruled(device, tf32=tf32)
    if active := private_apis.torch_modes_and_global_hooks():
        raise UsageError(
            f"the test calls alma under {active[0]}, which does not reach the model's process."
            " Enter it inside the model, or set isolate=False."
        )
    said = []
    if torch.is_inference_mode_enabled() and not trains:
        said.append("the model was timed under no_grad, and not under the test's inference_mode")
    if (default := torch.get_default_device().type) != "cpu":
        said.append(f"the test's default device, {default}, did not apply inside the model")
    return (*(Caution(NOTE, text) for text in said), *rounding_overruled(device, tf32=tf32))


def rounding_overruled(device: str, *, tf32: bool) -> tuple[Caution, ...]:
    """What to say if the user's code has asked for float32 products that a result labelled fp32 cannot have."""
    on_cuda = device.startswith("cuda")
    if not torch_state.matmul_is_rounded(device) or (tf32 and on_cuda):
        return ()
    way = "tf32=True allows TF32" if on_cuda else "the conversion AUTOCAST_BF16 uses bfloat16"
    return (Caution(NOTE, f"float32 ran in full precision, whatever your code set; {way}"),)
