"""Items that used the very same things at both commits."""

import importlib
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gate_helpers import INI, ONE_TEST, Project, package

from pytest_alma.conversions.selectors import parse
from pytest_alma.gate.checkout.redirect import Redirect
from pytest_alma.gate.identity.files import Files
from pytest_alma.gate.identity.jobs import Packed
from pytest_alma.gate.identity.ledger import Ledger
from pytest_alma.gate.identity.tracing import Use
from pytest_alma.gate.reruns import packed_alike
from pytest_alma.jobs import data, packing
from pytest_alma.settings import Settings

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports the files that are opened")

SOURCES = {
    "traced_top.py": "import traced_leaf\n",
    "traced_leaf.py": "TEXT = open('settings.txt').read()\n",
    "traced_other.py": "from traced_leaf import TEXT\n",
    "traced_tool.py": "import os, multiprocessing.util\n"
    "def run():\n    os.system('true')\n"
    "def spawn():\n    os.waitpid(multiprocessing.util.spawnv_passfds(b'/bin/true', [b'true'], []), 0)\n",
    "settings.txt": "1",
    "data/weights.bin": "1234",
}


@pytest.fixture
def trees(tmp_path):
    redirect = Redirect(tmp_path.resolve() / "live", tmp_path.resolve() / "checkout")
    (redirect.live / "data").mkdir(parents=True)
    for name, text in SOURCES.items():
        (redirect.live / name).write_text(text)
    shutil.copytree(redirect.live, redirect.checkout)
    return redirect


@pytest.fixture
def ledger(trees, monkeypatch):
    monkeypatch.chdir(trees.live)
    monkeypatch.syspath_prepend(trees.live)
    made = Ledger(trees.live)
    yield made
    made.close()
    for name in SOURCES:
        sys.modules.pop(name.removesuffix(".py"), None)


def names(ledger, *parts, kinds=("read", "listed", "doubt")):
    return {use.subject.removeprefix(f"{ledger.root}/") for use in ledger.used_by(parts) if use.kind in kinds}


@on_linux
def test_each_use_counts_for_its_own_part_and_for_all_that_import_the_module(ledger):
    with ledger.part("first"):
        importlib.import_module("traced_top")
    with ledger.part("second"):
        importlib.import_module("traced_other")
    with ledger.part("native"):
        torch.from_file("data/weights.bin", size=1)
    with ledger.part("lookups"):
        assert not Path("debug.flag").exists()
        assert os.listdir("data") == ["weights.bin"]
        assert importlib.util.find_spec("traced_absent") is None
        Path("log.txt").write_text("written, and never read")
    with ledger.part("subprocess"):
        importlib.import_module("traced_tool").run()
    with ledger.part("multiprocessing"):
        importlib.import_module("traced_tool").spawn()
    with ledger.paused():
        Path("data/weights.bin").read_bytes()
    assert names(ledger) == set()
    assert names(ledger, "second") == {"traced_other.py", "traced_leaf.py", "settings.txt"}
    assert names(ledger, "native") == {"data/weights.bin"}
    assert names(ledger, "lookups") == {"debug.flag", "data"}
    assert "traced_absent.py" in names(ledger, "lookups", kinds=["sought"])
    assert "traced_tool.py starts a subprocess" in names(ledger, "subprocess") & names(ledger, "multiprocessing")


@on_linux
def test_a_read_counts_although_the_gate_made_the_call(ledger):
    """A model that is a builtin has no frame of its own. Only the tracer sees Python files."""
    with ledger.part("model"):
        eval("open('traced_leaf.py').close()", {"__name__": "pytest_alma.gate.outputs.examples"})
    assert names(ledger, "model") == {"traced_leaf.py"}


@on_linux
def test_native_code_is_seen_in_a_new_folder(ledger):
    Path("built").mkdir()
    Path("built/kernel.bin").write_text("1234")
    with ledger.part("native"):
        torch.from_file("built/kernel.bin", size=1)
    assert names(ledger, "native") == {"built/kernel.bin"}


@on_linux
def test_tracing_changes_nothing_and_ends(ledger):
    original = pickle.loads(pickle.dumps(os.stat))
    assert os.stat in os.supports_fd
    ledger.close()
    assert os.stat is original
    Path("settings.txt").read_text()
    assert names(ledger) == set()


@pytest.mark.parametrize(
    ("command", "use", "cause"),
    [
        ("echo 2 > settings.txt", ("read", "data/weights.bin"), None),
        ("rm traced_tool.py; touch new.txt", ("listed", "data"), None),
        ("printf 4321 > data/weights.bin", ("read", "data/weights.bin"), "data/weights.bin differs"),
        ("touch data/more", ("listed", "data"), "the folder data has other files"),
        ("touch debug.flag", ("read", "debug.flag"), "debug.flag is not at the ref"),
        ("rm traced_tool.py", ("sought", "traced_tool.py"), "traced_tool.py is only at the ref"),
        ("touch lib.so ../checkout/lib.so", ("read", "lib.so"), "lib.so is compiled code"),
        ("rm data/weights.bin", ("read", "settings.txt"), "data/weights.bin was removed"),
        ("ln -s data link; ln -s data ../checkout/link", ("read", "settings.txt"), None),
        ("ln -s data link; ln -s settings.txt ../checkout/link", ("read", "settings.txt"), "the link link leads"),
    ],
)
@on_linux
def test_what_counts_as_a_difference(trees, command, use, cause):
    subprocess.run(command, shell=True, cwd=trees.live, check=True)
    links = [str(path) for path in trees.live.iterdir() if path.is_symlink()]
    found = Files(trees, [], links).difference([Use(use[0], str(trees.live / use[1]))])
    assert found is None if cause is None else found.startswith(cause)


@pytest.fixture
def pack(trees, tmp_path_factory):
    def pack(model, batch=1.0, **given):
        settings, folder = Settings(**given), tmp_path_factory.mktemp("job")
        batches = data.Data(data.draw([batch], settings))
        return Packed(packing.pack(folder, model, batches, parse("EAGER"), "cpu", settings, "inference"), trees)

    return pack


def test_jobs_differ_in_all_but_their_place_and_their_draws(pack, trees, monkeypatch):
    def scaled(factor, folder):
        class Scaled(torch.nn.Linear):
            def forward(self, x):
                return factor * super().forward(x)

        model = Scaled(2, 2)
        model.extras = SimpleNamespace(path=folder / "weights", text=f"{folder}/weights", tags={"a", "b"})
        return model

    ours = pack(scaled(2, trees.live))
    assert ours.difference(pack(scaled(2, trees.checkout))) is None
    assert ours.difference(pack(scaled(3, trees.checkout))) == "the model differs"
    assert ours.difference(pack(scaled(2, trees.checkout), 2.0)) == "the data differs"
    assert ours.difference(pack(scaled(2, trees.checkout), tf32=True)) == "the setting tf32 differs"
    assert pack(lambda x: x + 1).difference(pack(lambda x: x - 1)) == "the model differs"
    assert pack(abs, torch.ones(4, 4)).difference(pack(abs, torch.ones(4, 4).T)) == "the data differs"
    monkeypatch.setenv("USE_FAST_PATH", "0")
    assert ours.difference(pack(scaled(2, trees.checkout))) == "the variable USE_FAST_PATH differs"


def test_a_rerun_is_alike_if_only_its_bytes_differ(pack):
    def job(value):
        class Local(torch.nn.Module):
            pass

        model = Local()
        model.register_buffer("weight", torch.full([4], value))
        return pack(model).job

    assert packed_alike(job(1.0), job(1.0))
    assert not packed_alike(job(1.0), job(2.0))


@pytest.mark.parametrize("kind", [torch.from_numpy, lambda values: torch.from_numpy(values).bfloat16(), np.asarray])
def test_other_values_pass_only_as_other_draws(pack, kind):
    def drawn(seed, kept=1.0):
        values = np.random.default_rng(seed).normal(size=5000)
        return pack(abs, kind(values * (np.arange(5000) < 5000 * kept)))

    ours, theirs = drawn(0), drawn(1)
    assert (ours.difference(theirs), ours.has_arrays_of(theirs), ours.has_arrays_of(drawn(0))) == (None, False, True)
    assert (ours.unlike_draws(theirs), drawn(0, kept=0.7).unlike_draws(theirs)) == (None, "the data")
    assert (ours.unexplained(theirs, drawn(2)), ours.unexplained(theirs, drawn(1))) == (None, "the data")


@on_linux
@pytest.mark.slow
def test_a_run_of_identical_items_passes_says_so_and_keeps_their_limits(pytester, run_pytest):
    project = Project(pytester.path)
    limited = "\n    def test_limited(alma):\n        alma.run(Net(), [torch.randn(64, 128)], min_throughput=1e15)\n"
    project.commit({"pytest.ini": INI, "test_speed.py": ONE_TEST + limited, **package(1)})
    project.commit({"README.md": "new", "test_unit.py": "def test_unit(): pass"})
    outcome = run_pytest("--alma-against=HEAD~1", "--alma-strict", "--alma-gate-on=p99=0.1,outputs=0", "-n", "2")
    outcome.assert_outcomes(passed=2, failed=1)
    outcome.stdout.fnmatch_lines(["*every item is identical to HEAD~1*"])
    outcome.stdout.fnmatch_lines(["*EAGER*unchanged, identical"])
    assert "min_throughput" in outcome.results["test_limited[EAGER]"]["reason"]
    for entry in outcome.results.values():
        assert (entry["verdict"], entry["comparison"]["identical"], entry["comparison"]["pairs"]) == (
            "unchanged",
            True,
            [],
        )
    (entry,) = run_pytest("--alma-against=HEAD~1", "--alma-measure-all", "-k", "test_net").results.values()
    assert (entry["verdict"], entry["comparison"]["identical"]) == ("unchanged", False)
    assert len(entry["comparison"]["pairs"]) >= 2


@on_linux
@pytest.mark.slow
def test_slowdowns_that_only_a_worker_or_a_job_shows_are_timed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    routes = importlib.import_module("gate_routes")
    causes = {
        "weights_that_rust_opens": "model.safetensors differs",
        "existence_check": "debug.flag is not at the ref",
        "session_fixture_of_an_earlier_test": "session.pt differs",
        "weights_that_an_earlier_test_cached": "the model has other values",
        "patch_by_another_test_file": "the value of patched.REPEATS differs",
    }
    control = {"control_random_at_import": routes.CONTROLS["control_random_at_import"]}
    # It starts cold, so each process orders its sets of texts in its own way.
    results = routes.gated(tmp_path / "project", {name: routes.LOCAL[name] for name in causes}, control)
    assert results.pop("control_random_at_import")["comparison"]["identical"]
    found = {name: (result["verdict"], result["comparison"]["timed_because"]) for name, result in results.items()}
    assert found == {name: ("slower", cause) for name, cause in causes.items()}
