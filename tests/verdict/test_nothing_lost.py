"""No output replaces a file that the user wrote or changed, or a model's own."""

import subprocess
import sys
from pathlib import Path

import pytest

from fixtures.folders import config_alone, decoder, saved, twins

COMMANDS = {
    "check --json": ["check", "a", "b", "--budget=0", "--json"],
    "check --html": ["check", "a", "b", "--budget=0", "--html"],
    "check --write-test": ["check", "a", "b", "--budget=0", "--write-test"],
    "check --save-inputs": ["check", "a", "b", "--budget=0", "--save-inputs"],
    "diff --json": ["diff", "a", "b", "--json"],
    "diff --html": ["diff", "a", "b", "--html"],
    "convert --script": ["convert", "a", "b", "--script"],
}


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_only_our_own_unchanged_file_is_replaced(cli, command):
    twins(decoder())
    ours, mine = Path("ours"), Path("mine")
    ours.touch()  # as mktemp leaves it
    assert cli(*command, ours).code == cli(*command, ours).code == 0
    ours.write_bytes(ours.read_bytes() + b"\n# and a line of my own\n")
    mine.write_text('"""Converts a fairseq checkpoint to transformers."""\n')
    for file in (ours, mine, Path("a/config.json"), Path("b/model.safetensors")):
        before = file.read_bytes()
        result = cli(*command, file)
        assert result.code == 2 and "is there already" in result.said
        assert file.read_bytes() == before


def test_other_line_ends_are_no_edit(cli, check):
    flags = *twins(decoder()), "--write-test=test_gate.py"
    check(*flags)
    file = Path("test_gate.py")
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert check(*flags).code == 0


def test_a_report_of_pytest_does_not_replace_a_config(pytester):
    config = pytester.makefile(".json", config='{"model_type": "bert"}')
    result = pytester.runpytest("--parity-json=config.json")
    assert result.ret == pytest.ExitCode.USAGE_ERROR and "bert" in config.read_text()


@pytest.mark.parametrize("shard_size", ["1GB", "10KB"])
def test_the_script_writes_over_no_model(cli, shard_size):
    def script(*args):
        return subprocess.run([sys.executable, "convert.py", *args], capture_output=True, text=True)

    def contents(folder):
        return {file.name: file.read_bytes() for file in Path(folder).iterdir()}

    decoder().save_pretrained("a", max_shard_size=shard_size)
    flags = "--target-option=dtype=bfloat16", "--script=convert.py"
    assert cli("convert", "a", config_alone("a"), *flags).code == 0
    before = contents("a"), contents(saved("other", decoder()))
    assert "the place of the source" in script("a", "./a/", "--force").stderr
    assert "give --force" in script("a", "other").stderr
    assert (contents("a"), contents("other")) == before
    assert script("a", "new").returncode == script("a", "new").returncode == 0
    assert script("a", "other", "--force").returncode == 0
