"""Quality on the user's task, through real workers and backends."""

import pytest
import torch
import zoo
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pytest_alma import ConversionError, LimitExceeded, OutputMismatch, ThroughputRegression, register_step
from pytest_alma.backends.shared.tuning.targets import metric_of
from pytest_alma.conversions import registry
from pytest_alma.errors import UsageError
from pytest_alma.results import cautions
from pytest_alma.settings import Settings


@pytest.fixture(autouse=True)
def _own_steps_are_forgotten(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


class Pooler(nn.Module):
    def __init__(self, *, bakes=False):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.bakes, self.config = nn.Linear(8, 3), bakes, {"labels": 3}

    def forward(self, x, weights):
        pooled = (self.linear(x) * weights).sum(1)
        return {"logits": pooled / int(x.shape[1]) if self.bakes else pooled}


def batch(rows, length, seed=0):
    dice = torch.Generator().manual_seed(seed)
    return {"x": torch.randn(rows, length, 8, generator=dice), "weights": torch.rand(rows, length, 1, generator=dice)}


def total(model):
    """Other lengths, a short last batch, another order of keywords, and the idioms of an evaluation loop."""
    model.eval().to(next(model.parameters()).device)
    assert model.config["labels"] == 3
    with torch.inference_mode():
        batches = [batch(4, 5), batch(4, 7), batch(4, 3), batch(1, 5)]
        logits = [model(weights=one["weights"], x=one["x"])["logits"] for one in batches]
        logits.append(model(*batch(4, 5, seed=1).values())["logits"])
    return abs(torch.cat(logits).numpy()).sum()


def optimism(result):
    return cautions.of_kind(result.cautions, cautions.OPTIMISTIC)


@pytest.mark.parametrize(
    ("name", "bakes", "dynamic", "further"),
    [
        ("EAGER", False, False, False),
        ("ONNX_CPU", False, False, True),
        ("ONNX_CPU", False, True, False),
        ("JIT_TRACE", True, False, True),
        pytest.param("EXPORT", False, False, True, marks=pytest.mark.slow),
        pytest.param("OPENVINO", False, False, True, marks=pytest.mark.slow),
        pytest.param("COMPILE_INDUCTOR_DEFAULT", False, False, True, marks=pytest.mark.slow),
    ],
)
def test_a_loop_over_other_shapes_works_as_written(measure, name, bakes, dynamic, further):
    model = Pooler(bakes=bakes)
    result = measure(name, model, [batch(4, 5)], metric=total, max_metric_drop=1e-3, dynamic_shapes=dynamic)
    assert result.reference_metric == pytest.approx(total(model), rel=1e-6)
    assert result.metric == pytest.approx(result.reference_metric, rel=1e-5)
    assert any("3 other input shapes ran on further builds" in note for note in result.notes) == further
    assert result.inputs == ("4x5x8, 4x5x1",)


def test_the_value_is_the_converted_models_and_comes_in_the_originals_type(measure):
    result = measure("BF16", Pooler(), [batch(4, 5)], metric=total)
    assert 1e-5 < abs(result.metric / result.reference_metric - 1) < 0.02
    assert result.metric_limit is None


def scaled(factor, precision="int8"):
    register_step("SCALED", lambda model, context: lambda x: model(x) * factor, precision=precision)
    return "SCALED", nn.Identity(), [torch.ones(2)]


def mean(model):
    return model(torch.ones(2)).mean()


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        (
            {"max_metric_drop": 0.1},
            "the metric is 0.75, a drop of 0.25 from the unconverted model's 1, above max_metric",
        ),
        ({"max_metric_drop": 0.3, "min_metric": 0.8}, "the metric is 0.75, below min_metric=0.8"),
    ],
)
@pytest.mark.parametrize("timed", [True, False])
def test_a_missed_limit_fails_with_both_values(measure, limit, message, timed):
    with pytest.raises(LimitExceeded, match=message) as caught:
        measure(*scaled(0.75), metric=mean, timed=timed, **limit)
    result = caught.value.result
    assert not isinstance(caught.value, ThroughputRegression)
    assert (result.status, result.metric, bool(result.throughput)) == ("failed", 0.75, timed)


def test_with_a_limit_the_error_only_catches_a_broken_conversion(measure):
    with pytest.raises(OutputMismatch):
        measure(*scaled(1.7), metric=mean)
    assert measure(*scaled(1.7), metric=mean, min_metric=1).output_error == pytest.approx(0.7)
    for broken in (lambda: scaled(3), lambda: scaled(1.1, precision="fp32")):
        with pytest.raises(OutputMismatch):
            measure(*broken(), metric=mean, min_metric=1)


def test_a_drop_of_exactly_the_limit_passes():
    reference, value = (float(torch.tensor(right) / 100) for right in (91, 90))
    assert 0.8999 < Settings(max_metric_drop=0.01).metric_limit(reference) <= value


@pytest.mark.parametrize(
    ("metric", "error", "message"),
    [
        (lambda model: mean(model) * {}["key"], UsageError, "the metric raised KeyError: 'key', on the unconverted"),
        (lambda model: mean(model) * float("nan"), UsageError, "returned NaN for the unconverted"),
        (lambda model: (mean(model) - 0.8).sqrt(), ConversionError, "returned NaN for the converted"),
        (lambda model: model(torch.ones(2)), UsageError, "must return one number"),
        (lambda model: 1.0, UsageError, "never called the model"),
        (lambda model: model.encoder, UsageError, "can only be called"),
        (None, UsageError, "a limit on the metric, but no metric"),
    ],
)
def test_a_bad_metric_is_an_error_that_says_so(measure, metric, error, message):
    with pytest.raises(error, match=message):
        measure(*scaled(0.75), metric=metric, min_metric=0)


def test_the_reference_is_scored_once_per_test_unless_the_model_differs(pytester, run_pytest):
    pytester.makepyfile(
        """
        import pytest, torch

        pytestmark = pytest.mark.conversions("EAGER", "JIT_TRACE", "FP16")

        def run(alma, model, log):
            def metric(model):
                with open(log, "a") as file:
                    file.write("x")
                return model(torch.ones(1, 2)).sum()

            result = alma.run(model, [torch.ones(1, 2)], metric=metric, max_time=0.01, warmup=0, threads=1)
            assert result.reference_metric == pytest.approx(model(torch.ones(1, 2)).sum().item())

        def test_same(alma):
            torch.manual_seed(0)
            run(alma, torch.nn.Linear(2, 2), "same")

        def test_other(alma):
            run(alma, torch.nn.Linear(2, 2), "other")
        """
    )
    run_pytest().assert_outcomes(passed=6)
    assert [len((pytester.path / name).read_text()) for name in ("same", "other")] == [1 + 2, 3 + 2]


@pytest.mark.parametrize(
    "name", ["ONNX_INT8_STATIC", pytest.param("EXPORT+AI8WI8_FLOAT_QUANTIZED", marks=pytest.mark.slow)]
)
def test_calibration_of_other_shapes_makes_one_build_and_the_metric_does_not_calibrate(measure, name):
    calibration = [batch(rows, length, seed=length) for rows, length in ((9, 5), (6, 8))]
    result = measure(name, Pooler(), [batch(4, 5)], calibration=calibration, metric=total)
    assert result.metric == pytest.approx(result.reference_metric, rel=0.05)
    assert (optimism(result), result.recompiles) == ([], 0)
    assert any("built with dynamic shapes" in note for note in result.notes)


def test_a_step_gets_the_calibration_in_batches_of_the_timed_size_and_none_of_the_metrics(measure):
    def looks(model, context):
        context.note(str([call.args[0].flatten().tolist() for call in context.calibration]))
        return model

    register_step("LOOKS", looks, calibrates=True, fixes_shapes=True, supports_dynamic_shapes=True)
    loader = DataLoader(TensorDataset(torch.arange(5)), batch_size=4)
    given = {"metric": lambda model: model(torch.ones(3, dtype=torch.long)).sum()}
    assert (
        "[[0, 1], [2, 3], [4, 4]]" in measure("LOOKS", abs, [torch.tensor([7, 8])], calibration=loader, **given).notes
    )
    assert "[[7, 8], [8, 7]]" in measure("LOOKS", abs, [torch.tensor([7, 8])], **given).notes


def test_a_batch_that_calibrated_and_checked_makes_the_error_optimistic(measure):
    model, batches = zoo.mlp()
    for calibration in (None, [torch.randn(4, 8), batches[0]]):
        assert (
            "error is optimistic" in optimism(measure("ONNX_INT8_STATIC", model, batches, calibration=calibration))[0]
        )
    assert optimism(measure("ONNX_CPU", model, batches)) == []


def test_a_step_that_tunes_by_the_metric_makes_it_optimistic(measure):
    def tunes(model, context):
        scored = ((metric_of(context, lambda x, f=factor: model(x) * f), factor) for factor in (0.7, 0.95, 1))
        factor = next(factor for value, factor in scored if value >= context.inputs.quality.limit)
        assert 0 < context.inputs.seconds_left() < 600
        return lambda x: model(x) * factor

    register_step("TUNES", tunes, precision="int8")
    result = measure("TUNES", nn.Identity(), [torch.ones(2)], metric=mean, max_metric_drop=0.1)
    assert result.metric == pytest.approx(0.95)
    assert "metric is optimistic" in optimism(result)[0]
