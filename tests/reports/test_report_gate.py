"""What a reader sees of the gate, in every report."""

import csv
import io
import re
from dataclasses import replace

import pytest
from report_samples import drifted, gated, more_memory, result

from pytest_alma import cli
from pytest_alma.reports import flat, html, markdown, terminal
from pytest_alma.reports.contents import Contents
from pytest_alma.results import FigureChange, results_file

NEGATED = FigureChange("outputs", "changed", change=2.0)
TRAILER = "Alma-Accept: test_net in commit abc1234"
MEMORY = "peak memory: 100 MB -> 200 MB (+100.0%)"


def in_terminal(results):
    return " ".join(" ".join(terminal.render_comparison(results)).split())


def in_view(results):
    """The comment without its closed folds."""
    return re.sub(r"<details>.*?</details>", "", markdown.render(Contents(results)), flags=re.DOTALL)


@pytest.mark.parametrize(
    ("item", "headline", "summary", "lines"),
    [
        (
            gated(figures=(NEGATED, more_memory("changed", None))),
            "2 passed; a change in outputs, peak_memory",
            "2 unchanged; a change in outputs, peak_memory",
            ["outputs: differ by 2 (relative L2)", MEMORY],
        ),
        (
            gated(status="failed", figures=(more_memory(),)),
            "1 worse (peak_memory), 1 passed",
            "1 worse (peak_memory), 1 unchanged",
            [f"{MEMORY}, beyond gate_on's 10%"],
        ),
        (
            gated(figures=(more_memory("inconclusive"), FigureChange("p99", "incomparable", 0.1, reason="no figure"))),
            "2 passed; no decision on peak_memory, p99",
            "2 unchanged; no decision on peak_memory, p99",
            ["too noisy to hold to gate_on's 10%", ": not compared, no figure"],
        ),
        (
            gated(verdict="slower", change=-0.3, accepted=TRAILER),
            "1 accepted, 1 passed",
            "1 accepted, 1 unchanged",
            [f"accepted by {TRAILER}"],
        ),
        (
            gated(change=-0.58, loosened=("max_regression 0.05 -> 0.6",)),
            "2 passed; loosened max_regression 0.05 -> 0.6 (throughput -58.0%)",
            "2 unchanged; loosened max_regression 0.05 -> 0.6 (throughput -58.0%)",
            [],
        ),
        (
            gated(
                loosened=("gate_on p99 0.1 -> none", "gate_on peak_memory 0.1 -> 2"),
                figures=(more_memory("within", 2),),
            ),
            f"2 passed; loosened gate_on peak_memory 0.1 -> 2 ({MEMORY});"
            " loosened gate_on p99 0.1 -> none (not compared)",
            f"2 unchanged; loosened gate_on peak_memory 0.1 -> 2 ({MEMORY})",
            [],
        ),
    ],
    ids=["changed", "worse", "undecided", "accepted", "loosened", "loosened-figures"],
)
def test_a_finding_is_in_the_headline_and_in_view(item, headline, summary, lines):
    # The other item matches the pattern too, and has nothing to accept.
    results = [
        gated("AAA", accepted="--alma-accept=*", figures=(replace(more_memory("within"), name="recompiles"),)),
        item,
    ]
    page, comment, printed = html.page_data(Contents(results)), in_view(results), in_terminal(results)
    assert page["headline"] == headline
    assert comment.startswith(f"## pytest-alma: {headline}\n")
    assert printed.startswith(f"Samples/s against main: {summary}")
    for shown in (comment, printed, " ".join(page["verdicts"][0]["findings"])):
        assert [line for line in lines if line not in shown] == []
        assert "recompiles" not in shown
        assert "--alma-accept" not in shown
    assert f"| `{item.nodeid}` | 200 |" in comment


def test_a_limit_that_was_loosened_for_many_is_said_once_with_the_worst_change():
    results = [gated(f"C{n}", change=-n / 10, loosened=("max_regression 0.05 -> 0.6",)) for n in (1, 5, 2)]
    assert Contents(results).headline.endswith("0.6 (in the worst of 3 items, throughput -50.0%)")


def test_an_accepted_item_that_misses_its_own_limit_has_failed():
    results = [gated(verdict="slower", change=-0.3, status="failed", accepted=TRAILER)]
    assert Contents(results).headline == "1 failed"
    assert all(part in in_view(results) for part in ("slower, accepted", "it missed a limit"))


def test_the_comment_leads_with_the_gate_and_gives_each_throughput_once():
    judged = gated(verdict="faster", change=0.5)
    results = [replace(each, verdict="faster", comparison=judged.comparison) for each in drifted()]
    text = markdown.render(Contents(results, notices=["one was lost"]))
    assert text.index("| Benchmark |") < text.index("one was lost") < text.index("Best conversions")
    assert text.count("| 300 |") == 3
    assert text.lower().count("samples/s") == 1
    assert "FAST at batch size 8: 1.50x eager" in text
    assert "150 samples/s" in markdown.render(Contents(drifted()))


@pytest.mark.parametrize("count", [0, 1, 1000])
def test_the_comment_ends_with_its_marker_even_when_it_is_cut(count):
    text = markdown.render(Contents([result(test=f"test_{number}") for number in range(count)]))
    assert text.endswith("\n\n<!-- pytest-alma -->\n")
    assert len(text) <= markdown.MAX_CHARACTERS


def test_csv_and_junit_gain_the_findings_at_the_end():
    item = gated(figures=(more_memory(),), loosened=("max_regression 0.05 -> 0.6",), accepted=TRAILER)
    found = {
        "figures": f"{MEMORY}, beyond gate_on's 10%",
        "loosened": "max_regression 0.05 -> 0.6",
        "accepted": TRAILER,
    }
    (row,) = csv.DictReader(io.StringIO(flat.as_csv(Contents([item]))))
    first = list(row).index("inputs") + 1
    assert list(row.items())[first : first + 3] == list(flat.main_figures(item).items())[-3:] == list(found.items())
    assert not set(found) & set(flat.main_figures(gated()))


@pytest.mark.parametrize(
    ("flags", "status", "summary"),
    [([], 0, "1 unchanged; a change in peak_memory"), (["--gate-on=peak_memory=0.1"], 1, "1 worse (peak_memory)")],
)
def test_compare_shows_the_figures(tmp_path, capsys, flags, status, summary):
    files = [tmp_path / "old.json", tmp_path / "new.json"]
    for file, memory in zip(files, (100_000_000, 200_000_000), strict=True):
        file.write_text(results_file.dumps([result(peak_memory=memory)]))
    assert cli.main(["compare", *map(str, files), *flags]) == status
    printed = " ".join(capsys.readouterr().out.split())
    assert summary in printed
    assert f"EAGER: {MEMORY}" in printed
