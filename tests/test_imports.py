"""What may import what. Feature folders import each other, so a rule between folders cannot forbid circles."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest_alma

ROOT = Path(pytest_alma.__file__).parent
MODULES = {
    ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in ROOT.rglob("*.py")
}


def imports(node, package):
    """Those inside functions count too, and those for annotations do not."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom) and node.level:
        module = resolve_name("." * node.level + (node.module or ""), package)
        yield from (name if (name := f"{module}.{one.name}") in MODULES else module for one in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imports(child, package)


def test_no_module_imports_itself_by_any_detour():
    graph = {
        name: set(imports(ast.parse(file.read_text()), name if file.stem == "__init__" else name.rpartition(".")[0]))
        for name, file in MODULES.items()
    }
    graph["pytest_alma.plugin"] = set()  # its hooks load the rest on demand, to keep pytest's start-up quick
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)


def test_a_fork_server_imports_dynamo_only_when_asked():
    """That import takes as long as torch's own, and can start CUDA, after which no fork could use it."""
    program = """
import sys
from pytest_alma.processes.fork_server import ForkServer
ForkServer(None).preload(())
print("pytest_alma.worker.side" in sys.modules, "torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["True", "False"]
