"""torch's global state: carried to a worker, and put back in the user's process."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch

from ..errors import UsageError
from ..results.cautions import NOTE, Caution
from . import private_apis

_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
_COMPILERS = ("torch._dynamo.config", "torch._inductor.config", "torch._functorch.config")


def current() -> dict[str, Any]:
    """The user's settings that change what a model computes or how fast."""
    return {
        "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "deterministic_warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
        "mkldnn": torch.backends.mkldnn.enabled,
        "mha_fastpath": torch.backends.mha.get_fastpath_enabled(),
        "quantized_engine": torch.backends.quantized.engine,
        "flush_denormal": bool(torch.tensor(1e-40, dtype=torch.float32, device="cpu") * 2 == 0),
        # Despite their place, these also govern the CPU.
        **{f"{kind}_sdp": getattr(torch.backends.cuda, f"{kind}_sdp_enabled")() for kind in _ATTENTION_KERNELS},
    }


def compiler_options() -> str:
    """Code that sets the options of torch.compile that the user has changed."""
    changed = {name: sys.modules[name].codegen_config() for name in _COMPILERS if name in sys.modules}
    return "\n".join(f"import {name}\n{code}" for name, code in changed.items() if code)


def seed() -> None:
    """Make both sides draw the same random numbers."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    for backend in _started_backends():
        backend.manual_seed_all(0)


@contextmanager
def random_state_kept() -> Iterator[None]:
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    accelerators = [(backend, backend.get_rng_state_all()) for backend in _started_backends()]
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        for backend, states in accelerators:
            backend.set_rng_state_all(states)


@contextmanager
def applied(wanted: dict[str, Any], device: str) -> Iterator[None]:
    """The state that a model is loaded in. `wanted` comes from `current`. What `impose` sets ends with it too."""
    settings, own_threads = current(), torch.get_num_threads()
    precisions = [(owner, owner.fp32_precision) for owner in _precision_owners()]
    matmul, cudnn = "highest", True
    with suppress(RuntimeError):  # torch refuses to tell once its newer switches were used
        matmul, cudnn = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    set_to(wanted)
    try:
        with _on_device(device), random_state_kept():
            seed()
            yield
    finally:
        torch.set_num_threads(own_threads)
        torch.set_float32_matmul_precision(matmul)
        torch.backends.cudnn.allow_tf32 = cudnn
        for owner, precision in precisions:
            owner.fp32_precision = precision
        set_to(settings)


def impose(threads: int | None, device: str, *, tf32: bool) -> None:
    """Set what a result's labels promise. The user's modules and factories may each have changed it."""
    torch.set_num_threads(threads or torch.get_num_threads())
    for owner in _precision_owners():
        owner.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    if device.startswith("cuda"):
        # By default cuDNN uses TF32 and matmul does not, which would compare unlike with unlike.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    else:
        torch.backends.cudnn.allow_tf32 = True


def matmul_is_rounded(device: str) -> bool:
    """Whether float32 products are set to run in TF32 or bfloat16."""
    if device.startswith("cuda"):
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    return bool(torch.backends.mkldnn.matmul.fp32_precision == "bf16")  # type: ignore[attr-defined]


def _precision_owners() -> list[Any]:
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    return [backends, cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]


def _on_device(device: str) -> AbstractContextManager[Any]:
    if not device.startswith("cuda"):
        return nullcontext()
    torch.cuda.init()
    return torch.cuda.device(torch.device(device).index or 0)


def set_to(settings: dict[str, Any]) -> None:
    if settings == current():
        return  # setting the deterministic flag imports inductor, which takes a second
    torch.set_default_dtype(getattr(torch, settings["default_dtype"]))
    torch.use_deterministic_algorithms(settings["deterministic"], warn_only=settings["deterministic_warn_only"])
    torch.backends.cudnn.benchmark = settings["cudnn_benchmark"]
    torch.backends.mkldnn.enabled = settings["mkldnn"]
    torch.backends.mha.set_fastpath_enabled(settings["mha_fastpath"])
    if torch.backends.quantized.engine != settings["quantized_engine"]:
        torch.backends.quantized.engine = settings["quantized_engine"]
    torch.set_flush_denormal(settings["flush_denormal"])
    for kind in _ATTENTION_KERNELS:
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(settings[f"{kind}_sdp"])


def _started_backends() -> list[Any]:
    return [backend for backend in (torch.cuda, torch.xpu) if backend.is_initialized()]


def vet_contexts(device: str, *, isolate: bool, tf32: bool, trains: bool) -> tuple[Caution, ...]:
    """No worker can enter a test's contexts. Refuse those that change the outputs, and remark on the others."""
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
    if not matmul_is_rounded(device) or (tf32 and on_cuda):
        return ()
    way = "tf32=True allows TF32" if on_cuda else "the conversion AUTOCAST_BF16 uses bfloat16"
    return (Caution(NOTE, f"float32 ran in full precision, whatever your code set; {way}"),)
