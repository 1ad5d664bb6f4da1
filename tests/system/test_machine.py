import pytest
import torch

from pytest_alma import cli
from pytest_alma.conversions import availability
from pytest_alma.conversions.selectors import parse
from pytest_alma.errors import Unavailable
from pytest_alma.system import machine


def with_devices(monkeypatch, **counts):
    monkeypatch.setattr(machine, "device_count", lambda kind: {"cpu": 1, **counts}.get(kind, 0))


def with_versions(monkeypatch, **versions):
    real = machine.installed_version
    monkeypatch.setattr(machine, "installed_version", lambda name: versions[name] if name in versions else real(name))


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("4:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 3),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_the_thread_count_keeps_to_the_containers_quota(tmp_path, monkeypatch, membership, files, cpus):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    groups = list(machine.control_groups(tmp_path))
    monkeypatch.setattr(machine, "control_groups", lambda: groups)
    monkeypatch.setattr(machine, "allowed_cores", lambda: list(range(64)))
    assert machine.allowed_cpus() == cpus


def test_a_conversion_moves_to_a_device_that_it_supports_and_says_so(monkeypatch):
    with_devices(monkeypatch, cuda=1)
    assert availability.place(parse("EAGER")) == availability.Placement("cuda")
    assert availability.place(parse("ONNX_CPU")) == availability.Placement(
        "cpu", "ran on cpu, because it does not support cuda"
    )
    with pytest.raises(Unavailable, match="allow_device_override is false"):
        availability.place(parse("ONNX_CPU"), allow_override=False)


@pytest.mark.parametrize("name", ["EAGER", "ONNX_CPU"])
def test_an_absent_device_never_becomes_the_cpu(monkeypatch, name):
    with_devices(monkeypatch, cuda=1)
    with pytest.raises(Unavailable, match="cuda:1 was asked for"):
        availability.place(parse(name), "cuda:1")


@pytest.mark.parametrize("has_memory", [True, False])
def test_mps_counts_only_if_it_can_hold_a_tensor(monkeypatch, has_memory):
    def ones(*_, device, **__):
        if device == "mps" and not has_memory:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 0 bytes)")
        return torch.zeros(1)

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    assert machine.device_count.__wrapped__("mps") == has_memory


def test_a_missing_package_or_compiler_comes_with_its_install_command(monkeypatch):
    with_devices(monkeypatch)
    with_versions(monkeypatch, onnxruntime=None)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(Unavailable, match=r'needs onnxruntime: pip install "pytest-alma\[onnx\]"'):
        availability.place(parse("ONNX_CPU"))
    with pytest.raises(Unavailable, match=r"needs a C\+\+ compiler: apt install"):
        availability.place(parse("COMPILE_INDUCTOR_DEFAULT"))


@pytest.mark.parametrize(
    ("name", "unsuited", "suited", "fix"),
    [
        ("JAX", "2.13.0+cpu", "2.12.1", '"torch<2.13" "pytest-alma[jax]"'),
        ("EXECUTORCH", "2.9.1", "2.13.0+cpu", '"torch>=2.12" "pytest-alma[executorch]"'),
    ],
)
def test_a_torch_that_a_runtime_cannot_use_is_a_skip_with_the_fix(monkeypatch, name, unsuited, suited, fix):
    with_devices(monkeypatch)
    with_versions(monkeypatch, torch=unsuited, torchax=None, executorch=None)
    with pytest.raises(Unavailable) as skip:
        availability.place(parse(name))
    assert str(skip.value) == f"does not work with torch {unsuited}: pip install {fix}"
    with_versions(monkeypatch, torch=suited, torchax="0.0.13", jax="0.10.2", executorch="1.5.1")
    assert availability.place(parse(name)).device == "cpu"


def test_a_version_outside_the_tested_range_is_named(monkeypatch):
    assert availability.untested_versions(parse("ONNX_CPU"), "cpu") == ""
    with_versions(monkeypatch, onnxruntime="9.0")
    assert "onnxruntime 9.0 is outside the range that this step was written for" in availability.untested_versions(
        parse("ONNX_CPU"), "cpu"
    )


def test_list_says_what_runs_here(monkeypatch, capsys):
    with_devices(monkeypatch)
    assert cli.main(["list", "onnx_cpu", "5"]) == 0
    _, onnx, graphs = (" ".join(line.split()) for line in capsys.readouterr().out.splitlines())
    assert onnx == "2 ONNX_CPU cpu onnxruntime,onnx runs on cpu"
    assert graphs == "5 COMPILE_CUDAGRAPHS cuda - needs a CUDA device, and this machine has none"
    assert cli.main(["list", "EAGR"]) == 2
