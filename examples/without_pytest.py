"""Run with `python examples/without_pytest.py`."""

import torch
from torch import nn

from pytest_alma import BenchmarkConfig, benchmark_model, display_all_results

model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 10))
config = BenchmarkConfig(n_samples=2048, batch_size=64, max_time=1)
results = benchmark_model(model, config, ["EAGER", "JIT_TRACE", "ONNX_CPU"], data=torch.randn(256))
display_all_results(results)
