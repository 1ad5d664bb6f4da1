"""A failure names the innermost module at fault, its line and the cause, and ends with a setting that works."""

import ast
import inspect
import os
import re
import time

import pytest
import torch
from torch import nn

from pytest_alma import ConversionError, OutputMismatch, register_step
from pytest_alma.conversions import registry
from pytest_alma.processes import log
from pytest_alma.scenarios.training.objective import Trainee
from pytest_alma.session import advice

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))


class Overflows(nn.Module):
    def forward(self, x):
        large = x * 1000
        return large * large.pow(2).mean(-1, keepdim=True).rsqrt()


class Masks(nn.Module):
    def forward(self, x):
        return x.masked_fill(x < 0, -1e9).softmax(-1)


class Scans(nn.Module):
    def forward(self, x):
        return x.cummax(-1).values


class Branches(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x * 2
        return x


class Rotates(nn.Module):
    def forward(self, x):
        return torch.view_as_real(torch.complex(x, x).cumprod(-1))[..., 0]


class Outlying(nn.Module):
    """One feature is far larger than the others, and its weights are smaller by as much."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)
        self.layer.weight.data.mul_(10)[:, 3] /= 1e4

    def forward(self, x):
        return self.layer(x * torch.ones(16).index_fill(0, torch.tensor(3), 1e4))


class Marked(nn.Identity):
    """The step SPOIL spoils whatever holds one, and no clue shows why."""


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.layer, self.inner = nn.Linear(16, 16), inner

    def forward(self, x):
        return x + self.inner(self.layer(x))


class Net(nn.Module):
    def __init__(self, inner, block=Block, blocks=4):
        super().__init__()
        torch.manual_seed(0)
        made = (block(inner[place]() if place in inner else nn.Tanh()) for place in range(blocks))
        self.blocks = nn.Sequential(*made)

    def forward(self, x):
        return self.blocks(x)


@pytest.fixture
def failure(measure, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})

    def run(name, model, batches=(X,), **settings):
        with pytest.raises((ConversionError, OutputMismatch)) as caught:
            measure(name, model, batches, **{"isolate": False, "explains": True, **settings})
        return str(caught.value)

    return run


def line_of(kind, words):
    source, start = inspect.getsourcelines(kind)
    return f"test_module_at_fault.py:{start + next(at for at, text in enumerate(source) if words in text)}"


def setting_in(message):
    name, value = re.search(r"To get around it, set (\w+)=(.*)$", message).groups()
    return {name: ast.literal_eval(value)}


def spoil(is_spoilt):
    def convert(model, context):
        return (lambda x: model(x) + 1) if is_spoilt(model) else model

    register_step("SPOIL", convert)


def holds_a_mark(model):
    return any(isinstance(module, Marked) for module in model.modules())


@pytest.mark.parametrize(
    ("name", "kind", "inside", "words", "cause"),
    [
        ("FP16+EAGER", Overflows, "", "pow(2)", "its pow gives .* beyond float16's range"),
        ("FP16+EAGER", Masks, "", "-1e9", "a number in it is beyond float16's range"),
        ("ONNX_CPU", Scans, "", "cummax", "ONNX_CPU cannot take its operator cummax"),
        ("EXPORT+EAGER", Branches, "", "if x.sum()", "it branches on a tensor's values"),
        ("ONNX_INT8_DYNAMIC", Outlying, ".layer", "self.layer(x", "the input of its linear has an outlier .* int8"),
        pytest.param("OPENVINO", Rotates, "", "complex", "OPENVINO cannot take the complex", marks=pytest.mark.slow),
    ],
)
def test_the_module_its_line_and_the_cause_come_first_and_the_setting_works(
    failure, measure, name, kind, inside, words, cause
):
    message = failure(name, Net({2: kind}))
    assert re.match(rf"blocks\.2\.inner{inside} \(\w+, \S*{line_of(kind, words)}\) is at fault: {cause}", message)
    assert setting_in(message) == {"keep": [f"blocks.2.inner{inside}"]}
    result = measure(name, Net({2: kind}), [X], isolate=False, **setting_in(message))
    assert {part.conversion for part in result.parts} == {"EAGER", result.conversion}


def test_a_branch_that_only_another_batch_takes_is_placed(failure):
    model = Net({0: Branches}, blocks=2)
    assert failure("JIT_TRACE", model, [X + 3, -X - 3]).startswith("blocks.0.inner (Branches, ")


def test_a_fault_without_a_clue_is_found_by_bisection(failure):
    spoil(holds_a_mark)
    message = failure("SPOIL", Net({9: Marked}, blocks=12))
    assert message.startswith("blocks.9.inner (Marked")
    assert "is at fault. The error was: output has a relative error" in message


def test_a_fault_in_a_parents_own_code_is_not_blamed_on_a_child(failure):
    class Own(Block):
        def forward(self, x):
            return Overflows.forward(self, super().forward(x)) if isinstance(self.inner, Marked) else x

    assert failure("FP16+EAGER", Net({1: Marked}, Own)).startswith("blocks.1 (Own, ")


def test_a_fault_in_the_models_own_code_is_got_around_by_parts(failure, measure):
    class Own(Net):
        def forward(self, x):
            return self.blocks(x).cummax(-1).values

    message = failure("ONNX_CPU", Own({}, blocks=1))
    assert re.match(rf"the outermost module \(Own, \S*{line_of(Own, 'cummax')}\) is at fault", message)
    assert measure("ONNX_CPU", Own({}, blocks=1), [X], isolate=False, **setting_in(message)).parts


def test_a_fault_in_every_block_is_kept_by_a_glob(failure):
    message = failure("FP16+EAGER", Net(dict.fromkeys(range(4), Overflows)))
    assert setting_in(message) == {"keep": ["blocks.*.inner"]}


def test_two_faults_are_both_kept(failure):
    model = nn.Sequential(Net({0: Overflows}, blocks=1), Block(nn.Sequential(Overflows())))
    assert sorted(setting_in(failure("FP16+EAGER", model))["keep"]) == ["0.blocks.0.inner", "1.inner.0"]


def test_no_module_is_named_for_an_error_that_is_spread_or_a_step_that_spoils_all(failure):
    assert "at fault" not in failure("BF16+EAGER", Net({}), tolerance=1e-4)
    spoil(lambda model: True)
    message = failure("SPOIL", Net({}, blocks=2))
    assert message.startswith("output has a relative error")
    assert "To get around it" not in message


@pytest.mark.parametrize("finish", [torch.Tensor.numpy, lambda rows: ["a label"] * len(rows)], ids=["array", "labels"])
def test_a_fault_is_found_within_a_pipelines_part(failure, finish):
    net = Net({2: Overflows})

    def encode(texts):
        return finish(net(X[: len(texts)]))

    message = failure("FP16+EAGER", encode, [(["a cat", "a dog"],)], parts=("net",))
    assert re.match(rf"net\.blocks\.2\.inner \(Overflows, \S*{line_of(Overflows, 'pow(2)')}\) .* float16's", message)
    assert setting_in(message) == {"keep": ["net.blocks.2.inner"]}


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(()))

    def forward(self, x):
        self.level = self.level * 1.5
        return x * self.level


def test_state_that_checkpointing_updates_twice_is_placed(failure):
    model = Net({0: lambda: nn.BatchNorm1d(16), 2: Counts})
    trainee = Trainee(model, lambda model, batch: model(batch).square().mean(), None)
    message = failure("ACTIVATION_CHECKPOINTING", trainee, scenario="training")
    assert re.match(rf"blocks\.2\.inner \(Counts, \S*{line_of(Counts, 'self.level =')}\) .* updates its level", message)


@pytest.mark.parametrize("mishap", [lambda: os._exit(3), lambda: time.sleep(600)], ids=["a crash", "a hang"])
def test_the_error_survives_the_search(failure, monkeypatch, mishap):
    monkeypatch.setattr(advice, "_SHARE_OF_TIMEOUT", 2 / 600)
    spoil(lambda model: isinstance(model, Net) or mishap())
    assert re.fullmatch(
        r"output has a relative error of \S+; the tolerance is 0.0001", failure("SPOIL", Net({}), isolate=True)
    )


def test_an_exporter_recommends_the_other_only_if_that_takes_the_model(failure):
    assert "DYNAMO_EXPORT" not in failure("ONNX_CPU", lambda x: torch.linalg.qr(x).R)


@pytest.mark.slow
def test_no_relative_is_recommended_that_cannot_take_the_model(measure, tmp_path):
    result = measure("COMPILE_ONNXRT", Block(nn.Sequential(Reads())), [X], save=tmp_path)
    assert "not saved: torch.compile has no file form" in result.notes


class Reads(nn.Module):
    def forward(self, x):
        return x * float(x.max())


def test_a_graph_is_shown_only_with_v(measure):
    for name, kind, dump in [("ONNX_CPU", Scans, "= aten::tanh"), ("EXPORT+EAGER", Branches, "= torch.ops.aten.tanh")]:
        with pytest.raises(ConversionError) as caught:
            measure(name, lambda x, inner=kind.forward: inner(None, x.tanh()), [X], check=False)
        shown, hidden = log.abridged(caught.value.log)
        assert dump in caught.value.log
        assert hidden
        assert dump not in str(shown)
        assert re.search("UnsupportedOperatorError|GuardOnDataDependent", str(shown))
