import json
import logging
import sys

import nbformat
import pytest
import torch
import zoo
from nbclient import NotebookClient
from torch import nn

from pytest_alma import (
    BenchmarkConfig,
    ConversionError,
    ConversionOption,
    benchmark_model,
    display_all_results,
    load_model,
    parse_benchmark_args,
    save_dict_to_json,
    setup_device,
    setup_logging,
)
from pytest_alma.api.benchmarking import entry_of
from pytest_alma.errors import UsageError
from pytest_alma.results import Result

ALMA_TORCH_KEYS = {
    *("device", "total_elapsed_time", "total_inference_time", "total_samples"),
    *("batch_size", "throughput", "data_dtype", "status"),
}


class Unscriptable(nn.Module):
    def forward(self, x, *rest):
        assert (x == torch.arange(8)).all(), "the sample's real values"
        return x * 2


def test_an_alma_torch_script_runs(tmp_path, capsys):
    config = {
        "n_samples": 256,
        "batch_size": 16,
        "device": torch.device("cpu"),
        "multiprocessing": True,
        "fail_on_error": False,
        "allow_device_override": False,
        "allow_cuda": False,
        "allow_mps": False,
        "non_blocking": True,
        "max_time": 0.1,
    }
    results = benchmark_model(lambda: Unscriptable(), config, [0, "torch_script", 5], data=torch.arange(8.0))

    eager, scripted, graphs = (results[name] for name in ("EAGER", "TORCH_SCRIPT", "COMPILE_CUDAGRAPHS"))
    assert eager.keys() >= ALMA_TORCH_KEYS
    assert (eager["status"], eager["batch_size"], eager["data_dtype"]) == ("success", 16, "torch.float32")
    assert eager["total_samples"] >= 256
    assert (scripted["status"], graphs["status"]) == ("error", "skipped")
    assert "TORCH_SCRIPT failed" in scripted["error"]
    assert "Traceback" in scripted["traceback"]
    assert "[1/3] EAGER: " in capsys.readouterr().err

    def shown(**options):
        lines = []
        display_all_results(results, display_function=lines.append, **options)
        return "\n".join(lines)

    assert "TORCH_SCRIPT" in shown()
    assert "Traceback" not in shown()
    assert "Traceback" in shown(include_traceback_for_errors=True)
    assert "TORCH_SCRIPT" not in shown(include_errors=False)
    save_dict_to_json(results, "out.json", tmp_path / "new")
    assert json.loads((tmp_path / "new/out.json").read_text()) == results


def test_an_error_raises_by_default_and_a_generator_serves_every_conversion():
    config = BenchmarkConfig(multiprocessing=False, max_time=0.05)
    model, batches = zoo.mlp()
    results = benchmark_model(model, config, ["EAGER", "JIT_TRACE"], data_loader=iter(batches))
    assert [entry["batch_size"] for entry in results.values()] == [4, 4]
    with pytest.raises(ConversionError, match="TORCH_SCRIPT"):
        benchmark_model(Unscriptable(), config, "TORCH_SCRIPT", data=torch.arange(8.0))


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({"batchsize": 3}, {}, "Did you mean 'batch_size'"),
        ({"n_samples": 0}, {}, "at least 1"),
        ({}, {}, "pass data="),
        ({}, {"conversions": [], "data": torch.ones(1)}, "empty"),
    ],
)
def test_bad_arguments(config, arguments, message):
    with pytest.raises(UsageError, match=message):
        benchmark_model(nn.ReLU(), config, **arguments)


UNGUARDED = """
import torch
from pytest_alma import benchmark_model
print("top level")
class Net(torch.nn.Module):
    def forward(self, x):
        return x + 1
print(benchmark_model(Net(), {"max_time": 0.1}, ["TORCH_SCRIPT"], data=torch.ones(3))["TORCH_SCRIPT"]["status"])
"""


def test_a_script_needs_no_main_guard(pytester):
    assert pytester.run(sys.executable, pytester.makepyfile(UNGUARDED)).outlines == ["top level", "success"]


@pytest.mark.slow
def test_a_notebook():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(UNGUARDED)])
    outputs = NotebookClient(notebook, timeout=300).execute().cells[0].outputs
    assert "".join(output.text for output in outputs if output.name == "stdout") == "top level\nsuccess\n"


def test_an_entry_does_not_name_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    text = "cannot read /home/ada/weights.pt"
    entry = entry_of(Result("EAGER", "EAGER", "error", reason=text, log=text), text)
    assert {entry[name] for name in ("reason", "log", "error", "traceback")} == {"cannot read ~/weights.pt"}


def test_a_script_with_alma_torchs_helpers_runs(tmp_path, monkeypatch):
    weights = nn.Linear(4, 2).state_dict()
    torch.save(weights, tmp_path / "net.pt")
    flags = "--conversions 0,OPTIMIM_QUANTO_Wf8E5M2+COMPILE_CUDAGRAPHS --n-samples 8 --batch-size 4 --no-cuda"
    monkeypatch.setattr(sys, "argv", ["script.py", *flags.split(), f"--model-path={tmp_path}/net.pt"])
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)

    setup_logging(log_file=tmp_path / "log", level="INFO")
    logging.info("starting")
    args, conversions = parse_benchmark_args()
    device = setup_device(None, allow_cuda=not args.no_cuda, allow_mps=False)
    model = load_model(args.model_path, device, logger=logging, modelArchitecture=lambda: nn.Linear(4, 2))
    config = BenchmarkConfig(
        n_samples=args.n_samples, batch_size=args.batch_size, device=device, allow_device_override=False, max_time=0.1
    )
    results = benchmark_model(model, config, conversions, data=torch.ones(4))

    assert {name: entry["status"] for name, entry in results.items()} == {
        "EAGER": "success",
        "OPTIMUM_QUANTO_Wf8E5M2+COMPILE_CUDAGRAPHS": "skipped",
    }
    assert (results["EAGER"]["batch_size"], device, args.conversions) == (4, torch.device("cpu"), conversions)
    assert torch.equal(model.weight, weights["weight"])
    assert "starting" in (tmp_path / "log").read_text()
    logging.root.handlers[-1].close()


def test_load_model_takes_torchscript_and_refuses_weights_that_do_not_fit(tmp_path):
    model, x = nn.Linear(4, 2), torch.ones(4)
    torch.jit.script(model).save(tmp_path / "scripted.pt")
    assert torch.equal(load_model(tmp_path / "scripted.pt", "cpu")(x), model(x))
    torch.save({"weight": model.weight}, tmp_path / "part.pt")
    with pytest.raises(RuntimeError, match="bias"):
        load_model(tmp_path / "part.pt", "cpu", modelArchitecture=lambda: nn.Linear(4, 2))


def test_an_option_can_ask_for_a_device():
    elsewhere = ConversionOption(mode="EAGER", device_override="XPU")
    entry = benchmark_model(nn.ReLU(), {"device": "cpu"}, [elsewhere], data=torch.ones(2))["EAGER"]
    assert entry["status"] == "skipped"
    assert "xpu" in entry["error"].lower()
    with pytest.raises(UsageError, match="EAGER is listed for two devices"):
        benchmark_model(nn.ReLU(), None, [elsewhere, "EAGER"], data=torch.ones(2))
