"""Checks that fine-tuning moved only what it should. Run: pytest --parity examples/finetune_diff"""

import json
import subprocess
import sys

import pytest

from examples.finetune_diff.finetune import BASE, TRAINED, finetune_all

pytestmark = pytest.mark.parity

# Old files hold this constant, which today's transformers no longer saves.
UNSAVED = "embeddings.position_ids"


@pytest.fixture(scope="module")
def finetunes(tmp_path_factory):
    return finetune_all(tmp_path_factory.mktemp("finetunes"))


def test_frozen_layers_are_untouched(parity, finetunes):
    top, biases = finetunes
    parity.weights(BASE, top, ignore=[UNSAVED, "encoder.layer.[45]"])
    parity.weights(BASE, biases, ignore=[UNSAVED, "encoder.*.bias"])


def test_three_way_diff(parity, finetunes, tmp_path):
    page, figures = tmp_path / "diff.html", tmp_path / "diff.json"
    options = ["--ignore", UNSAVED, "--html", page, "--json", figures]
    command = [sys.executable, "-m", "pytest_parity", "diff", BASE, *finetunes, *options]
    assert subprocess.run(command).returncode == 1  # they differ

    for pair, (name, is_trained) in zip(json.loads(figures.read_text())["pairs"], TRAINED.items()):
        changed = {tensor["a"]: tensor["changed"] for tensor in pair["tensors"]}
        parity.compare(f"what {name} moved", {each: is_trained(each) for each in changed}, changed)
    assert "encoder.layer.5.output.dense.weight" in page.read_text(encoding="utf-8")
