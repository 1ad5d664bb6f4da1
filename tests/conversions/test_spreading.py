"""Which chains spread a model, and when their ranks cannot run."""

import pytest

from pytest_alma.conversions.selectors import parse
from pytest_alma.errors import Unavailable, UsageError
from pytest_alma.plugin import parallel
from pytest_alma.session.experiment import Experiment, placement_of
from pytest_alma.settings import Settings
from pytest_alma.system import machine

COMPILE = "COMPILE_INDUCTOR_DEFAULT"


@pytest.fixture
def hardware(monkeypatch):
    def has(cpus, gpus=0):
        monkeypatch.setattr(machine, "allowed_cpus", lambda: cpus)
        monkeypatch.setattr(machine, "device_count", lambda kind: {"cpu": 1, "cuda": gpus}.get(kind, 0))

    return has


@pytest.mark.parametrize("name", [f"BF16+FSDP+{COMPILE}", f"FSDP+BF16+{COMPILE}", f"BF16+{COMPILE}+FSDP"])
def test_a_model_is_cast_then_spread_then_compiled(name):
    assert parse(name).name == name
    assert [step.name for step in parse(name).steps] == ["BF16", "FSDP", COMPILE]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("DDP+FSDP", "each spread"), ("DDP+ONNX_CPU", "ONNX_CPU works in one process"), ("EXPORT+PIPELINE", "EXPORT")],
)
def test_impossible_chains_say_why(name, cause):
    with pytest.raises(UsageError, match=cause):
        parse(name)


@pytest.mark.parametrize(
    ("name", "settings", "reason", "fixable"),
    [
        ("EAGER", {}, "over 2 ranks, as in DDP$", False),
        (f"BF16+{COMPILE}", {}, f"as in BF16[+]DDP[+]{COMPILE}$", False),
        ("JIT_TRACE", {}, "JIT_TRACE works in one process only", False),
        ("DDP", {"processes": 5, "device": "cpu"}, "5 ranks need a CPU each, and this run may use 4", True),
        ("DDP", {"processes": 3}, "3 ranks need a GPU each, and this machine has 2 GPUs", True),
        ("DDP", {"device": "cuda:1"}, "from cuda:1 on", True),
        ("DDP", {"isolate": False}, "isolate=False", False),
        ("DDP", {"callers": 2}, "several callers", False),
        ("DDP", {"request_rate": 5}, "request_rate", False),
    ],
)
def test_what_ranks_cannot_do_is_a_skip(hardware, name, settings, reason, fixable):
    hardware(cpus=4, gpus=2)
    with pytest.raises(Unavailable, match=reason) as caught:
        placement_of(parse(name), Settings(**{"processes": 2, **settings}))
    assert caught.value.fixable is fixable


@pytest.mark.parametrize(("threads", "each"), [(None, 2), (8, 2), (1, 1)])
def test_ranks_divide_the_cpus_and_eager_keeps_them_all(hardware, pool, tmp_path, threads, each):
    hardware(cpus=8, gpus=4)
    settings = Settings(processes=3, threads=threads, device="cuda:1")
    with Experiment(parse("DDP"), settings, abs, [1]).packed(pool) as job:
        ranks = [job.for_rank(number, tmp_path) for number in range(3)]
        assert [(rank.device, rank.settings.threads) for rank in ranks] == [(f"cuda:{n}", each) for n in (1, 2, 3)]
        assert (job.on_one_rank().devices, job.on_one_rank().threads_per_process) == (["cuda:1"], each)
        assert (job.as_eager().has_ranks, job.as_eager().threads_per_process) == (False, threads or 8)


def test_an_item_that_died_with_its_xdist_worker_keeps_its_ranks():
    lost = parallel.lost_result("t.py::test[big-bs4-ranks2-DDP]", "gw0", None)
    assert (lost.test, lost.processes, lost.batch_size) == ("t.py::test[big]", 2, 4)


@pytest.mark.parametrize(
    ("name", "scenario", "reason"),
    [
        ("PIPELINE", "training", "PIPELINE cannot train, as each stage"),
        ("DDP", "generation", "alma.generate runs in one process"),
        ("EAGER", "generation", "alma.generate runs in one process"),
    ],
)
def test_a_scenario_that_ranks_lack_is_a_skip(name, scenario, reason):
    with pytest.raises(Unavailable, match=reason):
        _ = Experiment(parse(name), Settings(processes=2), abs, [1], scenario).placement
