"""Builds that are kept between runs: reused when nothing changed, and only then."""

import os
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytest_alma import ConversionError, register_step
from pytest_alma.backends.inductor import compiler
from pytest_alma.backends.shared import build_cache, evidence, export
from pytest_alma.conversions import registry
from pytest_alma.system import machine

slow = pytest.mark.slow


def program(model, example=None):
    return export.capture(model, (torch.ones(4, 8) if example is None else example,), ())


def test_a_build_key_follows_code_shapes_layouts_weights_and_options():
    model = nn.Linear(8, 8)
    first = build_cache.key_of(program(model))
    assert build_cache.key_of(program(model)) == first
    others = [
        build_cache.key_of(program(model), {"opset_version": 18}),
        build_cache.key_of(program(model, torch.ones(5, 8))),
        build_cache.key_of(program(model, torch.ones(8, 4).t())),
        build_cache.key_of(program(nn.Sequential(model, nn.ReLU()))),
        build_cache.key_of(program(nn.Sequential(model, nn.Tanh()))),
    ]
    model.weight.data[-1, -1] += 1
    others.append(build_cache.key_of(program(model)))
    model.weight.data = model.weight.data.t().contiguous().t()
    others.append(build_cache.key_of(program(model)))
    assert len({first, *others} - {None}) == 8


def test_a_dynamic_graphs_key_follows_its_examples_sizes():
    keys = [build_cache.key_of(export.capture(nn.ReLU(), (torch.ones(rows, 8),), [[0]])) for rows in (2, 2, 4096)]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    "weight",
    [torch.ones(1, 3)[:, 0], torch.tensor(1.0).expand(1), torch.tensor([1j]).conj(), torch.ones(0), torch.tensor(1)],
    ids=["strided", "expanded", "conjugate", "empty", "scalar"],
)
def test_weights_of_any_layout_have_a_key(weight):
    model = nn.ReLU()
    model.register_buffer("weight", weight)
    assert build_cache.key_of(program(model)) not in (None, build_cache.key_of(program(nn.ReLU())))


def test_an_option_that_holds_code_leaves_a_build_without_a_key():
    assert build_cache.key_of(program(nn.ReLU()), {"passes": [lambda graph: graph]}) is None


def test_builds_are_reused_until_they_are_the_oldest_over_the_limit(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(build_cache, "_KEPT_BYTES", 2500)
    cache, built = tmp_path_factory.mktemp("cache"), []

    def fetch(key):
        path = tmp_path_factory.mktemp("job") / "model"

        def build():
            built.append(key)
            path.write_text(key)
            path.with_name("weights").write_text(key * 1000)

        build_cache.reuse_or_build(
            SimpleNamespace(store=SimpleNamespace(cache=lambda _: cache), inputs=SimpleNamespace(own_steps=[])),
            key,
            path,
            build,
        )
        assert (path.read_text(), path.with_name("weights").read_text()) == (key, key * 1000)
        for entry in cache.iterdir():  # the file system's clock is coarse
            os.utime(entry, (0, entry.stat().st_mtime - 10))

    for key in "abacab":
        fetch(key)
    assert built == list("abcb")
    for damage in (
        lambda: (cache / "b" / "weights").unlink(),
        lambda: (cache / "b" / "weights").write_text("c" * 1000),
        lambda: (cache / "b" / "index").write_text(""),
    ):
        built.clear()
        damage()
        fetch("b")
        fetch("b")
        assert built == ["b"]


class OwnOperator(nn.Module):
    def forward(self, x):
        return torch.ops.alma_tests.scale(x)


@pytest.mark.parametrize(
    "name",
    [
        "ONNX+DYNAMO_EXPORT",
        pytest.param("EXPORT+AOT_INDUCTOR", marks=slow),
        pytest.param("COMPILE_INDUCTOR_DEFAULT", marks=slow),
    ],
)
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
    register_step("AOT_TUNED", base="AOT_INDUCTOR", options={"mode": "max-autotune"})
    register_step("MINE", lambda model, context: model)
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
        ("EXPORT+AOT_TUNED", {}),
        ("MINE+EXPORT+AOT_INDUCTOR", {}),
        ("EXPORT+AOT_INDUCTOR", {"threads": 2}),
        ("EXPORT+AOT_INDUCTOR", {"cold_cache": True}),
    ]:
        with pytest.raises(ConversionError, match="built again"):
            measure(name, model, batches, isolate=False, **given)
    with sdpa_kernel(SDPBackend.MATH), pytest.raises(ConversionError, match="built again"):
        measure("EXPORT+AOT_INDUCTOR", model, batches, isolate=False)
    monkeypatch.setattr(machine, "cpu_name", lambda: "another processor")
    with pytest.raises(ConversionError, match="built again"):
        measure("EXPORT+AOT_INDUCTOR", model, batches, isolate=False)


class Attention(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, x)


@slow
def test_inductors_cache_keeps_the_users_attention_kernels_apart(measure, monkeypatch):
    def compile_and_watch(model, context):
        context.verify(lambda call: f"flash: {any('flash' in name for name in evidence.events_in(call))}")
        return compiler.compile_model(model, context)

    monkeypatch.setattr(registry, "_registered", {})
    register_step("WATCHED", compile_and_watch)
    batches = [torch.randn(2, 2, 8, 8)]
    with sdpa_kernel(SDPBackend.MATH):
        assert "flash: False" in measure("WATCHED", Attention(), batches).evidence
    assert "flash: True" in measure("WATCHED", Attention(), batches).evidence


def test_only_a_vector_probe_that_passed_is_remembered(tmp_path, monkeypatch):
    from torch._inductor import cpu_vec_isa

    from pytest_alma.backends.inductor import start_up

    answers = [False, True, False]
    monkeypatch.setattr(cpu_vec_isa.VecISA, "check_build", lambda _, code: answers.pop(0))
    with start_up.probes_remembered(tmp_path / "probes"):
        probe = cpu_vec_isa.VecAVX2().check_build
        assert [probe("one"), probe("one"), probe("one"), probe("other")] == [False, True, True, False]
