import pytest
import zoo

from pytest_alma import LimitExceeded
from pytest_alma.probes import load_time
from pytest_alma.settings import checked


def test_an_item_that_neither_asks_nor_saves_starts_no_interpreter(measure, monkeypatch):
    monkeypatch.setattr(load_time, "_seconds", None)
    assert measure("JIT_TRACE", *zoo.mlp(), timed=True, isolate=False).load_time is None


def test_a_limit_has_it_measured_without_saving_also_where_the_original_is_needed(measure):
    with pytest.raises(LimitExceeded, match=r"^load time is .*, above max_load_time=0.001 ") as missed:
        measure("CHANNELS_LAST", *zoo.cnn(), timed=True, **checked({"max_load_time": "1ms"}))
    assert missed.value.result.load_time > 0.1  # torch alone takes longer to import
    assert missed.value.result.artifact is None


def test_the_gate_takes_it_as_a_fraction():
    assert checked({"gate_on": "load_time=20%"})["gate_on"] == {"load_time": 0.2}
