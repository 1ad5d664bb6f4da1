"""How long do requests take when they arrive on their own, and how many fit into a latency budget?"""

import pytest
import torch
from torch import nn


@pytest.fixture(scope="module")
def ranker():
    return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 1))


@pytest.mark.conversions("EAGER", "ONNX_CPU", request_rate=[100, 200], threads=1)
def test_expected_traffic(alma, ranker):
    alma(ranker, torch.randn(16, 256))


@pytest.mark.conversions("EAGER", "ONNX_CPU", request_rate="auto", max_latency="50ms", threads=1)
def test_highest_rate(alma, ranker):
    result = alma(ranker, torch.randn(16, 256))
    assert result.request_rate > 10
