"""`pytest-alma optimize` from end to end. tests/tasks has its parts."""

import textwrap
from pathlib import Path

import pytest
import torch
import transformers

import pytest_alma
from pytest_alma import cli
from pytest_alma.saved import loading, manifest
from pytest_alma.search import candidates
from pytest_alma.search.candidates import Candidate
from pytest_alma.tasks import plan, serving

MODELS = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(8, 4)

    def forward(self, x):
        sum(range(100_000))  # tracing leaves this behind
        return self.layer(x)

def build():
    return Net()
"""


@pytest.fixture
def optimize(tmp_path, monkeypatch, capsys, torch_as_it_was):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "nets.py").write_text(MODELS)

    def run(*arguments, among=("ONNX_CPU",)):
        monkeypatch.setattr(candidates, "_ON_A_CPU", [Candidate(name) for name in among])
        status = cli.main(["optimize", *map(str, arguments), "--device=cpu", "--threads=1"])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./absent"], "there is no folder './absent'"),
        (["nets.py"], "is not FILE.py:FUNCTION"),
        (["nets.py:bild"], "Did you mean"),
        (["nets.py:build", "--data=absent.csv"], "there is no file or folder 'absent.csv'"),
        (["nets.py:build", "--write-test=nets.py"], "overwrites nothing"),
        (["nets.py:build", "--save=."], "holds other files than a saved model"),
        (["nets.py:build", "--min-agreement=98"], "--min-agreement must be a share"),
        (["nets.py:build", "--data=nets.py"], "called on a list of texts"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_touched(optimize, tmp_path, arguments, message):
    status, printed = optimize(*arguments)
    assert status == 2
    assert message in printed
    assert {path.name for path in tmp_path.iterdir()} <= {"nets.py", "__pycache__"}
    assert (tmp_path / "nets.py").read_text() == MODELS


def test_a_file_that_refuses_what_the_model_takes_cannot_win(optimize, measure, tmp_path):
    prepared = pytest_alma.prepare("nets.py:build")
    fixed = measure("JIT_TRACE", prepared.model, prepared.batches, save=tmp_path / "models").artifact
    check = plan.of(prepared, None, 300).last_check
    assert check.finding(tmp_path / fixed, None).objection.startswith("its file refuses an input that the model takes")


def test_a_file_that_is_wrong_only_for_a_size_that_the_data_lacks_cannot_win(optimize, tmp_path, monkeypatch):
    prepared = pytest_alma.prepare("nets.py:build")
    monkeypatch.setattr(loading, "load", lambda *_: lambda x: prepared.model(x) * (1 if len(x) == 1 else torch.nan))
    sample = next(Path(__file__).parent.parent.glob("samples/**/manifest.json")).parent
    assert "far off" in plan.of(prepared, None, 300).last_check.finding(sample, None).objection


def test_a_tuple_that_may_hold_an_input_or_a_label_is_not_guessed(optimize, tmp_path):
    (tmp_path / "masked.py").write_text(MODELS.replace("self, x)", "self, x, mask=None)"))
    torch.save([(torch.ones(1, 8), torch.ones(1))], tmp_path / "batches.pt")
    status, printed = optimize("masked.py:build", "--data=batches.pt")
    assert (status, "its optional 'mask' is left out" in printed) == (2, True)


def test_a_folder_of_parts_holds_the_original_that_it_needs(measure, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(image_size=8, patch_size=4, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained(tmp_path / "vit")
    prepared = pytest_alma.prepare(tmp_path / "vit")
    folder = (
        tmp_path / measure("JIT_TRACE", prepared.model, prepared.batches, keep=["classifier"], save=tmp_path).artifact
    )
    serving.complete(folder, prepared, {})
    variables = {}
    exec("\n".join(serving.lines(folder, folder, prepared)), variables)
    right = prepared.model(**variables["inputs"]).logits
    torch.testing.assert_close(variables["model"](**variables["inputs"]).logits, right)
    assert cli.main(["verify", str(folder)]) == 0


@pytest.mark.slow
def test_a_real_classifier_from_its_name_to_a_folder_and_a_test_that_passes(optimize, run_pytest, request):
    # pytester would unload what this test imports, and compiled libraries cannot be loaded twice.
    request.getfixturevalue("pytester")._sys_modules_snapshot.restore = lambda: None
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    reviews = request.config.rootpath / "examples/reviews.tsv"
    flags = [f"--data={reviews}", "--search-time=60", "--save=fast", "--write-test=tests/test_fast.py"]
    status, printed = optimize(name, *flags)
    assert status == 0, printed
    ending, _, code = printed[printed.index("Gain:") :].partition("\n\n")
    assert "unseen texts" in ending
    variables = {}
    exec(textwrap.dedent(code.partition("\n\n")[0]).partition("searching")[0], variables)
    original = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    for texts in (["a"], ["word " * 900, "two words", "x"]):
        inputs = variables["tokenizer"](texts, padding=True, truncation=True, return_tensors="pt")
        torch.testing.assert_close(variables["model"](**inputs).logits, original(**inputs).logits, atol=1e-3, rtol=0)
    assert "tokenizer.json" in manifest.read(Path("fast")).files
    run_pytest("tests/test_fast.py", "--alma-check-only", "--alma-threads=1").assert_outcomes(passed=1)
