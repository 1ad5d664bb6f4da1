"""A plugin for a second run of one commit. What a test draws without seeding depends on the tests that ran before."""

import random

import numpy as np
import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup() -> None:
    import torch

    random.seed()
    np.random.seed()
    torch.manual_seed(random.getrandbits(32))
