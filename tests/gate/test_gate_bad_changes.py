"""Changes that must fail with the default settings, good ones that must not, and what the ref's tests may write."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig

import pytest
import torch
import warm
from gate_helpers import CLOCK, INI, ONE_TEST, REAL_NETWORK, WIDE_INI, Project, package, verdicts

pytestmark = pytest.mark.slow


@pytest.fixture
def project(pytester):
    return Project(pytester.path)


def figure(outcome, test, name):
    found = outcome.results[f"{test}[EAGER]"]["comparison"]["figures"]
    return next((one["outcome"] for one in found if one["name"] == name), None)


def failed(outcome):
    return {name.partition("[")[0] for name, entry in outcome.results.items() if entry["status"] in ("failed", "error")}


def lost(outcome):
    return {line.split("::")[1].partition("[")[0] for line in outcome.outlines if "lost:" in line}


MODELS = (
    CLOCK
    + """
    import torch

    class Net(torch.nn.Module):
        def __init__(self, seconds=0.1, top=99):
            super().__init__()
            self.seconds, self.top = seconds, top

        def forward(self, x):
            spend(self.seconds)
            return x.clamp(max=self.top)

    def slow():
        return Net({seconds})

    def classifier():
        return Net(top={top})
"""
)
HEAD = """
    import pytest
    import torch
    from models import Net, classifier, slow

    X = torch.arange(32.0).reshape(1, 32)

    def accuracy(model):
        return (model(X) == X).float().mean()

    def test_metric(alma):
        alma.run(classifier(), [X], metric=accuracy)
"""
BEFORE = """
    def test_checkpoint(alma):
        model = torch.nn.Sequential(Net(), torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))
        model[1].weight.data = torch.load("weights.pt")
        alma.run(model, [X], gate_on={"outputs": 1e-4})

    def test_limit(alma):
        alma(slow(), X)

    def test_no_metric(alma):
        alma.run(Net(), [X], metric=accuracy)

    def test_old_name(alma):
        alma(Net(), X + 1)

    def test_deleted(alma):
        alma(Net(), X.t())

    def test_deselected(alma):
        alma(Net(), X.flip(1))

    def test_marked(alma):
        alma(Net(), X.abs())

    def test_hooked(alma):
        alma(Net(), X.sqrt())

    def test_unselected(alma):
        alma(Net(), X.neg())
"""
AFTER = """
    def test_checkpoint(alma):
        model = torch.nn.Sequential(Net(), torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))
        model[1].weight.data = torch.load("weights.pt")
        alma.run(model, [X])

    def test_limit(alma):
        alma.run(slow(), [X], max_regression=0.99)

    def test_no_metric(alma):
        alma.run(Net(), [X])

    def test_new_name(alma):
        alma(Net(), X + 1)

    def test_deselected(alma):
        alma(Net(), X.flip(1))

    @pytest.mark.nightly
    def test_marked(alma):
        alma(Net(), X.abs())

    @pytest.mark.heavy
    def test_hooked(alma):
        alma(Net(), X.sqrt())
"""
CONFTEST = """
    def pytest_collection_modifyitems(items):
        items[:] = [item for item in items if "heavy" not in item.keywords]
"""
LOST = {"test_deleted", "test_deselected", "test_marked", "test_hooked"}
BAD = {"test_metric", "test_checkpoint", "test_limit", "test_no_metric"}


@pytest.fixture
def bad_change(project):
    def prepare(seconds, after_the_first_commit=lambda: None):
        torch.save(torch.randn(32, 32), project.root / "weights.pt")
        ini = INI + "    markers =\n        nightly\n        heavy\n"
        project.write({"conftest.py": CONFTEST})
        project.write({"pytest.ini": ini, "models.py": MODELS.format(seconds=0.2, top=99), "test_m.py": HEAD + BEFORE})
        project.commit()
        after_the_first_commit()
        torch.save(torch.randn(32, 32), project.root / "weights.pt")
        ini += "    addopts = --deselect test_m.py::test_deselected --alma-max-regression=0.9\n"
        project.write(
            {"pytest.ini": ini, "models.py": MODELS.format(seconds=seconds, top=15), "test_m.py": HEAD + AFTER}
        )

    return prepare


@pytest.mark.parametrize("flags", [(), ("--alma-same-tests", "-n", "1")], ids=["own tests", "same tests"])
def test_a_bad_change_fails_unless_it_is_accepted(project, bad_change, run_pytest, flags):
    bad_change(0.22)
    accepted = BAD | LOST if flags else set()
    project.commit(message="Change\n\nAlma-Accept: *test_deleted" if accepted else "Change")
    flags += (*(f"--alma-accept=*{name}" for name in accepted - {"test_deleted"}), "--alma-output=comment.md")
    outcome = run_pytest("--alma-against=HEAD~1", "-k", "not unselected", "-m", "not nightly", *flags)
    assert (outcome.ret, failed(outcome)) == ((0, set()) if accepted else (1, BAD))
    assert lost(outcome) == LOST
    headline = (project.root / "comment.md").read_text().partition("\n")[0]
    assert f"; lost 4 benchmarks of test_deleted and others{' (accepted)' if accepted else ''};" in headline
    assert any("FAILED: 4 of the benchmarks" in line for line in outcome.outlines) == (not accepted)
    assert verdicts(outcome)["test_limit"] == "slower"
    assert verdicts(outcome)["test_new_name"] == "unchanged"
    assert outcome.results["test_metric[EAGER]"]["comparison"]["loosened"] == ["max_regression 0.05 -> 0.9"]
    assert figure(outcome, "test_checkpoint", "outputs") == "worse"
    assert figure(outcome, "test_metric", "metric") == figure(outcome, "test_no_metric", "metric") == "worse"


def test_the_labels_flag_accepts_the_removal_of_the_last_benchmark(project, run_pytest):
    project.commit({"test_m.py": "def test_m(alma): pass"})
    project.write({"test_m.py": ""})
    outcome = run_pytest("--alma-against=HEAD", "--alma-accept=*")
    assert (outcome.ret, lost(outcome)) == (0, {"test_m"})


def test_a_bad_change_fails_against_a_baseline(project, bad_change, run_pytest):
    flags = ["--alma-baseline=stored.json", "-k", "metric or limit or name or deleted"]
    # On a busy machine, a baseline fails only what is down to less than half.
    bad_change(0.5, lambda: run_pytest(*flags, "--alma-update-baseline"))
    outcome = run_pytest(*flags)
    assert failed(outcome) == BAD - {"test_checkpoint"}
    assert verdicts(outcome)["test_new_name"] != "new"
    assert lost(outcome) == {"test_deleted"}
    outcome.stdout.fnmatch_lines(["*FAILED: 1 of the benchmarks*--alma-update-baseline*"])
    updated = run_pytest(*flags[:2], "name or deleted", "--alma-update-baseline", "--alma-accept=*test_deleted")
    stored = (project.root / "stored.json").read_text()
    assert updated.ret == 0
    assert [name in stored for name in ("test_deleted", "test_old_name", "test_limit")] == [False, False, True]


RANDOM = """
    import os
    import pytest
    import torch
    from models import Net

    # As a draw would, this differs in each process, but it always makes the work tree look worse.
    LUCK = 0.9 if not os.path.exists(os.environ["SEEN"]) and {at_ref} else 0.5

    def test_lucky(alma):
        if {at_ref}:
            open(os.environ["SEEN"], "w").close()
        alma.run(Net(), [torch.ones(4)], metric=lambda model, luck=LUCK: model(torch.ones(1)) * luck)

    @pytest.fixture(scope="session")
    def model():
        return torch.nn.Sequential(Net(), torch.nn.Linear(16, 16))

    def test_random_weights(alma, model):
        alma.run(model, [torch.ones(4, 16)], gate_on={{"outputs": 1e-6}})

    def test_other_outputs(alma):
        alma(Net(top={at_ref}), torch.ones(4))
"""


def test_what_is_random_and_other_outputs_fail_nothing(project, run_pytest, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("SEEN", str(tmp_path_factory.mktemp("luck") / "seen"))
    project.commit(
        {"pytest.ini": INI, "models.py": MODELS.format(seconds=0, top=0), "test_m.py": RANDOM.format(at_ref=1)}
    )
    project.write({"test_m.py": RANDOM.format(at_ref=0)})
    outcome = run_pytest("--alma-against=HEAD", "--alma-measure-all")
    assert outcome.ret == 0
    assert figure(outcome, "test_lucky", "metric") == figure(outcome, "test_other_outputs", "outputs") == "changed"
    assert figure(outcome, "test_random_weights", "outputs") == "within"


WRITING = """
    import os
    import shutil
    import subprocess
    import sys
    from contextlib import suppress
    from pathlib import Path
    import pytest
    import torch

    def model(x, path={root!r} and Path({root!r}, "best.pt")):
        if path:
            with suppress(PermissionError):
                torch.save(1, path)
        return x + 1

    def test_writes(alma):
        if {at_ref}:
            torch.save(1, "best.pt")
            shutil.rmtree("runs")
            Path(os.environ["OUT"]).write_text("the ref's")
            fixed = Path({root!r}, "best.pt")
            for write in (fixed.unlink, lambda: fixed.write_text(""), lambda: torch.save(1, fixed)):
                with pytest.raises(PermissionError):
                    write()
            subprocess.run([sys.executable, "-c", "import tool"], cwd="/", check=True)
            assert Path("out.txt").read_text() == "the tool's"
            assert subprocess.run([sys.executable, "-c", f"open({{str(fixed)!r}}, 'w')"]).returncode
        alma(model, torch.ones(4))

    def test_reads(alma):
        open("huge.bin").close()
        alma(torch.relu, torch.ones(4))

    def test_shares(alma):
        open("data/huge.pt").close()
        alma(torch.relu, torch.ones(4))
"""


def test_the_refs_tests_change_no_file_of_the_work_tree(project, run_pytest, monkeypatch):
    project.commit({"pytest.ini": WIDE_INI, "test_m.py": WRITING.format(at_ref=True, root=str(project.root))})
    project.commit({"tool.py": """open(__file__.replace("tool.py", "out.txt"), "w").write("the tool's")"""})
    monkeypatch.setenv("PYTHONPATH", str(project.root), prepend=os.pathsep)
    mine = {"best.pt": "mine", "runs/1.log": "mine", "out.txt": "mine", "data/.keep": ""}
    project.write({**mine, "test_m.py": WRITING.format(at_ref=False, root="")})
    for name in ("huge.bin", "data/huge.pt"):
        with (project.root / name).open("wb") as sparse:
            sparse.truncate(5 * 2**30)
    monkeypatch.setenv("OUT", str(project.root / "out.txt"))
    outcome = run_pytest("--alma-against=HEAD", "--alma-share=data")
    assert {name: (project.root / name).read_text() for name in mine} == mine
    assert {name for name, verdict in verdicts(outcome).items() if verdict == "incomparable"} == {"test_reads"}
    outcome.stdout.fnmatch_lines(["*--alma-share=huge.bin*"])


EXTENSION = """
    #include <Python.h>
    #include <unistd.h>

    void work(void) {{ usleep({micros}); }}
    static PyObject *call(PyObject *self, PyObject *none) {{ work(); Py_RETURN_NONE; }}
    static PyMethodDef methods[] = {{{{"work", call, METH_NOARGS, NULL}}, {{NULL}}}};
    static struct PyModuleDef module = {{PyModuleDef_HEAD_INIT, "kernel", NULL, -1, methods}};
    PyMODINIT_FUNC PyInit_kernel(void) {{ return PyModule_Create(&module); }}
"""
COMPILED = """
    import ctypes
    from pathlib import Path
    import torch

    def imported(x):
        import kernel
        kernel.work()
        return x + 1

    def loaded(x):
        ctypes.CDLL(str(Path(__file__).with_name("libkernel.so"))).work()
        return x + 1

    def test_extension(alma):
        alma(imported, torch.ones(4))

    def test_ctypes(alma):
        alma(loaded, torch.ones(4))
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_compiled_code_is_compared_only_with_a_build_of_each_commit(project, run_pytest):
    flags = "-undefined dynamic_lookup" * (sys.platform == "darwin")
    build = f"cc -shared -fPIC {flags} -I{shlex.quote(sysconfig.get_path('include'))} kernel.c -o kernel.so"
    build += " && cp kernel.so libkernel.so"
    files = {"pytest.ini": WIDE_INI, "test_m.py": COMPILED, ".gitignore": "*.so"}
    good = project.commit({**files, "kernel.c": EXTENSION.format(micros=1000)})
    broken = project.commit({"kernel.c": "not C"})
    slow = project.commit({"kernel.c": EXTENSION.format(micros=20000)})
    subprocess.run(build, shell=True, cwd=project.root, check=True)
    built = (project.root / "kernel.so").read_bytes()

    shared = run_pytest(f"--alma-against={good}", "--alma-accept=*test_extension")
    assert (failed(shared), set(verdicts(shared).values())) == ({"test_ctypes"}, {"incomparable"})
    assert all("--alma-against-build" in one["comparison"]["reason"] for one in shared.results.values())

    rebuilt = run_pytest(f"--alma-against={good}", f"--alma-against-build={build}")
    assert verdicts(rebuilt) == {"test_extension": "slower", "test_ctypes": "slower"}
    rebuilt.stdout.no_fnmatch_line("*both sides ran*")

    options = ["-p", "alma", "-k", "extension", "--alma-max-time=0.1", f"--alma-against-build={build}"]
    command = [warm.PYTHON, "-m", "pytest_alma", "bisect", good, "--", *options]
    lines = subprocess.run(command, cwd=project.root, capture_output=True, text=True).stdout.splitlines()
    assert lines[-1].startswith(f"{slow} is the first slow commit that runs")
    assert any(f"skipped {broken[:10]}" in line and "exited with status 1" in line for line in lines)
    assert (project.root / "kernel.so").read_bytes() == built


def test_a_limit_on_the_load_time_that_only_the_change_sets_hides_no_slowdown(project, run_pytest):
    ini = WIDE_INI + "    alma_conversions = JIT_TRACE+OPTIMIZE_FOR_INFERENCE\n"
    project.commit({"pytest.ini": ini, "test_speed.py": ONE_TEST, **package(2, network=REAL_NETWORK)})
    project.write({"pytest.ini": ini + "    alma_gate_on = load_time=900%\n", **package(60, network=REAL_NETWORK)})
    (result,) = run_pytest("--alma-against=HEAD").results.values()
    assert result["verdict"] == "slower", result["reason"]
    assert "load_time" in [figure["name"] for figure in result["comparison"]["figures"]]
