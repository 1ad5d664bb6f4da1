"""ExecuTorch. These convert in this process, as a worker spends seconds on the library's imports and tables."""

import gc
import shutil

import pytest
import torch
import zoo
from torch import nn

import pytest_alma
from pytest_alma import ConversionError
from pytest_alma.errors import Unavailable, UsageError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("torch_as_it_was")]


@pytest.fixture
def convert(measure, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTEST_ALMA_CACHE", str(tmp_path / "cache"))
    gc.collect()  # an earlier test's model would keep its threads
    return lambda model, batches, **settings: measure("EXECUTORCH", model, batches, isolate=False, **settings)


def pool_size():
    from executorch.extension.pybindings import portable_lib

    return portable_lib._threadpool_get_thread_count()


class Doubles(nn.Linear):
    """ExecuTorch returns an input that the model changes, ahead of the outputs."""

    def forward(self, x):
        return {"logits": super().forward(x.mul_(2))}


def test_the_saved_files_take_their_shapes_in_any_layout_and_keep_earlier_outputs(convert, tmp_path):
    model, batches = Doubles(8, 3), [torch.randn(8, rows).t() for rows in (4, 1)]
    result = convert(model, batches, dynamic_shapes=True, save=tmp_path / "saved")
    assert result.evidence[0].startswith("ExecuTorch runs 1 XNNPACK partition and ")
    assert "converted once for each of 2 input shapes, as EXECUTORCH has no dynamic shapes" in result.notes
    saved, scope = pytest_alma.load(result.artifact), {"x": batches[0].clone()}
    exec(result.snippet, scope)
    torch.testing.assert_close(scope["outputs"][-1], model(batches[0].clone())["logits"])
    shutil.rmtree(result.artifact)
    inputs = [torch.randn(8, 4).t(), torch.randn(4, 16)[:, ::2], torch.randn(8, 1).t()]
    expected = [model(x.clone()) for x in inputs]
    torch.testing.assert_close([saved(x) for x in inputs], expected)
    with pytest.raises(UsageError, match=r"built for x \[4, 8\].*is \[5, 8\]"):
        saved(torch.randn(5, 8))


def test_threads_and_the_kept_build(convert, monkeypatch, tmp_path):
    from pytest_alma.backends.executorch import lowering

    lower, built = lowering._lower, []
    monkeypatch.setattr(lowering, "_lower", lambda *arguments: built.append(lower(*arguments)))
    model, batches = nn.Linear(8, 3), [torch.randn(4, 8)]
    for threads in (3, 1):
        gc.collect()
        result = convert(model, batches, threads=threads, save=tmp_path / "saved")
        assert (pool_size(), len(built)) == (threads, 1)
    gc.collect()
    first = pytest_alma.load(result.artifact, threads=2)
    with pytest.warns(UserWarning, match="runs on 2 threads, not 1"):
        second = pytest_alma.load(result.artifact)
    torch.testing.assert_close([first(*batches), second(*batches)], [model(*batches)] * 2)
    del first, second
    nn.init.ones_(model.bias)
    convert(model, batches)
    assert len(built) == 2


def test_a_model_of_which_xnnpack_takes_nothing_is_an_error(convert):
    with pytest.raises(ConversionError, match=r"XNNPACK took no part of the model, and left .*addmm"):
        convert(nn.Linear(8, 3).double(), [torch.randn(4, 8).double()])


def test_a_matmul_that_xnnpack_leaves_out_is_noted(convert):
    result = convert(lambda x: (x.double() @ x.double(), x.sigmoid()), [torch.randn(4, 4)])
    assert "XNNPACK left some of mm to ExecuTorch's own kernels, which can be much slower" in result.notes


class MergedHeads(nn.Conv2d):
    def forward(self, x):
        heads = super().forward(x).contiguous().transpose(1, 2)
        merged = nn.functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2)
        return merged.reshape(2, 5, 12).view(-1, 12)


def test_channels_last_weights_and_a_view_of_attention_survive_lowering(convert):
    model = MergedHeads(2, 5, 2).to(memory_format=torch.channels_last)
    images = torch.randn(2, 2, 4, 5).contiguous(memory_format=torch.channels_last)
    assert convert(model, [images]).output_error < 1e-5


def test_several_callers_are_refused(convert):
    with pytest.raises(Unavailable, match="cannot serve 2 callers"):
        convert(*zoo.mlp(), callers=2)
