"""`check` takes a relative limit, globs to ignore and rules, and a written test keeps them."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

from fixtures.folders import BERT_INPUTS, bert, exported, rewrite, saved, twins
from pytest_parity import Parity, load
from pytest_parity.errors import UsageError
from tests.verdict.test_recorded_check import Gate, outcome

POOLER = "pooler.dense.weight"


def scale(folder, name, factor):
    rewrite(folder, lambda tensors: tensors | {name: tensors[name] * factor})


def test_a_relative_limit_passes_what_is_within_it(check):
    twins(bert())
    for name in "weight", "bias":
        scale("b", f"encoder.layer.0.output.LayerNorm.{name}", 1.001)
    only_the_last = "--ignore=pooler_output"
    assert check("a", "b", only_the_last).code == 1
    assert check("a", "b", only_the_last, "--rtol=1e-2", "--atol=1e-5").code == 0
    assert check("a", "b", only_the_last, "--rtol=1e-4", "--atol=1e-5").code == 1


def test_an_ignored_weight_or_file_passes_and_the_verdict_says_so(cli):
    def spoil_a_row(tensors):
        tensors["embeddings.word_embeddings.weight"][200] += 1
        return tensors

    twins(bert())
    rewrite("b", spoil_a_row)
    Path("a/notes.json").write_text('{"a": 1}')
    Path("b/notes.json").write_text('{"a": 2}')
    command = "check", "a", "b", "--budget=0"
    assert cli(*command).code == 1
    assert cli(*command, "--ignore=*.word_embeddings").accepts == ["file:notes.json"]
    result = cli(*command, "--ignore=*.word_embeddings", "--ignore=notes.json", "--ignore=typo")
    assert result.code == 0 and "left out as asked: *.word_embeddings, notes.json" in result.said
    assert "no output, weight or file to ignore as typo" in result.said


def test_ignoring_a_weight_does_not_hide_what_it_does_to_the_outputs(check):
    twins(bert())
    scale("b", "encoder.layer.0.output.dense.weight", 1.1)
    assert check("a", "b", "--ignore=encoder.*").code == 1
    assert check("a", "b", "--ignore=*").code != 0


@pytest.mark.parametrize(
    ("name", "pick", "code"),
    [
        ("extra", lambda made: (made[0], made[0].sum()), 2),
        ("pooler_output", lambda made: (made[0], made[1] * 2), 1),
    ],
)
def test_an_output_of_one_side_or_a_wrong_one_can_be_ignored(check, name, pick, code):
    saved("a", bert())
    exported("b.onnx", bert(), pick, BERT_INPUTS, ["last_hidden_state", name])
    assert check("a", "b.onnx").code == code
    result = check("a", "b.onnx", f"--ignore={name}")
    assert result.code == 0, result.said


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.body(x)


def test_rules_set_aside_what_has_no_counterpart_live_and_on_a_replay(tmp_path):
    reference = Two().eval()
    port = copy.deepcopy(reference)
    del port.head
    assert outcome(Parity().check(reference, port)) == ("unsure", [], ["lone-weight:head"])
    gate = Gate(tmp_path, reference, port, rules={None: ["head"]})
    assert outcome(gate.checks) == outcome(gate.replay(port)) == ("same", [], [])
    assert outcome(Parity().check(port, reference, rules={"head": None}))[0] == "same"
    with pytest.raises(UsageError, match="rules is a list"):
        Parity().check(reference, port, rules=["head"])


def test_a_rule_pairs_two_weights_that_would_be_lone():
    reference = Two().eval()
    port = copy.deepcopy(reference)
    del port.head
    port.last = nn.Parameter(reference.head.weight.data.reshape(-1).flip(0))
    rules = {None: ["head.bias"], "last": ("head.weight", lambda w: w.reshape(-1)[::-1])}
    options = {"rules": rules, "accept": "unreached:last"}
    assert "lone-weight:last" in outcome(Parity().check(reference, port))[2]
    assert outcome(Parity().check(reference, port, **options))[0] == "same"
    port.last.data[0] += 1
    assert outcome(Parity().check(reference, port, **options))[:2] == ("different", ["weights"])


def test_a_written_test_keeps_them(check):
    twins(bert())
    flags = (
        "--rtol=0.01",
        "--ignore=pooler_output",
        f"--rule={POOLER}={POOLER}",
        "--drop=pooler.dense.bias",
        "--keep=pooler.dense.bias",
    )
    assert check("a", "b", *flags, "--write-test=test_port.py").code == 0
    namespace = {"__file__": "test_port.py"}
    exec(Path("test_port.py").read_text(), namespace)
    parity = Parity()
    namespace["test_port"](parity, load("hf:a"), load("hf:b"))
    assert all(parity.checks)
    rules = {"pooler.dense.bias": None, POOLER: POOLER, None: ["pooler.dense.bias"]}
    assert f"rtol=0.01, ignore=['pooler_output'], rules={rules}" in Path("test_port.py").read_text()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--rule=pooler"], "--rule takes CANDIDATE=REFERENCE"),
        (["--rule=a=b", "--rule=a=c"], "'a' is named twice"),
        (["--rule=pooler.dens=pooler.dense"], "did you mean"),
        (["--rtol=-1"], "rtol=-1.0 is not a tolerance"),
    ],
)
def test_a_slip_is_refused(check, flags, said):
    twins(bert())
    result = check("a", "b", *flags)
    assert result.code == 2 and said in result.said, result.said
