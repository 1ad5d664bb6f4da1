import inspect
from functools import partial

import torch
from torch import nn

from pytest_alma.jobs.calls import Call
from pytest_alma.parts import names, recording
from pytest_alma.system import clock


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))

    def decode(self, x):
        return self.decoder(self.scaled(x))

    def scaled(self, x):
        return 2 * x


class Painter:
    def __init__(self):
        self.step, self.coder = nn.Linear(4, 4), Coder()

    def paint(self, steps, generator=None):
        x = torch.randn(2, 4, generator=generator)
        for number in range(steps):
            self.step.forward(input=torch.full((1, 4), float(number)))
        return self.coder.decode(self.coder.scaled(x))


def test_names_start_at_the_object_the_owner_or_the_variable():
    painter = Painter()
    inside = ["step", "coder", "coder.encoder", "coder.decoder", "coder.decoder.0", "coder.decoder.1"]
    for given in (painter, painter.paint, partial(painter.paint, 2)):
        assert list(names.modules_of(given)) == inside
    assert list(names.modules_of(lambda: painter.paint(2))) == [f"painter.{name}" for name in inside]
    assert list(names.modules_of(painter.coder.decode))[:2] == ["", "encoder"]


def test_methods_and_direct_calls_of_forward_are_seen_and_nothing_is_left_behind():
    painter = Painter()
    before = [dict(vars(module)) for module in names.modules_of(painter).values()]
    found = recording.record(painter.paint, [Call((3,), {})])
    assert {name: site.count for name, site in found.outermost.items()} == {"step": 3, "coder.decode": 1}
    assert list(found.sites["coder.decode"].inner) == ["coder.decoder"]
    assert found.sites["coder.decoder.1"].calls[0].args[0].min() < 0  # as it was before the layer wrote to it
    assert before == [dict(vars(module)) for module in names.modules_of(painter).values()]


def test_a_bound_forward_is_the_outermost_site():
    model = nn.Sequential(nn.Linear(4, 4))
    assert list(recording.record(model.forward, [Call((torch.ones(4),), {})]).outermost) == ["forward"]


def test_the_calls_that_are_kept_are_few_and_from_all_over_the_run():
    paint, calls = Painter().paint, [Call((100,), {})]
    kept = recording.record(paint, calls, most_calls=4).sites["step"].calls
    assert [int(call.kwargs["input"][0, 0]) for call in kept] == [0, 32, 64, 96]
    assert sum(len(site.calls) for site in recording.record(paint, calls, most_bytes=1).sites.values()) == 1
    only = recording.record(paint, calls, wanted=lambda site: site.name == "coder.decode")
    assert [name for name, site in only.sites.items() if site.calls] == ["coder.decode"]


def test_shares_follow_the_clock(monkeypatch):
    now = [0.0]

    class Waiting(nn.Module):
        def forward(self, seconds):
            now[0] += seconds

    short, long = Waiting(), Waiting()
    monkeypatch.setattr(clock, "now", lambda: now[0])
    found = recording.record(lambda: (short(1), long(3)), [Call((), {})])
    assert {name: site.share for name, site in found.sites.items()} == {"short": 0.25, "long": 0.75}


def test_a_seeded_generator_gives_each_call_the_same_numbers():
    painter, call = Painter(), Call((1,), {"generator": torch.Generator().manual_seed(3)})
    assert torch.equal(call.on(painter.paint), call.on(painter.paint))


def test_a_replaced_method_keeps_its_signature():
    layer = nn.Linear(4, 4)
    with names.method_replaced(layer, "forward", lambda *args, **kwargs: "replaced"):
        assert (layer(1), list(inspect.signature(layer.forward).parameters)) == ("replaced", ["input"])


def test_time_inside_another_watched_module_is_not_outermost(time):
    class Spends(nn.Module):
        def __init__(self, seconds, inner=None):
            super().__init__()
            self.seconds, self.inner = seconds, inner

        def forward(self, x):
            time.spend(self.seconds)
            return self.inner(x) if self.inner else x

    shared = Spends(2)
    model = nn.Sequential(shared, Spends(3, shared))
    sites = recording.record(model, [Call((torch.ones(1),), {})], only={"0", "1"}).sites
    assert {name: (site.seconds, site.outermost_seconds) for name, site in sites.items()} == {"0": (4, 2), "1": (5, 5)}
