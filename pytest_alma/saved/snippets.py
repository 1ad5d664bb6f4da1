"""At most ten lines that run a saved model with its runtime alone. Each format writes its own from a `Snippet`."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import PurePath
from typing import TYPE_CHECKING

from . import generation_settings
from .domain import all_of

if TYPE_CHECKING:
    from .manifest import Manifest, Node, Port

# With more inputs than this, the code takes them from a dictionary named `inputs`.
_MOST_NAMED = 4
# An input of one of these names would be overwritten by the lines before the call.
_OWN_NAMES = {
    *("model", "options", "session", "config", "library", "engine", "name", "tensor", "cpu"),
    *("torch", "ort", "ov", "tvm", "runtime", "math", "operator"),
}
_MOST_LINES = 10
_NEW_TOKENS = 64
IMPORT_CPU_FEATURES = "from numpy._core._multiarray_umath import __cpu_features__ as cpu"


class Snippet:
    """The pieces of code for a folder's first build. `folder` and `file` are quoted, and `fed` is what the file takes.

    A model that generates writes up to `new_tokens`, under its `generation` settings.
    """

    def __init__(self, folder: PurePath, manifest: Manifest) -> None:
        self.manifest, self.build = manifest, manifest.builds[0]
        self.options, self.threads, self.on_cpu = self.build.options, manifest.threads, manifest.device == "cpu"
        self.folder, self.file = literal(folder.as_posix()), literal((folder / self.build.file).as_posix())
        used = (port for port in self.build.inputs if port.position is not None and port.name not in self.build.ignored)
        self.fed = sorted(used, key=lambda port: port.position or 0)
        self.generation = self.options.get("generation", {}).get("generation_config", {})
        self.ends = generation_settings.ends(self.generation)
        self.limit = self.options.get("limit")
        self.new_tokens = min(_NEW_TOKENS, max(self.limit[0] // 2, 1)) if self.limit else _NEW_TOKENS
        names = [port.name for port in self.build.inputs]
        self._is_in_dictionary = len(names) > _MOST_NAMED or not _OWN_NAMES.isdisjoint(names)

    def variable(self, port: Port) -> str:
        return f'inputs["{port.name}"]' if self._is_in_dictionary else port.name

    def array(self, port: Port) -> str:
        cast = "float32" if self.build.in_float32 and (port.cast or port.dtype).endswith("float16") else port.cast
        return self.variable(port) + (f'.astype("{cast}")' if cast and cast != port.dtype else "")

    def tensor(self, port: Port) -> str:
        changes = [f"torch.{port.cast}"] if port.cast else []
        changes += [f"memory_format=torch.{port.layout}"] if port.layout != "contiguous_format" else []
        return self.variable(port) + (f".to({', '.join(changes)})" if changes else "")

    def arrays(self) -> str:
        values = {port.name: self.array(port) for port in self.fed}
        pairs = ", ".join(f'"{name}": {value}' for name, value in values.items())
        return "inputs" if self._are_the_dictionary(values) else f"{{{pairs}}}"

    def keywords(self) -> str:
        if self.build.arguments is None:
            return self.measured_call(self.tensor)
        values = {port.name: self.tensor(port) for port in self.fed}
        if not self.manifest.file_format.checks_memory:
            for port in (port for port in self.fed if not port.strides):
                layout = "" if port.layout == "contiguous_format" else f"memory_format=torch.{port.layout}"
                values[port.name] += f".contiguous({layout})"
        pairs = ", ".join(f"{name}={value}" for name, value in values.items())
        return "**inputs" if self._are_the_dictionary(values) else pairs

    def in_torch(self, imports: str, *loading: str) -> list[str]:
        call = ("with torch.no_grad():", f"    outputs = model({self.keywords()})")
        return [f"import {imports}", f"torch.set_num_threads({self.threads})", *loading, *call]

    def measured_call(self, show: Callable[[Port], str]) -> str:
        """The measured call of a file that takes the original's own arguments. A text comes from a variable."""
        ports = {port.name: port for port in self.build.inputs}

        def text(node: Node, name: object) -> str:
            if node.kind == "digest":
                return re.sub(r"\W", "_", str(name))
            keys = node.keys or range(len(node.children))
            parts = [text(child, f"{name}_{key}") for key, child in zip(keys, node.children, strict=True)]
            if node.kind == "dict":
                pairs = (f"{literal(key)}: {part}" for key, part in zip(node.keys, parts, strict=True))
                return f"{{{', '.join(pairs)}}}"
            if node.kind in ("list", "tuple"):
                return f"[{', '.join(parts)}]" if node.kind == "list" else f"({' '.join(f'{part},' for part in parts)})"
            if node.kind == "tensor":
                return show(ports[str(node.value)])
            return literal(node.value) if node.kind == "value" else "..."

        if self.build.example is None:
            return "*args, **kwargs"
        args, kwargs = self.build.example.children
        named = (f"{name}={text(node, name)}" for name, node in zip(kwargs.keys, kwargs.children, strict=True))
        declared = [one.name for one in self.manifest.parameters if one.kind.startswith("POSITIONAL")]
        names = [*declared, *(f"args_{number}" for number in range(len(args.children)))]
        return ", ".join([*map(text, args.children, names), *named])

    def _are_the_dictionary(self, values: dict[str, str]) -> bool:
        return self._is_in_dictionary and list(values.values()) == list(map(self.variable, self.build.inputs))


def snippet(folder: PurePath, manifest: Manifest) -> str:
    saved = Snippet(folder, manifest)
    return "\n".join(_generating(saved) if "generation" in saved.options else _calling(saved))


def literal(value: object) -> str:
    """In ASCII, so that it is still right when it is copied from the terminal."""
    return json.dumps(value) if isinstance(value, str) and value.isascii() else ascii(value)


def _calling(saved: Snippet) -> list[str]:
    """The code finds each input in a variable of its name, and sets `outputs`."""
    lines = saved.manifest.file_format.snippet(saved) or [
        "import pytest_alma",
        f"model = pytest_alma.load({saved.folder}, model)",
        f"outputs = model({saved.measured_call(saved.variable)})",
    ]
    tests = _tests(saved)
    needs_math = any("math." in test for test in tests)
    room = _MOST_LINES - "\n".join(lines).count("\n") - 1 - needs_math
    if len(tests) > room:
        tests[room - 1 :] = [all_of(tests[room - 1 :])]
    # They go right before the call, which a server repeats.
    call = -2 if lines[-1].startswith(" ") else -1
    lines[call:call] = [f"assert {test}" for test in tests]
    return [*["import math"] * needs_math, *lines]


def _tests(saved: Snippet) -> list[str]:
    """What the call has to meet, and the file cannot refuse by itself."""
    build, file_format = saved.build, saved.manifest.file_format
    if build.arguments is None:
        return []
    ports = () if file_format.checks_shapes else build.inputs
    tests = [all_of(test for port in ports for test in _shape_tests(port))]
    if not file_format.checks_memory:
        tests.append(all_of(f"{port.name}.dtype == torch.{port.dtype}" for port in ports if not port.cast))
        tests += [f"{port.name}.stride() == {port.strides}" for port in ports if port.strides]
    if build.domain:
        tests += [*build.domain.size_tests, *(one.test for one in build.domain.ranges)]
    variables = {port.name: saved.variable(port) for port in build.inputs}
    return [re.sub(r"\w+(?=\.(shape|ndim|dtype|stride|min|max)\b)", lambda m: variables[m[0]], t) for t in tests if t]


def _shape_tests(port: Port) -> list[str]:
    if None not in port.shape:
        return [f"{port.name}.shape == {port.shape}"]
    fixed = (f"{port.name}.shape[{axis}] == {size}" for axis, size in enumerate(port.shape) if size is not None)
    return [f"{port.name}.ndim == {len(port.shape)}", *fixed]


def _generating(saved: Snippet) -> list[str]:
    """The code finds a list of token ids in `prompt`, and sets `tokens`.

    It uses the runtime alone where that writes what the original would, and `load` otherwise.
    """
    file_format = saved.manifest.file_format
    lacking = set(generation_settings.beyond_greedy(saved.generation)).difference(file_format.applies)
    if file_format.only_weights or lacking or not (lines := file_format.snippet(saved)):
        return _generating_through_load(saved)
    size = saved.options["generation"]["config"]["vocab_size"]
    checks = [f'assert 0 <= min(prompt) <= max(prompt) < {size}, "the model lacks a token of the prompt"']
    if saved.limit:
        checks.append(f"assert len(prompt) + {saved.new_tokens} <= {saved.limit[0]}, {'too long: ' + saved.limit[1]!a}")
    return [lines[0], *checks, *lines[1:]]


def _generating_through_load(saved: Snippet) -> list[str]:
    given = f"{saved.folder}, model" if saved.manifest.file_format.only_weights else saved.folder
    start = "1" if saved.options["generation"]["config"].get("is_encoder_decoder") else "len(prompt)"
    options, imports = f"max_new_tokens={saved.new_tokens}", "import pytest_alma, torch"
    if saved.generation.get("return_dict_in_generate"):
        options += ", return_dict_in_generate=False"
    if saved.generation.get("stop_strings") or saved.generation.get("token_healing"):
        options += f",\n    tokenizer=transformers.AutoTokenizer.from_pretrained({saved.folder})"
        imports += ", transformers"
    return [
        imports,
        f"model = pytest_alma.load({given})  # with the model's generation_config",
        "ids = torch.tensor([prompt])",
        f"text = model.generate(ids, attention_mask=torch.ones_like(ids), {options})",
        f"tokens = text[0, {start}:].tolist()",
    ]
