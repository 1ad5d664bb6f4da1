"""What a run leaves in the folder, what it recommends, and what `load` refuses."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
import torch
import zoo

import pytest_alma
from pytest_alma.errors import UsageError
from pytest_alma.results import Result
from pytest_alma.saved import folders, manifest
from pytest_alma.search import fitness
from pytest_alma.session.artifacts import Destination
from pytest_alma.worker.observations import ModelFiles

pytestmark = pytest.mark.filterwarnings("ignore")

TESTS = """
import os, pathlib, signal, pytest, torch, pytest_alma

WEIGHT, paths = float(os.environ["WEIGHT"]), []
pytestmark = pytest.mark.conversions("JIT_TRACE")

def measure(alma):
    model, input = torch.nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    torch.nn.init.constant_(model.weight, WEIGHT)
    result = alma(model, input)
    if result.conversion != "EAGER":
        exec(result.snippet, scope := {"input": input})
        assert pytest_alma.load(result.artifact)(input) == scope["outputs"]["output"] == WEIGHT
        paths.append(result.artifact)

@pytest.fixture
def fragile():
    yield
    assert WEIGHT == 1

@pytest.mark.conversions("EAGER", "JIT_TRACE")
def test_net(alma):
    measure(alma)

def test_assertion(alma):
    measure(alma)
    assert WEIGHT == 1

def test_teardown(alma, fragile):
    measure(alma)

@pytest.mark.xfail(WEIGHT != 1, reason="", strict=True)
def test_strict_xfail(alma):
    measure(alma)

def test_cancelled(alma):
    measure(alma)
    assert os.path.isfile(os.path.join(paths[0], "model.pt"))
    if WEIGHT != 1:
        os.kill(os.getpid(), signal.SIGTERM)
"""


def weights(root):
    return {folder.name: pytest_alma.load(folder)(torch.ones(1, 1)).item() for folder in root.iterdir()}


def staged(folder, root, nodeid):
    copy = shutil.copytree(folder, folders.scratch(root) / "model")
    manifest.write(copy, msgspec.structs.replace(manifest.read(copy), nodeid=nodeid))
    return copy


@pytest.fixture
def saved(measure, tmp_path, tmp_path_factory):
    """Each test's own copy of a model that is saved once."""
    shared = tmp_path_factory.getbasetemp() / "saved-once"
    if not (shared / "JIT_TRACE").exists():
        measure("JIT_TRACE", *zoo.mlp(), save=shared)
    return shutil.copytree(shared / "JIT_TRACE", tmp_path / "models/JIT_TRACE")


def test_a_run_saves_what_passes_and_says_what_has_no_file(pytester, run_pytest, monkeypatch):
    pytester.makepyfile(test_models=TESTS)
    monkeypatch.setenv("WEIGHT", "1")
    outcome = run_pytest("--alma-save=models", "--alma-device=cpu", "-k", "test_net")
    outcome.assert_outcomes(passed=2)
    folder, entry = pytester.path / "models/test_models-test_net-JIT_TRACE", outcome.results["test_net[JIT_TRACE]"]
    assert list(folder.parent.iterdir()) == [folder] == [Path(entry["artifact"])]
    assert 'torch.jit.load("models/test_models-test_net-JIT_TRACE/model.pt")' in entry["snippet"]
    assert "unfinished" not in json.dumps(entry) + (folder / "manifest.json").read_text()
    stored = manifest.read(folder)
    assert (stored.measured["throughput"], stored.versions) == (entry["throughput"], entry["versions"])
    outcome.stdout.fnmatch_lines(["alma: test_net?EAGER? was not saved: *and weights", "alma: saved 1 model in *"])


@pytest.mark.slow
def test_only_an_item_that_passes_to_its_end_replaces_its_folder(pytester, run_pytest, monkeypatch):
    pytester.makepyfile(test_models=TESTS)
    for weight in "12":
        monkeypatch.setenv("WEIGHT", weight)
        outcome = run_pytest("--alma-save=models", "--alma-device=cpu", "-k", "JIT")
    assert outcome.ret == pytest.ExitCode.INTERRUPTED
    kept = [f"test_models-test_{name}-JIT_TRACE" for name in ("assertion", "cancelled", "strict_xfail", "teardown")]
    assert weights(pytester.path / "models") == dict.fromkeys(kept, 1) | {"test_models-test_net-JIT_TRACE": 2}
    assert [name for name, entry in outcome.results.items() if entry["artifact"]] == ["test_net[JIT_TRACE]"]
    assert f"models/{kept[3]} is left from an earlier run" in outcome.results["test_teardown[JIT_TRACE]"]["notes"]
    left = [f"alma: models/{name} is left from an earlier run" for name in kept]
    outcome.stdout.fnmatch_lines([*left, "alma: saved 1 model in *"], consecutive=True)


def test_a_model_that_could_not_be_recommended_is_not_saved(saved, tmp_path):
    destination = Destination.of("models", tmp_path)
    rough = Result("JIT_TRACE", "JIT_TRACE", "success", output_error=0.2)
    result = destination.publish(destination.stage(ModelFiles(tmp_path / "draft"), rough))
    assert (result.artifact, list(saved.parent.iterdir())) == (None, [saved])
    assert result.notes == (
        "not saved: its error is above 0.05; to save it, set tolerance, or a metric with max_metric_drop",
        "models/JIT_TRACE is left from an earlier run",
    )


@pytest.mark.parametrize(("earlier", "later", "replaces"), [(None, None, True), (5.0, 7.0, True), (5.0, None, False)])
def test_a_model_that_was_only_checked_does_not_replace_one_that_passed_its_whole_test(
    saved, tmp_path, earlier, later, replaces
):
    destination = Destination.of("models", tmp_path)
    for throughput, error in ((earlier, 0.01), (later, 0.02)):
        draft = ModelFiles(shutil.copytree(saved, tmp_path / "draft"))
        result = Result("JIT_TRACE", "JIT_TRACE", "success", throughput=throughput, output_error=error)
        result = destination.publish(destination.stage(draft, result))
    assert manifest.read(saved).measured["output_error"] == (0.02 if replaces else 0.01)
    assert replaces or result.notes[0].startswith("not saved: --alma-check-only skips the rest of the test")


def test_a_metric_that_ran_on_other_builds_is_not_claimed_for_the_file(measure, tmp_path):
    model, (batch, _) = zoo.mlp()
    result = measure("JIT_TRACE", model, [batch], metric=lambda m: m(batch[:3]).sum(), min_metric=-1e9, save=tmp_path)
    assert result.metric is not None
    assert "metric" not in manifest.read(Path(result.artifact)).measured
    assert "is not this file's" in result.notes[-1]
    rough = replace(result, output_error=0.2)
    assert (fitness.objection(rough), fitness.objection_to_file(rough).remedy) == (None, "dynamic_shapes=True")


def test_a_name_belongs_to_one_node_id(saved, tmp_path):
    text, vision = (f"{package}/test_m.py::test[X]" for package in ("text", "vision"))

    def names(root, nodeids, others=()):
        root = tmp_path / root
        return {one: folders.publish(staged(saved, root, one), root, one, others).name for one in nodeids}

    both = names("a", [text, vision], [text, vision])
    assert names("b", [vision], [text, vision]) == {vision: both[vision]} != {vision: both[text]}
    assert "test_m-test-X" not in both.values()
    assert names("b", [text, vision]) == both
    # Runs that each collect only one of them, and a later run of both.
    apart = {text: "test_m-test-X", vision: both[vision]}
    assert names("c", [text, vision]) == apart == names("c", [vision, text], [text, vision])
    (tmp_path / "c" / both[vision]).rename(tmp_path / "c/test_m-test-X.2")
    assert names("c", [vision]) == {vision: "test_m-test-X.2"}


@pytest.mark.slow
def test_a_model_that_misses_a_limit_is_not_saved(measure, tmp_path):
    with pytest.raises(pytest_alma.LimitExceeded):
        measure("JIT_TRACE", *zoo.mlp(), timed=True, min_throughput=1e15, save=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_path_that_cannot_be_a_folder_stops_the_run_at_its_start(pytester, run_pytest):
    pytester.makefile(".txt", taken="")
    outcome = run_pytest("--alma-save=taken.txt")
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    outcome.stderr.fnmatch_lines(["*--alma-save: *taken.txt is a file. Name a folder."])


def test_a_folder_is_not_lost_to_a_failed_move_and_is_kept_if_the_user_added_to_it(saved):
    root = saved.parent
    with pytest.raises(FileNotFoundError):
        folders.publish(root / "missing", root, "JIT_TRACE")
    assert list(root.iterdir()) == [saved]
    new = staged(saved, root, "JIT_TRACE")
    (saved / "tokenizer.json").write_text("{}")
    assert folders.publish(new, root, "JIT_TRACE") == saved
    assert [path.parent.name for path in root.glob("*/tokenizer.json")] == ["JIT_TRACE.outdated-1"]


def test_the_next_run_clears_up_after_one_that_was_killed(tmp_path):
    program = """
import os, pathlib, signal, sys
from pytest_alma.saved import folders
(folders.scratch(pathlib.Path(sys.argv[1])) / "manifest.json").write_text("{")
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == -9
    assert [name.startswith(".alma-unfinished") for name in os.listdir(tmp_path)] == [True]
    folders.sweep(tmp_path)
    assert os.listdir(tmp_path) == []


def test_a_damaged_folder_or_another_runtime_gets_a_clear_error(saved, tmp_path):
    def edited(**changes):
        return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    def halved(path):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    cases = [
        ("model.pt", halved, "model.pt is not the file that was saved"),
        ("model.pt", Path.unlink, "model.pt cannot be read"),
        ("manifest.json", halved, "manifest.json is damaged"),
        ("manifest.json", Path.unlink, "is no saved model"),
        ("manifest.json", edited(parameters=[]), "has been changed since it was saved"),
        ("manifest.json", edited(pytest_alma_manifest=3), "has version 3.*Upgrade"),
        ("manifest.json", edited(pytest_alma_manifest="1"), "is damaged: Expected `int`"),
        ("manifest.json", edited(versions={"torch": "99.0"}), "saved with torch 99.0.*pip install torch==99.0"),
    ]
    for number, (name, damage, message) in enumerate(cases):
        copy = shutil.copytree(saved, tmp_path / str(number))
        damage(copy / name)
        with pytest.raises(UsageError, match=message):
            pytest_alma.load(copy)
    for path, message in [(saved.parent, "Pass one of them"), (saved / "model.pt", "is a file"), (None, "is None")]:
        with pytest.raises(UsageError, match=message):
            pytest_alma.load(path)

    file = saved / "manifest.json"
    edited(versions={"torch": "2.0.0"})(file)
    file.write_text(json.dumps(json.loads(file.read_text()), indent=4), encoding="utf-8-sig", newline="\r\n")
    model, (batch, _) = zoo.mlp()
    with pytest.warns(UserWarning, match="saved with torch 2.0.0.*may differ"):
        torch.testing.assert_close(pytest_alma.load(saved)(batch), model(batch))


def test_an_archive_with_a_pickled_object_is_refused(measure, tmp_path):
    folder = Path(measure("EXPORT", *zoo.mlp(), save=tmp_path / "models").artifact)
    torch.save(torch.nn.ReLU(), tmp_path / "object.pt")
    with zipfile.ZipFile(folder / "model.pt2", "a") as archive:
        archive.write(tmp_path / "object.pt", "model/data/sample_inputs/other.pt")
    stored = msgspec.structs.replace(manifest.read(folder), files=manifest.checksums(folder))
    manifest.write(folder, manifest.sealed(stored))
    with pytest.raises(UsageError, match="holds pickled objects"):
        pytest_alma.load(folder)
