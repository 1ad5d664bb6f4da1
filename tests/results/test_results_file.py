"""Results, baselines and history are all read by `results_file`."""

import tracemalloc

import pytest
from report_samples import on_ranks, result

from pytest_alma import cli
from pytest_alma.errors import UsageError
from pytest_alma.results import results_file

SAMPLE = on_ranks("DDP", 1.5, peak_memory=777, machine_speed=777.5)
TEXT = results_file.dumps([SAMPLE])
JUNK = "{}," * 1_000_000 + "{}"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results.json"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (": 777,", f": {10**400},", r"out of range - at `\$.results\[0\].peak_memory`"),
        (": 30000000", f": -{10**400}", r"out of range - at `.*ranks\[0\].peak_memory`"),
        (": 777,", f": {'9' * 5000},", "out of range"),
        ("777.5", str(10**400), "out of range - at .*machine_speed"),
        ("777.5", "1e999", "out of range - at .*machine_speed"),
        ("777.5", "5e-324", "out of range - at .*machine_speed"),
        ("777.5", "NaN", r"not finite \(line 2, column \d+\)"),
        ("777.5", "777,5", r"not valid JSON: .*line 2"),
        ('"version": 1', f'"version": {10**400}', "version"),
        ('"version": 1', '"version": 2', "Upgrade pytest-alma"),
        (TEXT, " \n", "is empty"),
        (TEXT, "[" * 1_000_000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_damaged_file_is_refused_with_its_name_and_the_place(path, old, new, message):
    path.write_text(TEXT.replace(old, new))
    with pytest.raises(UsageError, match=rf"results\.json .*{message}"):
        results_file.load(path)


def test_a_huge_file_is_refused(path, capsys, monkeypatch):
    with path.open("wb") as file:
        file.truncate(results_file.MAX_BYTES + 1)
    assert cli.main(["report", str(path)]) == 2
    assert "larger than the limit of 256 MiB" in capsys.readouterr().err
    monkeypatch.setattr(results_file, "MAX_RESULTS", 1)
    path.write_text(results_file.dumps([SAMPLE] * 2))
    with pytest.raises(UsageError, match="more than 1 results"):
        results_file.load(path)


@pytest.mark.parametrize(
    "form",
    ["[JUNK]", '{"version": 1, "results": [JUNK]}', '{"version": [JUNK], "results": []}', '{"other": [JUNK', "JUNK"],
)
def test_refusing_takes_little_more_memory_than_the_file(path, form):
    path.write_text(form.replace("JUNK", JUNK))
    tracemalloc.start()
    try:
        with pytest.raises(UsageError):
            results_file.load(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * len(JUNK)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_any_log_and_any_figure_of_the_model_come_back_as_written(path, encoding):
    odd = result(log="\udc80 \U0001f600 C:\\udata caf\u00e9", output_error=1e300, metric=-1e-300)
    path.write_text(results_file.dumps([odd, SAMPLE]), encoding=encoding)
    assert results_file.read(path) == (odd, SAMPLE)
