"""Run an ONNX file in ONNX Runtime. One session serves every caller, and each call gets new outputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch

from ...errors import ConversionError
from ...worker.context import Context
from ..shared import build_cache, graphs
from ..shared.graphs import Runner

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_ERRORS_ONLY = 3
_HEAVY_OPERATORS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")


def load(path: Path, context: Context, disabled: Sequence[str] = ()) -> Runner:
    session = open_file(path, context, disabled)
    graphs.add_size(context, build_cache.size_of(path.parent))
    context.report.device_allocator = context.device.type == "cuda"
    return runner(session, context.device)


def runner(session: Any, device: torch.device, names: Sequence[str] | None = None) -> Runner:
    if device.type != "cuda":
        return through_numpy(session, names)
    return through_pointers(session, torch.device("cuda", torch.cuda.current_device()), names)


def provider_for(context: Context) -> str:
    return _CUDA if context.device.type == "cuda" else _CPU


def through_numpy(session: Any, names: Sequence[str] | None = None) -> Runner:
    """`names` are those of a saved file's inputs, in the order of the call."""
    inputs, outputs = _positions(session, names), [entry.name for entry in session.get_outputs()]

    def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
        arrays = {name: tensors[position].numpy(force=True) for name, position in inputs.items()}
        return [torch.from_numpy(result) for result in session.run(outputs, arrays)]

    return call


def through_pointers(session: Any, device: torch.device, names: Sequence[str] | None = None) -> Runner:
    """Inputs and outputs stay on the device, so that no copy to the host is timed."""
    positions, place = _positions(session, names), (device.type, device.index or 0)
    inputs = [(entry.name, positions[entry.name], _element_type(entry)) for entry in session.get_inputs()]
    outputs = [(entry.name, entry.type == "tensor(bool)") for entry in session.get_outputs()]

    def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
        binding, dense = session.io_binding(), [tensor.contiguous() for tensor in tensors]
        for name, position, element_type in inputs:
            tensor = dense[position]
            binding.bind_input(name, tensor.device.type, place[1], element_type, tensor.shape, tensor.data_ptr())
        for name, _ in outputs:
            binding.bind_output(name, *place)
        if device.type == "cuda":
            # ONNX Runtime works on a stream of its own, and returns when that is done.
            torch.cuda.current_stream(device).synchronize()
        session.run_with_iobinding(binding)
        # The values that `get_outputs` wraps these in have no DLPack in 1.23 and 1.24.
        results = [torch.from_dlpack(value.to_dlpack()) for value in binding.get_outputs_as_ortvaluevector()]
        return [r.view(torch.bool) if is_bool else r for r, (_, is_bool) in zip(results, outputs, strict=True)]

    return call


def feed(session: Any, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
    return {name: tensors[position].numpy(force=True) for name, position in _positions(session).items()}


def require_heavy_work_on(provider: str, session: Any, context: Context) -> None:
    """An operator without a kernel in this provider goes to the CPU's, unannounced. For shapes that is usual."""
    if not hasattr(session, "get_provider_graph_assignment_info"):  # 1.23, the last for Python 3.10
        context.note(
            f"ONNX Runtime {onnxruntime.__version__} cannot say whether it left operators to the CPU; 1.30 can"
        )
        return
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name != provider]
    left = Counter(node.op_type for part in parts for node in part.get_nodes() if node.op_type in _HEAVY_OPERATORS)
    if left:
        listing = ", ".join(f"{count} {name}" for name, count in sorted(left.items()))
        raise ConversionError(f"ONNX Runtime's {provider} has no kernel for {listing}, which would run on the CPU")


def open_file(path: Path, context: Context, disabled: Sequence[str] = (), *, profile: Path | None = None) -> Any:
    """`disabled` names graph optimisers."""
    tf32, is_part = context.settings.tf32, context.inputs.is_part
    session = session_on(context.device, path, context.threads, tf32, disabled, profile, is_part=is_part)
    if context.device.type == "cuda":
        require_heavy_work_on(_CUDA, session, context)
    return session


def session_on(
    device: torch.device,
    path: Path,
    threads: int,
    tf32: bool,
    disabled: Sequence[str],
    profile: Path | None = None,
    *,
    exact_sums: bool = False,
    is_part: bool = False,
) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _ERRORS_ONLY
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    # Only where sums of 8-bit products can overflow does this change the kernels.
    options.add_session_config_entry("session.x64quantprecision", str(int(exact_sums)))
    # Each session has its own threads, which would go on spinning on the cores that the next part needs.
    options.add_session_config_entry("session.force_spinning_stop", str(int(is_part)))
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    provider, settings = _CPU, {}
    if device.type == "cuda":
        provider, settings = _CUDA, {"device_id": torch.cuda.current_device(), "use_tf32": int(tf32)}
    session = onnxruntime.InferenceSession(
        str(path), options, providers=[(provider, settings)], disabled_optimizers=list(disabled)
    )
    if session.get_providers()[0] != provider:
        raise ConversionError(
            f"ONNX Runtime could not load its {provider}, and would have run on the CPU. onnxruntime-gpu needs"
            " the CUDA version that it was built for, and no onnxruntime beside it"
        )
    session.disable_fallback()  # after an error it would carry on, on the CPU
    return session


def position_of(name: str) -> int:
    """The exporter may add a suffix such as `.1` to an input's name."""
    return int(name.removeprefix("input_").partition(".")[0])


def _positions(session: Any, names: Sequence[str] | None = None) -> dict[str, int]:
    """The exporter drops inputs that the model does not use."""
    find = position_of if names is None else names.index
    return {entry.name: find(entry.name) for entry in session.get_inputs()}


def _element_type(entry: Any) -> int:
    return int(onnx.TensorProto.DataType.Value(entry.type.removeprefix("tensor(").removesuffix(")").upper()))
