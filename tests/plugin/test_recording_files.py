"""Recordings as files: stale, damaged, unused, and written under stress."""

import errno
import json
import os
import random
import shutil
import sys
import time

import pytest

from tests.sides.fuzzing import capped

MODELS = """
import os
import numpy as np

class Counter:
    '''Gives another answer each time.'''
    def __init__(self, scale):
        self.scale, self.calls = scale, 0
    def __call__(self, x):
        self.calls += 1
        return x * self.scale + self.calls
    def die(self):
        os._exit(1)

def reference(weights="weights.txt", unused=None):
    assert not os.environ.get("NO_REFERENCE")
    return Counter(float(open(weights).read()))
"""
SUITE = """
import numpy as np, pytest
pytestmark = pytest.mark.parity(
    reference="py:counting:reference", reference_options={"weights": "weights.txt"}
)
X = np.arange(4.0)

def test_port(parity, reference_model):
    parity.stage("first", reference_model, lambda x: 2 * x + 1, inputs=X, atol=0)
    parity.stage("second", reference_model, lambda x: 2 * x + 2, inputs=X, atol=0)
"""


@pytest.fixture(autouse=True)
def weights(pytester):
    pytester.makepyfile(counting=MODELS)
    return pytester.makefile(".txt", weights="2")


@pytest.fixture
def recorded(run, pytester):
    run(SUITE, "--parity-record").assert_outcomes(passed=1)
    (manifest,) = pytester.path.glob("__parity__/test_port/*")
    (tensors,) = pytester.path.glob("__parity__/tensors/*")
    return manifest, tensors


def refused(result, why):
    assert result.ret == 1
    result.stdout.fnmatch_lines([f"*the recording __parity__/*{why}*--parity-record*"])


def test_a_stateful_reference_is_replayed_in_order_without_its_checkpoint(run, recorded, weights):
    weights.unlink()
    result = run(SUITE, "--parity")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*the reference was a recording, __parity__/test_port/*"])
    assert run(SUITE, "--parity-live").ret == 1


def test_a_changed_checkpoint_is_stale_but_a_touched_or_unfetched_one_is_not(
    run, recorded, weights
):
    for same in ("2", "version https://git-lfs.github.com/spec/v1\n"):
        weights.write_text(same)
        run(SUITE, "--parity").assert_outcomes(passed=1)
    weights.write_text("3")
    refused(run(SUITE, "--parity"), "weights.txt has changed")


def test_a_newer_step_is_stale_and_named(run, pytester):
    pytester.makepyfile(counting=MODELS.replace("open(weights)", "open(weights + '/step1.npy')"))
    (pytester.mkdir("ck") / "step1.npy").write_text("2")
    suite = SUITE.replace("weights.txt", "ck")
    run(suite, "--parity-record").assert_outcomes(passed=1)
    run(suite, "--parity").assert_outcomes(passed=1)
    (pytester.path / "ck/step2.npy").write_text("9")
    refused(run(suite, "--parity"), "ck/step2.npy has changed")


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("counting:reference", "counting:other", "made with the spec py:counting:reference"),
        ('"weights.txt"}', '"weights.txt", "unused": 1}', "other reference_options"),
        ("arange(4.0)", "arange(5.0)", "is model(float64[[]5]), and the test then had"),
        ("arange(4.0)", "arange(4.0) + 1e-9", "gave it other values"),
    ],
)
def test_another_spec_option_or_input_is_stale(run, recorded, old, new, why):
    refused(run(SUITE.replace(old, new), "--parity"), why)


@pytest.mark.parametrize("then", ["pass", "pytest.skip('no reference')"])
def test_a_test_that_swallows_the_error_still_fails(run, recorded, then):
    source = (
        SUITE + f"    try:\n        reference_model(X)\n    except Exception:\n        {then}\n"
    )
    refused(run(source, "--parity"), "had no such call")


def test_damage_is_named(run, recorded):
    manifest, tensors = recorded
    text, data = manifest.read_bytes(), tensors.read_bytes()
    for path, content, why in [
        (manifest, text[:-40], "is cut short or damaged"),
        (manifest, text.replace(b'"version": 1', b'"version": 2'), "format version 2"),
        (manifest, text.replace(b"[4]", b"[2,2]"), "does not match its checksum"),
        (manifest, b"[" * 100_000, "not a JSON manifest"),
        (tensors, data[:-1], "is cut short: tensors/"),
        (tensors, data[:-1] + b"\1", "does not match its checksum"),
        (tensors, b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (tensors, None, "is incomplete: tensors/*is missing"),
    ]:
        path.unlink() if content is None else path.write_bytes(content)
        refused(run(SUITE, "--parity"), why)
        manifest.write_bytes(text)
    tensors.write_bytes(b"")
    run(SUITE, "--parity-record").assert_outcomes(passed=1)
    assert (manifest.read_bytes(), tensors.read_bytes()) == (text, data)


def test_a_manifest_as_editors_and_git_save_it_reads_alike(run, recorded):
    manifest = recorded[0]
    tidy = json.dumps(json.loads(manifest.read_text()), indent=4, sort_keys=True)
    manifest.write_bytes(b"\xef\xbb\xbf" + tidy.replace("\n", "\r\n").encode())
    run(SUITE, "--parity").assert_outcomes(passed=1)


def test_mutated_files_are_refused_or_give_the_same_answers(recorded, pytester):
    """300 seeded mutations: up to 40 bytes replaced, or the file cut."""
    import numpy as np

    from pytest_parity.sides.recordings.replayer import Replayer
    from pytest_parity.sides.recordings.scopes import RecordingError
    from pytest_parity.sides.recordings.script import Subject
    from pytest_parity.sides.specs import Spec

    spec = Spec.parse("py:counting:reference", None, {"weights": "weights.txt"})
    subject = Subject(recorded[0], pytester.path, "test_port", spec)
    assert Replayer(subject).model(np.arange(4.0)).tolist() == [1, 3, 5, 7]
    chance, refusals = random.Random(0), []
    for _ in range(300):
        path = chance.choice(recorded)
        whole = path.read_bytes()
        start = chance.randrange(len(whole))
        stop = chance.choice([start, start + 1, start + chance.randrange(40), len(whole)])
        junk = chance.choice([b"", b" ", b"null", b"9" * 30, b"../", chance.randbytes(3)])
        path.write_bytes(whole[:start] + junk + whole[stop:])
        try:
            with capped():
                assert Replayer(subject).model(np.arange(4.0)).tolist() == [1, 3, 5, 7]
        except RecordingError as error:
            refusals.append(str(error))
        path.write_bytes(whole)
    assert len(refusals) > 250 and all("--parity-record" in text for text in refusals)


def test_a_manifest_cannot_name_a_file_outside_its_folder(run, recorded):
    from pytest_parity.sides.recordings.keys import digest

    content = json.loads(recorded[0].read_text())
    del content["checksum"]
    content["files"] = {"../../weights.txt": 1}
    recorded[0].write_text(json.dumps({**content, "checksum": digest(content)}))
    refused(run(SUITE, "--parity"), "is damaged")


@pytest.mark.parametrize("writes", [0, 1])
def test_a_full_disk_leaves_the_earlier_recording_whole(run, recorded, monkeypatch, writes):
    allowed = iter([True] * writes)

    def fsync(descriptor):
        if not next(allowed, False):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        result = run(SUITE.replace("4.0", "6.0"), "--parity-record")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*cannot write the recording*No space left*"])
    monkeypatch.setenv("NO_REFERENCE", "1")
    run(SUITE, "--parity").assert_outcomes(passed=1)


def test_a_kill_leaves_the_earlier_recording_whole(run, recorded, pytester):
    dying = SUITE.replace("4.0", "6.0") + (
        "    import os\n"
        "    rename = os.replace\n"
        "    os.replace = lambda a, b: os._exit(9) if b.suffix == '.json' else rename(a, b)\n"
    )
    pytester.makepyfile(test_port=dying)
    assert pytester.runpytest_subprocess("-p", "pytest_parity.plugin", "--parity-record").ret == 9
    result = run(SUITE, "--parity")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["2 unused recording files to delete:"])
    time.sleep(0.02)  # file times are coarse
    run(SUITE, "--parity-record")
    assert set(pytester.path.glob("__parity__/*/*")) == set(recorded)


@pytest.mark.parametrize(
    ("extra", "why"),
    [
        ("    raise KeyError", "the test did not reach its end"),
        ("    parity.stage('s', reference_model, str, inputs='text')", "the reference raised"),
        ("    parity.stage('s', *[lambda: reference_model(None)] * 2)", "both sides raised"),
    ],
)
def test_a_run_that_went_wrong_keeps_the_earlier_recording(run, recorded, extra, why):
    before = recorded[0].read_bytes()
    run(SUITE + extra, "--parity-record").stdout.fnmatch_lines([f"*not recorded, since {why}*"])
    assert recorded[0].read_bytes() == before


def test_unused_recordings_are_listed_but_not_those_of_deselected_tests(run, recorded, pytester):
    other = SUITE + "def test_other(parity):\n    parity.compare('c', 1, 1)\n"
    for picking in (["-k", "other"], ["test_port.py::test_other"]):
        run(other, "--parity", *picking).stdout.no_fnmatch_line("*unused recording*")
    shutil.copytree(recorded[0].parent, recorded[0].parent.with_name("test_gone"))
    result = run(SUITE.replace("def test_port", "def test_renamed"), "--parity")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(
        ["2 unused recording files*", "  __parity__/test_gone/*", "  __parity__/test_port/*"]
    )


def test_tests_of_one_name_in_two_classes_have_a_recording_each(run):
    source = SUITE[: SUITE.index("def test_port")] + (
        "class TestA:\n"
        "    x = 1\n"
        "    def test_port(self, parity, reference_model):\n"
        "        parity.compare('x', reference_model(self.x) > 0, True)\n"
        "class TestB(TestA):\n"
        "    x = 2\n"
    )
    run(source, "--parity-record").assert_outcomes(passed=2)
    run(source, "--parity").assert_outcomes(passed=2)


def test_a_worker_that_died_keeps_the_earlier_recording(run, recorded):
    before = recorded[0].read_bytes()
    source = SUITE + "    with pytest.raises(RuntimeError):\n        reference_model.die()\n"
    result = run(source, "--parity-record", "-o", f"parity_reference_python={sys.executable}")
    result.stdout.fnmatch_lines(["*not recorded, since the reference's interpreter died"])
    assert recorded[0].read_bytes() == before


def test_a_name_never_chooses_a_path(run, pytester):
    names = ["../../x", "a/b", "a_b", "A_B", "a\nb", "<b>::c", "é" * 300, "CON"]
    source = SUITE[: SUITE.index("def test_port")] + (
        f"@pytest.mark.parametrize('name', {names!r})\n"
        "def test_port(parity, reference_model, name):\n"
        "    parity.compare(name, reference_model.scale, 2.0)\n"
    )
    run(source, "--parity-record").assert_outcomes(passed=len(names))
    written = list(pytester.path.parent.glob(f"{pytester.path.name}/**/*.json"))
    assert {path.parent for path in written} == {pytester.path / "__parity__" / "test_port"}
    assert len({path.name.lower() for path in written}) == len(names)


def test_an_own_reference_fixture_is_told_how_to_be_recorded(run):
    source = SUITE + (
        "@pytest.fixture\ndef reference_model():\n"
        "    import counting\n    return counting.reference()\n"
    )
    result = run(source, "--parity-record")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*not recorded*", "*reference='py:*", "*recorded nothing*"])


def test_a_fixture_that_wraps_the_reference_is_recorded(run, monkeypatch):
    source = SUITE + (
        "@pytest.fixture\ndef reference_model(reference_model):\n"
        "    return lambda x: reference_model(x) + 0\n"
    )
    run(source, "--parity-record").assert_outcomes(passed=1)
    monkeypatch.setenv("NO_REFERENCE", "1")
    run(source, "--parity").assert_outcomes(passed=1)


def test_a_missing_rerun_is_noted_and_not_stale(run, recorded):
    first = SUITE[: SUITE.index('    parity.stage("second"')]
    result = run(first.replace(", atol=0", "").replace("x + 1", "x + 1 + 1e-15"), "--parity")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*the recording lacks a rerun*", "*--parity-record"])


def test_what_cannot_be_recorded_is_refused_with_a_remedy(run):
    for line, why in [
        ("reference_model(object())", "type object cannot be given*pass tensors"),
        ("import copy; copy.deepcopy(reference_model)", "cannot be copied*second model"),
    ]:
        run(f"{SUITE}    {line}", "--parity-record").stdout.fnmatch_lines([f"*{why}*"])
