import errno
import json
import os
from pathlib import Path

import pytest

SUITE = """
import numpy as np, pytest
pytestmark = pytest.mark.parity

def test_agrees(parity):
    parity.compare("same", np.ones(3), np.ones(3))

def test_diverges(parity):
    parity.compare("nan", np.ones(3), np.array([1, np.nan, np.inf]))
    parity.compare("off", np.ones(3), np.array([1, 1.5, 1]), atol=0.1)
    raise KeyError("later")

def test_no_model(parity, reference_model):
    pass

def test_skips(parity):
    pytest.skip()
"""


def strict(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def test_the_report_is_strict_json_with_every_parity_test(run, pytester):
    run(SUITE, "--parity-json=out/report.json")
    report = strict(pytester.path / "out/report.json")
    assert (report["format"], report["version"], report["ok"]) == ("pytest-parity report", 1, False)
    agrees, diverges, no_model, _ = report["tests"]
    assert [test["status"] for test in report["tests"]] == ["passed", "failed", "failed", "skipped"]
    assert agrees["checks"][0]["ok"] is True
    nan, off = diverges["checks"]
    assert (nan["rows"][0]["max"], nan["findings"][0]["cause"]) == ("nan", "non-finite")
    assert (off["rows"][0]["max"], off["location"]) == (0.5, ["test_port.py", 9])
    assert "KeyError" in diverges["notes"][0]
    assert "no model is named" in no_model["error"]


def test_a_run_that_checked_nothing_does_not_leave_an_old_pass_behind(run, pytester):
    run(SUITE, "--parity-json=report.json", "-k", "agrees")
    assert strict(pytester.path / "report.json")["ok"] is True
    assert run(SUITE, "--parity-json=report.json", "-k", "nothing").ret == 1
    assert strict(pytester.path / "report.json")["ok"] is False


@pytest.mark.parametrize("flag", ["--parity-json", "--parity-html"])
@pytest.mark.parametrize("path", [".", "test_port.py/report", ""])
def test_an_unwritable_path_is_refused_before_any_test_runs(run, flag, path):
    result = run(SUITE, f"{flag}={path}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: {flag}: *"])


def test_a_report_that_cannot_be_written_fails_the_run(run, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    result = run(SUITE, "--parity-json=report.json", "-k", "agrees")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["--parity-json: cannot write *No space left*"])


def keys(data, path=""):
    if isinstance(data, dict):
        return {key for name, item in data.items() for key in keys(item, f"{path}.{name}")}
    return {path}.union(*(keys(item, path) for item in data)) if isinstance(data, list) else {path}


def test_the_stored_report_of_version_1_is_still_read_and_no_key_of_it_is_lost():
    from pytest_parity.report.json_report import check_from, json_report
    from pytest_parity.report.outcomes import ReportedTest, RunReport

    stored = strict(Path(__file__).parents[1] / "stored/v1/report.json")
    (test,) = stored["tests"]
    checks = list(map(check_from, test["checks"]))
    assert [check.kind for check in checks] == ["stage", "bisect", "gradients", "decode"]
    assert str(checks[1]).startswith("parity: 1 fault, in layers.1.act\n")
    again = json.loads(
        json_report(RunReport([ReportedTest(**{**test, "checks": checks})], False, []))
    )
    assert again["version"] == stored["version"] == 1
    assert keys(stored) <= keys(again)
    manual = (Path(__file__).parents[2] / "docs/formats.md").read_text()
    names = {name for key in keys(again) for name in key.split(".") if name}
    assert not {name for name in names if f"`{name}`" not in manual}
