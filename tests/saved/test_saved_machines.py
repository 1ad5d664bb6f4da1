"""A saved folder on another machine: what is compared, the self-check, and `verify`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import torch
import zoo
from torch import nn

import pytest_alma
from pytest_alma import cli
from pytest_alma.errors import ConversionError, UsageError
from pytest_alma.saved import hosts, loading, manifest, self_check, snippets
from pytest_alma.saved.forms import NoFile
from pytest_alma.saved.manifest import Build, Host, Manifest
from pytest_alma.worker import saving, self_checking

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("torch_as_it_was")]

CPU = torch.device("cpu")
XEON = Host("Linux", "Xeon", ("avx2", "avx512", "vnni", "avx512_bf16", "amx_tile"))
EPYC = Host("Linux", "EPYC", ("avx2", "avx512", "vnni"))


def with_gpu(host, name, capability):
    return msgspec.structs.replace(host, gpu=name, compute_capability=capability)


def resealed(folder, **changes):
    stored = msgspec.structs.replace(manifest.read(folder), files=manifest.checksums(folder), **changes)
    manifest.write(folder, manifest.sealed(stored))


def recorded(model, *tensors, original=None, precision="fp32"):
    def listed(function):
        return lambda *given: list(torch.utils._pytree.tree_leaves(function(*given)))

    subject = self_checking._Subject("model", listed(model), listed(original or model), [], precision)
    with torch.no_grad():
        check = self_checking._first_usable(subject, list(map(self_checking._like, tensors)))
    return check and (lambda other: self_check.problem(check, listed(other), CPU))


def test_load_and_verify_refuse_a_file_that_answers_otherwise_here(measure, tmp_path, capsys):
    model, (batch, *_) = zoo.scorer()
    good = Path(measure("JIT_TRACE", model, [batch], save=tmp_path / "models").artifact)
    # Other weights under a valid checksum stand for kernels that compute something else.
    wrong = shutil.copytree(good, tmp_path / "wrong")
    script = torch.jit.load(wrong / "model.pt")
    list(script.parameters())[-1].data += 0.01
    script.save(wrong / "model.pt")
    resealed(wrong)
    pytest_alma.load(wrong)  # nothing differs, so nothing is run

    statuses = [cli.main(["verify", *map(str, given)]) for given in ([good], [wrong, good], [good, tmp_path / "none"])]
    assert statuses == [0, 1, 2]
    said = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert said == ["holds", "wrong here", "holds", "holds", "unreadable"]

    stored, state = manifest.read(good), torch.get_rng_state()
    for changes, cause in [({"host": XEON}, "saved on Xeon"), ({"versions": {"torch": "2.0.0"}}, "with torch 2.0.0")]:
        for folder in (good, wrong):
            resealed(folder, **{"host": stored.host, "versions": stored.versions} | changes)
        torch.testing.assert_close(pytest_alma.load(good)(**batch), model(**batch))
        with pytest.raises(UsageError, match=f"fails its self-check: logits is off by .*{cause}"):
            pytest_alma.load(wrong)
    assert torch.equal(torch.get_rng_state(), state)

    # Without a self-check, nothing vouches for a folder on another machine or runtime.
    (good / self_check.FILE).unlink()
    for changes in ({}, {"host": XEON}, {"versions": {"torch": "2.0.0"}}, {"host": None, "measured": {}}):
        resealed(good, **{"host": stored.host, "versions": stored.versions} | changes)
        assert cli.main(["verify", str(good)]) == (2 if changes else 0)
        assert capsys.readouterr().out.startswith("unchecked: ")


def test_onnx_int8_from_a_processor_with_vnni_gets_exact_sums(measure, tmp_path, monkeypatch):
    runtime = pytest.importorskip("onnxruntime")
    model, (batch, _) = zoo.mlp()
    folder, asked = Path(measure("ONNX_INT8_DYNAMIC", model, [batch], save=tmp_path, tolerance=0.2).artifact), []

    def session(path, options, session=runtime.InferenceSession, **others):
        asked.append(options.get_session_config_entry("session.x64quantprecision"))
        return session(path, options, **others)

    monkeypatch.setattr(runtime, "InferenceSession", session)
    ryzen = Host("Linux", "Ryzen", ("avx2",))
    for host, has_vnni, exact in ((XEON, False, True), (XEON, True, False), (ryzen, False, False)):
        monkeypatch.setattr("pytest_alma.backends.shared.processor.sums_can_overflow", lambda v=has_vnni: not v)
        monkeypatch.setattr("numpy._core._multiarray_umath.__cpu_features__", {"AVX512VNNI": has_vnni})
        resealed(folder, host=host, instructions=("x86_64", "AVX2"))
        loading.opened(folder, manifest.read(folder))
        assert asked.pop() == str(int(exact))
        if host is XEON:
            exec(snippets.snippet(folder, manifest.read(folder)), {"input": batch.numpy()})
            assert asked.pop() == str(int(exact))
        else:
            assert "x64quantprecision" not in snippets.snippet(folder, manifest.read(folder))


def test_verify_makes_the_model_for_weights_and_the_check_holds_none_of_the_data(measure, tmp_path, capsys):
    source = """
import torch
class Reads(torch.nn.Linear):
    def forward(self, texts, user, mode="plain"):
        return super().forward(torch.tensor([[len(text), text.count(" "), user % 7] for text in texts]).to(self.weight))
def make():
    return Reads(3, 4)
"""
    (tmp_path / "reading.py").write_text(source)
    scope = {"__name__": "made_here"}
    exec(source, scope)
    batch = {"texts": ["a secret", "and another"], "user": 40213, "mode": "classified"}
    folder = measure("FP16", scope["make"](), [batch], save=tmp_path / "models").artifact
    stored = json.loads(Path(folder, self_check.FILE).read_text())[0]["call"]
    assert not [word for word in ("secret", "another", "40213", "classified") if word in json.dumps(stored)]
    assert cli.main(["verify", folder]) == 2
    assert cli.main(["verify", folder, f"--model={tmp_path / 'reading.py'}:make"]) == 0
    assert "Pass --model" in (said := capsys.readouterr().out)
    assert "holds: " in said


def test_generated_inputs_are_the_same_in_every_release():
    inputs = [self_check.Input("int64", (4,), 2, 9), self_check.Input("float32", (2,), -1, 1)]
    ids, values = self_check.generated(inputs, 0)
    assert (ids.tolist(), values.tolist()) == ([2, 9, 9, 2], pytest.approx([-0.6292012, -0.2952251], abs=1e-6))


torch.manual_seed(0)
TABLES = nn.ModuleList([nn.Embedding(3, 8), nn.Embedding(1000, 8)])
LAYER = nn.Linear(8, 8)


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (lambda x: LAYER(x.log()), [torch.rand(4, 8) + 0.1]),
        (lambda x: LAYER((x + 0.6).sqrt()).log(), [torch.rand(4, 8) - 0.5]),
        (lambda x: TABLES[0](x[:, 0]) + TABLES[1](x[:, 1]), [torch.tensor([[0, 999], [2, 5]])]),
        (lambda x, hidden: LAYER(x).masked_fill(hidden, -torch.inf).softmax(-1), [torch.randn(8, 8), torch.eye(8) > 0]),
        (lambda x: LAYER(x).masked_fill(torch.arange(8) < 3, -1e9), [torch.randn(4, 8)]),
        (lambda x: LAYER(x.float()) - LAYER.bias, [torch.eye(8, dtype=torch.uint8)]),
        (lambda x: (LAYER(x), torch.randn(3)), [torch.randn(1, 8)]),
        (lambda x: LAYER(x) if x.abs().max() > 10 else x[99], [torch.linspace(-12, 12, 32).reshape(4, 8)]),
    ],
    ids=["logarithm", "NaN", "categories", "mask", "masked logits", "flags", "random", "one path"],
)
def test_the_check_allows_rounding_and_notices_a_small_fault(model, inputs):
    def scaled(factor):
        def run(*given):
            first, *others = torch.utils._pytree.tree_leaves(model(*given))
            return first.where(first < -1e8, first * factor), *others

        return run

    problem = recorded(model, *inputs)
    assert problem(scaled(1 + 1e-5)) is None
    assert "is off by 0.1" in problem(scaled(1.1))
    assert "NaN" in problem(scaled(torch.nan))


def test_the_check_allows_as_much_as_the_conversion_costs_and_no_more():
    def rounded(step, offset=0.0):
        return lambda x: LAYER(((x / step + offset).round() - offset) * step)

    problem = recorded(rounded(0.2), torch.randn(16, 8), original=LAYER, precision="int8")
    assert problem(rounded(0.2, offset=0.5)) is None
    assert "is off by" in problem(lambda x: LAYER(x.clamp(-0.5, 0.5)))


def test_labels_are_compared_where_there_are_no_numbers_and_noise_is_not():
    problem = recorded(lambda x: x.argmax(-1), torch.randn(64, 8))
    assert problem(lambda x: x.argmax(-1)) is None
    assert "is off by 1" in problem(lambda x: x.argmin(-1))
    assert recorded(torch.randn_like, torch.randn(4, 8)) is None


@pytest.mark.parametrize(
    ("kind", "options", "then", "now", "vectors", "refusal"),
    [
        ("aot-inductor", {"instructions": []}, XEON, EPYC, "AVX512", None),
        ("aot-inductor", {"instructions": []}, XEON, EPYC, "AVX2", "x86_64 with AVX512"),
        ("aot-inductor", {"instructions": ["vnni", "amx_tile"]}, XEON, EPYC, "AVX512", "a processor with AMX_TILE"),
        ("tvm", {"this_processor": True}, XEON, EPYC, "AVX512", "Xeon with"),
        ("tvm", {}, XEON, msgspec.structs.replace(XEON, system="Darwin"), "AVX512", "Linux"),
        ("tensorrt", {}, with_gpu(XEON, "A10", "8.6"), with_gpu(EPYC, "A40", "8.6"), "AVX2", None),
        ("tensorrt", {}, with_gpu(XEON, "A10", "8.6"), with_gpu(XEON, "L4", "8.9"), "AVX512", "A10"),
        ("tensorrt", {"hardware_compatible": True}, *(with_gpu(XEON, "", one) for one in ("9.0", "8.6")), "AVX2", None),
        ("onnx", {}, XEON, EPYC, "DEFAULT", None),
    ],
)
def test_machine_code_needs_what_it_was_built_for(monkeypatch, kind, options, then, now, vectors, refusal):
    monkeypatch.setattr(hosts, "here", lambda _: now)
    monkeypatch.setattr(hosts, "instructions", lambda: ("x86_64", vectors))
    described = {"conversion": "", "device": "cpu", "threads": 1, "files": {}, "parameters": ()}
    builds = (Build("model", (), (), options),)
    saved = Manifest(format=kind, instructions=("x86_64", "AVX512"), host=then, builds=builds, **described)
    if refusal is None:
        assert hosts.require_fit(Path("folder"), saved) is None
    else:
        with pytest.raises(hosts.WrongMachine, match=f"holds machine code for {refusal}"):
            hosts.require_fit(Path("folder"), saved)


def test_a_file_that_cannot_be_written_fails_the_item_and_one_without_a_form_does_not(tmp_path):
    def write(error):
        def attempt(folder):
            folder.mkdir()
            raise error

        return saving.attempt(SimpleNamespace(folder=tmp_path), attempt)

    with pytest.raises(ConversionError, match="could not be saved: RuntimeError: no writer"):
        write(RuntimeError("no writer"))
    assert list(tmp_path.iterdir()) == []
    assert write(NoFile("it is code")).reason == "not saved: it is code"


@pytest.mark.slow
def test_openvinos_int8_stays_right_without_vnni(measure, tmp_path):
    pytest.importorskip("nncf")
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 64)), torch.randn(16, 128)
    result = measure("OPENVINO_INT8", model, [x], save=tmp_path / "models")
    torch.save((x, model(x).detach()), tmp_path / "call.pt")
    program = """
import sys, torch, pytest_alma
x, expected = torch.load(sys.argv[1])
print(float((pytest_alma.load(sys.argv[2])(x) - expected).norm() / expected.norm()))
"""
    command = [sys.executable, "-c", program, tmp_path / "call.pt", result.artifact]
    error = float(subprocess.check_output(command, env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}))
    assert error == pytest.approx(result.output_error, rel=0.1)
