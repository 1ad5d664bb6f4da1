"""The HTML page in a real browser."""

import itertools
import math
import random
import shutil
from dataclasses import replace

import pytest
from report_samples import (
    HOSTILE,
    REAL_FILE,
    at_commit,
    by_shape,
    cautioned,
    classifier,
    drifted,
    everywhere,
    gated,
    generated,
    more_memory,
    paired,
    result,
    scored,
    serving,
    slower,
    trained,
)

from pytest_alma.reports import html
from pytest_alma.reports.contents import Contents, merge
from pytest_alma.reports.text import printable
from pytest_alma.results import Comparison, Interval, cautions, results_file

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "these tests need Chromium on PATH (apt-get install chromium)"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. The test fails if the page logs an error or asks for any other file."""
    complaints, pages = [], []

    def open_page(contents, **options):
        path = tmp_path / "report.html"
        path.write_text(html.render(contents), encoding="utf-8")
        page = browser.new_page(offline=True, **options)
        pages.append(page)
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or complaints.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert complaints == []


def everything():
    crashed = result("ONNX_CPU", None, status="error", reason="it crashed", log="line one\nSegmentation fault")
    loads = [result(test="test_a.py::test_load", prefix=f"callers{n}-", callers=n, throughput=90.0 * n) for n in (1, 4)]
    past = [at_commit(number, result("JIT_TRACE"))[0] for number in range(3)]
    now = at_commit(3, slower(), crashed, *loads, *results_file.read(REAL_FILE))
    return replace(merge(past + now), notices=["one benchmark was lost"])


def unfold(page):
    while page.locator("details:not([open])").count():
        page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def column(page, index):
    return page.locator(f"#results tbody td:nth-child({index})").all_inner_texts()


def test_every_part_is_drawn(show):
    page = show(everything())
    unfold(page)
    shown = page.inner_text("main")
    parts = ["Speed-up over eager", "Speed against output error", "Latency per call", "Conversion time", "Peak memory"]
    parts += [
        f"{figure} against {sweep}" for figure in ("Throughput", "Latency") for sweep in ("batch size", "callers")
    ]
    parts += ["Throughput against origin/main", "aten::addmm", "Segmentation fault", "one benchmark was lost"]
    parts += ["-20.0% from 03030303", "Some CPU", "torch 2."]
    assert [part for part in parts if part not in shown] == []
    assert not any(word in page.inner_html("main") for word in ("NaN", "undefined", "Infinity", "[object"))
    assert page.locator("svg:not(:has(circle))").count() == 0


def test_the_gates_findings_are_in_view_and_a_doubtful_run_is_hollow(show):
    past = at_commit(0, result(throughput=20.0, **cautioned(disturbed="busy")))
    accepted = gated("EXPORT", "slower", -0.3, accepted="--alma-accept=*")
    page = show(merge(past + at_commit(1, gated(status="failed", figures=(more_memory(),)), accepted)))
    assert page.inner_text("h1").startswith("1 worse (peak_memory), 1 accepted; too few runs were quiet")
    assert page.locator(".gate .tag").all_inner_texts() == ["worse", "slower", "accepted"]
    assert page.locator(".finding").all_inner_texts() == [
        "peak memory: 100 MB -> 200 MB (+100.0%), beyond gate_on's 10%",
        "accepted by --alma-accept=*",
    ]
    page.wait_for_selector(".trend .point")
    assert [page.locator(f".trend {part}").count() for part in (".point", ".doubtful .point", ".step")] == [2, 1, 0]


def gated_run():
    both = slower(comparison=replace(slower().comparison, figures=(more_memory(),), timed_because="net.py differs"))
    same = result("EXPORT", verdict="unchanged", comparison=Comparison("origin/main", 0.05, identical=True))
    skipped = result("CUDA", None, status="skipped", reason="needs a CUDA device")
    crashed = result("ONNX_CPU", None, status="error", reason="it crashed\nwhile converting", log="Segmentation fault")
    costs = {"peak_memory": 10**8, "peak_device_memory": 10**9}
    measured = [replace(serving(row, 5, 0.4), **costs) for row in classifier()[:2]]
    return Contents([both, same, skipped, crashed, *measured, generated("G", 200.0, 0.97, test="test_g")])


def test_the_gates_page_names_each_missed_limit_the_allowed_drop_and_what_was_not_timed(show):
    page = show(gated_run())
    assert "1 slower" in page.inner_text("h1")
    assert "also worse (peak_memory)" in page.inner_text("h1")
    timed, same = page.locator(".gate .entry").all_inner_texts()
    assert "allowed drop 5%" in timed
    assert "Timed because net.py differs" in timed
    assert "identical" in same
    for word, outcomes in [("failed", ["slower"]), ("identical", ["passed"])]:
        page.get_by_label("Status or verdict").select_option(word)
        assert column(page, 2) == outcomes
        page.get_by_label("Status or verdict").select_option("")
        page.get_by_label("Filter results").fill(word)
        assert column(page, 2) == outcomes
        page.get_by_label("Filter results").clear()


def test_a_row_without_figures_says_why_and_is_found_by_that(show):
    page = show(gated_run())
    page.get_by_label("Filter results").fill("needs device")
    assert page.locator("#results .reason").all_inner_texts() == ["needs a CUDA device"]
    page.get_by_label("Filter results").fill("converting")
    page.locator("#results").get_by_text("it crashed").click()
    assert page.inner_text("#results pre") == "Segmentation fault"


def test_no_table_is_cut_off_at_any_width(show):
    page = show(gated_run())
    unfold(page)
    right = "getBoundingClientRect().right"
    overflow = f"all => all.map(cell => cell.{right} - cell.closest('.card').{right})"
    for width in (390, 800, 1280, 1920):
        page.set_viewport_size({"width": width, "height": 900})
        unfold(page)
        assert max(page.locator("th, td").evaluate_all(overflow)) < 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator(".stacked").count() == 0


def test_a_trends_intervals_end_within_its_axis_or_in_an_arrow(show):
    runs = [result(throughput_interval=Interval(85, 118)), result(throughput_interval=Interval(1, 10_000)), result()]
    page = show(merge(at_commit(number, run)[0] for number, run in enumerate(runs)))
    page.wait_for_selector(".trend .point")
    chart = page.locator(".trend svg")
    (_, top, _, _), (_, wild_top, _, _), _ = boxes(chart, ".spread")
    assert top > wild_top == min(box[1] for box in boxes(chart, ".grid"))
    assert chart.locator(".onward").count() == 1


def test_bars_are_to_scale_and_only_best_trade_offs_are_marked(show):
    results = [result(), result("FAST", 300.0, output_error=0.01), result("POOR", 200.0, output_error=0.02)]
    page = show(Contents(results))
    widths = [bar.bounding_box()["width"] for bar in page.locator(".wide .bar").all()]
    assert [width / widths[-1] for width in widths] == pytest.approx([3, 2, 1], rel=0.01)
    page.wait_for_selector(".badge")
    assert sorted(page.locator(".badge.good text").all_text_contents()) == ["1", "3"]


def test_the_charts_and_the_table_are_at_one_machine_speed_and_say_so(show):
    page = show(Contents(drifted()))
    lanes = [" ".join(text.split()) for text in page.locator(".wide .lane:not(.axis) .figures").all_inner_texts()]
    assert [lane.rpartition(" ")[2] for lane in lanes] == ["150/s", "120/s", "100/s"]
    assert column(page, 5) == ["150", "120", "100"]
    assert column(page, 7) == ["53.3\u00a0ms", "66.7\u00a0ms", "80.0\u00a0ms"]
    assert page.locator("#results th").nth(8).inner_text() == "Measured samples/s"
    assert column(page, 9) == ["75.0", "120", "130"]
    page.wait_for_selector(".badge")
    assert "FAST: 150 samples/s, error 0" in page.locator(".badge title").all_text_contents()
    assert all("at one machine speed" in page.inner_text(section) for section in ("#tests", "#results"))


def test_a_sweep_is_at_one_machine_speed_for_each_value_and_keeps_devices_apart(show):
    results = [row for size in (1, 8) for row in drifted(prefix=f"bs{size}-", batch_size=size, eager=10.0 * size)]
    results += [paired("FAST", 2.0, prefix=f"gpu{size}-", batch_size=size, device="cuda") for size in (1, 8)]
    sweep = show(Contents(results)).locator("figure", has_text="Throughput against batch size")
    sweep.locator(".point").first.wait_for()
    assert {"bs8-FAST: 120", "bs8-FAIR: 96", "bs8-EAGER: 80"} <= set(sweep.locator("title").all_text_contents())
    assert sweep.locator(".legend .name").all_inner_texts() == ["FAST (cuda)", "FAST", "FAIR", "EAGER"]


def test_a_best_row_that_is_slower_than_eager_says_so_in_a_closed_card_too(show):
    page = show(Contents([paired("A", 0.8)]))
    assert "(slower than eager)" in page.text_content(".gist")
    assert page.locator(".test .tag.good").count() == 0
    assert "machine speed" not in page.inner_text("main")


def test_the_table_sorts_and_filters_by_keyboard(show):
    page = show(
        Contents([result("A", 9.0), result("B", 1000.0), result("C", None, status="skipped"), result("D", 80.0)])
    )
    for _ in range(40):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent") == "Samples/s":
            break
    page.keyboard.press("Enter")
    assert column(page, 5) == ["1,000", "80.0", "9.00", "\u2013"]
    page.keyboard.press("Space")
    assert column(page, 5) == ["9.00", "80.0", "1,000", "\u2013"]
    page.get_by_label("Filter results").press_sequentially("[d]")
    assert column(page, 5) == ["80.0"]
    page.get_by_label("Filter results").clear()
    page.get_by_label("Status or verdict").select_option("skipped")
    assert column(page, 2) == ["skipped"]


def crowd(kind):
    """Thirty conversions that all but coincide, either side of the limit or in a corner."""
    draw = random.Random(0)
    figures = {
        "identical": lambda: (2.0, 0.91, 0.0),
        "close": lambda: (draw.gauss(2, 0.05), draw.gauss(0.901, 0.002), draw.uniform(1e-6, 2e-6)),
        "scattered": lambda: (draw.uniform(0.2, 4), draw.uniform(0.88, 0.912), 10 ** draw.uniform(-7, 0)),
    }[kind]
    rows = [(f"COMPILE_INDUCTOR_{number}", *figures()) for number in range(30)]
    return [scored(name, speed, metric, output_error=error) for name, speed, metric, error in rows]


def boxes(chart, selector):
    return chart.locator(selector).evaluate_all(
        "nodes => nodes.map(node => node.getBBox()).map(b => [b.x, b.y, b.width, b.height])"
    )


def middle(box):
    return box[0] + box[2] / 2, box[1] + box[3] / 2


def overlap(one, other):
    return all(one[i] < other[i] + other[i + 2] and other[i] < one[i] + one[i + 2] for i in (0, 1))


@pytest.mark.parametrize("width", [360, 1180])
@pytest.mark.parametrize("kind", ["identical", "close", "scattered"])
def test_in_a_crowd_no_number_or_name_covers_anything(show, kind, width):
    page = show(Contents(crowd(kind)), viewport={"width": width, "height": 900})
    unfold(page)
    assert page.locator(".trade-off").count() == 2
    for chart in page.locator(".trade-off svg").all():
        numbers, names, spots = (boxes(chart, part) for part in (".number", ".callout", ".spot"))
        assert len(numbers) == 30
        pairs = [*itertools.combinations(numbers + names, 2), *itertools.product(numbers + names, spots)]
        assert [pair for pair in pairs if overlap(*pair)] == []
        assert all(0 <= box[0] <= chart.bounding_box()["width"] - box[2] for box in numbers + names)


def test_a_moved_number_leads_to_its_true_place_and_stays_on_its_side_of_the_limit(show):
    results = crowd("close")
    page = show(Contents(results))
    unfold(page)
    chart = page.locator(".trade-off", has_text="Speed against the metric")
    (limit,), (reference,) = boxes(chart, ".limit"), boxes(chart, ".rule")
    leaders = chart.locator(".leader").evaluate_all(
        "all => all.map(l => [l.x1, l.y1, l.x2, l.y2].map(v => v.baseVal.value))"
    )
    assert len(leaders) > 10
    for each in results:
        badge = chart.locator(".badge", has_text=f"{each.conversion}:")
        number, *spot = map(middle, boxes(badge, ".number") + boxes(badge, ".spot"))
        true_x = limit[0] + (reference[0] - limit[0]) * (each.metric - 0.9) / 0.01
        assert (spot[0] if spot else number)[0] == pytest.approx(true_x, abs=0.1)
        assert (number[0] < limit[0]) == (each.status == "failed")
        assert not spot or any(math.dist([*spot[0], *number], leader) < 0.1 for leader in leaders)


def test_speed_is_plotted_against_the_metric_whose_limit_replaces_the_error_budget(show):
    page = show(Contents(classifier()))
    unfold(page)
    chart = page.locator(".trade-off").first
    assert "Speed against the metric" in chart.inner_text()
    assert sorted(chart.locator(".callout").all_text_contents()) == ["ONNX_CPU", "OPENVINO_INT8"]
    assert chart.locator(".badge.bad title").all_text_contents() == [
        "ONNX_INT8: 300 samples/s, metric 0.8500 (-0.0600)"
    ]
    assert "limit 0.9" in chart.text_content()
    assert "error budget" not in page.text_content("main")
    assert all("0.9065 (-0.0035)" in page.inner_text(part) for part in (".wide", "#results"))
    assert "error budget 0.05" in show(Contents(classifier(limit=None))).locator(".limit + text").text_content()


def test_the_page_has_the_shapes_the_worst_output_and_doubts_in_view(show):
    doubted = result("X", 5.0, output_error=0.01, worst_output="output.b", **cautioned(optimistic="it calibrated too"))
    page = show(Contents([by_shape("FAST", 2.0), by_shape("EAGER", 1.0), doubted]))
    assert page.locator(".inputs li").all_inner_texts() == ["8x16", "8x64"]
    assert (
        " ".join(page.locator(".inputs tbody tr").first.inner_text().split()) == "FAST 8.00 ms 16.0 ms 32.0 ms 64.0 ms"
    )
    assert page.locator(".wide .tag.warn").all_inner_texts() == ["optimistic"]
    assert "the largest error is in output.b; it calibrated too" in page.inner_text("#tests")


@pytest.mark.parametrize("key", ["batch_size", "callers"])
def test_a_sweep_starts_with_its_throughputs(show, key):
    results = [paired("EAGER", 1.0, eager=100.0 * n, prefix=f"{n}-", **{key: n}) for n in (1, 2, 4)]
    page = show(Contents(results))
    widths = [bar.bounding_box()["width"] for bar in page.locator(".test figure").first.locator(".bar").all()]
    assert [width / widths[-1] for width in widths] == pytest.approx([4, 2, 1], rel=0.01)
    assert "Speed-up over eager" not in page.inner_text("#tests")


@pytest.mark.parametrize(
    ("item", "word", "tally"),
    [
        (result("X", None, status="error", reason="it crashed"), "error", "2 errors"),
        (result("X", status="failed", reason="too much memory"), "failed", "2 failed"),
        (slower("X", log="a log"), "slower", "2 slower"),
    ],
)
def test_an_outcome_has_one_word_which_every_filter_finds(show, item, word, tally):
    wanted = [replace(item, test="test_0", nodeid=f"test_0[X{n}]") for n in range(2)]
    other = {"status": "failed" if word == "error" else "error", "reason": "other"}
    page = show(Contents([*wanted, *(result("Y", None, test=f"test_{n}", **other) for n in range(1, 7))]))
    assert tally in page.inner_text("h1").split(", ")
    for label in ("Filter tests", "Filter failures", "Filter results"):
        page.get_by_label(label).fill(tally.split()[1])
    assert page.locator("#tests summary .tag").all_inner_texts() == [tally]
    assert page.locator("#failures summary .tag").all_inner_texts() == column(page, 2) == [word] * 2
    page.get_by_label("Filter results").clear()
    page.get_by_label("Status or verdict").select_option(word)
    assert column(page, 2) == [word] * 2


def test_the_copy_button_copies_the_code_as_it_is(show):
    code = 'if model:\n    output = "<b>" \\\n\n  # done'
    page = show(Contents([result("EXPORT", recipe=code)]))
    unfold(page)
    page.get_by_role("button", name="Copy").click()
    assert page.inner_text(".copyable button") == "Copied"
    page.evaluate("document.body.appendChild(document.createElement('textarea')).focus()")
    page.keyboard.press("ControlOrMeta+V")
    assert page.input_value("textarea") == code


def test_a_saved_models_path_and_snippet_show_without_a_click(show):
    said = {"cautions": [cautions.Caution(cautions.SAVED, "saved in models/net")]}
    page = show(Contents([result("EXPORT", recipe="convert()", snippet="run()", **said)]))
    assert page.get_by_text("Saved in models/net.", exact=True).is_visible()
    assert page.locator(".copyable pre:visible").all_inner_texts() == ["run()"]


def test_on_a_phone_the_table_shows_every_figure_under_its_heading_and_still_sorts(show):
    page = show(Contents(classifier()), viewport={"width": 360, "height": 740})
    page.get_by_role("button", name="Metric").click()
    last_row = page.locator("#results tbody tr").last
    cells = last_row.locator("td:not(:first-child):visible").evaluate_all(
        "all => all.map(c => [getComputedStyle(c, '::before').content, c.innerText, c.getBoundingClientRect().right])"
    )
    figures = {heading.strip('"'): text for heading, text, _ in cells}
    assert (figures["Samples/s"], figures["Metric"]) == ("300", "0.8500 (-0.0600)")
    assert max(right for *_, right in cells) <= 360


def test_hostile_text_stays_text(show):
    results = everywhere(HOSTILE)
    page = show(Contents(results, [HOSTILE]))
    unfold(page)
    assert page.evaluate("window.attacked") is None
    assert page.locator("main img, main script, main a:not(nav a)").count() == 0
    assert printable(results[1].nodeid) in page.text_content("main")


def test_a_phone_needs_no_sideways_scrolling(show):
    contents = everything()
    long = result("COMPILE_INDUCTOR_" * 4, test="test_" + "x" * 200)
    page = show(replace(contents, results=[*contents.results, long]), viewport={"width": 360, "height": 740})
    unfold(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_follows_the_colour_scheme(show, scheme):
    page = show(Contents([result()]), color_scheme=scheme)
    red = "name => +getComputedStyle(document.body)[name].match(/\\d+/)[0]"
    contrast = page.evaluate(red, "backgroundColor") - page.evaluate(red, "color")
    assert contrast > 180 if scheme == "light" else contrast < -180


def test_without_scripts_the_page_shows_the_text_report(show):
    assert "Best: EAGER" in show(Contents([result()]), java_script_enabled=False).inner_text("main")


def test_an_empty_run_says_so(show):
    assert show(Contents([])).inner_text("h1") == "no benchmark ran"


def test_ten_thousand_results_stay_a_small_page_in_which_each_can_be_found(show):
    page = show(Contents([result(f"C{n % 100}", 1.0 + n, test=f"test_{n // 100}") for n in range(10_000)]))
    assert page.locator("main *").count() < 10_000
    page.locator("#results").get_by_role("button", name="Show more").click()
    assert len(column(page, 1)) == 200
    page.get_by_label("Filter results").fill("test_99[C99]")
    assert column(page, 5) == ["10,000"]
    page.get_by_label("Filter tests").fill("test_98")
    assert "Best: C99" in page.inner_text("#tests")


def test_latency_is_plotted_against_the_request_rate(show):
    eager = serving(paired("EAGER", 1), 9, 0.45, searched=True, others=[(6, 0.2), (10, 0.7), (11.5, None)])
    chart = show(Contents([eager])).locator("figure", has_text="Latency against request rate")
    chart.locator("circle.curve").wait_for()
    heights = [float(dot.get_attribute("cy")) for dot in chart.locator("circle.point").all()]
    assert len(heights) == 4
    assert heights[0] > heights[1] > float(chart.locator("line.limit").get_attribute("y1")) > heights[2] > heights[3]
    assert float(chart.locator("circle.curve").get_attribute("cy")) == heights[1]
    assert "beyond capacity at 11.5 requests/s" in chart.text_content()


def test_overloads_at_one_rate_do_not_hide_each_other_and_only_their_card_speaks_of_queues(show):
    overloaded = [serving(paired(name, 1), 50, None) for name in ("A", "B")]
    page = show(Contents([*overloaded, *drifted(test="test_plain")]))
    chart = page.locator("figure", has_text="Latency against request rate")
    chart.locator(".point").first.wait_for()
    assert not overlap(*boxes(chart, ".point"))
    assert ["queueing" in card for card in page.locator(".test").all_inner_texts()] == [True, False]


def test_a_generation_counts_tokens_all_over_the_page(show):
    rows = [generated("EAGER", 100.0, 1.0), generated("CLOSE", 200.0, 0.97)]
    judged = replace(rows[1], verdict="slower", comparison=slower().comparison)
    page = show(merge(at_commit(0, *rows) + at_commit(1, rows[0], judged)))
    unfold(page)
    assert "samples" not in page.text_content("main").lower()
    assert all("tokens/s" in page.text_content(part).lower() for part in ("#change", "#trends", "#tests", "#results"))
    assert [row.split("\t") for row in page.locator(".phases tr").all_inner_texts()[:2]] == [
        ["Conversion", "First token", "Speed-up", "Per token", "Speed-up", "Agreement", "KL"],
        ["CLOSE", "250 ms", "0.500\u00d7", "5.00 ms", "2.00\u00d7", "97.0%", "0.012"],
    ]


def test_where_tests_count_different_things_each_row_has_its_unit(show):
    page = show(Contents([generated("CLOSE", 200.0, 0.97), trained("COMPILE", 3.0)]))
    assert [text.split() for text in column(page, 5)] == [["200", "tokens/s"], ["300", "samples/s"]]


def test_on_a_phone_every_phase_is_in_view_beside_its_speed_up(show):
    page = show(Contents([trained("COMPILE", 2.0)]), viewport={"width": 360, "height": 740})
    cells = page.locator(".phases td:not(:first-child)").evaluate_all(
        "all => all.map(c => [getComputedStyle(c, '::before').content, c.innerText, c.getBoundingClientRect()])"
    )
    lines = [[(title, text) for title, text, _ in line] for _, line in itertools.groupby(cells, lambda c: c[2]["top"])]
    assert len(lines) == 3
    assert lines[1] == [('"Backward"', "20.0 ms"), ('"Speed-up"', "2.00\u00d7")]
    assert max(box["right"] for *_, box in cells) <= 360
