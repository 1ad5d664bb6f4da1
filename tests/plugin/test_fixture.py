"""Whole pytest runs. Each covers several cases, since starting one costs seconds."""

import pytest

PRELUDE = """
    import os, time
    import pytest, torch
    from torch import nn
    from pytest_alma import *
    conversions = pytest.mark.conversions

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(8, 2)

        def forward(self, x):
            return self.linear(x)

    X = torch.ones(4, 8)
"""


@pytest.fixture
def scripted(pytester):
    """The items of two more modules, whose classes must reach the worker. The runs below share out the import modes."""
    body = PRELUDE + '\n    @conversions("TORCH_SCRIPT")\n    def test_{}(alma):\n        alma(Net(), X)\n'
    files = {"suite/deep/test_loose": body.format("loose"), "package/test_packaged": body.format("packaged")}
    pytester.makepyfile(**files, **{"package/__init__": ""})
    return ["test_loose[TORCH_SCRIPT]", "test_packaged[TORCH_SCRIPT]"]


@pytest.mark.parametrize(
    "flags",
    [("--import-mode=prepend",), ("--import-mode=append", "-n", "2", "--dist=loadgroup")],
    ids=["serial", "xdist"],
)
def test_outcomes_and_results(pytester, run_pytest, scripted, flags):
    pytester.makeini("[pytest]\nmarkers = xdist_group\nalma_threads = 1\nalma_warmup = 1")
    pytester.makeconftest("""
        from pytest_alma import register_step

        @register_step("BREAK")
        def refuse(model, context):
            print("a line from the worker")
            raise NotImplementedError("no such operator")

        register_step("ABSENT", lambda model, context: model, packages=["no-such-package"])
    """)
    pytester.makepyfile(
        test_it=PRELUDE
        + """
    @pytest.fixture
    def costly():
        raise AssertionError("built for an item that skips")

    @pytest.mark.xdist_group("one")
    @conversions("EAGER", "JIT_TRACE")
    def test_passes(alma):
        result = alma(lambda model, batches, check: model + batches + check, model=X, batches=X, check=X)
        assert (result.conversion, result.device) == (alma.conversion, alma.device)
        assert result.throughput > 0

    @conversions("EAGER", min_throughput=1e15)
    def test_limit(alma):
        alma(Net(), X)

    @conversions("EAGER", min_throughput=1e15, batch_size=2)
    def test_call_beats_marker(alma):
        assert alma.run(Net(), [X], min_throughput=1).batch_size == 2

    @conversions("ABSENT", pytest.param("EAGER", marks=conversions(device="cuda:99")))
    def test_skips(alma, costly): ...

    @conversions("BREAK")
    def test_breaks(alma):
        alma(Net(), X)

    @conversions("BREAK", fail_on_error=False)
    def test_tolerated(alma):
        alma(Net(), X)

    def test_twice(alma):
        alma(Net(), X)
        alma(Net(), X)

    def test_own_assertion(alma):
        assert alma(Net(), X).latency.p99 < 0

    @conversions("EAGER", max_latency=1)
    def test_never_calls(alma): ...
    """
    )
    outcome = run_pytest("--alma-report", "-W", "error", "-rs", *flags)
    outcome.assert_outcomes(passed=5, failed=5, skipped=2, xfailed=1)
    assert {name: entry["status"] for name, entry in outcome.results.items()} == {
        **dict.fromkeys(scripted, "success"),
        "test_passes[EAGER]": "success",
        "test_passes[JIT_TRACE]": "success",
        "test_limit[EAGER]": "failed",
        "test_call_beats_marker[EAGER]": "success",
        "test_skips[ABSENT]": "skipped",
        "test_skips[EAGER]": "skipped",
        "test_breaks[BREAK]": "error",
        "test_tolerated[BREAK]": "error",
        "test_twice[EAGER]": "error",
        "test_own_assertion[EAGER]": "failed",
        "test_never_calls[EAGER]": "error",
    }
    text = outcome.stdout.str()
    for expected in (
        "below min_throughput=1e+15",
        "needs no-such-package: pip install no-such-package",
        "cuda:99 was asked for",
        "BREAK failed: NotImplementedError: no such operator",
        "a line from the worker",
        "already called",
        "never called alma",
    ):
        assert expected in text
    assert 'File "~/conftest.py"' in outcome.results["test_breaks[BREAK]"]["log"]  # pytester's folder is the home
    assert "pytest_alma/plugin" not in text
    assert "pytest_alma/session" not in text


def test_check_only_and_strict_under_coverage_and_without_a_report(pytester, run_pytest, scripted):
    pytester.makefile(".ini", cover="[run]\npatch = subprocess")
    pytester.makepyfile(
        test_it=PRELUDE
        + """
    @conversions("JIT_TRACE", min_throughput=1e15)
    def test_ends_at_the_call(alma):
        alma(Net(), X)
        assert False

    @conversions("JIT_TRACE")
    def test_mismatch(alma):
        alma.run(lambda x: x * torch._C.TensorBase.item(x.sum()), [X, 2 * X])

    @pytest.fixture
    def measured(alma):
        return alma(Net(), X)

    def test_through_a_fixture(measured):
        assert measured.throughput > 0

    @conversions("EAGER", device="cuda:99")
    def test_absent(alma): ...

    @pytest.mark.skipif(True, reason="the user's own reason")
    @conversions("EAGER", device="cuda:99")
    def test_skipped_anyway(alma): ...

    def test_coverage_does_not_reach_the_worker(alma):
        def model(x):
            import sys
            assert sys.gettrace() is None and "COVERAGE_PROCESS_CONFIG" not in os.environ
            return x
        assert "COVERAGE_PROCESS_CONFIG" in os.environ
        alma(model, X)

    class Labelled(Net):
        def forward(self, x, labels=None):
            return super().forward(x)

    def test_labels(alma):
        alma.run(Labelled(), [{"x": X, "labels": torch.ones(4)}])
    """
    )
    coverage = ["-p", "pytest_cov", "--cov=.", "--cov-config=cover.ini", "--cov-report="]
    outcome = run_pytest("--alma-check-only", "--alma-strict", "--import-mode=importlib", "-q", *coverage)
    outcome.assert_outcomes(passed=5, failed=2, skipped=2)
    passing = [*scripted, "test_coverage_does_not_reach_the_worker[EAGER]"]
    assert [outcome.results[name]["status"] for name in passing] == ["success"] * 3
    questionable = ["*= alma cautions =*", "*::test_labels", "  EAGER: the model gets each batch's 'labels'*"]
    outcome.stdout.fnmatch_lines(questionable)
    checked = outcome.results["test_ends_at_the_call[JIT_TRACE]"]
    assert (checked["status"], checked["throughput"], checked["output_error"]) == ("success", None, 0)
    assert "--alma-strict: device cuda:99" in outcome.results["test_absent[EAGER]"]["reason"]


def test_nothing_else_runs_during_a_timed_section(pytester, run_pytest):
    pytester.makepyfile(
        test_it=PRELUDE
        + """
    import sys

    def record(kind, start):
        with open("spans", "a") as file:
            print(kind, os.getpid(), start, time.monotonic(), file=file)

    def model(x):
        start = time.monotonic()
        time.sleep(0.005)
        if sys._getframe(1).f_code.co_name == "_back_to_back" and any(
            frame.name == "turn" for frame in __import__("traceback").extract_stack()
        ):
            record("timed", start)
        return x

    @pytest.mark.parametrize("number", range(40))
    def test_busy(number):
        start = time.monotonic()
        time.sleep(0.15)
        record("other", start)

    @pytest.mark.parametrize("number", range(3))
    def test_benchmark(alma, number):
        alma(model, X)
    """
    )
    pytester.makeconftest("""
        def pytest_collection_modifyitems(items):
            items.sort(key=lambda item: item.callspec.params["number"] * (1 if "busy" in item.name else 5))
    """)
    run_pytest("-n", "2", "--maxschedchunk=1", "--alma-threads=1").assert_outcomes(passed=43)
    spans = [line.split() for line in (pytester.path / "spans").read_text().splitlines()]
    timed = [span for span in spans if span[0] == "timed"]
    assert len({span[1] for span in timed}) == 3
    assert not [
        (one, other)
        for one in timed
        for other in spans
        if one[1] != other[1] and float(one[2]) < float(other[3]) and float(other[2]) < float(one[3])
    ]
