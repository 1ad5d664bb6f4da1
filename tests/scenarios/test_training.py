"""alma.train: what is timed, what the check lets pass, and what it catches."""

import copy
import gc
from functools import partial

import pytest
import torch
import zoo
from torch import nn
from torch.nn.functional import cross_entropy

from pytest_alma import ConversionError, OutputMismatch, register_step
from pytest_alma.conversions import registry
from pytest_alma.errors import Unavailable, UsageError
from pytest_alma.scenarios.training import judging
from pytest_alma.scenarios.training.objective import Trainee
from pytest_alma.scenarios.training.trainer import DeviceStopwatch


def classify(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


class Awkward(nn.Module):
    """A bias before batch norm, dropout, a call counter, and tied, frozen and unused weights."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.3))
        self.first, self.tied, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.calls = 0

    def forward(self, images):
        self.calls += 1
        return self.frozen(self.tied(self.first(self.features(images).mean((2, 3))).tanh())) * (1 + self.calls % 5)


def images():
    generator = torch.Generator().manual_seed(0)
    return [[torch.randn(4, 3, 6, 6, generator=generator), torch.arange(4)] for _ in range(2)]


@pytest.fixture
def train(measure):
    def run(name, model, batches, loss=classify, optimizer=None, **given):
        return measure(
            name, Trainee(model, loss, optimizer), batches, scenario="training", **{"isolate": False} | given
        )

    gc.freeze()  # or each side that loads would have the collector visit all of torch
    yield run
    gc.unfreeze()


def test_a_step_has_three_parts_and_leaves_the_users_model_alone(train):
    model = Awkward().eval()
    before = copy.deepcopy(model.state_dict())
    result = train("EAGER", model, images(), timed=True)
    assert list(result.phases) == ["forward", "backward", "optimizer"]
    assert 0.8 < sum(phase.latency.mean for phase in result.phases.values()) / result.latency.mean <= 1
    assert result.batch_size == 4
    assert result.peak_memory is not None
    assert not [note for note in result.notes if "samples" in note]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model.training
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(("name", "most"), [("CHANNELS_LAST", 1e-4), ("AUTOCAST_BF16", 0.2), ("AUTOCAST_FP16", 0.05)])
def test_sound_conversions_of_an_awkward_model_pass(train, name, most):
    result = train(name, Awkward(), images())
    assert 0 < result.output_error < most
    assert any("GradScaler" in note for note in result.notes) == (name == "AUTOCAST_FP16")


@pytest.mark.parametrize("name", ["ONNX_CPU", "COMPILE_INDUCTOR_FREEZING", "EXPORT+EAGER", "BF16"])
def test_other_conversions_skip(train, name):
    with pytest.raises(Unavailable, match="cannot train"):
        train(name, Awkward(), images())


@pytest.mark.slow
def test_dropout_and_checkpointing_under_inductor_pass(train):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3)) for _ in range(2)))
    batch = [torch.randn(4, 4), torch.arange(4)]
    result = train("ACTIVATION_CHECKPOINTING+COMPILE_INDUCTOR_DEFAULT", model, [batch], timed=True, isolate=True)
    assert result.output_error < 1e-5
    assert result.evidence == ("torch.compile took in 2 checkpointed blocks", "inductor ran 2 compiled graphs per call")
    assert any("second build" in note for note in result.notes)
    assert not any("checked uncompiled" in note for note in result.notes)


@pytest.mark.parametrize("seed", range(3))
def test_gradients_that_cancel_in_a_balanced_batch_pass_in_bfloat16(train, seed):
    """As when a new head is put on a trained encoder: both classes are equally likely, and equally frequent."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 2))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.02 if parameter.ndim > 1 else 0.001)
    assert train("AUTOCAST_BF16", model, [[torch.randn(4, 32), torch.tensor([0, 1, 1, 0])]]).output_error < 0.02


@pytest.fixture
def faulty(monkeypatch):
    """Registers the step FAULTY, which applies a function to the model."""
    monkeypatch.setattr(registry, "_registered", {})
    return lambda spoil: register_step("FAULTY", lambda model, context: (spoil(model), model)[1])


def steeper_backward(model):
    """The values stay the same, and the gradient that passes through is 1.5 times too large."""
    model.first.register_forward_hook(lambda _, __, y: y + 0.5 * (y - y.detach()))


def no_backward(model):
    model.features.register_forward_hook(lambda _, __, y: y.detach())


@pytest.mark.parametrize(
    ("name", "spoil", "words"),
    [
        ("FAULTY", steeper_backward, "in step 1, the gradient of first.bias has a relative error of 0.5"),
        ("FAULTY+AUTOCAST_BF16", steeper_backward, "in step 1, the gradient of"),
        ("FAULTY+AUTOCAST_FP16", steeper_backward, "in step 1, the gradient of first.bias"),
        ("FAULTY", no_backward, "the gradient of features.1.bias is missing"),
        ("FAULTY", lambda model: model.frozen.requires_grad_(), "frozen.bias exists only in the converted model"),
        ("FAULTY", lambda model: model.features[3].eval(), "in step 1, the loss .* turn its dropout off"),
        ("FAULTY", lambda model: setattr(model.features[1], "momentum", 0.2), "the buffer features.1.running_mean"),
    ],
)
def test_a_wrong_step_fails_and_names_the_tensor(train, faulty, name, spoil, words):
    faulty(spoil)
    with pytest.raises(OutputMismatch, match=words):
        train(name, Awkward(), images())


def test_an_error_that_passes_only_as_rounding_could_explain_it_is_said():
    def step(*gradient):
        return {"gradients": {"weight": torch.tensor(gradient)}}

    right = judging.reference(step(1.0, 0), [step(1.0, 0.1)], None)
    assert judging.of_step(1, step(1.0, 1e-5), right, 1e-4).notes == ()
    (note,) = judging.of_step(1, step(1.0, 0.15), right, 1e-4).notes
    assert "differ by 0.15, beyond the tolerance of 0.0001; in this model rounding could explain 0.2," in note
    assert judging.of_step(1, step(1.0, 0.25), right, 1e-4).mismatch


def test_a_wrong_update_fails(train, faulty):
    faulty(lambda model: setattr(model, "rate", 0.11))
    model = Awkward()
    model.rate = 0.1
    with pytest.raises(OutputMismatch, match=r"with the same gradients, the update of .* relative error of 0.1"):
        train("FAULTY", model, images(), optimizer=lambda parameters: torch.optim.SGD(parameters, lr=model.rate))


class Vigilant(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        assert not 0 < self.weight.abs().min() < torch.finfo().tiny
        return (self.weight * x).square().sum() / 2


@pytest.mark.parametrize("rate", [0.5, 3], ids=["halved by each step", "doubled by each step"])
def test_a_long_timing_reaches_neither_denormal_numbers_nor_infinity(train, rate):
    sgd = partial(torch.optim.SGD, lr=rate)
    result = train("EAGER", Vigilant(), [torch.ones(1, 4)], None, sgd, timed=True, warmup=200)
    assert result.throughput > 0


def test_steps_that_diverge_at_once_are_refused(train):
    with pytest.raises(UsageError, match=r"the loss is .* lower the learning rate"):
        train("EAGER", Vigilant(), [torch.ones(1, 4)], None, partial(torch.optim.SGD, lr=1e5), timed=True)


def squares(model, batch):
    output = model(**batch)["pooled"] if isinstance(batch, dict) else model(batch)
    return (output - 1).square().mean()


@pytest.mark.parametrize("name", ["cnn", "encoder"])
def test_checkpointing_runs_layers_again_and_keeps_the_gradients(train, name):
    result = train("ACTIVATION_CHECKPOINTING", *getattr(zoo, name)(), squares)
    assert result.output_error < 1e-6
    assert result.evidence[0].endswith("layers ran again in the backward pass")
    assert any("each batch twice" in note for note in result.notes) == (name == "cnn")


def test_checkpointing_that_has_no_effect_is_no_success(train):
    with pytest.raises(Unavailable, match="no blocks"):
        train("ACTIVATION_CHECKPOINTING", Vigilant(), [torch.ones(1, 4)], None)
    model = Vigilant()
    model.unused = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with pytest.raises(ConversionError, match="no layer ran again"):
        train("ACTIVATION_CHECKPOINTING", model, [torch.ones(1, 4)], None)


def test_batch_size_resizes_inputs_and_labels_and_nothing_is_saved(train, tmp_path):
    result = train("EAGER", Awkward(), images(), batch_size=6, save=tmp_path)
    assert (result.batch_size, result.inputs, result.artifact) == (6, ("6x3x6x6, 6",), None)
    assert any(note.startswith("not saved: a training item") for note in result.notes)


def test_the_sequences_of_a_packed_input_are_counted(train):
    packed = nn.utils.rnn.pack_sequence([torch.ones(length, 2) for length in (4, 3, 2)])
    result = train("EAGER", nn.GRU(2, 2), [(packed, None)] * 2, lambda model, batch: model(batch[0])[1].sum())
    assert result.batch_size == 3


def test_a_count_that_the_models_output_does_not_fit_is_doubted(train):
    def weighted(model, batch):
        return cross_entropy(model(batch["inputs"]), batch["labels"], batch["classes"])

    batch = {"classes": torch.ones(4), "inputs": torch.ones(6, 2), "labels": torch.arange(6) % 4}
    result = train("EAGER", nn.Linear(2, 4), [batch, batch], weighted)
    assert "counts as 4 samples, its first dimension, but the output has 6 rows" in str(result.cautions)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"metric": len}, "metric does not apply to alma.train"),
        ({"callers": 2}, "callers does not apply to alma.train"),
        ({"request_rate": 10}, "request_rate=None"),
        ({"loss": nn.CrossEntropyLoss()}, "loss must be a function of the model and a batch"),
        ({"loss": None}, "give the batches labels, or pass loss="),
        ({"loss": lambda model, batch: classify(model, batch).detach()}, "the loss has no gradient"),
        ({"optimizer": torch.optim.SGD([torch.ones(1)])}, "not a SGD instance"),
        ({"optimizer": lambda _: torch.optim.SGD([torch.ones(1)])}, "not those of the model"),
    ],
)
def test_what_cannot_apply_says_why(train, given, words):
    with pytest.raises(UsageError, match=words):
        train("EAGER", Awkward(), images(), **given)


def test_on_a_device_the_phases_are_those_of_its_queue(monkeypatch):
    queued = [0.0]

    class Event:
        def __init__(self, enable_timing):
            self.stamp = None

        def record(self):
            self.stamp = sum(queued)

        def elapsed_time(self, end):
            return 1000 * (end.stamp - self.stamp)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    stopwatch = DeviceStopwatch(torch.device("cuda"))
    for kernels in ([1, 2, 3], [4, 5, 6, 7]):  # the second time, its events are used again
        stopwatch.mark()
        for seconds in kernels:
            queued.append(seconds)
            stopwatch.mark()
        assert stopwatch.taken() == kernels
