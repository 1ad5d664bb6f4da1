import csv
import io
import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from report_samples import HOSTILE, MACHINE, everywhere, result, slower

from pytest_alma.errors import UsageError
from pytest_alma.reports import markdown, outputs, terminal
from pytest_alma.reports.contents import Contents, merge
from pytest_alma.reports.text import printable
from pytest_alma.results import Comparison, Interval, Latency, Round

OUR_TAGS = {"h2", "h3", "p", "blockquote", "strong", "em", "code", "pre", "ul", "li", "details", "summary"}
OUR_TAGS |= {"table", "thead", "tbody", "tr", "th", "td"}


def written(name, results, **others):
    return outputs.FORMATS[name](Contents(results, **others))


class Rendered(HTMLParser):
    """Markdown as a browser would get it."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.open, self.code, self.prose = [], [], [], ""
        self.feed(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(source))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.open.append(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        if "code" in self.open:
            self.code.append(data)
        else:
            self.prose += data


def test_markdown_puts_verdicts_first_and_folds_the_rest():
    text = written("md", [result(verdict="unchanged"), slower()], notices=["one benchmark was lost"])
    top = text.partition("<details")[0]
    assert top.startswith("## pytest-alma: 1 slower, 1 passed")
    assert "one benchmark was lost" in top
    assert "| `test_m.py::test_net[JIT_TRACE]` | 100 | 80.0 | -20.0% | -23.0% to -17.0% | **slower** |" in top
    assert "EAGER" not in top
    assert "| `aten::addmm` | 1.00 ms | 3.00 ms | +2.00 ms | 2 -> 6 |" in text


def test_a_failed_run_never_gets_a_green_headline():
    assert written("md", [result()], run_failed=True).startswith("## pytest-alma: 1 passed; the run failed")


PIECES = [*"`|\\<>&*_~[]()!#@:$ \nax", "www.x.org", "http://x.org", "</code>", "<b>", "```"]


@given(st.just(HOSTILE) | st.lists(st.sampled_from(PIECES), min_size=1).map("".join))
def test_any_text_stays_text_in_markdown(text):
    results = everywhere(text)
    page, harmless = Rendered(written("md", results, notices=[text])), Rendered(written("md", everywhere("x")))
    assert set(page.tags) <= OUR_TAGS
    assert not page.open
    assert page.tags.count("td") == harmless.tags.count("td")
    assert printable(results[1].nodeid) in page.code
    assert not any(active in page.prose for active in ("@", "://", "www.", "$"))


def test_markdown_has_a_saved_models_snippet_in_place_of_its_recipe():
    text = written("md", [result("EXPORT", recipe="convert()", snippet="run()")])
    assert "```python\nrun()\n```" in text
    assert "convert()" not in text


def test_a_recipe_cannot_leave_its_fence():
    assert "h1" not in Rendered(written("md", [result("EXPORT", recipe="```\n# title")])).tags


def test_markdown_fits_into_a_comment_and_keeps_the_worst():
    results = [result(test=f"test_{number}", verdict="inconclusive") for number in range(3000)]
    text = written("md", [*results, slower(), result("BAD", None, status="error", reason="it crashed")])
    assert len(text) <= markdown.MAX_CHARACTERS
    assert all(part in text for part in ("**slower**", "it crashed", "does not fit"))
    assert not Rendered(text).open


def test_csv_has_one_row_per_result_with_plain_numbers():
    first, second = csv.DictReader(io.StringIO(written("csv", [result("X", None, status="skipped"), slower()])))
    assert (first["throughput"], first["change"], first["change_low"]) == ("80.0", "-0.2", "-0.23")
    assert (second["status"], second["throughput"], second["rank"]) == ("skipped", "", "")


@pytest.mark.parametrize("text", ["=1+1", "+1+1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", "  =1", 'a",=1\n=2'])
def test_csv_holds_no_formula(text):
    rows = list(csv.reader(io.StringIO(written("csv", everywhere(text)))))
    assert len(rows) == 5
    numbers = {"-0.2", "-0.23", "-0.17"}
    assert not [c for row in rows for c in row if c.lstrip().startswith(tuple("=+-@")) and c not in numbers]


def test_bencher_gets_values_with_bounds_and_nanoseconds():
    document = json.loads(written("bencher", [result(), result("BAD", status="error")]))
    assert list(document) == ["test_m.py::test_net[EAGER]"]
    measures = document["test_m.py::test_net[EAGER]"]
    assert measures["throughput"] == {"value": 100, "lower_value": 99, "upper_value": 101}
    assert measures["latency"] == {"value": pytest.approx(8e7)}


def test_bencher_v1_tells_a_tests_items_apart_by_parameters():
    results = [result(prefix=f"bs{size}-", batch_size=size) for size in (1, 8)]
    small, large = json.loads(written("bencher-v1", results))["test_m.py::test_net"]
    assert small["parameters"] == {"conversion": "EAGER", "batch_size": 1, "callers": 1}
    assert large["parameters"]["batch_size"] == 8
    assert set(small["measures"]["latency"]) == {"value", "p50", "p90", "p99"}


def test_bencher_names_stay_distinct_and_within_its_limit():
    results = [result(test="x" * 2000 + end) for end in "ab"] + [result(), result(threads=2)]
    names = json.loads(written("bencher", results))
    assert len(names) == 4
    assert max(map(len, names)) == 1024


def test_github_action_benchmark_gets_a_list_of_throughputs():
    (entry,) = json.loads(written("github-action-benchmark", [result(test="a`|<b>"), result("X", None)]))
    assert (entry["unit"], entry["value"], entry["range"]) == ("samples/s", 100, "\u00b1 1.00")
    assert not set("`|<>") & set(entry["name"])
    assert MACHINE.cpu in entry["extra"]


def test_the_page_holds_hostile_text_only_as_data():
    page = written("html", everywhere(HOSTILE), notices=[HOSTILE])
    assert page.count("<script") == page.count("</script") == 2
    assert "<img" not in page


figures = st.none() | st.floats(allow_nan=False, allow_infinity=False)
intervals = st.none() | st.builds(Interval, *[st.floats(allow_nan=False, allow_infinity=False)] * 2)
odd_results = st.builds(
    lambda name, speed, **fields: replace(result(name, None, **fields), throughput=speed),
    st.sampled_from(["EAGER", "X", ""]),
    figures,
    status=st.sampled_from(["success", "failed", "error", "skipped"]),
    verdict=st.sampled_from([None, "slower", "new"]),
    comparison=st.none() | st.builds(Comparison, st.just("main"), st.just(0.05), change=figures, interval=intervals),
    latency=st.none() | st.just(Latency(0, 0, 0, 0)) | st.builds(Latency, *[st.floats(-1e200, 1e200)] * 4),
    rounds=st.none() | st.lists(st.builds(Round, st.just(1), st.just(0), figures, figures), max_size=2).map(tuple),
    machine=st.sampled_from([None, MACHINE]),
    **dict.fromkeys(("speedup", "output_error", "conversion_time", "error_budget", "machine_speed"), figures),
    **dict.fromkeys(("metric", "reference_metric", "metric_limit"), figures),
    **dict.fromkeys(("speedup_interval", "throughput_interval"), intervals),
    **dict.fromkeys(("batch_size", "peak_memory", "eager_peak_memory"), st.none() | st.integers(-1, 2**64)),
    **dict.fromkeys(("device", "source"), st.none()),
)


@settings(suppress_health_check=[HealthCheck.too_slow], max_examples=100)
@given(st.lists(odd_results, max_size=4))
def test_every_format_takes_whatever_a_valid_file_may_hold(results):
    contents = merge(results)
    assert all(render(contents) for render in outputs.FORMATS.values())
    assert terminal.render(results)
    assert terminal.render(results, brief=True)
    assert bool(terminal.render_comparison(results)) == any(each.verdict for each in results)


@pytest.mark.parametrize(
    ("text", "name", "path"),
    [
        ("out/r.HTML", "html", "out/r.HTML"),
        ("bencher-v1:r.json", "bencher-v1", "r.json"),
        ("markdown:a:b", "md", "a:b"),
        (r"C:\out\r.csv", "csv", r"C:\out\r.csv"),
        (r"json:C:\out\r.txt", "json", r"C:\out\r.txt"),
        ("./12:30.json", "json", "12:30.json"),
    ],
)
def test_the_format_is_named_or_follows_from_the_suffix(text, name, path):
    assert outputs.parse(text, Path()) == outputs.Output(name, Path(path))


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["r.txt"], "cannot tell the format of r.txt"),
        (["bencer:r.json"], "Did you mean 'bencher'"),
        (["html:"], "names no file"),
        (["html:new/"], "it is a folder"),
        (["file/r.json"], "cannot write"),
        (["x" * 300 + ".json"], "cannot write"),
        (["r.json", "bencher:./r.json"], "it is also the json output"),
        (["json:file"], "it is also the baseline"),
    ],
)
def test_a_bad_output_is_refused_and_nothing_is_created(tmp_path, texts, message):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=message):
        outputs.checked(texts, tmp_path, {tmp_path / "file": "the baseline"})
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
