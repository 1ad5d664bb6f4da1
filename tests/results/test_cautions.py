import json
from dataclasses import replace

from pytest_alma.results import Result, cautions, results_file
from pytest_alma.results.cautions import Caution


def test_a_file_with_only_the_words_gets_their_kinds(tmp_path):
    warnings = ["noisy: only 2 rounds", "unstable: throughput moved", "other processes used 1.0 of the 2 CPUs"]
    entry = {"nodeid": "a", "conversion": "EAGER", "status": "success", "warnings": warnings}
    path = tmp_path / "old.json"
    path.write_text(json.dumps({"version": 1, "results": [{**entry, "notes": ["chose batch size 8: best", "hello"]}]}))
    (result,) = results_file.read(path)
    assert [c.kind for c in result.cautions] == ["searched-batch-size", "note", "noisy", "unstable", "disturbed"]
    assert result.warnings == tuple(warnings)


def test_stored_kinds_outrank_the_words(tmp_path):
    found = [Caution(cautions.NOTE, "chose batch size by the moon"), Caution("from-the-future", "new")]
    path = tmp_path / "new.json"
    path.write_text(results_file.dumps([Result("a", "EAGER", "success", cautions=found)]))
    (result,) = results_file.read(path)
    assert (list(result.cautions), len(result.notes), result.warnings) == (found, 2, ())


def test_the_words_follow_the_cautions():
    twice = [Caution(cautions.NOISY, "noisy"), Caution(cautions.SAVED, "saved")] * 2
    result = Result("a", "EAGER", "success", cautions=twice)
    assert (result.warnings, result.notes) == (("noisy",), ("saved",))
    assert results_file.decode(results_file.encode(result)) == result
    assert replace(result, cautions=()) == Result("a", "EAGER", "success")
