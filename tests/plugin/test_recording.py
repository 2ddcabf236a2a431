"""Recording a reference, and checking ports against the recording alone."""

import json
import shutil
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401  (pytester unloads what a run imports, and torch loads only once)
from safetensors.numpy import load_file

STORED = Path(__file__).parents[1] / "stored" / "v1"
SUITE = (STORED / "port_checks.py").read_text()
HEAD = SUITE[: SUITE.index("def test_port")]


@pytest.fixture(autouse=True)
def toy(pytester):
    shutil.copy(STORED / "toy.py", pytester.path)


@pytest.fixture
def report(run, pytester):
    """Runs the suite, and gives its one test's entry in the JSON report."""

    def run_suite(source, *flags):
        run(source, "--parity-json=out.json", *flags)
        (test,) = json.loads((pytester.path / "out.json").read_text())["tests"]
        return test

    return run_suite


def verdicts(test):
    """Every figure, and every place but a stage's, which is recorded without its inside."""
    places = (c["findings"] for c in test["checks"] if c["kind"] != "stage")
    return (
        [(check["ok"], check["rows"]) for check in test["checks"]],
        [[(f["reference"], f["candidate"]) for f in findings] for findings in places],
    )


def test_a_recording_made_with_a_correct_port_judges_faulty_ones_as_the_reference_does(
    report, monkeypatch
):
    assert report(SUITE, "--parity-record")["status"] == "passed"
    places = {"activation": "layers.1.act", "weight": "layers.1.up", "detach": None, "": None}
    for fault, place in places.items():
        monkeypatch.setenv("FAULT", fault)
        monkeypatch.setenv("NO_REFERENCE", "")
        live = report(SUITE, "--parity-live")
        monkeypatch.setenv("NO_REFERENCE", "1")
        replayed = report(SUITE)
        assert replayed["status"] == ("failed" if fault else "passed")
        assert verdicts(replayed) == verdicts(live)
        assert [f["candidate"] for f in replayed["checks"][1]["findings"]] == [place] * bool(place)
        assert live["recording"] is None and replayed["recording"].startswith("__parity__/")
        assert not replayed["notes"]


def test_a_recording_made_with_a_faulty_port_passes_the_mended_one(report, monkeypatch):
    monkeypatch.setenv("FAULT", "weight")
    assert report(SUITE, "--parity-record")["status"] == "failed"
    monkeypatch.setenv("FAULT", "")
    monkeypatch.setenv("NO_REFERENCE", "1")
    assert report(SUITE)["status"] == "passed"


def test_a_half_precision_port_is_still_judged_beneath_its_noise(report, monkeypatch):
    source = SUITE[: SUITE.index("    parity.gradients")]
    monkeypatch.setenv("HALF", "1")
    assert report(source, "--parity-record")["status"] == "passed"
    monkeypatch.setenv("NO_REFERENCE", "1")
    assert report(source)["status"] == "passed"
    monkeypatch.setenv("FAULT", "activation")
    stage, bisect = report(source)["checks"]
    assert not stage["ok"]
    assert bisect["findings"][0]["candidate"] == "layers.1.act"


def test_a_port_in_another_precision_than_was_recorded_is_not_passed_in_silence(
    report, monkeypatch
):
    source = SUITE[: SUITE.index("    parity.gradients")]
    report(source, "--parity-record")
    monkeypatch.setenv("HALF", "1")
    test = report(source)
    assert test["status"] == "failed"
    assert "bfloat16" in test["error"] and "--parity-record" in test["error"]


@pytest.mark.parametrize("megabytes", ["0.0025", "0"])
def test_past_the_budget_places_are_coarser_and_still_hold_the_fault(
    report, monkeypatch, megabytes
):
    source = HEAD + (
        "def test_port(parity, reference_model, candidate_model):\n"
        "    parity.bisect(reference_model, candidate_model, inputs=TOKENS,\n"
        "                  ref_call=lambda m, tokens: m(tokens)['logits'])\n"
    )
    recorded = report(source, "--parity-record", "-o", f"parity_record_mb={megabytes}")
    assert "parity_record_mb" in recorded["notes"][0]
    (check,) = report(source)["checks"]
    assert check["ok"] and len(check["places"]) < len(recorded["checks"][0]["places"])
    assert any("placed more coarsely" in note for note in check["notes"])
    monkeypatch.setenv("FAULT", "activation")
    (finding,) = report(source)["checks"][0]["findings"]
    # However long the segment is, the repair shows the layer.
    assert (finding["candidate"], finding["confirmed"]) == ("layers.1.act", True)


def test_the_files_are_safetensors_and_tests_share_large_tensors(run, pytester):
    source = HEAD + (
        "@pytest.mark.parametrize('copy', [1, 2])\n"
        "def test_port(parity, reference_model, candidate_model, copy):\n"
        "    parity.stage('logits', lambda t: reference_model(t)['logits'], candidate_model,\n"
        "                 inputs=TOKENS.repeat(1000, 1), atol=1e-3)\n"
    )
    run(source, "--parity-record").stdout.fnmatch_lines(["2 recordings, 5*.* kB in all"])
    (file,) = pytester.path.glob("__parity__/tensors/*")
    (logits,) = load_file(file).values()
    assert logits.shape == (2000, 6, 11)  # and not the hidden states, which were never read

    for unread in ("['hidden']", ".get('hidden')", ".copy()['hidden']", ""):
        result = run(source.replace("['logits']", unread), "--parity")
        result.stdout.fnmatch_lines(["*is stale: the test reads 'hidden' of model()*"])


@pytest.mark.parametrize(
    ("old", "new", "call"),
    [
        ("[1, 5, 2", "[1, 5, 3", 1),
        ('["logits"].transpose(1, 2), tokens)', '["logits"].transpose(1, 2), tokens) * 2', 3),
        ("    parity.inputs", "    reference_model.train()\n    parity.inputs", 1),
        ("steps=3", "steps=4", 7),
    ],
    ids=["inputs", "loss", "state", "steps"],
)
def test_an_edited_test_never_replays_old_outputs(report, pytester, old, new, call):
    shutil.copytree(STORED / "__parity__/tensors", pytester.path / "__parity__/tensors")
    shutil.copytree(STORED / "__parity__/port_checks", pytester.path / "__parity__/test_port")
    assert old in SUITE
    test = report(SUITE.replace(old, new))
    assert test["status"] == "failed"
    assert "is stale" in test["error"] and "--parity-record" in test["error"]
    assert "train" in new or f"call {call} to the reference" in test["error"]


def test_a_loss_is_keyed_on_what_it_closes_over_and_not_on_its_layout(report):
    source = HEAD + (
        "def scaled(x):\n    return x * SCALE\nSCALE = 2\n"
        "def test_port(parity, reference_model, candidate_model):\n"
        "    labels = TOKENS + 0\n"
        "    parity.gradients(reference_model, candidate_model, inputs=TOKENS, "
        "ref_loss=lambda m, t: scaled(m(t)['logits'][..., 0] * labels).sum(), "
        "cand_loss=lambda m, t: (2 * m(t)[..., 0] * labels).sum())\n"
    )
    assert report(source, "--parity-record")["status"] == "passed"
    harmless = source.replace("x * SCALE", "(x*SCALE)  # doubled").replace("(2 * m", "(2.0 * m")
    assert report("\n\n" + harmless)["status"] == "passed"
    for old, new in [("SCALE = 2", "SCALE = 3"), ("x * SCALE", "x / SCALE"), ("+ 0", "+ 1")]:
        assert "other values or another loss" in report(source.replace(old, new))["error"]


def test_a_test_that_needs_the_absent_frameworks_tensors_is_told_why(report):
    source = HEAD + (
        "def test_port(parity, reference_model):\n"
        "    parity.compare('shape', reference_model(TOKENS)['logits'].numel(), 132)\n"
    )
    assert report(source, "--parity-record")["status"] == "passed"
    test = report(source + "TOKENS = TOKENS.numpy()\nimport sys\nsys.modules['torch'] = None")
    assert "numel" in test["error"] and "torch is not installed here" in test["notes"][0]


def test_an_edited_mask_is_stale_for_bisect(report):
    source = HEAD + (
        "def test_port(parity, reference_model, candidate_model):\n"
        "    parity.bisect(reference_model, candidate_model, inputs=TOKENS, mask=TOKENS > 3,\n"
        "                  ref_call=lambda m, tokens: m(tokens)['logits'])\n"
    )
    report(source, "--parity-record")
    assert report(source)["status"] == "passed"
    for mask in ("TOKENS > 1", "None"):
        assert "another mask" in report(source.replace("TOKENS > 3", mask))["error"]


@pytest.mark.slow
def test_a_reference_in_another_interpreter_is_replayed_without_it(report, pytester, program):
    pytester.makepyfile(
        losses="def total(m, tokens):\n    return m(tokens)['logits'].square().sum()"
    )
    source = SUITE[: SUITE.index("    parity.gradients")] + (
        "    parity.gradients(reference_model, candidate_model, ref_loss='py:losses:total',\n"
        "                     cand_loss=lambda m, tokens: m(tokens).square().sum())\n"
    )
    there = f"parity_reference_python={program('fairseq')}"
    assert report(source, "--parity-record", "-o", there)["status"] == "passed"
    assert report(source, "-o", "parity_reference_python=gone")["status"] == "passed"
    pytester.makepyfile(losses="def total(m, tokens):\n    return m(tokens)['logits'].sum()")
    assert "py:losses:total has changed" in report(source)["error"]


def test_the_stored_recording_of_format_version_1_is_still_read(pytester, run, monkeypatch):
    shutil.copytree(STORED, pytester.path, dirs_exist_ok=True)
    monkeypatch.setenv("NO_REFERENCE", "1")
    run("", "--parity", "port_checks.py").assert_outcomes(passed=1)
    monkeypatch.setenv("FAULT", "activation")
    result = run("", "--parity", "port_checks.py")
    result.stdout.fnmatch_lines(["*1 fault, in *", "*the reference was a recording*"])
    result.stdout.fnmatch_lines(["*layers.1.act*"])


def test_one_of_version_1_with_the_models_own_loss_has_all_its_reruns(pytester, run, monkeypatch):
    shutil.copytree(STORED, pytester.path, dirs_exist_ok=True)
    monkeypatch.setenv("NO_REFERENCE", "1")
    result = run("", "--parity", "own_loss_checks.py")
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*lacks a rerun*")
    monkeypatch.setenv("FAULT", "1")
    run("", "--parity", "own_loss_checks.py").assert_outcomes(failed=1)
