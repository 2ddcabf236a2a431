"""wav2vec2, recorded in fairseq's interpreter and then checked with that out of reach."""

import json
from pathlib import Path

import pytest

from fixtures import wav2vec2

HOME = str(Path.home())
SUITE = """
import contextlib, os, pytest, torch
from fixtures import audio, wav2vec2

@pytest.mark.parity(
    reference="fairseq:checkpoints/finetuned.pt",
    reference_python="env/bin/python",
    candidate="hf:facebook/wav2vec2-base-960h",
)
def test_port(parity, reference_model, candidate_model):
    parity.inputs(torch.from_numpy(audio.read_clip("short")[4000:16000])[None])
    fault = os.environ["FAULT"]
    with wav2vec2.planted(candidate_model, fault) if fault else contextlib.nullcontext():
        parity.bisect(
            reference_model.w2v_encoder.w2v_model,
            candidate_model.wav2vec2,
            ref_call=lambda model, x: model(x, mask=False, features_only=True)["x"],
            cand_call=lambda model, x: model(x).last_hidden_state,
        )
"""


@pytest.mark.slow
def test_the_correct_port_passes_and_a_fault_is_placed(pytester, program, monkeypatch):
    wav2vec2.build()
    links = {"checkpoints": wav2vec2.FOLDER, "env": Path(program("fairseq")).parents[1]}
    for name, target in links.items():
        (pytester.path / name).symlink_to(target)
    pytester.makepyfile(test_port=SUITE)
    monkeypatch.setenv("PYTHONPATH", str(wav2vec2.ROOT))
    monkeypatch.setenv("HOME", HOME)  # pytester moves it, and the hub's cache is there
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)

    def findings(fault, *flags):
        monkeypatch.setenv("FAULT", fault)
        result = pytester.runpytest_subprocess("--parity-json=out.json", *flags)
        assert result.ret == bool(fault)
        (test,) = json.loads((pytester.path / "out.json").read_text())["tests"]
        return [(f["candidate"], f["cause"], f["confirmed"]) for f in test["checks"][0]["findings"]]

    assert findings("", "--parity-record") == []
    for name in links:
        (pytester.path / name).unlink()
    assert findings("") == []
    assert findings("gelu") == [(wav2vec2.FAULTS["gelu"], "activation", True)]
