"""The CTC loss of wav2vec2 and its gradients: fairseq's own criterion against transformers'.

fairseq sums over the batch, and pads labels with its <pad>, which is 1. transformers pads them with
-100, and reduces as `ctc_loss_reduction` says: its "mean" divides each clip's loss by its length.
"""

import pytest
import torch
from transformers import AutoTokenizer

from fixtures import wav2vec2
from fixtures.audio import pad_batch, read_clip

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def checkpoints():
    wav2vec2.build()


@pytest.mark.parity(
    reference="fairseq:.cache/wav2vec2/finetuned.pt",
    reference_python=".envs/fairseq/bin/python",
    candidate=f"hf:{wav2vec2.HUB_NAME}",
    candidate_options={"ctc_loss_reduction": "sum"},
)
def test_ctc_loss_and_gradients(parity, reference_model, candidate_model):
    clip = read_clip("short")[:16_000]
    batch = pad_batch([clip, clip[: len(clip) // 2]])
    tokenizer = AutoTokenizer.from_pretrained(wav2vec2.HUB_NAME)
    # Not what the clips say: a model that is already right has gradients of nearly zero.
    text = tokenizer(["THANKS A LOT", "NO"], padding=True, return_tensors="pt")
    labels = text.input_ids.masked_fill(text.attention_mask == 0, -100)

    parity.gradients(
        reference_model,
        candidate_model,
        inputs=(torch.from_numpy(batch.values), torch.from_numpy(batch.attention_mask), labels),
        ref_loss="py:examples.wav2vec2.fairseq_ctc:loss",
        cand_loss=lambda model, audio, real, labels: model(audio, real, labels=labels).loss,
    )
