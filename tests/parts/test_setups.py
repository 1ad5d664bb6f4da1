"""A part answers only for its module as that was set up."""

import copy

import pytest
import torch
from torch import nn

from pytest_alma.errors import UnsupportedInput
from pytest_alma.jobs.calls import Call
from pytest_alma.parts import obstacles, setups
from pytest_alma.parts.recording import record

X = torch.ones(2, 4)


class Tagger(nn.Module):
    is_tiled = False

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU())
        self.scaling, self.classes, self.longest_text, self.table = {"adapter": 1.0}, torch.eye(4), 128, None

    def prepare(self):
        self.table = torch.arange(4.0)

    def forward(self, x):
        if self.table is None:
            self.prepare()
        x = x.flip(0) if self.is_tiled or getattr(self, "mode", None) else x
        return self.layers(x + self.table) @ self.classes * self.scaling["adapter"]


def guarded(model):
    used = Tagger()
    used(X)
    with setups.noted([(used, "forward")]) as found:
        used(X)
    return setups.Guard(model, setups.from_the_start(found[0], copy.deepcopy(used)))


@pytest.mark.parametrize("is_before_loading", [True, False])
@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda model: setattr(model.layers[1], "eps", 0.1), "layers.1.eps"),
        (lambda model: setattr(model, "is_tiled", True), "is_tiled"),
        (lambda model: setattr(model, "mode", "query"), "mode"),
        (lambda model: model.scaling.update(adapter=0.5), "scaling"),
        (lambda model: setattr(model, "classes", model.classes.flip(0)), "classes"),
        (lambda model: model.classes.mul_(2), "classes"),
        (lambda model: model.layers.__setitem__(2, nn.Tanh()), "layers.2"),
        (lambda model: model.layers[0].register_forward_hook(lambda *_: None), "hook on its layers.0"),
    ],
)
def test_what_the_part_cannot_follow_is_refused(change, name, is_before_loading):
    model = Tagger()
    if is_before_loading:
        change(model)
    guard = guarded(model)
    if not is_before_loading:
        guard()
        change(model)
    for _ in range(2):
        with pytest.raises(UnsupportedInput, match=name):
            guard()


def test_what_the_part_never_read_may_change_and_a_change_can_be_undone():
    guard = guarded(model := Tagger())
    model.longest_text = 64
    model.to("cpu").eval().register_forward_hook(lambda *_: None)
    guard()
    weight, model.layers[0].weight = model.layers[0].weight, nn.Parameter(torch.eye(4))
    with pytest.raises(UnsupportedInput, match=r"layers\.0\.weight"):
        guard()
    model.layers[0].weight = weight
    guard()


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_hook_of_the_users_divides_the_modules_around_it():
    model, features = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4)), nn.Linear(4, 4)), {}
    assert setups.hooked(model) == []
    model[1].register_forward_hook(lambda _, __, output: features.update(last=output))
    with torch.no_grad():
        sites = record(model, [Call((X,), {})]).sites
        assert obstacles.first(sites["forward"]) == "the hook on its 1 would not run"
        assert obstacles.first(sites["1"]) is None


@pytest.mark.parametrize("is_read", [True, False])
def test_a_module_that_leaves_a_number_for_the_pipeline_is_no_part(is_read):
    class Counting(nn.Linear):
        def forward(self, x):
            self.rows = len(x)
            return super().forward(x) / self.rows

    inner = Counting(4, 4)
    with torch.no_grad():
        site = record(lambda x: inner(x) * (inner.rows if is_read else 1), [Call((X,), {})]).sites["inner"]
        found = obstacles.first(site)
    assert found.startswith("each call changes its rows,") if is_read else found is None
    assert "__getattribute__" not in vars(Counting)


@pytest.mark.parametrize("stores", [True, False])
def test_a_property_is_a_change_only_if_it_stores_something(stores):
    class Switched(nn.Linear):
        mode = property(fset=lambda self, value: stores and setattr(self, "stored", value))

    inner = Switched(4, 4)
    site = record(lambda x: setattr(inner, "mode", 1) or inner(x), [Call((X,), {})]).sites["inner"]
    assert site.set_outside == (["stored"] if stores else [])
