"""The page, in a real browser."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch._dynamo  # noqa: F401  (pytester unloads what a run imports, and torch loads only once)

from pytest_parity.core.heat import WANTED, heat
from pytest_parity.core.tensors import Tensor
from pytest_parity.report.html_report import html_report
from pytest_parity.report.outcomes import Outcome, Run
from pytest_parity.results import Check, Finding, Place, Row

STORED = Path(__file__).parents[1] / "stored" / "v1"
HOSTILE = "</title></style><script>document.title='hit'</script><img src=x>\n\"'&amp;"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = shutil.which("chromium") or pytest.fail("install chromium", pytrace=False)
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    page = browser.new_page()
    fetched, errors = [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("console", lambda message: errors.append(message.text))

    def open_file(path):
        page.goto(path.as_uri())
        return page

    yield open_file
    page.close()
    assert len(fetched) == 1 and not errors


def written(tmp_path, check, test="test"):
    path = tmp_path / "report.html"
    path.write_text(html_report(Run([Outcome(test, "failed", checks=[check])], False, [test])))
    return path


@pytest.mark.slow
def test_the_page_shows_the_checks_the_place_the_cause_and_the_pictures(
    run, pytester, monkeypatch, visit
):
    shutil.copytree(STORED, pytester.path, dirs_exist_ok=True)
    monkeypatch.setenv("FAULT", "activation")
    run("", "--parity-html=report.html", "port_checks.py").assert_outcomes(failed=1)
    page = visit(pytester.path / "report.html")
    assert "1 of 1 parity test failed" in page.inner_text("h1")
    assert "the reference was a recording" in page.inner_text("main")
    checks = page.locator(".checks td:first-child").all_inner_texts()
    assert checks == ["logits", "bisect", "gradients", "decode"]
    card = page.locator("dl", has_text="layers.1.act").inner_text()
    assert "blocks.1.gelu" in card and "activation (" in card

    fault, others = page.locator("circle.fault"), page.locator("circle:not(.fault)").all()
    assert others and all(fault.bounding_box()["y"] < dot.bounding_box()["y"] for dot in others)
    assert page.get_by_label("Where the error lies in layers.1.act").is_visible()
    assert not page.locator(".places").is_visible()
    page.get_by_text("The paired layers").click()
    assert "layers.1.act" in page.locator(".places tr.bad").inner_text()
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


@pytest.mark.slow
def test_names_stay_text(tmp_path, visit):
    place = Place(HOSTILE, HOSTILE, "out", (2,), float("nan"), 0.0, "fault")
    finding = Finding(HOSTILE, HOSTILE, message=HOSTILE, source=HOSTILE, details=(HOSTILE,))
    check = Check(HOSTILE, "bisect", (Row(HOSTILE, False),), (finding,), (HOSTILE,), (place,))
    page = visit(written(tmp_path, check, HOSTILE))
    assert page.locator("script, img").count() == 0
    assert page.inner_text(".checks td") == HOSTILE.replace("\n", "\\n")


@pytest.mark.slow
def test_two_thousand_places_make_a_light_page(tmp_path, visit):
    places = tuple(
        Place(f"r.{n}", f"c.{n}", "out", (8, 64), *sizes, verdict)
        for n in range(2000)
        for *sizes, verdict in [(1e-2, 1e-7, "fault") if n == 1500 else (2e-7, 1e-7, "ok")]
    )
    path = written(tmp_path, Check("deep", "bisect", (Row("", False),), places=places))
    page = visit(path)
    assert path.stat().st_size < 500_000 and page.locator("svg *").count() < 50
    page.get_by_text("The paired layers: 2,000 places").click()
    assert page.locator(".places tbody tr").count() == 2000


def test_the_heat_grid_is_bounded_and_shows_errors_masks_and_nan():
    ref = np.zeros((2, 320, 960), np.float32)
    cand = ref.copy()
    cand[0, 0, 0], cand[0, 20, 959], cand[1, 0, 15], cand[1, 319, 0] = 1, 1e-2, np.nan, 50
    cand[0, 100, 0] = 1e-9
    mask = np.broadcast_to(np.arange(320) < 300, (2, 320))
    assert heat(Tensor.of(ref), Tensor.of(cand), mask) is None
    token = WANTED.set(True)
    grid = heat(Tensor.of(ref), Tensor.of(cand), mask)
    WANTED.reset(token)
    assert (grid.peak, len(grid.cells), len(grid.cells[0])) == (1, 32, 96)
    assert (grid.cells[0][:2], grid.cells[1][-2:], grid.cells[16][:3]) == ("90", "05", "0x0")
    assert set(grid.cells[15]) == set(grid.cells[31]) == {"."}
