"""Faults that an export to ONNX freezes into the graph."""

import tempfile
import warnings

import torch
from torch import nn

from benchmarks.hidden.case import Case, register
from benchmarks.hidden.common import copies, output, patch
from pytest_parity import load


def export(model, example):
    """The graph of `model`, traced on `example`, with its batch and time axes left free."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        # The tracer warns of the very fault that is planted.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            (example,),
            f"{folder}/model.onnx",
            input_names=["frames"],
            dynamic_axes={"frames": {0: "batch", 1: "time"}},
            dynamo=False,
        )
        return load(f"onnx:{folder}/model.onnx")


def run_graph(graph, frames):
    return graph(frames)[0]


class Classifier(nn.Module):
    """A convolution over time, averaged into one vector a row."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(16, 24, 3, padding=1)
        self.head = nn.Linear(24, 10)

    def pool(self, states):
        return states.sum(2) / states.shape[2]

    def forward(self, frames):
        return self.head(self.pool(self.conv(frames.transpose(1, 2)).relu()))


@register
def onnx_length_frozen():
    """A length read as a Python number becomes a constant of the traced graph."""
    reference, candidate, correct = copies(Classifier())
    patch(candidate, "pool")(lambda self, states: states.sum(2) / int(states.shape[2]))
    inputs, witness = torch.randn(1, 8, 16), torch.randn(1, 12, 16)
    ports = export(candidate, inputs), export(correct, inputs)
    return Case(reference, *ports, inputs, witness, ref_call=output, cand_call=run_graph)
