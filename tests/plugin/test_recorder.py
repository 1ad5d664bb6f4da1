import json
import os
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
import warm
from hypothesis import given
from hypothesis import strategies as st

from pytest_alma.plugin import parallel
from pytest_alma.reports import outputs
from pytest_alma.results import Source, results_file

SCHEMA = Path(__file__).parents[2] / "docs" / "results.schema.json"
HEADER = """
import os, pytest, torch

def measure(alma):
    return alma(torch.nn.Linear(4, 4), torch.ones(2, 4))
"""
SOCKET_SERVER = """
import socket
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver
socketserver.execmodel = get_execmodel("main_thread_only")
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
socketserver.startserver(listener, loop=False)
"""


@pytest.fixture(autouse=True)
def _no_real_step_summary(monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


def junit_properties(path):
    cases = ElementTree.parse(path).iter("testcase")
    return {case.get("name"): {p.get("name"): p.get("value") for p in case.iter("property")} for case in cases}


def test_one_run_writes_every_output(pytester, run_pytest, monkeypatch):
    pytester.makepyfile(
        HEADER
        + """
@pytest.mark.parametrize("name", ["../../x"])
def test_net(alma, name, request):
    request.node.user_properties.append(("own", 1))
    measure(alma)
    os.chdir("..")

@pytest.mark.flaky(reruns=1)
def test_retried(alma, request):
    measure(alma)
    assert request.node.execution_count == 2
"""
    )
    summary = pytester.makefile(".md", summary="an earlier step")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    names = ["out/r.md", "out/r.html", "out/r.csv", "bencher:out/bencher.json"]
    flags = ["--alma-report", "--alma-profile=traces", "--junitxml=junit.xml", "-p", "rerunfailures"]
    run = run_pytest(*flags, *(f"--alma-output={name}" for name in names))

    assert run.ret == 0
    run.stdout.fnmatch_lines(["1 EAGER *", "  Best: EAGER*"])
    assert [entry["status"] for entry in run.results.values()] == ["success", "success"]
    jsonschema.validate(json.loads(Path("results.json").read_text()), json.loads(SCHEMA.read_text()))
    assert ["test_net[../../x" in path.read_text() for path in Path("out").iterdir()] == [True] * 4
    assert summary.read_text() == "an earlier step\n" + Path("out/r.md").read_text()
    properties = junit_properties("junit.xml")["test_net[../../x-EAGER]"]
    assert float(properties["alma_throughput"]) == run.results["test_net[../../x-EAGER]"]["throughput"]
    assert properties["own"] == "1"
    events = [json.loads(path.read_text())["traceEvents"] for path in Path("traces").iterdir()]
    assert [any(event.get("name") == "aten::linear" for event in trace) for trace in events] == [True, True]


def test_ctrl_c_and_a_failing_output_lose_nothing_else(pytester, run_pytest):
    pytester.makepyfile(
        HEADER
        + """
def test_net(alma):
    measure(alma)
    open("taken", "w").close()

def test_stop():
    raise KeyboardInterrupt
"""
    )
    outputs = ["--alma-output=taken/r.html", "--alma-output=r.md"]
    run = run_pytest(*outputs, "--alma-report", "--no-summary", "--alma-isolate=false")
    assert run.ret == pytest.ExitCode.INTERRUPTED
    run.stdout.fnmatch_lines(["1 EAGER *", "alma: ERROR: could not write *r.html*"])
    assert list(run.results) == ["test_net[EAGER]"]
    assert "interrupted" in Path("r.md").read_text()


def test_an_output_that_was_not_written_fails_the_run(pytester, run_pytest):
    pytester.makepyfile("def test_plain(): open('taken', 'w').close()")
    assert run_pytest("--alma-output=taken/r.html").ret == pytest.ExitCode.TESTS_FAILED


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--alma-output=r.txt", "*--alma-output: cannot tell the format of r.txt*"),
        ("--alma-profile=test_any.py", "*--alma-profile: *is a file*"),
        ("--alma-baseline=results.json", "*--alma-output: *it is also the baseline*"),
    ],
)
def test_a_bad_path_stops_the_run_before_any_test(pytester, run_pytest, flag, message):
    pytester.makepyfile(test_any="open('collected', 'w').close()")
    run = run_pytest(flag)
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    run.stderr.fnmatch_lines([message])
    assert not Path("collected").exists()


def test_collecting_writes_nothing(pytester, run_pytest):
    pytester.makepyfile("def test_net(alma): pass")
    assert run_pytest("--collect-only").ret == 0
    assert not Path("results.json").exists()


def test_without_a_flag_nothing_is_printed_or_written(pytester, monkeypatch):
    test = pytester.makepyfile(HEADER + "def test_net(alma): measure(alma)")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    command = [warm.PYTHON, "-m", "pytest", "-p", "alma", "-p", "no:cacheprovider", "-o", "alma_max_time=0.1"]
    printed = subprocess.check_output(command, text=True)
    assert "1 passed" in printed
    assert not re.search("samples/s|= alma|alma:", printed)
    assert list(pytester.path.iterdir()) == [test]


@given(st.lists(st.text() | st.sampled_from(["../x", "a/b", "a-b", "A-B", "x" * 999, "CON", "\ud800"]), unique=True))
def test_trace_names_are_plain_short_and_distinct(ids):
    names = {outputs.trace_name(nodeid).lower() for nodeid in ids}
    assert len(names) == len(ids)
    assert all(re.fullmatch(r"[a-z0-9_+][a-z0-9_+-]{0,130}\.json", name) for name in names)


@pytest.mark.parametrize(
    ("nodeid", "expected"),
    [
        ("t.py::f[EAGER]", ("t.py::f", "EAGER", None, None)),
        ("t.py::f[bs8-EAGER]@group", ("t.py::f", "EAGER", 8, None)),
        ("[a]/t.py::C::f[x-[y]-bs8-callers4-FP16+EAGER]", ("[a]/t.py::C::f[x-[y]]", "FP16+EAGER", 8, 4)),
        ("t.py::f[GET]", None),
        ("t.py::f[3]", None),
        ("t.py::f", None),
    ],
)
def test_a_lost_item_is_recognised_by_its_id(nodeid, expected):
    lost = parallel.lost_result(nodeid, "gw0", Source("now"))
    assert (lost and (lost.test, lost.conversion, lost.batch_size, lost.callers)) == expected


@pytest.mark.slow
def test_a_dying_xdist_worker_loses_only_its_item(pytester, run_pytest):
    pytester.makepyfile(
        HEADER
        + """
@pytest.mark.parametrize("fate", ["before", "dies", "after"])
def test_net(alma, fate):
    if fate == "dies":
        os._exit(1)
    measure(alma)
"""
    )
    run = run_pytest("-n", "1", "--junitxml=junit.xml")
    statuses = {name: entry["status"] for name, entry in run.results.items()}
    assert statuses == {
        "test_net[before-EAGER]": "success",
        "test_net[dies-EAGER]": "error",
        "test_net[after-EAGER]": "success",
    }
    assert "gw0 died" in run.results["test_net[dies-EAGER]"]["reason"]
    assert float(junit_properties("junit.xml")["test_net[after-EAGER]"]["alma_throughput"]) > 0


@pytest.fixture
def remote_hosts(tmp_path, monkeypatch):
    """Two execnet servers on loopback, each with a folder and a cache of its own."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    servers = {}
    for name in ("north", "south"):
        (folder := tmp_path / name).mkdir()
        environment = {**os.environ, "PYTEST_ALMA_CACHE": str(folder / "cache")}
        command = [warm.PYTHON, "-c", SOCKET_SERVER]
        servers[folder] = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE)
    try:
        yield {folder: int(server.stdout.readline()) for folder, server in servers.items()}
    finally:
        for server in servers.values():
            server.kill()
            server.wait()
            server.stdout.close()


@pytest.mark.slow
def test_remote_workers_send_results_and_traces_back(run_pytest, remote_hosts):
    for folder in remote_hosts:
        (folder / "conftest.py").write_text(f"import platform\nplatform.node = lambda: {folder.name!r}")
        (folder / "test_far.py").write_text(HEADER + "def test_net(alma): measure(alma)")
    workers = [f"--tx=socket=127.0.0.1:{port}//chdir={folder}" for folder, port in remote_hosts.items()]
    run = run_pytest("-p", "xdist", "--dist=each", "--alma-profile=traces", "--alma-report", *workers)

    run.assert_outcomes(passed=2)
    assert sorted(result.machine.host for result in results_file.read(Path("results.json"))) == ["north", "south"]
    run.stdout.fnmatch_lines(["? EAGER (north, *"])
    assert ["aten::linear" in path.read_text() for path in Path("traces").iterdir()] == [True, True]
    for folder in remote_hosts:
        assert (folder / "cache" / "quiet.lock").exists()
        assert list(folder.rglob("*.json")) == []
