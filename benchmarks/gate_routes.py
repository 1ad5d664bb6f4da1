"""Slowdowns that reach a benchmark by different routes. The gate must call none of them identical.

Each route has its files at the ref, what the change does to them, and a test. Beside the routes run controls that the
change does not touch, since a gate that times everything would prove nothing.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from gate_project import commit_all, git

SLOW = 12


class Route(NamedTuple):
    """A file is a text, a function that writes it, or None if it is removed. `test` is that of `test_NAME.py`."""

    before: dict
    after: dict
    test: str


COMMON = {
    ".gitignore": "__pycache__/\n.pytest_cache/\n",
    "pytest.ini": "[pytest]\npythonpath = src\n",
    "src/net.py": """
        import torch

        class Net(torch.nn.Module):
            '''`repeats` is real work, and may be a function that is asked in the first call.'''

            def __init__(self, repeats=1):
                super().__init__()
                self.repeats = repeats
                self.layer = torch.nn.Linear(128, 128)

            def forward(self, x):
                if callable(self.repeats):
                    self.repeats = int(self.repeats())
                for _ in range(self.repeats):
                    y = self.layer(x)
                return y

        class Stored(Net):
            '''Its first weight says how much work it does.'''

            def __init__(self, weights):
                super().__init__()
                self.register_buffer("weights", weights.clone())

            def forward(self, x):
                self.repeats = int(self.weights[0])
                return super().forward(x)
    """,
}
HEADER = "import os, pathlib, subprocess, sys\nimport pytest, torch\nfrom net import Net, Stored\n"


def number(name, text="REPEATS = {}\n", usual=1):
    return {name: text.format(usual)}, {name: text.format(SLOW)}


def weights(name, save):
    """Both commits have the same values, in another order."""
    values = torch.arange(1.0, 257.0)
    return tuple({name: lambda path, by=by: save(values.roll(-by), path)} for by in (0, SLOW - 1))


def save_safetensors(values, path):
    safetensors.torch.save_file({"weights": values}, path)


def timing(model, top="", fixtures=""):
    return f"{dedent(top)}\ndef test_speed(alma{fixtures}):\n    alma({model}, torch.randn(64, 128))\n"


def beside(files, more):
    return {**files[0], **more}, files[1]


def link(target):
    return lambda path: path.symlink_to(target)


FROM_SAFETENSORS = (
    "import safetensors\ndef first(path):\n    return safetensors.safe_open(path, 'pt').get_tensor('weights')[0]"
)

# One change takes all of these at once.
LOCAL = {
    "helper_that_another_test_imported_first": Route(
        *beside(
            number("src/helper.py"),
            {"src/wrapper.py": "from helper import REPEATS\n", "test_a_first.py": "import wrapper\n"},
        ),
        timing("Net(REPEATS)", "from wrapper import REPEATS"),
    ),
    "configuration_read_at_import": Route(
        *beside(
            number("settings.json", "{}"), {"src/settings.py": "import json\nN = json.load(open('settings.json'))\n"}
        ),
        timing("Net(settings.N)", "import settings"),
    ),
    "data_file_read_in_a_call": Route(
        *number("repeats.txt", "{}"), timing("Net(lambda: pathlib.Path('repeats.txt').read_text())")
    ),
    "lazy_import": Route(*number("src/late.py"), timing("Net(lambda: __import__('late').REPEATS)")),
    "removed_optional_module": Route(
        {"src/fast_path.py": ""},
        {"src/fast_path.py": None},
        timing(f"Net(lambda: 1 if find_spec('fast_path') else {SLOW})", "from importlib.util import find_spec"),
    ),
    "weights_that_rust_opens": Route(
        *weights("model.safetensors", save_safetensors),
        timing("Net(lambda: first('model.safetensors'))", FROM_SAFETENSORS),
    ),
    "mapped_weights_of_a_lazy_model": Route(
        *weights("mapped.pt", torch.save),
        timing("lazyload(lambda: Stored(torch.load('mapped.pt', mmap=True)))", "from pytest_alma import lazyload"),
    ),
    "session_fixture_of_an_earlier_test": Route(
        *weights("session.pt", torch.save),
        timing(
            "model",
            """
            @pytest.fixture(scope="session")
            def model():
                return Stored(torch.load("session.pt"))

            def test_earlier(model):
                pass
            """,
            ", model",
        ),
    ),
    "weights_that_an_earlier_test_cached": Route(
        *weights("cached.npy", lambda values, path: np.save(path, values.numpy())),
        timing(
            "Stored(load())",
            """
            import functools, numpy

            @functools.cache
            def load():
                return torch.from_numpy(numpy.load("cached.npy"))

            def test_earlier():
                load()
            """,
        ),
    ),
    "folder_listing": Route(
        {"plugins/0": ""},
        {f"plugins/{count}": "" for count in range(SLOW)},
        timing("Net(lambda: len(os.listdir('plugins')))"),
    ),
    "existence_check": Route(
        {}, {"debug.flag": ""}, timing(f"Net(lambda: {SLOW} if pathlib.Path('debug.flag').exists() else 1)")
    ),
    "patch_by_another_test_file": Route(
        *beside(
            number("test_z_patch.py", "import patched\npatched.REPEATS = {}\n"),
            {"src/patched.py": "REPEATS = 1\ndef repeats():\n    return REPEATS\n"},
        ),
        timing("Net(patched.repeats)", "import patched"),
    ),
    "subprocess": Route(
        *number("tool.py", "print({})\n"), timing("Net(lambda: subprocess.check_output([sys.executable, 'tool.py']))")
    ),
}
# Each of these has every item timed, so each gets a change of its own.
GLOBAL = {
    "conftest": Route(
        *number("conftest.py", "import pytest\n@pytest.fixture\ndef repeats():\n    return {}\n"),
        timing("Net(repeats)", fixtures=", repeats"),
    ),
    "ini_file": Route(
        {"v1/versioned.py": "REPEATS = 1\n", "v2/versioned.py": f"REPEATS = {SLOW}\n"}
        | {"pytest.ini": "[pytest]\npythonpath = src v1\n"},
        {"pytest.ini": "[pytest]\npythonpath = src v2\n"},
        timing("Net(lambda: __import__('versioned').REPEATS)"),
    ),
    "variable_set_by_another_test_file": Route(
        *number("test_z_variable.py", "import os\nos.environ['REPEATS'] = '{}'\n"),
        timing("Net(lambda: os.environ['REPEATS'])"),
    ),
    "removed_file_that_rust_looks_for": Route(
        weights("tuned.safetensors", save_safetensors)[0],
        {"tuned.safetensors": None},
        timing(
            "Net(tuned)",
            f"{FROM_SAFETENSORS}\ndef tuned():\n    try:\n        return first('tuned.safetensors')\n"
            f"    except OSError:\n        return {SLOW}",
        ),
    ),
    "link_that_rust_follows": Route(
        weights("v1.safetensors", save_safetensors)[0]
        | weights("v2.safetensors", save_safetensors)[1]
        | {"current.safetensors": link("v1.safetensors")},
        {"current.safetensors": link("v2.safetensors")},
        timing("Net(lambda: first('current.safetensors'))", FROM_SAFETENSORS),
    ),
}
CONTROLS = {
    "control_random": timing("Net()"),
    "control_seeded": timing("torch.manual_seed(0) and Net()"),
    "control_random_at_import": timing("MODEL", "MODEL = Net()"),
    "control_same_file": timing("Net(lambda: len(open('.gitignore').read(1)))"),
}


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if isinstance(content, str):
            path.write_text(dedent(content))
        elif content:
            content(path)


def gated(folder: Path, routes: dict, controls: dict, *flags: str) -> dict:
    """Make the change in a new repository, and return each route's and each control's result."""
    tests = {name: route.test for name, route in routes.items()} | controls
    write(folder, COMMON | {f"test_{name}.py": HEADER + text for name, text in tests.items()})
    for route in routes.values():
        write(folder, route.before)
    git(folder, "init", "--initial-branch=main")
    commit_all(folder, "before")
    for route in routes.values():
        write(folder, route.after)
    commit_all(folder, "after")
    # With its bytecode cached, a module is imported without its source being opened.
    subprocess.run([sys.executable, "-m", "compileall", "-q", "src"], cwd=folder, check=True)
    output = folder.with_suffix(".json")
    settings = ["--alma-device=cpu", "--alma-threads=1", "--alma-max-time=0.2", "--alma-max-regression=0.5"]
    command = [sys.executable, "-m", "pytest", "-p", "alma", "--alma-against=HEAD~1", f"--alma-output={output}"]
    variables = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run([*command, *settings, *flags], cwd=folder, env=variables, capture_output=True, text=True)
    results = json.loads(output.read_text())["results"] if output.exists() else []
    if len(results) != len(tests) or not all(result["comparison"] for result in results):
        raise RuntimeError(done.stdout + done.stderr)
    return {result["nodeid"].partition(".py")[0].removeprefix("test_"): result for result in results}
