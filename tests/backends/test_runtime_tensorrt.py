"""What we hand to Torch-TensorRT. The library cannot be imported without a GPU's software, so it has a stand-in."""

import importlib.util
import math
import sys
from types import SimpleNamespace

import pytest
import torch
import zoo
from torch import nn

from pytest_alma.backends.shared.graphs import Graph


def plain_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None):
    """The arithmetic of the library's own decomposition."""
    scores = query @ key.transpose(-2, -1) * (scale or query.shape[-1] ** -0.5)
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return scores.softmax(-1) @ value


def decomposed(program, **settings):
    module = program.run_decompositions({torch.ops.aten.scaled_dot_product_attention.default: plain_attention}).module()
    module.settings = settings
    return module


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    library = SimpleNamespace(__version__="0", dynamo=SimpleNamespace(compile=decomposed))
    monkeypatch.setitem(sys.modules, "torch_tensorrt", library)
    spec = importlib.util.find_spec("pytest_alma.backends.tensorrt.compiler")
    backend = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(backend)
    context = SimpleNamespace(
        device=torch.device("cuda"),
        settings=SimpleNamespace(tf32=False),
        store=SimpleNamespace(cache=lambda _: tmp_path),
    )
    return lambda model, *inputs: backend._compiled(Graph("model", model, inputs), context, {})


def test_tensorrt_is_told_to_keep_attention_masks(compiled):
    settings = compiled(nn.ReLU(), torch.ones(2)).settings
    assert (settings["attn_bias_is_causal"], settings["decompose_attention"]) == (False, True)


class Attention(nn.Module):
    def forward(self, x, mask):
        attend = nn.functional.scaled_dot_product_attention
        return attend(x, x, x, attn_mask=mask, scale=0.3), attend(x, x, x)


@pytest.mark.parametrize("additive", [False, True])
def test_a_row_that_sees_nothing_gives_zeros_as_in_torch(compiled, additive):
    x, mask = torch.randn(2, 3, 5, 8), torch.ones(2, 1, 5, 5).tril(-1).bool()
    mask = torch.randn(mask.shape).masked_fill(~mask, -math.inf) if additive else mask
    assert decomposed(Graph("model", Attention(), (x, mask)).program())(x, mask)[0].isnan().any()
    torch.testing.assert_close(compiled(Attention(), x, mask)(x, mask), Attention()(x, mask))


def test_an_encoder_takes_a_text_that_is_all_padding(compiled):
    model, (batch, *_) = zoo.encoder()
    batch["attention_mask"][1] = 0
    inputs = tuple(batch.values())
    torch.testing.assert_close(compiled(model.eval(), *inputs)(*inputs), model(*inputs))
