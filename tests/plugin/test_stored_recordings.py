"""What users stored with each release opens, whole, in this one.

tests/stored/COMMIT holds what that commit's own code wrote, so none of it is ever made again.
tests/stored/archive is likewise the first recording of all that `check` keeps.
A commit's verdicts.json has what it said on replay, by FAULT and by test: for each check "ok",
or the place and the cause of its first finding. A replay that it could not finish is left out.
"""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401  (pytester unloads what a run imports, and torch loads only once)
from transformers import LlamaForCausalLM  # noqa: F401  (the same)

from pytest_parity import cli
from pytest_parity.report.json_report import check_from

STORED = Path(__file__).parents[1] / "stored"
FIRST, SECOND = RELEASES = ("33ed24d", "111d13f")


def read(path):
    return json.loads(path.read_text())


VERDICTS = {release: read(STORED / release / "verdicts.json") for release in RELEASES}
# Those releases gave the block that a thinned recording kept. The repair now shows the layer in it.
FINER = {"activation": {"torch_checks.py::test_bisect_thinned": [["body.layer.act", "activation"]]}}


@pytest.fixture
def release(request, pytester, monkeypatch):
    """Its files are in the rootdir, and no reference can be loaded."""
    shutil.copytree(STORED / request.param, pytester.path, dirs_exist_ok=True)
    monkeypatch.setenv("NO_REFERENCE", "1")
    return request.param


def of_releases(*releases):
    return pytest.mark.parametrize("release", releases, indirect=True)


@pytest.fixture
def replay(release, run, pytester, monkeypatch):
    """Runs some of the stored tests, and gives their entries in the JSON report, by id."""

    def run_tests(*arguments, fault="none"):
        monkeypatch.setenv("FAULT", fault)
        run("", "--parity-json=today.json", *arguments)
        return {test["id"]: test for test in read(pytester.path / "today.json")["tests"]}

    return run_tests


def verdicts(test):
    """In the form of verdicts.json. A test that could not finish gives its error."""
    return test["error"] or [verdict(check) for check in test["checks"]]


def verdict(check):
    if check["ok"]:
        return "ok"
    first = check["findings"][0]
    return [first["candidate"], first["cause"]]


@pytest.mark.parametrize(
    ("release", "fault"),
    [(release, fault) for release in RELEASES for fault in VERDICTS[release]],
    indirect=["release"],
)
def test_each_port_gets_the_verdict_that_the_release_gave(replay, release, fault):
    expected = VERDICTS[release][fault] | FINER.get(fault, {})
    tests = replay(*expected, fault=fault)
    assert {name: verdicts(test) for name, test in tests.items()} == expected
    for name, test in tests.items():
        agrees = all(each == "ok" for each in expected[name])
        assert test["status"] == ("passed" if agrees else "failed"), name
        assert test["recording"], name
        assert not any("stale" in note for note in test["notes"]), name


@of_releases(*RELEASES)
@pytest.mark.parametrize(
    ("name", "fault", "expected"),
    [
        ("test_bisect_cache", "none", "ok"),
        ("test_bisect_cache", "activation", ["body.layer.act", "activation"]),
        ("test_rows_that_mix", "none", ["row 0", "unknown"]),
    ],
)
def test_a_recording_that_its_own_release_could_not_replay_is_judged(replay, name, fault, expected):
    (test,) = replay(f"torch_checks.py::{name}", fault=fault).values()
    assert verdicts(test) == [expected]


@of_releases(SECOND)
def test_a_tokenizer_with_other_ids_gets_its_finding_and_the_test_goes_on(replay):
    (test,) = replay("newer_checks.py::test_tokenizers", fault="case").values()
    assert verdicts(test) == [["ids", "tokenizer"], "ok"]
    assert not test["notes"]


@of_releases(SECOND)
def test_parity_check_is_not_stale_and_finds_the_fault(replay):
    correct = replay("whole_checks.py")
    faulty = replay("whole_checks.py", fault="activation")
    for test in (*correct.values(), *faulty.values()):
        assert test["checks"] and "stale" not in f"{test['error']} {test['notes']}"
    assert [verdict(test["checks"][0]) for test in faulty.values()] == [
        ["model.layers.0.mlp.act_fn", "activation"],
        ["body.layer.act", "activation"],
    ]


def edit(path, start, old, new):
    """Replace the first `old` that follows `start`."""
    before, marker, after = path.read_text().partition(start)
    assert marker and old in after
    path.write_text(before + marker + after.replace(old, new, 1))


def assert_stale(tests):
    (test,) = tests.values()
    assert test["status"] == "failed"
    said = f"{test['error']} {test['notes']}"
    assert "is stale" in said and "--parity-record" in said


FIRST_CHECK = "    parity."
WEIGHTS = "    parity.weights(reference_model, candidate_model)\n"
# The test, and what is replaced in it.
EDITS = {
    "inputs": ("test_submodule_atol", "inputs=TOKENS", "inputs=TOKENS.flip(0)"),
    "float inputs": ("test_stage_atol", "inputs=TOKENS", "inputs=TOKENS.float()"),
    "a second stage's inputs": ("test_submodule_atol", "inputs=HIDDEN", "inputs=HIDDEN * 2"),
    "another submodule": ("test_submodule_atol", "model.encoder,", "model.encoder.block,"),
    "a call before": (
        "test_stage_atol",
        FIRST_CHECK,
        f"    reference_model(TOKENS)\n{FIRST_CHECK}",
    ),
    "a call dropped": ("test_submodule_atol", "parity.stage(", "# parity.stage("),
    "an attribute set": (
        "test_stage_atol",
        FIRST_CHECK,
        f"    reference_model.depth = 2\n{FIRST_CHECK}",
    ),
    "an attribute read": ("test_compare", "model.width", "model.depth"),
    "an attribute read with a default": (
        "test_compare",
        "reference_model.width",
        'getattr(reference_model, "depth", toy.WIDTH)',
    ),
    "a stage made a bisect": ("test_stage_atol", 'stage("logits", ', "bisect("),
    "weights after a given limit": ("test_stage_atol", FIRST_CHECK, WEIGHTS + FIRST_CHECK),
    "weights after a measured one": ("test_stage", FIRST_CHECK, WEIGHTS + FIRST_CHECK),
    "the mask": ("test_bisect_calls", "mask=MASK", "mask=MASK.flip(0)"),
    "the loss": ("test_gradients", "2), tokens)", "2), tokens) * 2"),
    "steps": ("test_decode", "steps=3", "steps=4"),
    "lengths": ("test_invariance", "[6, 4]", "[6, 5]"),
}


@of_releases(*RELEASES)
@pytest.mark.parametrize(("name", "old", "new"), EDITS.values(), ids=EDITS)
def test_an_edited_test_is_stale(replay, pytester, name, old, new):
    edit(pytester.path / "torch_checks.py", f"def {name}(", old, new)
    assert_stale(replay(f"torch_checks.py::{name}", "-k", "not None"))


@of_releases(SECOND)
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("test_seed", "seed=7", "seed=8"),
        ("test_probe", "inputs=TOKENS", "inputs=TOKENS[:1]"),
        ("test_tokenizers", "my own", "yours"),
        ("test_probe", "parity.probe(", "parity.check("),
    ],
    ids=["seed", "inputs", "texts", "another check"],
)
def test_an_edited_test_of_a_newer_check_is_stale(replay, pytester, name, old, new):
    edit(pytester.path / "newer_checks.py", f"def {name}(", old, new)
    assert_stale(replay(f"newer_checks.py::{name}"))


@of_releases(*RELEASES)
def test_other_options_another_checkpoint_and_another_named_loss_are_stale(replay, pytester):
    edit(pytester.path / "torch_checks.py", "half_reference =", "bfloat16", "float16")
    assert_stale(replay("torch_checks.py::test_half_reference"))
    (pytester.path / "mlp.onnx").write_bytes(b"another graph")
    assert_stale(replay("framework_checks.py::test_onnx"))
    edit(pytester.path / "toy.py", "def energy(", "mean()", "sum()")
    assert_stale(replay("worker_checks.py::test_gradients"))


def keys(data, path=""):
    """Every dotted path of keys, through lists too."""
    found = {path}
    if isinstance(data, dict):
        for name, item in data.items():
            found |= keys(item, f"{path}.{name}")
    elif isinstance(data, list):
        for item in data:
            found |= keys(item, path)
    return found


@of_releases(*RELEASES)
def test_the_json_of_parity_diff_keeps_every_key(release, pytester):
    runpy.run_path("toy_files.py")["write_folders"](pytester.path)
    assert cli.main(["diff", "a", "b", "--json", "today.json"]) == 1
    stored, today = read(pytester.path / "diff.json"), read(pytester.path / "today.json")
    assert today["version"] == stored["version"]
    assert not keys(stored) - keys(today)


@of_releases(SECOND)
def test_the_json_report_is_still_read_and_keeps_every_key(replay, pytester, monkeypatch):
    stored = read(pytester.path / "report.json")
    for test in stored["tests"]:
        (check,) = test["checks"]
        assert check["findings"][0]["candidate"] in str(check_from(check))

    monkeypatch.delenv("NO_REFERENCE")  # it was made live, so that it has lines and a trigger
    replay("--parity-live", *(test["id"] for test in stored["tests"]), fault="activation")
    today = read(pytester.path / "today.json")
    assert today["version"] == stored["version"]
    assert not keys(stored) - keys(today)


@of_releases("archive")
@pytest.mark.parametrize(
    ("fault", "status", "failing"),
    [
        ("none", "passed", []),
        ("activation", "failed", ["bisect"]),
        ("window", "failed", ["probe"]),
        ("weight", "failed", ["probe", "weights"]),
        ("generation", "failed", ["settings"]),
        ("padding side", "failed", ["tokenizers"]),
        ("file", "failed", ["bisect"]),  # which tells the gaps
    ],
)
def test_what_check_kept_in_its_archive_is_still_read(replay, fault, status, failing):
    (test,) = replay("gate_checks.py", fault=fault).values()
    assert test["status"] == status and test["recording"], test
    assert [check["name"] for check in test["checks"] if not check["ok"]] == failing
    assert not [gap for c in test["checks"] for gap in c["gaps"] if gap["kind"] == "recording"]
