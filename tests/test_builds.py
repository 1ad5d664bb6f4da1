"""Builds that are kept between runs: reused when nothing changed, and only then."""

import os
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from pytest_alma import ConversionError, machine, register_step
from pytest_alma.backends import build_keys, builds, export
from pytest_alma.conversions import registry

slow = pytest.mark.slow


def program(model, example=None):
    return export.capture(model, (torch.ones(4, 8) if example is None else example,), ())


def test_a_build_key_follows_code_shapes_layouts_weights_and_options():
    model = nn.Linear(8, 8)
    first = build_keys.key_of(program(model))
    assert build_keys.key_of(program(model)) == first
    others = [
        build_keys.key_of(program(model), {"opset_version": 18}),
        build_keys.key_of(program(model, torch.ones(5, 8))),
        build_keys.key_of(program(model, torch.ones(8, 4).t())),
        build_keys.key_of(program(nn.Sequential(model, nn.ReLU()))),
        build_keys.key_of(program(nn.Sequential(model, nn.Tanh()))),
    ]
    model.weight.data[-1, -1] += 1
    others.append(build_keys.key_of(program(model)))
    model.weight.data = model.weight.data.t().contiguous().t()
    others.append(build_keys.key_of(program(model)))
    assert len({first, *others} - {None}) == 8


def test_an_option_that_holds_code_leaves_a_build_without_a_key():
    assert build_keys.key_of(program(nn.ReLU()), {"passes": [lambda graph: graph]}) is None


def test_builds_are_reused_until_they_are_the_oldest_over_the_limit(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(builds, "_KEPT_BYTES", 2500)
    cache, built = tmp_path_factory.mktemp("cache"), []

    def fetch(key):
        path = tmp_path_factory.mktemp("job") / "model"

        def build():
            built.append(key)
            path.write_text(key)
            path.with_name("weights").write_text(key * 1000)

        builds.reuse_or_build(SimpleNamespace(cache=lambda _: cache), key, path, build)
        assert (path.read_text(), path.with_name("weights").read_text()) == (key, key * 1000)
        for entry in cache.iterdir():  # the file system's clock is coarse
            os.utime(entry, (0, entry.stat().st_mtime - 10))

    for key in "abacab":
        fetch(key)
    assert built == list("abcb")
    (cache / "b" / "weights").unlink()
    fetch("b")
    assert built == list("abcbb")


class OwnOperator(nn.Module):
    def forward(self, x):
        return torch.ops.alma_tests.scale(x)


@pytest.mark.parametrize("name", ["ONNX+DYNAMO_EXPORT", pytest.param("EXPORT+AOT_INDUCTOR", marks=slow)])
def test_a_change_inside_the_users_own_operator_is_built_again(measure, name):
    for factor in (2, 3):
        with torch.library._scoped_library("alma_tests", "FRAGMENT") as library:
            library.define("scale(Tensor x) -> Tensor")
            library.impl("scale", lambda x, factor=factor: x * factor, "CompositeImplicitAutograd")
            assert measure(name, OwnOperator(), [torch.randn(4, 8)], isolate=False).output_error < 1e-6


@slow
def test_ahead_of_time_packages_are_kept_apart_by_layout_options_and_machine(measure, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    register_step("AOT_UNFUSED", base="AOT_INDUCTOR", options={"max_fusion_size": 1})
    model, batches = nn.Conv2d(3, 4, 3), [torch.randn(2, 3, 8, 8)]
    with torch.random.fork_rng():
        torch.seed()  # weights that no earlier run has built
        model.reset_parameters()
    measure("EXPORT+AOT_INDUCTOR", model, batches, isolate=False)

    def refuse(*_, **__):
        raise RuntimeError("built again")

    monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", refuse)
    assert measure("EXPORT+AOT_INDUCTOR", model, batches, isolate=False).output_error < 1e-5
    for name, given in [
        ("CHANNELS_LAST+EXPORT+AOT_INDUCTOR", {}),
        ("EXPORT+AOT_UNFUSED", {}),
        ("EXPORT+AOT_INDUCTOR", {"threads": 2}),
        ("EXPORT+AOT_INDUCTOR", {"cold_cache": True}),
    ]:
        with pytest.raises(ConversionError, match="built again"):
            measure(name, model, batches, isolate=False, **given)
    monkeypatch.setattr(machine, "cpu_name", lambda: "another processor")
    with pytest.raises(ConversionError, match="built again"):
        measure("EXPORT+AOT_INDUCTOR", model, batches, isolate=False)


def test_only_a_vector_probe_that_passed_is_remembered(tmp_path, monkeypatch):
    from torch._inductor import cpu_vec_isa

    from pytest_alma.backends import inductor_start

    answers = [False, True, False]
    monkeypatch.setattr(cpu_vec_isa.VecISA, "check_build", lambda _, code: answers.pop(0))
    with inductor_start.probes_remembered(tmp_path / "probes"):
        probe = cpu_vec_isa.VecAVX2().check_build
        assert [probe("one"), probe("one"), probe("one"), probe("other")] == [False, True, True, False]
