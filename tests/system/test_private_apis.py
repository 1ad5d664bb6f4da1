"""Each private call, so that a new release of pytest or cloudpickle fails here by name."""

import io
import pickle

import cloudpickle
import pytest

from pytest_alma.system import private_apis

FACTOR = 2


def scaled(x):
    return FACTOR * x


def test_ini_values_include_unknown_keys(pytester):
    pytester.makeini("[pytest]\nnobody_knows = 1")
    assert "nobody_knows" in private_apis.ini_values(pytester.parseconfig())


def test_a_short_failure_has_the_line_and_not_the_function(request):
    with pytest.raises(ZeroDivisionError) as caught:
        _ = 1 / 0
    text = str(private_apis.short_failure(request.node, caught))
    assert "1 / 0" in text
    assert "pytest.raises" not in text


def test_the_junit_writer_is_found(pytester):
    assert private_apis.junit_writer(pytester.parseconfigure("--junitxml=out.xml")).logfile.endswith("out.xml")
    assert private_apis.junit_writer(pytester.parseconfigure()) is None


@pytest.mark.parametrize(("text", "holds"), [("a and not b", True), ("a and b", False)])
def test_expressions(text, holds):
    assert private_apis.expression_holds(text, lambda name, **_: name == "a") is holds


def test_fixtures_last_until_a_test_does_not_share_them(pytester):
    source = """
        import pytest
        EVENTS = []

        @pytest.fixture(scope="class")
        def wide():
            yield
            EVENTS.append("torn down")

        class TestOne:
            def test_it(self, wide): pass

        def test_other(): pass
    """
    first, second = pytester.getitems(source)
    assert [report.outcome for report in private_apis.run_unlogged(first)] == ["passed"] * 3
    assert first.module.EVENTS == []
    private_apis.tear_down_for(second)
    assert first.module.EVENTS == ["torn down"]


def test_an_importable_function_can_go_by_value(monkeypatch):
    class ByValue(cloudpickle.Pickler):
        def reducer_override(self, item):
            return private_apis.reduce_by_value(self, item) if item is scaled else super().reducer_override(item)

    ByValue(stored := io.BytesIO()).dump(scaled)
    monkeypatch.setitem(globals(), "FACTOR", 100)
    assert pickle.loads(stored.getvalue())(3) == 6


def test_a_profiler_can_leave_out_the_operators():
    import torch

    with private_apis.profiler_without_operators(), torch.profiler.profile() as profiler:  # noqa: SIM117
        with torch.profiler.record_function("named"):
            torch.ones(2).sum()
    assert [event.name for event in profiler.events() if "named" in event.name or "aten" in event.name] == ["named"]


def test_a_call_leaves_dynamos_list_of_compiled_code_as_it_is(request):
    import torch

    frames = torch._C._dynamo.eval_frame
    if not hasattr(frames, "_set_lru_cache"):
        assert torch.__version__ < "2.10"
        return
    request.addfinalizer(lambda: frames._set_lru_cache(True))
    private_apis.keep_compiled_code_in_order()
    compiled, orders = torch.compile(scaled, backend="eager", dynamic=False), []
    for size in (1, 2, 1, 2):
        compiled(torch.ones(size))
        orders.append([id(entry.code) for entry in frames._debug_get_cache_entry_list(scaled.__code__)])
    assert len(orders[1]) == 2
    assert orders[1] == orders[2] == orders[3]
