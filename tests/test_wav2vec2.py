"""Planted faults in the full wav2vec2-base, fairseq against transformers."""

import subprocess
import sys

import pytest

from fixtures import wav2vec2
from fixtures.audio import load_batch
from pytest_parity import Parity, load

pytestmark = pytest.mark.slow


def test_the_demo_goes_as_expected_and_the_readme_shows_it():
    ran = subprocess.run(
        [sys.executable, "examples/demo.py"], cwd=wav2vec2.ROOT, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert float(ran.stdout.split()[-1].rstrip(".")) < 1e-3

    readme = (wav2vec2.ROOT / "README.md").read_text()
    test = (wav2vec2.ROOT / "examples/quickstart/test_port.py").read_text()
    assert test.removeprefix("import pytest\n").strip() in readme
    report = (
        readme.partition("With one wrong epsilon")[2]
        .split("```text\n")[1]
        .split("```")[0]
        .splitlines()
    )
    steady = [line for line in report if line.startswith(("parity:", "  cause", "  at "))]
    assert len(steady) == 3
    assert set(steady) <= set(ran.stdout.splitlines())


def test_tanh_gelu_fails_at_the_encoder_stage_and_is_placed():
    wav2vec2.build()
    ref = load(f"fairseq:{wav2vec2.PRETRAINED}", python=wav2vec2.FAIRSEQ_PYTHON)
    cand = load(f"hf:{wav2vec2.PRETRAINED_HF}")
    batch = load_batch()
    parity = Parity()
    parity.inputs(batch.values[-1:, :16_000])
    with wav2vec2.planted(cand, "gelu") as place:
        assert parity.stage("features", ref.feature_extractor, cand.feature_extractor)
        encoder = parity.stage(
            "encoder",
            lambda x: ref(x, mask=False, features_only=True)["x"],
            lambda x: cand(x).last_hidden_state,
        )
    assert parity.report().startswith("parity: 'encoder' is the only diverging stage")
    assert [(f.candidate, f.cause) for f in encoder.findings] == [(place, "activation")]
