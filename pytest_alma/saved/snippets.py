"""At most ten lines that run a saved model with its runtime alone."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from pathlib import PurePath

from . import generation_snippets
from .domain import all_of
from .manifest import Build, Manifest, Node, Port

# With more inputs than this, the code takes them from a dictionary named `inputs`.
_MOST_NAMED = 4
# An input of one of these names would be overwritten by the lines before the call.
_OWN_NAMES = {
    *("model", "options", "session", "config", "library", "engine", "name", "tensor", "cpu"),
    *("torch", "ort", "ov", "tvm", "runtime", "math", "operator"),
}
_MOST_LINES = 10
_CPU = "from numpy._core._multiarray_umath import __cpu_features__ as cpu"
_EXACT_SUMS = (_CPU, 'options.add_session_config_entry("session.x64quantprecision", "0" if cpu["AVX512VNNI"] else "1")')
_REQUIRE_VNNI = (
    _CPU,
    'assert cpu["AVX512VNNI"] or not cpu["SSE2"], "int8 sums overflow without VNNI: use pytest_alma.load"',
)
# These formats do not look at a tensor's sizes, or not even at its type and strides.
_TAKE_ANY_SHAPE = ("torchscript", "aot-inductor", "tensorrt")
_TAKE_ANY_MEMORY = ("aot-inductor",)


def snippet(folder: PurePath, manifest: Manifest) -> str:
    """The code finds each input in a variable of its name, and sets `outputs`. It uses the first build."""
    build = manifest.builds[0]
    if "generation" in build.options:
        return "\n".join(generation_snippets.lines(folder, manifest, _quoted))
    lines = _WRITERS[manifest.format](folder, build, manifest)
    tests = _tests(build, manifest.format)
    needs_math = any("math." in test for test in tests)
    room = _MOST_LINES - "\n".join(lines).count("\n") - 1 - needs_math
    if len(tests) > room:
        tests[room - 1 :] = [all_of(tests[room - 1 :])]
    # They go right before the call, which a server repeats.
    call = -2 if lines[-1].startswith(" ") else -1
    lines[call:call] = [f"assert {test}" for test in tests]
    return "\n".join([*["import math"] * needs_math, *lines])


def _tests(build: Build, file_format: str) -> list[str]:
    """What the call has to meet, and the file cannot refuse by itself."""
    if build.arguments is None:
        return []
    ports = build.inputs if file_format in _TAKE_ANY_SHAPE else ()
    tests = [all_of(test for port in ports for test in _shape_tests(port))]
    if file_format in _TAKE_ANY_MEMORY:
        tests.append(all_of(f"{port.name}.dtype == torch.{port.dtype}" for port in ports if not port.cast))
        tests += [f"{port.name}.stride() == {port.strides}" for port in ports if port.strides]
    if build.domain:
        tests += [*build.domain.size_tests, *(one.test for one in build.domain.ranges)]
    variables = {port.name: _variable(port, build) for port in build.inputs}
    return [re.sub(r"\w+(?=\.(shape|ndim|dtype|stride|min|max)\b)", lambda m: variables[m[0]], t) for t in tests if t]


def _shape_tests(port: Port) -> list[str]:
    if None not in port.shape:
        return [f"{port.name}.shape == {port.shape}"]
    fixed = (f"{port.name}.shape[{axis}] == {size}" for axis, size in enumerate(port.shape) if size is not None)
    return [f"{port.name}.ndim == {len(port.shape)}", *fixed]


def _onnx(folder: PurePath, build: Build, manifest: Manifest) -> list[str]:
    extras = ""
    if manifest.device != "cpu":
        extras += f', [("CUDAExecutionProvider", {{"use_tf32": {int(build.options["tf32"])}}})]'
    if disabled := build.options["disabled_optimizers"]:
        extras += f",\n    disabled_optimizers={json.dumps(disabled)}"
    return [
        "import onnxruntime as ort",
        "options = ort.SessionOptions()",
        f"options.intra_op_num_threads = {manifest.threads}",
        *_EXACT_SUMS * manifest.needs_exact_sums,
        f"session = ort.InferenceSession({_quoted(folder / build.file)}, options{extras})",
        f"outputs = session.run(None, {_arrays(build)})",
    ]


def _openvino(folder: PurePath, build: Build, manifest: Manifest) -> list[str]:
    # These are left out: the first two are the defaults, and the third only lets the threads asked for be used.
    usual = {"PERFORMANCE_HINT": "LATENCY", "NUM_STREAMS": "1", "ENABLE_HYPER_THREADING": True}
    chosen = [f"{name}={_literal(value)}" for name, value in build.options.items() if usual.get(name) != value]
    return [
        "import openvino as ov",
        *_REQUIRE_VNNI * manifest.needs_exact_sums,
        f"config = dict({', '.join(chosen)})",
        f'model = ov.compile_model({_quoted(folder / build.file)}, "CPU", config)',
        f"outputs = model({_arrays(build)})",
    ]


def _in_torch(loading: str) -> Callable[[PurePath, Build, Manifest], list[str]]:
    def lines(folder: PurePath, build: Build, manifest: Manifest) -> list[str]:
        optimized = ["model = torch.jit.optimize_for_inference(model)"] if build.options.get("optimize") else []
        return [
            "import torch._inductor" if "_inductor" in loading else "import torch",
            f"torch.set_num_threads({manifest.threads})",
            f"model = {loading.format(_quoted(folder / build.file))}",
            *optimized,
            "with torch.no_grad():",
            f"    outputs = model({_keywords(build, manifest)})",
        ]

    return lines


def _weights(folder: PurePath, build: Build, manifest: Manifest) -> list[str]:
    edits = {edit["edit"]: edit for edit in build.options["edits"]}
    layouts = sorted({port.layout for port in build.inputs} - {"contiguous_format"})
    is_plain = edits.keys() <= {"cast", "autocast", "channels_last"} and len(edits) == len(build.options["edits"])
    is_plain = is_plain and not build.options.get("attributes")
    if not is_plain or not build.options["is_module"] or ("channels_last" in edits and len(layouts) != 1):
        # No library rebuilds its quantised layers from a file just as they were measured.
        loading = f"model = pytest_alma.load({_quoted(folder)}, model)"
        return ["import pytest_alma", loading, f"outputs = model({_measured_call(build, manifest)})"]
    changes, contexts = [] if manifest.device == "cpu" else [_literal(manifest.device)], ["torch.no_grad()"]
    if "cast" in edits:
        changes.append(f"torch.{edits['cast']['dtype']}")
    if "channels_last" in edits:
        changes.append(f"memory_format=torch.{layouts[0]}")
    if "autocast" in edits:
        contexts.append(f"torch.autocast({_literal(manifest.device)}, torch.{edits['autocast']['dtype']})")
    return [
        "import operator, safetensors.torch, torch",
        f"torch.set_num_threads({manifest.threads})",
        f"model = model.eval().to({', '.join(changes)})" if changes else "model = model.eval()",
        # `load_state_dict` would leave out the buffers that are not persistent.
        f"for name, tensor in safetensors.torch.load_file({_quoted(folder / build.file)}).items():",
        "    operator.attrgetter(name)(model).detach().copy_(tensor)",
        f"with {', '.join(contexts)}:",
        f"    outputs = model({_keywords(build, manifest)})",
    ]


def _tvm(folder: PurePath, build: Build, manifest: Manifest) -> list[str]:
    device = "tvm.cpu()" if manifest.device == "cpu" else "tvm.cuda()"
    given = [f"tvm.runtime.tensor({_array(port, build)}, {device})" for port in _fed(build)]
    return [
        "import tvm, tvm.relax",
        f"library = tvm.runtime.load_module({_quoted(folder / build.file)})",
        f'model = tvm.relax.VirtualMachine(library, {device})["main"]',
        f"outputs = model({', '.join(given)})",
    ]


def _tensorrt(folder: PurePath, build: Build, _: Manifest) -> list[str]:
    takes, gives = (json.dumps(build.options[name]) for name in ("input_bindings", "output_bindings"))
    return [
        "import torch, torch_tensorrt.runtime as runtime",
        f'engine = open({_quoted(folder / build.file)}, "rb").read()',
        f"model = runtime.TorchTensorRTModule(engine, {takes}, {gives})",
        f"outputs = model({', '.join(_tensor(port, build) for port in _fed(build))})",
    ]


def _executorch(folder: PurePath, build: Build, manifest: Manifest) -> list[str]:
    given = (f"{_tensor(port, build)}.contiguous()" for port in _fed(build))
    return [
        "import torch, executorch.runtime as runtime",
        "from executorch.extension.pybindings import portable_lib",
        f"portable_lib._unsafe_reset_threadpool({manifest.threads})  # only before the first model is loaded",
        f'model = runtime.Runtime.get().load_program({_quoted(folder / build.file)}).load_method("forward")',
        f"outputs = model.execute([{', '.join(given)}])",
    ]


def _fed(build: Build) -> list[Port]:
    used = (port for port in build.inputs if port.position is not None and port.name not in build.ignored)
    return sorted(used, key=lambda port: port.position or 0)


def _is_in_dictionary(build: Build) -> bool:
    return len(build.inputs) > _MOST_NAMED or any(port.name in _OWN_NAMES for port in build.inputs)


def _variable(port: Port, build: Build) -> str:
    return f'inputs["{port.name}"]' if _is_in_dictionary(build) else port.name


def _array(port: Port, build: Build) -> str:
    cast = "float32" if build.in_float32 and (port.cast or port.dtype).endswith("float16") else port.cast
    return _variable(port, build) + (f'.astype("{cast}")' if cast and cast != port.dtype else "")


def _tensor(port: Port, build: Build) -> str:
    changes = [f"torch.{port.cast}"] if port.cast else []
    changes += [f"memory_format=torch.{port.layout}"] if port.layout != "contiguous_format" else []
    return _variable(port, build) + (f".to({', '.join(changes)})" if changes else "")


def _takes_the_dictionary(build: Build, values: Sequence[str]) -> bool:
    return _is_in_dictionary(build) and list(values) == [_variable(port, build) for port in build.inputs]


def _arrays(build: Build) -> str:
    values = {port.name: _array(port, build) for port in _fed(build)}
    if _takes_the_dictionary(build, list(values.values())):
        return "inputs"
    return "{" + ", ".join(f'"{name}": {value}' for name, value in values.items()) + "}"


def _keywords(build: Build, manifest: Manifest) -> str:
    if build.arguments is None:
        return _measured_call(build, manifest, _tensor)
    values = {port.name: _tensor(port, build) for port in _fed(build)}
    if manifest.format in _TAKE_ANY_MEMORY:
        for port in (port for port in _fed(build) if not port.strides):
            layout = "" if port.layout == "contiguous_format" else f"memory_format=torch.{port.layout}"
            values[port.name] += f".contiguous({layout})"
    if _takes_the_dictionary(build, list(values.values())):
        return "**inputs"
    return ", ".join(f"{name}={value}" for name, value in values.items())


def _measured_call(build: Build, manifest: Manifest, show: Callable[[Port, Build], str] = _variable) -> str:
    """The measured call of a file that takes the original's own arguments. A text comes from a variable."""
    ports = {port.name: port for port in build.inputs}

    def text(node: Node, name: object) -> str:
        if node.kind == "digest":
            return re.sub(r"\W", "_", str(name))
        keys = node.keys or range(len(node.children))
        parts = [text(child, f"{name}_{key}") for key, child in zip(keys, node.children, strict=True)]
        if node.kind == "dict":
            return "{" + ", ".join(f"{_literal(key)}: {part}" for key, part in zip(node.keys, parts, strict=True)) + "}"
        if node.kind in ("list", "tuple"):
            return f"[{', '.join(parts)}]" if node.kind == "list" else f"({' '.join(f'{part},' for part in parts)})"
        if node.kind == "tensor":
            return show(ports[str(node.value)], build)
        return _literal(node.value) if node.kind == "value" else "..."

    if build.example is None:
        return "*args, **kwargs"
    args, kwargs = build.example.children
    named = (f"{name}={text(node, name)}" for name, node in zip(kwargs.keys, kwargs.children, strict=True))
    declared = [one.name for one in manifest.parameters if one.kind.startswith("POSITIONAL")]
    names = [*declared, *(f"args_{number}" for number in range(len(args.children)))]
    return ", ".join([*map(text, args.children, names), *named])


def _quoted(path: PurePath) -> str:
    return _literal(path.as_posix())


def _literal(value: object) -> str:
    """In ASCII, so that it is still right when it is copied from the terminal."""
    return json.dumps(value) if isinstance(value, str) and value.isascii() else ascii(value)


_WRITERS = {
    "onnx": _onnx,
    "openvino": _openvino,
    "export": _in_torch("torch.export.load({}).module()"),
    "aot-inductor": _in_torch("torch._inductor.aoti_load_package({})"),
    "torchscript": _in_torch("torch.jit.load({})"),
    "safetensors": _weights,
    "tvm": _tvm,
    "tensorrt": _tensorrt,
    "executorch": _executorch,
}
