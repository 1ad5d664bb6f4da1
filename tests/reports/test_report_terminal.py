import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from report_samples import HOSTILE, REAL_FILE, everywhere, result, slower

from pytest_alma.conversions.recipes import recipe
from pytest_alma.conversions.registry import known_steps
from pytest_alma.reports import terminal, text
from pytest_alma.results import Machine, cautions, results_file
from pytest_alma.search.ranking import best_trade_offs, rankings


def flowing(lines):
    return " ".join(" ".join(lines).split())


def ranks(results):
    return [line.split()[:2] for line in terminal.render(results) if line[:1].isdigit()]


def test_rows_are_ranked_and_a_mismatch_gets_no_rank():
    wrong = result("FP16+EAGER", 900.0, status="error", reason="output is off by 0.4", output_error=0.4)
    results = [result(), wrong, result("ONNX_CPU", 250.0, output_error=2e-6)]
    assert ranks(results) == [["1", "ONNX_CPU"], ["2", "EAGER"]]
    shown = flowing(terminal.render(results))
    assert "1 ONNX_CPU 250 2.50x +-2% 32.0ms 35.2ms 2e-06 1.50s" in shown
    assert "Error: FP16+EAGER: output is off by 0.4" in shown


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"output_error": 0.06}, "its error is above 0.05"),
        ({"output_error": 0.02, "error_budget": 0.01}, "its error is above 0.01"),
        ({"output_error": None}, "its outputs were not checked"),
        ({"fell_back": True}, "it fell back to eager"),
        ({"status": "failed"}, "it failed"),
    ],
)
def test_the_fastest_is_passed_over_with_the_reason(fields, why):
    shown = flowing(terminal.render([result(output_error=None), result("ONNX_CPU", 250.0, **fields)]))
    assert "Best: EAGER" in shown
    assert f"Not ONNX_CPU: {why}." in shown


def test_the_users_tolerance_admits_a_larger_error():
    assert "Best: INT4" in flowing(
        terminal.render([result(), result("INT4", 250.0, output_error=0.2, error_budget=0.3)])
    )


def test_nothing_is_recommended_when_nothing_qualifies():
    assert "No conversion qualifies." in flowing(terminal.render([result("INT4", output_error=0.2)]))


def test_the_report_ends_with_the_best_batch_size_its_ties_and_its_code():
    results = [
        result("JIT_TRACE", speed, prefix=f"bs{size}-", batch_size=size, recipe="if model:\n    output = 1")
        for size, speed in [(1, 100.0), (8, 300.0), (64, 297.0)]
    ]
    lines = terminal.render(results)
    assert "Best: JIT_TRACE at batch size 8:" in flowing(lines)
    assert "Tied within the noise: bs64-JIT_TRACE." in flowing(lines)
    assert lines[-2:] == ["    if model:", "        output = 1"]


def test_every_built_in_recipe_is_python_and_fits_the_terminal_or_is_left_out():
    codes = [
        recipe(SimpleNamespace(steps=[step]), device, 128, dynamic=dynamic)
        for step in known_steps().values()
        for device, dynamic in [("cuda:10", False), ("cpu", True)]
    ]
    assert sum(map(bool, codes)) > 45
    for code in filter(None, codes):
        compile(code, "recipe", "exec")
        lines = terminal.render([result("COMPILE_CUDAGRAPHS", recipe=code)])
        assert [line for line in lines if len(line) > 80] == []
        assert ("    import torch" in lines) == (len(code.splitlines()) <= 10) != ("lines of code" in flowing(lines))


def test_a_saved_model_is_recommended_by_its_path_and_its_snippet_and_other_rows_get_no_note():
    def saved(name, speed):
        said = {"cautions": [cautions.Caution(cautions.SAVED, f"saved in models/{name}")]}
        return result(name, speed, recipe="convert()", snippet=f"run({name})", artifact=f"/models/{name}", **said)

    lines = terminal.render([saved("EXPORT", 100.0), saved("JIT_TRACE", 300.0)], brief=True)
    assert lines[-3:] == ["  Saved in models/JIT_TRACE.", "", "    run(JIT_TRACE)"]
    assert "saved in" not in flowing(lines)


@pytest.mark.parametrize(
    ("best", "is_told"),
    [
        (result("ONNX_CPU"), True),
        (result("BF16", recipe="stored_by_an_earlier_release()"), True),
        (result("EAGER"), False),
        (result("BF16+COMPILE_INDUCTOR_DEFAULT"), False),
        (result("A_STEP_THAT_IS_NOT_INSTALLED"), False),
        (result("AUTOCAST_BF16", scenario="training"), False),
        (result("COMPILE_ONNXRT", cautions=[cautions.Caution(cautions.NOT_SAVED, "not saved: two graphs")]), False),
    ],
)
def test_the_flag_to_save_is_recommended_only_where_it_would_give_a_file(best, is_told):
    assert ("add --alma-save=DIR." in flowing(terminal.render([best]))) == is_told


def test_a_stored_files_long_recipe_is_printed_as_it_is():
    code = f"output = {' + '.join(['1'] * 40)}"
    assert terminal.render([result("EXPORT", recipe=code)])[-1] == f"    {code}"


@pytest.mark.parametrize("length", [5, 24, 31, 60])
def test_names_stay_whole_within_80_columns(length):
    name = ("COMPILE_INDUCTOR+" * 4)[:length]
    results = [slower(name, notes=("a long note " * 20,)), *results_file.read(REAL_FILE)]
    for lines in (terminal.render(results), terminal.render_comparison(results)):
        assert max(map(len, lines)) <= 80
        assert any(name in line.split() for line in lines)


def test_marks_costs_and_other_devices_are_explained():
    costs = {"peak_memory": 30_000_000, "eager_peak_memory": 20_000_000, "model_size": 5_000_000, "graph_breaks": 2}
    noisy = result("ONNX_CPU", 50.0, warnings=("the CPU was throttled",), precision="bf16", recompiles=1, **costs)
    shown = flowing(terminal.render([result(device="cuda"), result("EXPORT", device="cuda"), noisy]))
    assert "ONNX_CPU (cpu) ~50.0" in shown
    assert "~ noisy or unstable" in shown
    assert (
        "ONNX_CPU (cpu): bf16, memory 30.0 MB (1.50x eager), size 5.00 MB, 2 graph breaks, 1 recompile;"
        " noisy: the CPU was throttled"
    ) in shown


def test_a_ranking_across_hardware_says_so():
    other = Machine("other", "Linux", "aarch64", "Another CPU", 4)
    shown = flowing(terminal.render([result(), result("EXPORT", machine=other)]))
    assert "EXPORT: on Another CPU" in shown
    assert "measured on different hardware" in shown


def test_skips_are_grouped_by_reason():
    skips = [result(name, None, status="skipped", reason="needs CUDA") for name in ("A", "B")]
    assert terminal.render(skips)[1:] == ["  Skipped: A, B: needs CUDA"]


def test_results_that_were_only_checked_get_no_rank_and_no_recommendation():
    shown = flowing(terminal.render([result("ONNX_CPU", None, output_error=0.002)]))
    assert shown.endswith("conversion (not timed) error convert ONNX_CPU 0.002 1.50s")


def test_the_gates_table_gives_the_figures_and_the_causes():
    shown = flowing(terminal.render_comparison([slower(), result()]))
    assert "against origin/main: 1 slower" in shown
    assert "JIT_TRACE 100 80.0 -20.0% -23.0% to -17.0% slower" in shown
    assert "graph breaks: 0 -> 2" in shown
    assert "aten::addmm 1.00 ms 3.00 ms +2.00 ms 2 -> 6" in shown
    assert terminal.render_comparison([result()]) == []


def test_no_text_reaches_the_terminal_as_anything_but_ascii():
    results = everywhere(HOSTILE + "\u00e9")
    for render in (terminal.render, terminal.render_comparison, terminal.render_doubts):
        assert {line.isascii() and line.isprintable() for line in render(results)} == {True}


@given(st.lists(st.sampled_from(["\\", "u", "{", "e9", "}", "\u00e9", "\x1b", "\\u{1b}", "\n"])).map("".join))
def test_escaping_loses_nothing(original):
    for escaped in (text.ascii_only(original), text.printable(original)):
        assert re.sub(r"\\u\{(\w+)\}", lambda found: chr(int(found[1], 16)), escaped) == original


def test_best_trade_offs_are_beaten_by_nothing_in_both_speed_and_error():
    figures = {"A": (400.0, 0.1), "B": (300.0, 0.2), "C": (200.0, 1e-3), "D": (100.0, 0.0), "E": (50.0, 0.0)}
    (ranking,) = rankings(result(name, speed, output_error=error) for name, (speed, error) in figures.items())
    assert [row.label for row in best_trade_offs(ranking)] == ["A", "C", "D"]
