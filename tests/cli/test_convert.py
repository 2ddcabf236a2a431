"""`parity convert`."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from fixtures.fairseq_ports import FAIRSEQ, save_pairs
from pytest_parity.cli import main

KINDS = ["wav2vec2", "hubert", "roberta", "translation"]
SIZES = {"vocab_size": 60, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    save_pairs(folder, KINDS)
    return folder


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """A model with fused weights, and the config of one that keeps them apart."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    config = transformers.Phi3Config(**SIZES, initializer_range=0.2)
    transformers.Phi3ForCausalLM(config).save_pretrained("phi")
    transformers.LlamaConfig(**SIZES, rms_norm_eps=1e-5).save_pretrained("llama")


def same_bytes(ours, theirs):
    tensors = [load_file(Path(each, "model.safetensors")) for each in (ours, theirs)]
    torch.testing.assert_close(*tensors, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_fairseq_to_a_folder_that_passes_and_a_script_that_agrees(
    kind, pairs, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("config").mkdir()
    shutil.copy(pairs / kind / "port" / "config.json", "config")
    source = f"fairseq:{pairs / kind / 'model.pt'}"
    options = [f"--source-python={FAIRSEQ}", "--script=convert.py", "--out=out"]
    assert main(["convert", source, "config", *options]) == 0
    assert main(["check", source, "out", f"--reference-python={FAIRSEQ}", "--budget=12"]) == 0
    subprocess.run([FAIRSEQ, "-I", "convert.py", pairs / kind / "model.pt", "again"], check=True)
    same_bytes("out", "again")


def test_a_folder_to_a_config(folders, program, capsys):
    assert main(["convert", "phi", "llama/config.json", "--script=c.py", "--out=new/out"]) == 0
    assert "checked: the outputs agree" in capsys.readouterr().out
    ids = torch.arange(3, 20)[None]
    load = transformers.AutoModelForCausalLM.from_pretrained
    torch.testing.assert_close(load("new/out")(ids).logits, load("phi")(ids).logits)
    subprocess.run([program("oldest"), "-I", "c.py", "phi", "again"], check=True)
    same_bytes("new/out", "again")


def test_a_file_of_weights_goes_by_names_and_says_so(folders, capsys):
    assert main(["convert", "phi/model.safetensors", "phi/config.json", "--out=out"]) == 0
    assert "unchecked" in capsys.readouterr().out
    same_bytes("out", "phi")


def test_a_wrong_setting_writes_nothing(folders, capsys):
    config = Path("llama/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": "relu"}))
    assert main(["convert", "phi", "llama", "--script=c.py", "--out=out"]) == 2
    assert "hidden_act" in capsys.readouterr().err
    assert sorted(each.name for each in Path().iterdir()) == ["llama", "phi"]


@pytest.mark.parametrize(
    "option", ["--out=phi", "--out=phi/config.json", "--script=phi/config.json"]
)
def test_nothing_is_overwritten(folders, capsys, option):
    before = {file: file.read_bytes() for file in Path("phi").iterdir()}
    assert main(["convert", "phi", "llama", option]) == 2
    assert "is there already" in capsys.readouterr().err
    assert {file: file.read_bytes() for file in Path("phi").iterdir()} == before
