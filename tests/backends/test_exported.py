"""A `torch.export` program as a side."""

import copy

import pytest
import torch
import transformers

from pytest_parity import Parity

IDS = torch.arange(3, 15).view(2, 6)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def first(model, ids):
    return model(ids)[0]


def test_a_program_passes_and_a_fault_in_it_is_placed():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 20}
    model = transformers.BertModel(transformers.BertConfig(**sizes, num_attention_heads=2)).eval()
    faulty = copy.deepcopy(model)
    faulty.encoder.layer[1].output.LayerNorm.eps = 1e-3
    right, wrong = (torch.export.export(copy.deepcopy(each), (IDS,)) for each in (model, faulty))

    def bisect(program):
        return Parity().bisect(model, program, inputs=IDS, ref_call=first, cand_call=first)

    assert (check := bisect(right)), str(check)
    assert Parity().weights(model, right)
    (finding,) = bisect(wrong).findings
    assert (finding.candidate, finding.cause) == (
        "encoder.layer.1.output.LayerNorm",
        "norm-epsilon",
    )
