"""Markers, flags and ini keys. Nothing here needs torch, so the inner runs are quick."""

import re

import pytest

MARKED = """
    import pytest
    conversions = pytest.mark.conversions
"""


@pytest.fixture
def collect(pytester, run_pytest):
    def run(source, *arguments):
        pytester.makepyfile(test_it=MARKED + source)
        outcome = run_pytest("--collect-only", "-q", *arguments)
        outcome.ids = re.findall(r"^test_it\.py::(\S+)$", outcome.stdout.str(), re.MULTILINE)
        outcome.text = outcome.stdout.str() + outcome.stderr.str()
        return outcome

    return run


def test_ids_for_every_selector_and_level(collect):
    outcome = collect("""
    pytestmark = conversions("ONNX_CPU")

    def test_module(alma): ...
    def test_plain(): ...

    marked = pytest.param("TORCH_SCRIPT", marks=pytest.mark.skip)

    @conversions("eager", 17, "FP16+*TRACE", ["bf16 + onnx_cpu", "EAGER"], marked)
    def test_forms(alma): ...

    @conversions("EAGER")
    @pytest.mark.parametrize("size", ["small"])
    @conversions("FP16+EAGER")
    def test_stacked(alma, size): ...

    @conversions("EAGER", batch_size=[1, 8], callers=[4])
    def test_sweep(alma): ...

    @conversions(min_speedup=1)
    def test_settings_only(alma): ...

    @conversions("JIT_TRACE")
    class TestBase:
        def test_it(self, alma): ...

    class TestHeir(TestBase): ...

    @conversions("EXPORT")
    class TestOverride(TestBase): ...
    """)
    assert outcome.ids == [
        "test_module[ONNX_CPU]",
        "test_plain",
        *(
            f"test_forms[{name}]"
            for name in ("EAGER", "EXPORT+AOT_INDUCTOR", "FP16+JIT_TRACE", "BF16+ONNX_CPU", "TORCH_SCRIPT")
        ),
        "test_stacked[small-EAGER]",
        "test_stacked[small-FP16+EAGER]",
        "test_sweep[bs1-callers4-EAGER]",
        "test_sweep[bs8-callers4-EAGER]",
        "test_settings_only[ONNX_CPU]",
        "TestBase::test_it[JIT_TRACE]",
        "TestHeir::test_it[JIT_TRACE]",
        "TestOverride::test_it[EXPORT]",
    ]


SOME = """
    @conversions("EAGER", "FP16+EAGER", "BF16+ONNX_CPU")
    def test_a(alma): ...
    def test_b(alma): ...
    def test_c(): ...
"""


@pytest.mark.parametrize(
    ("arguments", "ids"),
    [
        (["--alma-select=EAGER"], ["test_a[EAGER]", "test_b[EAGER]", "test_c"]),
        (["--alma-select=43, bf16+onnx*", "--alma-only"], ["test_a[FP16+EAGER]", "test_a[BF16+ONNX_CPU]"]),
        (["--alma-skip"], ["test_c"]),
        (["-o", "alma_conversions=ONNX_CPU, fp16 + eager", "-k", "test_b"], ["test_b[ONNX_CPU]", "test_b[FP16+EAGER]"]),
    ],
)
def test_selection(collect, arguments, ids):
    assert collect(SOME, *arguments).ids == ids


BAD_MARKERS = [
    ("@conversions('ONXX_CPU')\n    def test_a(alma): ...", "Did you mean 'ONNX_CPU'?"),
    ("@conversions('EAGER', min_troughput=1)\n    def test_a(alma): ...", "Did you mean 'min_throughput'?"),
    ("@conversions('EAGER', min_speedup=-2)\n    def test_a(alma): ...", "min_speedup must be a factor"),
    ("@conversions([])\n    def test_a(alma): ...", "list of conversions is empty"),
    ("@conversions('EAGER')\n    def test_a(): ...", "marker but not the fixture"),
    ("pytestmark = conversions('EAGER')\n    def test_a(): ...", "marker but not the fixture"),
]


def test_a_bad_marker_stops_collection_without_a_traceback(collect, pytester):
    pytester.makepyfile(**{f"test_{n}": f"{MARKED}    {source}" for n, (source, _) in enumerate(BAD_MARKERS)})
    outcome = collect("")
    assert outcome.ret == pytest.ExitCode.INTERRUPTED
    errors = outcome.text.partition("short test summary")[0].split("ERROR collecting ")[1:]
    assert [message for (_, message), error in zip(BAD_MARKERS, errors, strict=True) if message not in error] == []
    assert "pytest_alma" not in outcome.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--alma-min-troughput=3"], "Did you mean '--alma-min-throughput'?"),
        (["--alma-max-latency=soon"], "--alma-max-latency: max_latency must be a time above 0: seconds, or a"),
        (["-o", "alma_min_speedup=-1"], "ini key alma_min_speedup: min_speedup must be"),
        (["-o", "alma_threads=many"], "ini key alma_threads: threads must be"),
        (["-c", "misspelt.ini"], "Did you mean 'alma_timeout'?"),
        (["--alma-select=EAGRE"], "Did you mean 'EAGER'?"),
        (["--alma-skip", "--alma-only"], "leave nothing to run"),
        (["--alma-output=test_it.py/results.json"], "cannot write"),
    ],
)
def test_a_bad_option_is_a_usage_error(collect, pytester, arguments, message):
    pytester.makefile(".ini", misspelt="[pytest]\nalma_timeuot = 3")
    outcome = collect(SOME, *arguments)
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    assert message in outcome.text


IDLE = """
    import unittest

    class TestMethod(unittest.TestCase):
        @conversions("EAGER", min_throughput=1e30)
        def test_it(self): ...
        def test_plain(self): ...

    @conversions(min_throughput=1e30)
    class TestWhole(unittest.TestCase):
        def test_it(self, alma=None): ...

    @pytest.mark.parametrize("n", [pytest.param(1, marks=conversions(min_throughput=1e30))])
    def test_no_fixture(n): ...

    @pytest.mark.parametrize("n", [pytest.param(1, marks=conversions("ONNX_CPU")), 2])
    def test_late(alma, n): ...

    @pytest.mark.parametrize("n", [pytest.param(1, marks=conversions(batch_size=[1, 2]))])
    def test_late_list(alma, n): ...

    @pytest.mark.parametrize("n", [pytest.param(1, marks=conversions("EAGER", max_time=1))])
    def test_settings_may_come_late(alma, n): ...

    @pytest.mark.conversion("EAGER", min_throughput=1e30)
    def test_misspelt(alma): ...
"""


def test_a_marker_that_would_have_no_effect_fails_its_test(pytester, run_pytest):
    pytester.makepyfile(test_it=MARKED + IDLE)
    outcome = run_pytest("--alma-only")
    outcome.assert_outcomes(errors=6, passed=2, deselected=1)
    outcome.stdout.fnmatch_lines(
        [
            *["*no effect on a unittest.TestCase*Move the benchmark*"] * 2,
            "*marker but not the fixture*",
            "*that names ONNX_CPU was added after*",
            "*that names batch_size was added after*",
            "*unknown marker 'conversion'*Did you mean 'conversions'?",
        ]
    )


def test_a_module_marker_spares_the_unit_tests_beside_its_benchmarks(pytester, run_pytest):
    source = """
    import unittest
    pytestmark = conversions("EAGER")
    class TestPlain(unittest.TestCase):
        def test_it(self): ...
    """
    pytester.makepyfile(test_alone=MARKED + source, test_beside=MARKED + source + "def test_speed(alma): ...")
    outcome = run_pytest("-k", "TestPlain")
    outcome.assert_outcomes(errors=1, passed=1, deselected=1)
    outcome.stdout.fnmatch_lines(["ERROR test_alone.py*"])


def test_a_run_that_does_not_use_the_plugin_is_left_alone(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ALMA_CACHE", str(pytester.path / "cache"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    pytester.makepyfile(
        """
        import sys

        def test_imports():
            assert not {"torch", "numpy", "msgspec", "psutil", "pytest_alma.results"} & sys.modules.keys()
            assert "pytest_alma.plugin" in sys.modules
        """
    )
    before = set(pytester.path.rglob("*"))
    outcome = pytester.runpytest_subprocess("-p", "alma", "-p", "no:cacheprovider", "-q")
    assert outcome.ret == 0
    assert (len(outcome.outlines), outcome.errlines) == (2, [])
    created = {path.name for path in set(pytester.path.rglob("*")) - before}
    assert created <= {"stdout", "stderr", "runpytest-0", "runpytest-current"}  # pytester's own
