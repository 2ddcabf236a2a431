"""A recorded gate on a graph, and the report on a runtime that shows nothing inside."""

import re

import onnxruntime
import torch
from torch import nn

from fixtures.folders import BERT_INPUTS, bert, exported
from pytest_parity import Parity, load
from tests.verdict.test_quantised_graphs import report
from tests.verdict.test_recorded_check import Gate, outcome

OUTPUTS = ["last_hidden_state"]


class Unmasked(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, attention_mask, **others):
        return self.model(attention_mask=attention_mask * 0 + 1, **others)


def test_a_recorded_gate_sees_a_graph_that_ignores_the_mask(tmp_path):
    def graph(model, name):
        path = exported(tmp_path / name, model, lambda made: made[0], BERT_INPUTS, OUTPUTS)
        return load(f"onnx:{path}")

    gate = Gate(tmp_path, bert(), graph(bert(), "a.onnx"))
    assert outcome(gate.checks) == ("same", [], [])
    replayed = gate.replay(graph(Unmasked(bert()), "b.onnx"))
    assert outcome(replayed)[:2] == ("different", ["probe"]) and "padded" in report(replayed)


def test_an_opaque_runtime_is_not_said_to_lack_weights(tmp_path):
    def pick(made):
        return made[0] + 0.01 * made[0].sin()

    path = exported(tmp_path / "b.onnx", bert(), pick, BERT_INPUTS[:2], OUTPUTS)
    session = onnxruntime.InferenceSession(path)

    class Runtime(nn.Module):
        def forward(self, input_ids, attention_mask):
            feed = {"input_ids": input_ids.numpy(), "attention_mask": attention_mask.numpy()}
            return {"last_hidden_state": torch.from_numpy(session.run(None, feed)[0])}

    checks = Parity().check(bert(), Runtime(), budget=0)
    assert outcome(checks)[0] == "different" and "no such weight" not in report(checks)
    assert not re.search(r"faults?, in", report(checks))
    assert "nothing could be placed" in report(checks)
