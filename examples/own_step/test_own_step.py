"""The steps of the conftest.py beside this file, alone and in a chain."""

import pytest
import torch
from torch import nn


@pytest.mark.conversions("EAGER", "FOLD_BATCH_NORM", "FOLD_BATCH_NORM+JIT_TRACE", "ONNX_OPSET_17")
def test_own_step(alma):
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 8, 1))
    alma(model, torch.randn(8, 3, 32, 32))
