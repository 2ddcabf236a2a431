"""Faults that an export to ONNX freezes into the graph."""

import io
import warnings

import onnxruntime
import torch
from torch import nn

from benchmarks.hidden.case import Case, register
from benchmarks.hidden.common import copies, output, patch


def export(model, example):
    """A session for `model`, traced on `example`, with its batch and time axes left free."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        # The tracer warns of the very fault that is planted.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            (example,),
            file,
            input_names=["frames"],
            dynamic_axes={"frames": {0: "batch", 1: "time"}},
            dynamo=False,
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])


def run_session(session, frames):
    return torch.from_numpy(session.run(None, {"frames": torch.as_tensor(frames).numpy()})[0])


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
    return Case(reference, *ports, inputs, witness, ref_call=output, cand_call=run_session)
