"""--alma-against, in real pytest runs on real repositories."""

import json
import os
import signal
import site
import subprocess
import sys
import time
import venv
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest
import warm
from gate_helpers import (
    INI,
    NETWORK,
    ONE_TEST,
    REAL_NETWORK,
    SLOWER,
    USUAL,
    WIDE_INI,
    WITHIN,
    Project,
    package,
    verdicts,
)

from pytest_alma.gate.commits.client import is_this_environment

# The factory imports the package only in the worker, where an editable install's finder is active too.
LAZY_TEST = """
    import torch
    from pytest_alma import lazyload

    def build():
        from shop.net import Net
        return Net()

    def test_net(alma):
        alma(lazyload(build), torch.ones(64, 128))
"""
CONFTEST = """
    import os
    from pathlib import Path
    import pytest

    os.environ.setdefault("SIDE", "{side}")

    def pytest_addoption(parser):
        parser.addoption("--rows", type=int, default=1)

    @pytest.fixture(scope="session")
    def rows(request):
        assert Path("data/weights.bin").read_text() == "untracked"
        with open(os.environ["EVENTS"], "a") as log:
            print("built", os.environ["SIDE"], file=log, flush=True)
            yield request.config.option.rows
            print("closed", os.environ["SIDE"], file=log)
"""
SUITE = """
    import pytest
    import torch
    from shop.net import BARELY, Net, REPEATS

    def test_slower(alma, rows):
        alma(Net(), torch.ones(rows, 128))

    def test_within_the_limit(alma):
        alma(Net(BARELY), torch.ones(4, 128))

    def test_tenfold(alma, rows):
        alma(Net(2 if REPEATS == BARELY else 20), torch.ones(rows, 128))

    def test_same(alma, rows):
        alma(Net(2), torch.ones(rows, 128))

    def test_reshaped(alma):
        alma(Net(2), torch.ones({reshaped}, 128))

    def test_{renamed}(alma):
        alma(Net(2), torch.{maker}(4, 128))

    @pytest.mark.skipif({skipped}, reason="later")
    def test_skipped(alma):
        alma(Net(2), torch.ones(4, 128))

    @pytest.mark.skip(reason="on both sides")
    def test_never(alma):
        pass
"""


def shop(repeats, barely):
    files = package(repeats, "src/")
    return files | {"src/shop/net.py": f"{files['src/shop/net.py']}\n    BARELY = {barely}\n"}


@pytest.fixture
def project(pytester):
    return Project(pytester.path)


@pytest.mark.parametrize("parallel", [(), pytest.param(("-n", "2"), marks=pytest.mark.slow)], ids=["serial", "xdist"])
def test_each_kind_of_change(project, run_pytest, monkeypatch, tmp_path_factory, parallel):
    events = tmp_path_factory.mktemp("events") / "log"
    monkeypatch.setenv("EVENTS", str(events))
    # A .pth file, the simpler kind of editable install, has the same effect.
    monkeypatch.setenv("PYTHONPATH", str(project.root / "src"))
    project.commit(
        {
            **shop(USUAL, USUAL),
            "pytest.ini": INI,
            ".gitignore": "data/\n",
            "tests/conftest.py": CONFTEST.format(side="ref"),
            "tests/test_speed.py": SUITE.format(reshaped=4, renamed="old", maker="zeros", skipped=False),
        }
    )
    project.write(
        {
            **shop(SLOWER, WITHIN),
            "data/weights.bin": "untracked",
            "tests/conftest.py": CONFTEST.format(side="candidate"),
            "tests/test_speed.py": SUITE.format(reshaped=8, renamed="new", maker="ones", skipped=True),
        }
    )
    before = project.state()

    outcome = run_pytest("tests", "--alma-against=main", "--rows", "64", "--junitxml=junit.xml", *parallel)

    outcome.assert_outcomes(failed=2, passed=4, skipped=2)
    assert verdicts(outcome) == {
        "test_slower": "slower",
        "test_within_the_limit": "unchanged",
        "test_tenfold": "slower",
        "test_same": "unchanged",
        "test_reshaped": "incomparable",
        "test_new": "new",
        "test_skipped": None,
        "test_never": None,
    }
    for name, repeats in {"test_slower": SLOWER, "test_within_the_limit": WITHIN, "test_same": USUAL}.items():
        change = outcome.results[f"{name}[EAGER]"]["comparison"]["change"]
        assert change == pytest.approx(USUAL / repeats - 1, abs=1e-4)
    comparison = outcome.results["test_tenfold[EAGER]"]["comparison"]
    worst = comparison["operators"][0]
    assert (worst["name"], worst["calls_before"], worst["calls_after"]) == ("aten::mm", 2, 20)
    assert len(comparison["pairs"]) >= 3
    assert comparison["notes"] == []  # in particular, both sides start with the same variables
    assert "from 4x128 to 8x128" in outcome.results["test_reshaped[EAGER]"]["comparison"]["reason"]
    lost = [line for line in outcome.outlines if "lost:" in line]
    assert len(lost) == 2
    assert "test_old[EAGER], which was removed" in lost[0]
    assert "test_skipped[EAGER], which is now skipped (later)" in lost[1]
    *failures, of_the_run = ElementTree.parse(project.root / "junit.xml").iter("failure")
    assert "2 of the benchmarks in main did not run here" in of_the_run.text
    (message,) = (one.get("message") for one in failures if "-90.0%" in one.get("message"))
    assert all(part in message for part in ("ThroughputRegression", "against", "interval", "aten::mm"))
    log = events.read_text().splitlines()
    assert 1 <= log.count("built ref") == log.count("closed ref") <= (2 if parallel else 1)
    assert project.state() == before


@pytest.mark.parametrize("parallel", [(), pytest.param(("-n", "1"), marks=pytest.mark.slow)], ids=["serial", "xdist"])
def test_a_replaced_file_is_no_first_run(project, run_pytest, parallel):
    project.commit({**package(), "pytest.ini": INI, "test_old.py": ONE_TEST})
    project.git("mv", "test_old.py", "test_new.py")
    project.write({"test_new.py": ONE_TEST.replace("torch.ones", "torch.zeros")})
    outcome = run_pytest("test_new.py", "--alma-against=HEAD", "--no-summary", "--junitxml=junit.xml", *parallel)
    assert outcome.ret == 1
    outcome.stdout.fnmatch_lines(["*lost: HEAD has test_old.py*", "*FAILED: nothing was compared with HEAD*1 lost*"])
    (failure,) = ElementTree.parse(project.root / "junit.xml").iter("failure")
    assert "nothing was compared" in failure.text


@pytest.mark.slow
def test_a_first_run_passes_with_a_notice(project, run_pytest):
    project.commit({**package(), "pytest.ini": INI, "test_other.py": ONE_TEST})
    project.write({"test_speed.py": ONE_TEST})
    outcome = run_pytest("--alma-against=HEAD", "--alma-strict", "-k", "speed")
    assert (outcome.ret, verdicts(outcome)) == (0, {"test_net": "new"})
    outcome.stdout.fnmatch_lines(["*first run: HEAD has none of the selected benchmarks*"])


@pytest.mark.slow
def test_a_ref_that_cannot_start_fails_the_run(project, run_pytest):
    project.commit({**package(), "pytest.ini": INI, "test_speed.py": ONE_TEST, "conftest.py": "import gone_since"})
    project.write({"conftest.py": ""})
    outcome = run_pytest("--alma-against=HEAD")
    assert (outcome.ret, verdicts(outcome)) == (1, {"test_net": "incomparable"})
    outcome.stdout.fnmatch_lines(["*nothing was compared*No module named 'gone_since'*"])


@pytest.mark.slow
def test_a_retry_and_last_failed_both_fail_again(project, run_pytest):
    other = "\n    def test_other(alma):\n        alma(Net(2), torch.ones(4, 128))\n"
    project.commit({**package(), "pytest.ini": INI, "test_speed.py": ONE_TEST + other, "test_more.py": ONE_TEST})
    project.write(package(SLOWER))
    retried = run_pytest("test_speed.py::test_net", "--alma-against=HEAD", "-p", "rerunfailures", "--reruns=1")
    assert (retried.parseoutcomes()["rerun"], verdicts(retried)) == (1, {"test_net": "slower"})
    again = run_pytest("--alma-against=HEAD", "--lf", "--alma-strict")
    assert (again.ret, verdicts(again)) == (1, {"test_net": "slower"})
    again.stdout.no_fnmatch_line("*lost:*")


CONVERTED = """
    import pytest
    import torch
    from shop import breaking, net

    @pytest.mark.conversions("ONNX_CPU")
    def test_runtime(alma):
        alma(net.Net(), torch.ones(64, 128))

    @pytest.mark.conversions("COMPILE_INDUCTOR_DEFAULT")
    def test_compiled(alma):
        alma(breaking.Net(), torch.ones(64, 128))
"""


@pytest.mark.slow
def test_a_runtime_is_explained_by_the_eager_models_and_a_new_graph_break_is_named(project, run_pytest, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(project.root / ".cache"))  # where GitLab needs it
    fast, slow = (REAL_NETWORK.format(repeats=repeats) for repeats in (2, 20))
    project.commit({"shop/net.py": fast, "shop/breaking.py": fast, "pytest.ini": WIDE_INI, "test_speed.py": CONVERTED})
    broken = slow.replace("return x", "torch._dynamo.graph_break()\n            return x")
    project.write({"shop/net.py": slow, "shop/breaking.py": broken})
    outcome = run_pytest("--alma-against=HEAD")
    runtime, compiled = outcome.results.values()
    assert verdicts(outcome) == {"test_runtime": "slower", "test_compiled": "slower"}
    assert [one["comparison"]["operators"][0]["name"] for one in (runtime, compiled)] == ["aten::mm"] * 2
    assert any("eager models" in line for line in runtime["comparison"]["differences"])
    assert "graph breaks: 0 -> 1" in compiled["reason"]


MISHAPS = """
    import os
    import pytest
    import torch
    from shop.net import Net

    def test_crashes_there(alma):
        if {at_ref}:
            os._exit(3)
        alma(Net(), torch.ones(4, 128))

    def test_fails_there(alma):
        assert not {at_ref}, "no weights"
        alma(Net(), torch.ones(4, 128))

    @pytest.mark.xfail
    def test_xfails_here(alma):
        alma(Net(), torch.ones(4, 128 if {at_ref} else 7))

    @pytest.mark.xfail
    def test_xfails_on_both(alma):
        alma(Net(), torch.ones(4, 7))
"""


@pytest.mark.slow
def test_mishaps_on_one_side_in_strict_mode(project, run_pytest):
    # The ref's own addopts must not make its pytest gate, or be strict, in turn.
    ini = INI + "    addopts = --alma-against=HEAD --alma-strict\n"
    project.commit({**package(), "pytest.ini": ini, "test_speed.py": MISHAPS.format(at_ref=True)})
    project.write({"test_speed.py": MISHAPS.format(at_ref=False)})
    outcome = run_pytest()
    outcome.assert_outcomes(failed=2, xfailed=2)
    assert "exit code 3" in outcome.results["test_crashes_there[EAGER]"]["reason"]
    assert "incomparable: at HEAD, the test fails" in outcome.results["test_fails_there[EAGER]"]["reason"]
    (lost,) = (line for line in outcome.outlines if "lost:" in line)
    assert "test_xfails_here[EAGER], which is no longer measured" in lost


@pytest.mark.slow
def test_the_same_code_gets_a_notice_and_one_batch_size(project, run_pytest):
    network = NETWORK.replace("self.repeats / 10", "len(x) / 10")
    project.commit({**package(network=network), "pytest.ini": INI, "test_speed.py": ONE_TEST})
    outcome = run_pytest(
        "--alma-against=HEAD", "--alma-measure-all", "--alma-batch-size=auto", "--alma-max-latency=0.5"
    )
    assert verdicts(outcome) == {"test_net": "unchanged"}
    outcome.stdout.fnmatch_lines(["*HEAD is the same code as the work tree*"])


CHOOSY_CONFTEST = """
    import pytest

    def pytest_addoption(parser):
        parser.addoption("--cfg")

    def pytest_ignore_collect(collection_path, config):
        needs = {"bench": "alma_only", "hidden": "alma_against"}.get(collection_path.name)
        return bool(needs and not config.getoption(needs)) or None

    def pytest_collection_modifyitems(config, items):
        for item in items:
            item.add_marker("perf")
            if "perf" not in config.option.markexpr:
                item.add_marker(pytest.mark.skip)
"""
CONFIGURED = """
    import os
    from pathlib import Path
    import pytest
    import torch
    from shop.net import Net

    @pytest.mark.xfail
    def test_configured(alma, pytestconfig):
        files = pytestconfig.option.cfg, os.environ["MODEL_CONFIG"]
        alma(Net(max(int(Path(file).read_text()) for file in files)), torch.ones(64, 128))
"""


@pytest.mark.slow
def test_the_ref_is_run_as_the_candidate_is(project, run_pytest, monkeypatch):
    ini = INI + "    strict_markers = true\n    markers =\n        perf\n"
    tests = {"bench/test_a.py": CONFIGURED, "bench/test_gone.py": ONE_TEST, "hidden/test_b.py": ONE_TEST}
    project.commit({**package(), **tests, "pytest.ini": ini, "conftest.py": CHOOSY_CONFTEST, "depth.txt": "20"})
    project.write({"depth.txt": "22", "pytest.ini": ini + "        newer\n"})
    project.git("rm", "bench/test_gone.py")
    monkeypatch.setenv("MODEL_CONFIG", str(project.root / "depth.txt"))
    flags = ["--alma-only", "-m", "perf and not newer", f"--cfg={project.root}/depth.txt"]
    outcome = run_pytest("--alma-against=HEAD", *flags)
    assert (outcome.ret, verdicts(outcome)) == (1, {"test_configured": "slower", "test_net": "incomparable"})
    assert "hidden/test_b.py exists, but" in outcome.results["test_net[EAGER]"]["comparison"]["reason"]
    outcome.stdout.fnmatch_lines(["*lost:*slower, but was xfailed", "*lost:*test_gone*", "*nothing was compared*"])


@pytest.mark.slow
def test_a_new_benchmark_beside_skipped_ones_is_no_first_run(project, run_pytest):
    skipped = "import pytest\n@pytest.mark.skip\ndef test_never(alma): pass\n"
    project.commit({**package(), "pytest.ini": INI, "test_never.py": skipped})
    project.write({"test_speed.py": ONE_TEST})
    outcome = run_pytest("--alma-against=HEAD", "-n", "1")
    assert (outcome.ret, verdicts(outcome)) == (1, {"test_never": None, "test_net": "new"})
    outcome.stdout.fnmatch_lines(["*FAILED: nothing was compared*"])


@pytest.mark.slow
def test_only_the_candidate_saves_its_model(project, run_pytest, monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    monkeypatch.setenv("EVENTS", str(folder / "log"))
    test = """
        import os, pytest, torch
        from shop.net import Net

        @pytest.mark.conversions("JIT_TRACE")
        def test_net(alma, pytestconfig):
            with open(os.environ["EVENTS"], "a") as log:
                print(pytestconfig.option.alma_save, file=log)
            alma(Net(), torch.ones(64, 128))
    """
    project.commit({"pytest.ini": WIDE_INI, "test_net.py": test, **package(10, network=REAL_NETWORK)})
    project.commit(package(1, network=REAL_NETWORK))
    outcome = run_pytest("--alma-against=HEAD~1", f"--alma-save={folder / 'models'}")
    outcome.assert_outcomes(passed=1)
    assert set((folder / "log").read_text().splitlines()) == {"None", str(folder / "models")}
    assert [str(path) for path in (folder / "models").iterdir()] == [outcome.results["test_net[JIT_TRACE]"]["artifact"]]


def test_an_environment_is_recognised_under_another_name(tmp_path):
    (tmp_path / "alias").symlink_to(sys.prefix)
    assert is_this_environment(str(tmp_path / "alias" / Path(sys.executable).relative_to(sys.prefix)))
    assert not is_this_environment(str(environment_in(tmp_path / "other")[0]))


def environment_in(folder):
    """A second interpreter with this one's packages, and its own site-packages."""
    venv.create(folder, symlinks=True)
    (library,) = folder.glob("lib/*/site-packages")
    (library / "outer.pth").write_text(
        "".join(f"import site; site.addsitedir({p!r})\n" for p in site.getsitepackages())
    )
    return folder / "bin/python", library


def run_in(python, folder, *arguments):
    command = [python, "-m", "pytest", "-p", "alma", "--alma-max-time=0.1", "--alma-output=out.json", *arguments]
    variables = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=300)
    print(done.stdout, done.stderr)
    (result,) = json.loads((folder / "out.json").read_text())["results"]
    return done.returncode, result


@pytest.mark.slow
def test_an_editable_finder_in_a_subfolder_with_the_environment_inside(tmp_path):
    project = Project(tmp_path / "repository")
    files = {**package(USUAL, "ml/lib/"), "ml/pytest.ini": INI, "ml/tests/test_speed.py": LAZY_TEST}
    project.commit({**files, ".gitignore": ".venv\n"})
    project.write(package(SLOWER, "ml/lib/"))
    python, library = environment_in(project.root / ".venv")
    (library / "shop_finder.pth").write_text("import shop_finder\n")
    (library / "shop_finder.py").write_text(
        "import sys\nfrom importlib.util import spec_from_file_location\n"
        "class Finder:\n"
        "    def find_spec(name, path=None, target=None):\n"
        f"        file = {str(project.root / 'ml/lib/shop/__init__.py')!r}\n"
        "        return spec_from_file_location(name, file) if name == 'shop' else None\n"
        "sys.meta_path.append(Finder)\n"
    )
    status, result = run_in(python, project.root / "ml", "--alma-against=HEAD")
    assert (status, result["verdict"]) == (1, "slower")


@pytest.mark.slow
def test_a_plain_install_is_refused(tmp_path):
    project = Project(tmp_path / "repository")
    project.commit({**package(USUAL, "src/"), "pytest.ini": INI, "tests/test_speed.py": ONE_TEST})
    project.write(package(SLOWER, "src/"))
    python, library = environment_in(tmp_path / "environment")
    project.write(package(SLOWER, f"{library}/"))
    status, result = run_in(python, project.root, "--alma-against=HEAD")
    assert (status, result["verdict"]) == (1, "incomparable")
    assert "installed copy" in result["reason"]
    assert "pip install -e" in result["reason"]


@pytest.mark.slow
def test_a_second_interpreter_brings_its_own_libraries(tmp_path):
    project = Project(tmp_path / "repository")
    project.commit({"pytest.ini": INI, "test_speed.py": ONE_TEST})
    old, old_library = environment_in(tmp_path / "old")
    new, new_library = environment_in(tmp_path / "new")
    project.write(package(USUAL, f"{old_library}/") | package(SLOWER, f"{new_library}/"))
    status, result = run_in(new, project.root, "--alma-against=HEAD", f"--alma-against-python={old}")
    assert (status, result["verdict"]) == (1, "slower")


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda ending: ending.name)
def test_nothing_is_left_when_pytest_is_stopped(tmp_path, ending):
    project, scratch, started = Project(tmp_path / "repository"), tmp_path / "scratch", tmp_path / "started"
    scratch.mkdir()
    hanging = f"import time\ndef test_net(alma):\n    open({str(started)!r}, 'w').close()\n    time.sleep(600)\n"
    project.commit({**package(), "pytest.ini": INI, "test_speed.py": hanging})
    project.write({"test_speed.py": ONE_TEST})
    before = project.state()
    command = [warm.PYTHON, "-m", "pytest", "-p", "alma", "--alma-max-time=0.1", "--alma-against=HEAD"]
    variables = {**os.environ, "TMPDIR": str(scratch), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    # A background job ignores SIGINT, and its children would inherit that.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, cwd=project.root, env=variables)
    signal.signal(signal.SIGINT, handler)
    try:
        wait_for(started.exists)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(ending)
        process.wait(120)
    finally:
        process.kill()
    wait_for(lambda: not any(map(is_alive, children)) and not list(Path(scratch).glob("alma-*")))
    assert project.state() == before


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--alma-against=nowhere"], "*'nowhere' is not a commit*git fetch*"),
        (["--alma-against="], "*the ref is empty*"),
        (["--alma-against=HEAD", "--alma-against-python=nowhere"], "*'nowhere' is not a program*"),
        (["--alma-against=HEAD", "--alma-check-only"], "*would compare nothing*"),
        (["--alma-against-python=python"], "*add --alma-against=HEAD*"),
        (["--alma-against=main..HEAD"], "*is a range*write main..."),
        (["--alma-same-tests"], "*Add --alma-against=REF*"),
        (["--alma-accept=*"], "*needs a gate*"),
        (["--alma-gate-on=peak_memroy=0.1"], "*no figure 'peak_memroy'*peak_memory*"),
        (["--alma-update-baseline"], "*Add --alma-baseline=PATH*"),
    ],
)
def test_bad_flags_stop_the_run_at_once(project, pytester, monkeypatch, arguments, message):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    project.commit({"pytest.ini": INI})
    outcome = pytester.runpytest_inprocess("-p", "alma", *arguments)
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    outcome.stderr.fnmatch_lines([message])
