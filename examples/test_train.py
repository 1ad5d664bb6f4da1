"""Training steps of a small CNN: nothing to download."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


def loss(model, batch):
    images, labels = batch
    return cross_entropy(model(images), labels)


@pytest.mark.conversions("EAGER", "CHANNELS_LAST", "AUTOCAST_BF16", "ACTIVATION_CHECKPOINTING")
def test_step(alma):
    model = nn.Sequential(block(3, 16), block(16, 32), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 8 * 8, 10))
    data = TensorDataset(torch.randn(64, 3, 32, 32), torch.randint(10, (64,)))
    alma.train(model, DataLoader(data, batch_size=32), loss=loss, optimizer=torch.optim.AdamW)
