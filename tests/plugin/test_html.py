"""The page, in a real browser."""

import itertools
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch._dynamo

from pytest_parity.cli import main
from pytest_parity.core.heat import WANTED, heat
from pytest_parity.core.tensors import Tensor
from pytest_parity.localize.by_value import ByValue
from pytest_parity.report.html_report import html_report
from pytest_parity.report.outcomes import ReportedTest, RunReport
from pytest_parity.results import Check, Finding, Heat, Place, Row

STORED = Path(__file__).parents[1] / "stored" / "v1"
HOSTILE = "</title></style><script>document.title='hit'</script><img src=x>\n\"'&amp;"


class Page:
    def __init__(self, driver):
        self.driver = driver

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def text(self, selector):
        return "\n".join(each.text for each in self.all(selector))

    def open_places(self):
        [summary] = (each for each in self.all("summary") if "The paired layers" in each.text)
        summary.click()


@pytest.fixture(scope="module")
def browser(program):
    from selenium import webdriver

    driver = Path(program("browser", "geckodriver"))
    options = webdriver.FirefoxOptions()
    options.binary_location = program("browser", "FirefoxApp/firefox")
    options.add_argument("--headless")
    variables = os.environ | {"LD_LIBRARY_PATH": str(driver.parents[1] / "lib")}
    with webdriver.Firefox(options, webdriver.FirefoxService(str(driver), env=variables)) as opened:
        yield opened


@pytest.fixture
def visit(browser):
    def open_file(path):
        browser.set_window_size(1280, 900)
        browser.get(path.as_uri())
        return Page(browser)

    yield open_file
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert not Page(browser).all("[src], [href]")


def written(tmp_path, check, test="test"):
    path = tmp_path / "report.html"
    path.write_text(
        html_report(RunReport([ReportedTest(test, "failed", checks=[check])], False, [test]))
    )
    return path


@pytest.mark.slow
def test_the_page_shows_the_checks_the_place_the_cause_and_the_pictures(
    run, pytester, monkeypatch, visit
):
    shutil.copytree(STORED, pytester.path, dirs_exist_ok=True)
    monkeypatch.setenv("FAULT", "activation")
    run("", "--parity-html=report.html", "port_checks.py").assert_outcomes(failed=1)
    page = visit(pytester.path / "report.html")
    assert "1 of 1 parity test failed" in page.text("h1")
    assert "the reference was a recording" in page.text("main")
    assert page.text(".checks td:first-child").split() == [
        "logits",
        "bisect",
        "gradients",
        "decode",
    ]
    [card] = (each.text for each in page.all("dl") if "layers.1.act" in each.text)
    assert "blocks.1.gelu" in card and "activation (" in card

    [fault], others = page.all("circle.fault"), page.all("circle:not(.fault)")
    assert others and all(fault.rect["y"] < dot.rect["y"] for dot in others)
    assert page.all("[aria-label='Where the error lies in layers.1.act']")[0].is_displayed()
    assert not page.text(".places")
    page.open_places()
    assert "layers.1.act" in page.text(".places tr.bad")
    page.driver.set_window_size(500, 700)
    assert page.driver.execute_script("return document.documentElement.scrollWidth") <= 500


@pytest.mark.slow
def test_the_page_is_evidence_of_what_was_run(tmp_path, visit, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ByValue, "evidence", None)  # so that its inside is left unjudged
    np.savez("inputs.npz", input=np.ones((2, 4), np.float32))
    spec = "py:torch.nn:LayerNorm"
    options = [f"--{side}-option=normalized_shape=4" for side in ("reference", "candidate")]
    assert main(["check", spec, spec, *options, "--inputs", "inputs.npz", "--html", "r.html"]) == 0
    said = visit(tmp_path / "r.html").text(".evidence")
    assert said.count(f"{spec} (normalized_shape=4), LayerNorm in float32") == 2
    assert f"torch {torch.__version__}" in said and "input: float32 (2, 4), CRC-32" in said
    assert "Not judged" in said


@pytest.mark.slow
@pytest.mark.parametrize("count", [5, 60])
def test_every_fault_has_a_label_and_none_covers_another(tmp_path, visit, count):
    faults = (
        Place("r", f"model.layers.{n}.attention", "out", (8,), 0.1, 1e-7, "fault")
        for n in range(count)
    )
    places = (*faults, *[Place("r", "c", "out", (8,), 1e-7, 1e-7, "ok")] * 200)
    page = visit(written(tmp_path, Check("deep", "bisect", (Row("", False),), places=places)))
    boxes, [plot] = [each.rect for each in page.all("text.fault")], page.all("svg.depth")
    assert len(boxes) == count and min(box["y"] for box in boxes) >= plot.rect["y"] - 2
    for one, other in itertools.combinations(boxes, 2):
        assert abs(one["y"] - other["y"]) > 12 or one["x"] + one["width"] <= other["x"] + 4


@pytest.mark.parametrize(
    ("cells", "least", "shown"),
    [("99", 1.0, False), ("19", 0.9, False), ("19", 0.01, True), ("09", 1.0, True)],
)
def test_a_heat_map_with_nothing_to_show_is_left_out(tmp_path, cells, least, shown):
    row = Row("y", False, heat=Heat((2,), 1.0, least, (cells,)))
    assert (
        "Where the error" in written(tmp_path, Check("y", "stage", (row,))).read_text()
    ) == shown


@pytest.mark.slow
def test_names_stay_text(tmp_path, visit):
    place = Place(HOSTILE, HOSTILE, "out", (2,), float("nan"), 0.0, "fault")
    finding = Finding(HOSTILE, HOSTILE, message=HOSTILE, source=HOSTILE, details=(HOSTILE,))
    check = Check(HOSTILE, "bisect", (Row(HOSTILE, False),), (finding,), (HOSTILE,), (place,))
    page = visit(written(tmp_path, replace(check, evidence=((HOSTILE, HOSTILE),)), HOSTILE))
    assert not page.all("script, img")
    assert page.text(".checks td:first-child") == HOSTILE.replace("\n", "\\n")


@pytest.mark.slow
def test_two_thousand_places_make_a_light_page(tmp_path, visit):
    places = tuple(
        Place(f"r.{n}", f"c.{n}", "out", (8, 64), *sizes, verdict)
        for n in range(2000)
        for *sizes, verdict in [(1e-2, 1e-7, "fault") if n == 1500 else (2e-7, 1e-7, "ok")]
    )
    path = written(tmp_path, Check("deep", "bisect", (Row("", False),), places=places))
    page = visit(path)
    assert path.stat().st_size < 500_000 and len(page.all("svg *")) < 50
    assert "The paired layers: 2,000 places" in page.text("summary")
    assert len(page.all(".places tbody tr")) == 2000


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
