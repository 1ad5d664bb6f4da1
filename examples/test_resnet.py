"""ResNet-50, fed from a DataLoader of (image, label) pairs."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

transformers = pytest.importorskip("transformers", reason='pip install "pytest-alma[examples]"')


@pytest.fixture(scope="module")
def resnet():
    return transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")


@pytest.fixture(scope="module")
def loader():
    """Smooth noise stands in for photographs. Use your own data to judge a quantised model's error."""
    coarse = torch.randn(7, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    images = torch.nn.functional.interpolate(coarse, size=224, mode="bicubic")
    return DataLoader(TensorDataset(images, torch.arange(7)), batch_size=2)


@pytest.mark.conversions(
    "EAGER",
    "JIT_TRACE",
    "ONNX_CPU",
    "EXPORT+AOT_INDUCTOR",
    "COMPILE_INDUCTOR_DEFAULT",
    "COMPILE_CUDAGRAPHS",
)
def test_resnet(alma, resnet, loader):
    alma.run(resnet, loader)
