"""An export of distilgpt2 that is right at one length only. Run: pytest --parity examples/onnx"""

import numpy as np
import pytest
import torch
import transformers

from pytest_parity import Parity, load

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

NAME = "distilbert/distilgpt2"
WINDOW = 8
SHORT = "The export looks right"
LONG = "The export looks right on a short sentence, and then a longer one comes along"


class Windowed(torch.nn.Module):
    """distilgpt2's hidden states, where a token attends to at most the last WINDOW."""

    def __init__(self, branch):
        super().__init__()
        self.gpt2 = transformers.GPT2Model.from_pretrained(NAME, use_cache=False)
        self.branch = branch

    def forward(self, ids):
        steps = torch.arange(ids.shape[1])
        behind = steps[:, None] - steps
        visible = behind >= 0
        if not self.branch or ids.shape[1] > WINDOW:  # a trace keeps only the way that it took
            visible = visible & (behind < WINDOW)
        return self.gpt2(ids, attention_mask=visible[None, None]).last_hidden_state


def ids_of(text):
    return transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids


def exported(model, path):
    torch.onnx.export(
        model,
        (ids_of(SHORT),),
        path,
        dynamo=False,
        input_names=["ids"],
        output_names=["hidden"],
        dynamic_axes={"ids": {1: "time"}},
    )
    return load(f"onnx:{path}")


def hidden(graph, ids):
    return graph(ids)["hidden"]


def test_without_the_branch_the_export_is_the_same_model(parity, tmp_path):
    model = Windowed(branch=False).eval()
    graph = exported(model, tmp_path / "model.onnx")
    parity.weights(model, graph)
    parity.bisect(model, graph, inputs=ids_of(LONG), cand_call=hidden)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_the_frozen_branch_shows_only_at_another_length(parity, tmp_path):
    model = Windowed(branch=True).eval()
    graph = exported(model, tmp_path / "model.onnx")
    parity.stage("short", model, lambda ids: hidden(graph, ids), inputs=ids_of(SHORT))

    # A Parity of its own, so that the expected difference does not fail this test.
    check = Parity().bisect(model, graph, inputs=ids_of(LONG), cand_call=hidden)
    print(check)
    assert [finding.candidate.split("/")[2:4] for finding in check.findings] == [
        [f"h.{layer}", "attn"] for layer in range(6)
    ]
    np.testing.assert_allclose(check.cand[:, :WINDOW], check.ref[:, :WINDOW], atol=1e-3)
