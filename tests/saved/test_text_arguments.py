"""The value of a text argument may be a secret."""

import pytest
import torch

from pytest_alma.gate.baseline import entries
from pytest_alma.jobs.calls import Call
from pytest_alma.results import Result, texts
from pytest_alma.worker import arguments

TESTS = """
import os, pytest, torch

KEY, PIN, DEFAULT = os.environ["SECRETS"].split()

class Net(torch.nn.Linear):
    def forward(self, x, key, options=None, token=DEFAULT):
        if options["refuse"]:
            print(f"signing in with {token}")
            raise ValueError(f"{key} and {options['pin']!r} were refused")
        return super().forward(x)

@pytest.mark.conversions("JIT_TRACE")
@pytest.mark.parametrize("refuse", [False, True])
def test_net(alma, refuse):
    model, x, options = Net(4, 4), torch.ones(2, 4), {"pin": PIN, "refuse": refuse}
    alma(model, x, KEY, options=options)

@pytest.mark.conversions("BF16+EAGER")
def test_weights(alma):
    alma(Net(4, 4), torch.ones(2, 4), key=KEY, options={"pin": PIN.encode(), "refuse": False})
"""


@pytest.mark.slow
def test_no_value_is_written_anywhere(pytester, run_pytest, monkeypatch):
    secrets = ["SECRET_KEY-0123456789-0123456789-0123", "SECRET_1", "SECRET_DEFAULT"]
    monkeypatch.setenv("SECRETS", " ".join(secrets))
    pytester.makepyfile(TESTS)
    reports = [f"--alma-output=out/report.{kind}" for kind in ("json", "html", "md", "csv")]
    outcome = run_pytest(
        "--alma-save=out/models", "--alma-device=cpu", "--junitxml=out/junit.xml", "--alma-report", *reports
    )
    outcome.assert_outcomes(passed=2, failed=1)
    refused = outcome.results["test_net[True-JIT_TRACE]"]
    assert "<key> and '<options>' were refused" in refused["reason"]
    assert "signing in with <token>" in refused["log"]
    files = [file for file in (pytester.path / "out").rglob("*") if file.is_file()]
    assert sum(file.name == "manifest.json" for file in files) == 2
    assert [file for file in files if b"SECRET_" in file.read_bytes()] == []
    assert "SECRET_" not in str(outcome.stdout)


@pytest.mark.parametrize("value", ["fast", "", 'it\'s a="b"\n', b"\xff", "é"])
def test_short_texts_are_told_apart_and_match_a_baseline_that_holds_them_whole(value):
    def described(text):
        found = arguments.described([Call((torch.ones(1), {"a=b": text}), {"mode": text})])
        return Result("", "", "success", arguments=found)

    stored = Result("", "", "success", arguments=(f"#2['a=b']={value!r}", f"mode={value!r}"))
    assert entries.mismatches(stored, described(value)) == {}
    changed = entries.mismatches(stored, described("slow"))["arguments"]
    assert f"={value!r}" not in changed
    assert "slow" not in changed


@pytest.mark.parametrize(
    ("value", "message", "shown"),
    [
        ("a", "a guard failed: key == 'a'", "a guard failed: key == '<key>'"),
        ("hunter", "no hunter among hunters", "no <key> among hunters"),
        ("0123456789-abcdefgh", "it was 0123456789-abc...", "it was <key>..."),
        ("first line\nsecond line", "second line, 'first line\\nsecond line'", "<key>, '<key>'"),
        (b"\xffpin", "got b'\\xffpin'", "got b'<key>'"),
    ],
)
def test_a_message_names_the_argument_in_place_of_its_value(value, message, shown):
    assert texts.masked(message, dict.fromkeys(texts.spellings(value), "key")) == shown
