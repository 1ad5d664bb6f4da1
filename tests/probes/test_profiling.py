import pytest
import torch

from pytest_alma.probes import profiling


def test_operators_cost_what_torchs_own_summary_says(monkeypatch):
    made = []
    monkeypatch.setattr(profiling, "profile", lambda **given: made.append(torch.profiler.profile(**given)) or made[0])
    layer, x = torch.nn.TransformerEncoderLayer(16, 2, 16), torch.ones(3, 2, 16)
    found = profiling.operators(lambda: [layer(x).sum().backward() for _ in range(2)], 2, torch.device("cpu"))
    summary = made[0].key_averages()
    assert {name: cost.calls for name, cost in found.items()} == {event.key: event.count / 2 for event in summary}
    seconds = {event.key: event.self_cpu_time_total / 2e6 for event in summary}
    assert {name: cost.seconds for name, cost in found.items()} == pytest.approx(seconds, abs=1e-7)
