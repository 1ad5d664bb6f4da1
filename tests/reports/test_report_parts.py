"""A model that was converted by parts, in every format."""

import csv
import io

from report_samples import paired

from pytest_alma.reports import flat, html, markdown, terminal
from pytest_alma.reports.contents import Contents
from pytest_alma.results import Part, results_file
from pytest_alma.results.cautions import PARTIAL, Caution
from pytest_alma.search import fitness
from pytest_alma.search.ranking import rankings

LEFT = Part("vae.decode", "EAGER", 0.08, reason="it draws random numbers")
MOSTLY = paired("ONNX_CPU", 1.5, parts=(Part("unet", "ONNX_CPU", 0.9, 1.6, 1e-6), LEFT))
BARELY = paired("OPENVINO", 2.0, parts=(Part("head", "OPENVINO", 0.1),), cautions=(Caution(PARTIAL, "only 10% ran"),))


def test_every_format_gives_each_part_and_why_one_was_left():
    contents = Contents([MOSTLY])
    text, comment = " ".join(" ".join(terminal.render([MOSTLY])).split()), markdown.render(contents)
    assert "ONNX_CPU: unet 90% 1.60x" in text
    assert "ONNX_CPU for unet" in text
    assert "| `ONNX_CPU: vae.decode (EAGER)` | 8% |" in comment
    (test,) = html.page_data(contents)["tests"]
    assert test["tables"][0]["rows"][0][:3] == ["ONNX_CPU: unet", "90%", "1.60x"]
    for shown in (text, comment, str(test["notes"])):
        assert "in PyTorch: it draws random numbers" in shown
    (record,) = csv.DictReader(io.StringIO(flat.as_csv(contents)))
    assert record["parts"] == flat.main_figures(MOSTLY)["parts"] == "unet ONNX_CPU 0.900 | vae.decode EAGER 0.080"
    assert results_file.decode(results_file.encode(MOSTLY)) == MOSTLY


def test_a_backend_that_ran_under_half_of_the_work_is_not_recommended_but_may_be_saved():
    assert rankings([MOSTLY, BARELY])[0].best.label == "ONNX_CPU"
    text = " ".join(" ".join(terminal.render([MOSTLY, BARELY])).split())
    assert "Not OPENVINO: it runs under half of the call's work." in text
    assert "only 10% ran" in text
    assert fitness.objection_to_file(BARELY) is None
