"""Folders that timm saved. It runs in an interpreter of its own, since it needs torchvision."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import transformers as tf
from safetensors.torch import load_file

import pytest_parity
from fixtures import timm_models
from fixtures.exports import ENVIRONMENTS
from fixtures.folders import saved
from pytest_parity import Parity, load
from tests.verdict.test_recorded_check import Gate, outcome

pytestmark = pytest.mark.slow

PYTHON = ENVIRONMENTS / "timm" / "bin" / "python"
AS_IN_TRANSFORMERS = {
    r"^conv1": "resnet.embedder.embedder.convolution",
    r"^bn1": "resnet.embedder.embedder.normalization",
    r"^fc": "classifier.1",
    r"^layer(\d)": lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers",
    r"conv(\d)": lambda match: f"layer.{int(match[1]) - 1}.convolution",
    r"bn(\d)": lambda match: f"layer.{int(match[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    assert PYTHON.exists(), f"{PYTHON} is missing; build it with `make install`"
    root = tmp_path_factory.mktemp("timm")
    source = Path(pytest_parity.__file__).parents[1]
    command = [PYTHON, "-m", "fixtures.timm_models", root]
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [source, ENVIRONMENTS.parent]))
    }
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return root


@pytest.fixture(scope="module")
def original(root):
    return load(f"timm:{root / 'a'}", python=PYTHON)


def ported(root, folder, **pictures):
    """To transformers' own ResNet, with a processor that does the same unless it is changed."""
    sizes = {"depths": timm_models.SIZES["layers"], "hidden_sizes": timm_models.SIZES["channels"]}
    labels = dict(enumerate(timm_models.LABELS))
    config = tf.ResNetConfig(layer_type="basic", id2label=labels, **sizes)
    weights = {}
    for name, tensor in load_file(root / "a" / "model.safetensors").items():
        for pattern, replacement in AS_IN_TRANSFORMERS.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    model = tf.ResNetForImageClassification(config)
    model.load_state_dict(weights)
    stated = json.loads((root / "a" / "config.json").read_text())["pretrained_cfg"]
    how = {"image_processor_type": "ViTImageProcessor", "size": 32, "resample": 0}
    how |= {"image_mean": stated["mean"], "image_std": stated["std"]}
    (saved(folder, model) / "preprocessor_config.json").write_text(json.dumps(how | pictures))
    return load(f"hf:{folder}")


def test_a_bare_folder_against_its_export(root, cli):
    result = cli("check", root / "a", root / "right.onnx", f"--reference-python={PYTHON}")
    assert result.code == 0 and "a picture through the reference's processor" in result.said


def test_a_fault_in_its_export_is_placed(root, original):
    search = Parity().check(original, load(f"onnx:{root / 'wrong.onnx'}"), budget=0)[0]
    assert "layer2.0" in search.findings[0].candidate and search.findings[0].cause == "activation"


@pytest.mark.parametrize(
    ("pair", "said"),
    [
        ("copy", "SAME"),
        ("objects", "SAME"),
        ("faulty object", "1 fault, in layer2.0.act1"),
        ("mean", "pretrained_cfg.mean is [0.485, 0.456, 0.406] in the reference"),
        ("unlabelled", "label_names is 3 in the reference, and 0 in the candidate"),
    ],
)
def test_with_timm_on_both_sides(root, pair, said):
    report = json.loads((root / "reports.json").read_text())[pair]
    assert said in report and report.startswith("SAME" if said == "SAME" else "DIFFERENT")


def test_a_port_to_transformers_must_prepare_pictures_alike(root, original, tmp_path):
    right, wrong = ported(root, tmp_path / "right"), ported(root, tmp_path / "wrong", resample=2)
    gate = Gate(tmp_path, original, right)
    assert outcome(gate.checks) == outcome(gate.replay(right)) == ("same", [], [])
    assert outcome(gate.replay(wrong)) == ("different", ["processor"], [])


def test_without_timm_the_remedy_is_named(root, check):
    result = check(root / "a", root / "a")
    assert result.code == 2 and "[timm] extra" in result.said
    assert "--reference-python" in result.said


def test_a_bare_folder_is_not_unpickled(root, check):
    folder = Path(shutil.copytree(root / "a", "b"))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "if you trust it, write timm:b" in check("b", "b").said


def test_a_config_cannot_name_another_checkpoint(root):
    refusal = json.loads((root / "reports.json").read_text())["elsewhere"]
    assert "checkpoint_path among its model_args" in refusal
