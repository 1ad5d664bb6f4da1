"""Which conversion, at which batch size, serves the most within a latency and memory budget?"""

import pytest
import torch
from torch import nn


@pytest.fixture(scope="module")
def ranker():
    return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 1))


@pytest.mark.conversions("EAGER", "ONNX_CPU", batch_size="auto", max_latency=0.05, max_memory=500e6)
def test_best_batch_size(alma, ranker):
    alma(ranker, torch.randn(8, 256))


@pytest.mark.conversions("EAGER", "ONNX_CPU", batch_size=[1, 8, 64], callers=[1, 2], threads=1, max_time=1)
def test_under_load(alma, ranker):
    alma(ranker, torch.randn(8, 256))
