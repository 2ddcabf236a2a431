"""wav2vec2, recorded in fairseq's interpreter and then checked with that out of reach."""

import json
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401  (pytester unloads what a run imports, and torch loads only once)

from fixtures import wav2vec2
from pytest_parity import load

SUITE = """
import contextlib, os, pytest, torch
from fixtures import audio, wav2vec2

@pytest.mark.parity(
    reference="fairseq:checkpoints/finetuned.pt",
    reference_python="env/bin/python",
    candidate=f"hf:{wav2vec2.PRETRAINED_HF}",
)
def test_port(parity, reference_model, candidate_model):
    parity.inputs(torch.from_numpy(audio.read_clip("short")[4000:8000])[None])
    fault = os.environ["FAULT"]
    with wav2vec2.planted(candidate_model, fault) if fault else contextlib.nullcontext():
        parity.bisect(
            reference_model.w2v_encoder.w2v_model,
            candidate_model,
            ref_call=lambda model, x: model(x, mask=False, features_only=True)["x"],
            cand_call=lambda model, x: model(x).last_hidden_state,
        )
"""


@pytest.fixture(scope="module", autouse=True)
def loaded():
    """Before pytester notes what to unload, so that transformers is imported once for all runs."""
    wav2vec2.build()
    load(f"hf:{wav2vec2.PRETRAINED_HF}")


@pytest.mark.slow
def test_the_correct_port_passes_and_a_fault_is_placed(run, pytester, program, monkeypatch):
    links = {"checkpoints": wav2vec2.FOLDER, "env": Path(program("fairseq")).parents[1]}
    for name, target in links.items():
        (pytester.path / name).symlink_to(target)

    def findings(fault, *flags):
        monkeypatch.setenv("FAULT", fault)
        assert run(SUITE, "--parity-json=out.json", *flags).ret == bool(fault)
        (test,) = json.loads((pytester.path / "out.json").read_text())["tests"]
        assert bool(test["recording"]) != bool(flags)
        return [(f["candidate"], f["cause"], f["confirmed"]) for f in test["checks"][0]["findings"]]

    assert findings("", "--parity-record") == []
    for name in links:
        (pytester.path / name).unlink()
    assert findings("") == []
    assert findings("gelu") == [(wav2vec2.FAULTS["gelu"], "activation", True)]
