"""Time and memory of each output at two sizes. Linear growth gives ratios near that of the sizes."""

import argparse
import shutil
import tempfile
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

from pytest_alma.reports import outputs, terminal
from pytest_alma.reports.contents import Contents, merge
from pytest_alma.results import results_file

SAMPLE = Path(__file__).parents[1] / "tests" / "samples" / "results-v1.json"


def many_results(count):
    """A real run's results, repeated under other test names."""
    real = results_file.read(SAMPLE)
    copies = ((index // len(real), real[index % len(real)]) for index in range(count))
    return [replace(each, nodeid=f"{copy}/{each.nodeid}", test=f"{copy}/{each.test}") for copy, each in copies]


def cost(work):
    """The least CPU seconds of three runs, and the peak bytes of a fourth."""
    seconds = []
    for _ in range(3):
        start = time.process_time()
        work()
        seconds.append(time.process_time() - start)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(seconds), peak


def costs(count, folder):
    results, stored = many_results(count), folder / "results.json"
    stored.write_text(results_file.dumps(results))
    (folder / "report.html").write_text(outputs.FORMATS["html"](Contents(results)), encoding="utf-8")
    return {
        "read and merge": cost(lambda: merge(results_file.read(stored))),
        "terminal": cost(lambda: terminal.render(results)),
        **{name: cost(lambda render=render: render(Contents(results))) for name, render in outputs.FORMATS.items()},
    }


def time_page(path):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        actions = {
            "open": lambda: page.goto(path.as_uri()),
            "sort": lambda: page.get_by_role("button", name="Samples/s", exact=True).click(),
            "filter": lambda: page.get_by_label("Filter results").fill("JIT"),
        }
        for name, action in actions.items():
            start = time.perf_counter()
            action()
            page.evaluate("new Promise(requestAnimationFrame)")
            print(f"page of {path.stat().st_size / 1e6:.1f} MB, {name}: {time.perf_counter() - start:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs=2, default=[1_000, 10_000])
    sizes = parser.parse_args().sizes
    with tempfile.TemporaryDirectory() as folder:
        small, large = (costs(count, Path(folder)) for count in sizes)
        print(f"| Output | {sizes[0]:,} results | {sizes[1]:,} results | Time ratio | Memory ratio |\n{'|---' * 5}|")
        for name in small:
            figures = [f"{seconds:.2f} s, {peak / 1e6:.1f} MB" for seconds, peak in (small[name], large[name])]
            ratios = [f"{after / before:.1f}" for before, after in zip(small[name], large[name], strict=True)]
            print(f"| {' | '.join([name, *figures, *ratios])} |")
        if shutil.which("chromium"):
            time_page(Path(folder, "report.html"))


if __name__ == "__main__":
    main()
