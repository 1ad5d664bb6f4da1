"""The rules by which a module becomes a part, on values."""

import pytest
import torch
from torch import nn

from pytest_alma.conversions.selectors import parse
from pytest_alma.errors import UsageError
from pytest_alma.jobs.calls import Call
from pytest_alma.parts import obstacles, sizes, weights
from pytest_alma.parts.part import in_one_form
from pytest_alma.parts.recording import record
from pytest_alma.parts.selection import Selection
from pytest_alma.settings import Settings, checked, from_text, resolve
from pytest_alma.worker.binding import parameters_of

X = torch.randn(2, 4)


class Doing(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.layer, self.work = nn.Linear(4, 4), work

    def forward(self, x, extra=None):
        return self.work(self, x, extra)


def remembering(self, x, _):
    self.last = self.layer(x)
    return x + 1


def caching(self, x, _):
    if not hasattr(self, "table"):
        self.table = torch.arange(4.0)
    return self.layer(x) + self.table


@pytest.mark.parametrize(
    ("work", "extras", "reason"),
    [
        (lambda self, x, _: self.layer(x), [None], None),
        (caching, [None], None),
        (remembering, [None], "it keeps something of each call, in last"),
        (lambda self, x, _: self.layer(x.add_(1)), [None], "it changes its arguments in place"),
        (lambda self, x, found: found.setdefault("y", self.layer(x)), [{}], "it changes its arguments in place"),
        (lambda self, x, _: self.layer(x) + torch.randn(4), [None], "it draws random numbers"),
        (lambda self, x, _: self.layer(x), [torch.Generator()], "it takes a Generator"),
        (lambda self, x, _: torch.distributions.Normal(self.layer(x), 1), [None], "it returns a Normal"),
        (lambda self, x, step: self.layer(x) * step, [1, 2], "it takes a number that changes"),
        (lambda self, x, steps: sum(self.layer(x) for _ in range(steps)), [3], "it takes a number and runs a loop"),
    ],
)
def test_what_a_graph_would_lose_is_an_obstacle(work, extras, reason):
    with torch.no_grad():
        found = obstacles.first(record(Doing(work), [Call((X, extra), {}) for extra in extras]).sites["forward"])
    assert found.startswith(reason) if reason else found is None


@pytest.mark.parametrize(
    ("change", "name"),
    [(lambda inner: setattr(inner, "scale", 2.0), "scale"), (lambda inner: inner.layer.bias.mul_(1), "layer.bias")],
)
def test_a_module_that_the_pipeline_sets_up_for_each_call_is_no_part(change, name):
    inner = Doing(lambda self, x, _: self.layer(x))

    def pipeline(x):
        change(inner.eval())
        return inner(x)

    with torch.no_grad():
        site = record(pipeline, [Call((X,), {})]).sites["inner"]
        assert obstacles.first(site).startswith(f"each call changes its {name},")


def test_a_module_that_the_pipeline_differentiates_is_no_part():
    layer = nn.Linear(4, 4)

    def guide(x):
        with torch.enable_grad():
            return torch.autograd.grad(layer(x.requires_grad_()).sum(), x)

    with torch.no_grad():
        assert obstacles.first(record(guide, [Call((X,), {})]).sites["layer"]) == "the pipeline needs its gradient"


def test_other_sizes_are_found_for_each_dimension_that_may_vary():
    layer = nn.Linear(16, 4)

    def attend(hidden, mask):
        return layer(hidden @ hidden.mT @ hidden + mask[:, 0] @ hidden)

    call = Call((torch.ones(1, 16, 16), torch.ones(1, 1, 16, 16)), {})
    assert [other.shapes() for other in sizes.others(attend, [call])] == ["2x16x16, 2x2x16x16", "1x8x16, 1x1x8x8"]


def test_each_spelling_of_a_call_has_one_form():
    def forward(x, mask=None, scale=1.0, **more): ...

    spellings = [Call((X, X), {"more": 1}), Call((), {"more": 1, "scale": 1.0, "mask": X, "x": X})]
    assert len({in_one_form(call, parameters_of(forward)).signature() for call in spellings}) == 1
    assert in_one_form(Call((X, None, 1), {}), parameters_of(forward)).kwargs == {"scale": 1}


def test_a_name_covers_what_lies_below_it_and_a_kept_child_divides_its_parent():
    model = nn.TransformerEncoderLayer(4, 1, 8).eval()
    sites = record(model, [Call((X,), {})]).sites
    selection = Selection(
        Settings(parts=("linear*", "self_attn"), keep=("*.out_proj",)), parse("BF16"), is_pipeline=False
    )
    selection.require_matches(dict(model.named_modules()), sites)
    assert [name for name, site in sites.items() if selection.conversion_of(site)] == [
        "self_attn",
        "linear1",
        "linear2",
    ]
    assert [name for name, site in sites.items() if selection.divides(site)] == ["forward", "self_attn"]


def test_freed_weights_survive_what_pipelines_do_to_their_modules():
    model = nn.Sequential(nn.Linear(4, 4))
    weights.free(model, ["0.weight"])
    with torch.inference_mode():
        model.to("cpu").eval()
    assert (model[0].weight.shape, model.to(torch.float32).state_dict()["0.weight"].dtype) == ((4, 4), torch.float32)


def test_the_settings_take_names_a_mapping_or_auto():
    assert [from_text("parts", text) for text in ("auto", "unet, vae.*", "unet=BF16")] == [
        "auto",
        ("unet", "vae.*"),
        {"unet": "BF16"},
    ]
    layer = checked({"parts": {"unet": "BF16"}, "keep": "head"})
    resolved = resolve("ONNX_CPU", [layer], {}, {})
    assert (resolved.parts, resolved.keep) == ({"unet": "BF16"}, ("head",))
    for wrong, message in [([], "parts must be"), ({"unet": 3}, "parts must be"), ({"unet": "BF17"}, "BF17")]:
        with pytest.raises(UsageError, match=message):
            checked({"parts": wrong})
