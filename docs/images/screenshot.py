"""Remake report.png: python docs/images/screenshot.py RESULTS.json. Needs playwright, and chromium on PATH."""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

from pytest_alma.reports import html
from pytest_alma.reports.contents import merge
from pytest_alma.results import results_file

WIDTH = 1180

contents = merge(result for name in sys.argv[1:] for result in results_file.read(Path(name)))
if not contents.results:
    sys.exit(__doc__)
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": WIDTH, "height": 900}, device_scale_factor=1.5)
    page.set_content(html.render(contents))
    first_test = page.locator(".test").first.bounding_box()
    clip = {"x": 0, "y": 0, "width": WIDTH, "height": first_test["y"] + first_test["height"] + 9}
    page.screenshot(path=Path(__file__).with_name("report.png"), full_page=True, clip=clip)
