import compileall
import gc
import json
import os
import sys
import tempfile
from contextlib import closing, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import warm
from hypothesis import settings

import pytest_alma
from pytest_alma.processes.environment import NO_TELEMETRY, for_fork_server
from pytest_alma.system import clock

os.environ.update(NO_TELEMETRY)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_configure(config):
    # Under PYTHONDONTWRITEBYTECODE, every process that a test starts would compile the package again.
    compileall.compile_dir(pytest_alma.__path__[0], quiet=2)
    template = warm.Template(defaults=for_fork_server({}))
    template.install()
    config.add_cleanup(template.close)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make a million objects that last. Without this, each full collection of garbage walks them all."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _one_cache_for_all_runs():
    """pytester moves HOME, which would give every inner run cold compile caches."""
    from pytest_alma.system import machine

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_ALMA_CACHE", str(machine.cache_folder()))
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface"))
        yield


@pytest.fixture
def run_pytest(pytester, monkeypatch):
    """Run pytest in a subprocess with short timing, and attach the JSON entries, by item name, as `.results`.

    It starts warm, unless `cold` is set: see warm.py.
    """
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(*arguments, timeout=300, cold=False):
        output = pytester.path / "results.json"
        output.unlink(missing_ok=True)
        plugins = ["-p", "alma", *["-p", "xdist"] * ("-n" in arguments)]
        temporary = tempfile.mkdtemp(prefix="runpytest-", dir=pytester.path)
        command = [sys.executable if cold else warm.PYTHON, "-m", "pytest", f"--basetemp={temporary}", *plugins]
        outcome = pytester.run(
            *command, "-o", "alma_max_time=0.1", f"--alma-output={output}", *arguments, timeout=timeout
        )
        entries = json.loads(output.read_text())["results"] if output.exists() else []
        outcome.results = {entry["nodeid"].rpartition("::")[2]: entry for entry in entries}
        return outcome

    return run


@pytest.fixture(scope="session")
def pool():
    from pytest_alma.processes.pool import Pool

    shared = Pool()
    yield shared
    shared.close()


@pytest.fixture
def measure(pool):
    """Run the engine with real workers, without an inner pytest. It only checks, unless `timed` is set."""
    from pytest_alma.conversions.selectors import parse
    from pytest_alma.session.artifacts import Destination
    from pytest_alma.session.experiment import Experiment
    from pytest_alma.session.outcome import Label
    from pytest_alma.session.session import Session
    from pytest_alma.settings import Settings

    def run(name, model, batches, *, timed=False, judge=None, save=None, scenario="inference", explains=False, **given):
        chosen = Settings(**{"device": "cpu", "max_time": 0.1, "threads": 1, **given})
        with closing(Destination.of(str(save), save)) if save else nullcontext() as destination:
            session = Session(pool=pool, timed=timed, judge=judge, destination=destination, explains=explains)
            return session.benchmark(Experiment(parse(name), chosen, model, batches, scenario), Label(name))

    return run


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from pytest_alma.system import machine

        if not machine.has_device("cuda"):
            pytest.skip("needs a CUDA device")


@pytest.fixture
def time(monkeypatch):
    """A clock that moves only by `time.spend(seconds)`."""
    state = SimpleNamespace(now=0.0)

    def spend(seconds):
        state.now += seconds

    monkeypatch.setattr(clock, "now", lambda: state.now)
    state.spend = spend
    return state


@pytest.fixture
def torch_as_it_was():
    """For a test that runs code which is written for a process of its own."""
    import torch

    threads = torch.get_num_threads()
    with torch.enable_grad(), mock.patch.dict(os.environ):
        yield
    torch.set_num_threads(threads)
    torch.backends.mha.set_fastpath_enabled(True)
