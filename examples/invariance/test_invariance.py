"""Does a row's result depend on its batch? Run: pytest --parity examples/invariance"""

import pytest
from transformers import AutoTokenizer

from fixtures.audio import pad_batch, read_clip
from pytest_parity import Parity

ROBERTA = "FacebookAI/roberta-base"
SENTENCES = ["The morning train left before the sun came up.", "Open the window.", "Thanks."]
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parity(candidate=f"hf:{ROBERTA}")
def test_roberta_ignores_its_padding(parity, candidate_model, side):
    tokenizer = AutoTokenizer.from_pretrained(ROBERTA, padding_side=side)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    parity.invariance(candidate_model.roberta, inputs=batch, lengths=batch.attention_mask.sum(1))


@pytest.mark.parity(candidate="hf:facebook/wav2vec2-base-960h")
def test_wav2vec2_leaks_its_padding(candidate_model):
    """No fault is planted: its first norm takes a mean over time, which counts the padding."""
    clip = read_clip("short")[:16_000]
    batch = pad_batch([clip, clip[:8_000]])
    # A Parity of its own, since the fixture would fail this test on the divergence.
    check = Parity().invariance(
        candidate_model, inputs=(batch.values, batch.attention_mask), lengths=batch.lengths
    )
    print(check)
    assert [(f.candidate, f.cause) for f in check.findings] == [
        ("wav2vec2.feature_extractor.conv_layers.0.layer_norm", "padding")
    ]
