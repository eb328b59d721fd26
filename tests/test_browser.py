"""The printed report and the widgets, in Chromium. Skipped where there is none."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import unicodedata

import nbformat
import pytest
from builders import records_of
from nbformat.v4 import new_code_cell, new_notebook
from playwright.sync_api import expect, sync_playwright
from pypdf import PdfReader

import servebench_lib as sb
from servebench_lib.review import write_review

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
A4_TEXT_WIDTH_PX = 680  # 210 mm less the margins
PATIENCE_MS = 60_000


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        yield page
        browser.close()


@pytest.mark.long
def test_the_answer_fills_one_screen_and_the_report_prints_whole(page, write, tmp_path):
    rows = records_of(sb.kv.synthetic_dump("serial_link", transfers=100))
    long = [
        row | {"request_id": "0123456789abcdef" * 3 + row["request_id"], "prefill_worker": "p" * 30} for row in rows
    ]
    page.goto(write_review([write(long)], tmp_path / "out").as_uri())
    first = page.locator("#findings")
    [figure] = first.locator("img").all()
    assert figure.bounding_box()["y"] + figure.bounding_box()["height"] <= 768
    assert first.locator("table").first.bounding_box()["y"] < 768
    page.set_viewport_size({"width": 600, "height": 768})
    page.mouse.wheel(0, 2000)
    assert page.locator("nav").bounding_box()["y"] == 0
    assert all((tmp_path / "out" / link.get_attribute("href")).is_file() for link in page.locator("figure a").all())
    page.emulate_media(media="print")
    page.set_viewport_size({"width": A4_TEXT_WIDTH_PX, "height": 1000})
    edges = page.locator("table, img").evaluate_all("all => all.map(e => e.getBoundingClientRect().right)")
    assert len(edges) > 5 and max(edges) <= A4_TEXT_WIDTH_PX + 1
    page.pdf(path=tmp_path / "report.pdf", prefer_css_page_size=True)
    sheets = [
        (" ".join(unicodedata.normalize("NFKC", sheet.extract_text()).split()), len(sheet.images))
        for sheet in PdfReader(tmp_path / "report.pdf").pages
    ]
    headings = page.locator(".together:has(img) h2").all_inner_texts()
    counts = [(sum(heading in text for heading in headings), images) for text, images in sheets]
    assert sum(found for found, _ in counts) == len(headings) > 3 and all(found <= images for found, images in counts)


@pytest.fixture
def lab(tmp_path):
    """The address of a JupyterLab of this test's own, on a free loopback port, with its token."""
    home = tmp_path / ".jupyter"
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR")
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--LabApp.extension_manager=readonly"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", "--LabApp.news_url=None"]
    command, env = [sys.executable, "-m", "jupyterlab", *options], os.environ | dict.fromkeys(folders, str(home))
    with subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + PATIENCE_MS / 1000
            while not list(home.glob("jpserver-*-open.html")):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            about = json.loads(next(home.glob("jpserver-*.json")).read_text())
            yield about["url"], about["token"]
        finally:
            server.terminate()


@pytest.mark.long
def test_the_explorer_in_jupyterlab(lab, page, write, tmp_path):
    write(records_of(sb.kv.synthetic_dump("slow_worker", transfers=160)), "monday.json")
    write(records_of(sb.kv.synthetic_dump("size", transfers=40)), "tuesday.json")
    code = "import servebench_lib as sb\nsb.explore.kv_explorer(sb.load_requests('monday.json'))"
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(new_notebook(cells=[new_code_cell(code)], metadata=kernel), tmp_path / "try.ipynb")
    page.goto(f"{lab[0]}lab/tree/try.ipynb?token={lab[1]}")
    expect(page.get_by_text("Python 3 (ipykernel) | Idle")).to_be_visible()
    page.locator(".jp-Notebook .cm-content").click()
    page.keyboard.press("Control+Enter")
    panel = page.locator(".jp-OutputArea")
    expect(panel).to_contain_text("worker is slower")
    page.get_by_label("Worker", exact=True).select_option(label="d1")
    expect(panel).to_contain_text("a selection: d1")
    point, image = panel.locator("circle").last, panel.locator("img")
    point.hover()
    assert point.text_content().startswith("req-") and point.evaluate("e => e.matches(':hover')")
    assert panel.locator("svg:has(circle)").bounding_box() == pytest.approx(image.bounding_box(), abs=3)
    page.screenshot(path=tmp_path / "explorer.png")
    page.get_by_role("button", name="Export figure").click()
    expect(panel).to_contain_text("Wrote explored.png")
    assert (tmp_path / "figures/explored.pdf").exists()
    page.get_by_label("Dumps nearby").select_option(label="tuesday.json")
    expect(panel).to_contain_text(re.compile("Showing tuesday.json.*only this panel"))
    page.get_by_label("Dump", exact=True).fill("friday.json")
    page.keyboard.press("Enter")
    expect(panel).to_contain_text("no such file")
    expect(page.get_by_role("button", name="Export figure")).to_be_disabled()
    expect(panel.locator("img")).to_be_hidden()
