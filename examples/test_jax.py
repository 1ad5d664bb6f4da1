"""A JAX function, timed as a plain callable. The wait for its asynchronous result is part of each call."""

import numpy as np
import pytest

from pytest_alma import lazyload

jax = pytest.importorskip("jax", reason="pip install jax")


def build(width):
    """Runs in the worker, so that JAX's threads and arrays never have to cross a process."""
    weights = jax.random.normal(jax.random.key(0), (4, width, width)) / width**0.5

    @jax.jit
    def forward(x):
        for layer in weights:
            x = jax.nn.gelu(x @ layer)
        return x

    return forward


def test_jax(alma):
    alma(lazyload(build, 512), np.random.default_rng(0).normal(size=(64, 512)).astype("float32"))
