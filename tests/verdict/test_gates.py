"""A written or recorded test is no easier to pass than the command."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fixtures.folders import byte_tokenizer, decoder, edit, twins


def gate(*flags, **variables):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *flags]
    environment = {**os.environ, "GITHUB_ACTIONS": "", **variables}
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)


@pytest.mark.slow
def test_recording_does_not_turn_a_red_gate_green(cli):
    a, b = twins(decoder("mistral", sliding_window=32), byte_tokenizer())
    assert cli("check", a, b, "--write-test=test_gate.py").code == 0
    edit(b / "config.json", sliding_window=None)
    assert cli("check", a, b).code == 1
    recorded = gate("--parity-record")
    assert recorded.returncode == 1 and "differs from 33" in recorded.stdout
    shutil.rmtree(a)
    replayed = gate("--parity", "--parity-json=report.json")
    assert replayed.returncode == 1 and "differs with 33 tokens" in replayed.stdout
    assert json.loads(Path("report.json").read_text())["verdict"] == "different"
    edit(b / "config.json", sliding_window=32)
    assert (mended := gate("--parity")).returncode == 0, mended.stdout


@pytest.mark.slow
def test_a_written_test_keeps_a_gap_and_its_acceptance(cli, check):
    a, b = twins(decoder(num_hidden_layers=2))
    assert check(a, b, "--layers=1", "--write-test=test_red.py").code == 2
    assert check(a, b, "--layers=1", "--accept=layers", "--write-test=test_green.py").code == 0
    done = gate("--parity", "-rfp")
    assert "FAILED test_red.py" in done.stdout and "PASSED test_green.py" in done.stdout


@pytest.mark.slow
def test_a_written_test_takes_its_secrets_from_the_environment(cli, check):
    Path("own.py").write_text(
        "import torch\n"
        "def build(token, api_key, headers, pad_token):\n"
        "    assert (token, api_key) == ('hush-1', 'hush-2')\n"
        "    assert headers == {'Authorization': 'hush-3'}\n"
        "    torch.manual_seed(0)\n"
        "    return torch.nn.Linear(4, 2)\n"
    )
    headers = '{"Authorization": "hush-3"}'
    options = ["token=hush-1", "api_key=hush-2", f"headers={headers}", "pad_token=<pad>"]
    flags = [f"--{side}-option={each}" for side in ("reference", "candidate") for each in options]
    written = "--write-test=test_gate.py", "--json=report.json", "--html=report.html"
    result = check("py:own:build", "py:own:build", *flags, *written)
    assert result.code == 0 and "it reads HF_TOKEN, REFERENCE_API_KEY" in result.said
    for file in ("test_gate.py", "report.json", "report.html"):
        assert "hush" not in Path(file).read_text()
    assert "<pad>" in Path("test_gate.py").read_text()
    variables = {"HF_TOKEN": "hush-1"}
    for side in ("REFERENCE", "CANDIDATE"):
        variables |= {f"{side}_API_KEY": "hush-2", f"{side}_HEADERS": headers}
    assert (done := gate("--parity", **variables)).returncode == 0, done.stdout


def test_a_name_that_matches_nothing_is_noted_and_a_misspelt_one_refused(cli, check):
    a, b = twins(decoder())
    result = check(a, b, "--accept=output:gone")
    assert result.code == 0 and "nothing to accept as output:gone" in result.said
    assert "there is no gap 'everything'" in check(a, b, "--accept=everything").said
