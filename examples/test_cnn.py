"""A small CNN with random weights: nothing to download."""

import pytest
import torch
from torch import nn


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


@pytest.fixture(scope="module")
def cnn():
    return nn.Sequential(block(3, 16), block(16, 32), block(32, 64), nn.Flatten(), nn.Linear(64 * 4 * 4, 10))


@pytest.mark.conversions("EAGER", "EXPORT", "JIT_TRACE", "CHANNELS_LAST", "ONNX_CPU", "COMPILE_CUDAGRAPHS")
def test_cnn(alma, cnn):
    alma(cnn, torch.randn(16, 3, 32, 32))
