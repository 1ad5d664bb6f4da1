"""NVML's reasons for a lowered clock."""

from types import SimpleNamespace

import pytest
import torch

from pytest_alma.probes import nvml

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("active", "reasons"),
    [(0x1, []), (0x1 | 0x4 | 0x40, ["power cap", "temperature"]), (0x8 | 0x80, ["hardware slowdown", "power brake"])],
)
def test_the_reasons_come_from_the_call_that_is_not_deprecated(monkeypatch, active, reasons):
    library = SimpleNamespace(nvmlDeviceGetCurrentClocksEventReasons=lambda _: active)
    monkeypatch.setattr(nvml, "_open", lambda _: (library, None))
    assert nvml.throttle_reasons(CUDA) == reasons


@pytest.mark.gpu
def test_the_driver_answers_that_call(monkeypatch):
    """The probe hides every error, so this plants a reason in the driver's real answer."""
    library = pytest.importorskip("pynvml", reason="needs nvidia-ml-py")
    ask, brake = library.nvmlDeviceGetCurrentClocksEventReasons, library.nvmlClocksEventReasonHwPowerBrakeSlowdown
    monkeypatch.setattr(library, "nvmlDeviceGetCurrentClocksEventReasons", lambda handle: ask(handle) | brake)
    assert "power brake" in nvml.throttle_reasons(CUDA)
