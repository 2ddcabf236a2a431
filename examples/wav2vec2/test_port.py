"""wav2vec2-base, ported from fairseq to transformers. Run: pytest --parity examples/wav2vec2"""

import pytest
import torch

from fixtures import wav2vec2
from fixtures.audio import load_batch

ATTENTION_KERNELS = ("eager", "sdpa")


def pair(reference, candidate):
    """One run of the test for each of the candidate's attention kernels."""
    runs = [
        pytest.param(
            kernel,
            marks=pytest.mark.parity(
                reference=reference,
                reference_python=".envs/fairseq/bin/python",
                candidate=candidate,
                candidate_options={"attn_implementation": kernel},
            ),
        )
        for kernel in ATTENTION_KERNELS
    ]
    return pytest.mark.parametrize("kernel", runs)


@pytest.fixture(scope="module", autouse=True)
def checkpoints():
    wav2vec2.build()


@pytest.fixture
def batch(parity):
    """Three clips of different lengths, set as the inputs of every stage."""
    batch = load_batch()
    parity.inputs(torch.from_numpy(batch.values), torch.from_numpy(batch.attention_mask))
    return batch


def check_encoder(parity, ref, cand, batch):
    parity.stage(
        "features",
        lambda audio, _: ref.feature_extractor(audio),
        lambda audio, _: cand.feature_extractor(audio),
    )
    # fairseq marks the padding; transformers marks the real samples.
    parity.stage(
        "encoder",
        lambda audio, real: ref(audio, real == 0, mask=False, features_only=True)["x"],
        lambda audio, real: cand(audio, real).last_hidden_state,
        mask=batch.frame_mask,
    )


@pair("fairseq:.cache/wav2vec2/finetuned.pt", "hf:facebook/wav2vec2-base-960h")
def test_finetuned(parity, reference_model, candidate_model, batch, kernel):
    assert candidate_model.config._attn_implementation == kernel
    check_encoder(parity, reference_model.w2v_encoder.w2v_model, candidate_model.wav2vec2, batch)

    def fairseq_logits(audio, real):
        time_major = reference_model(source=audio, padding_mask=real == 0)["encoder_out"]
        return time_major.transpose(0, 1)

    parity.stage(
        "logits",
        fairseq_logits,
        lambda audio, real: candidate_model(audio, real).logits,
        mask=batch.frame_mask,
    )


@pair("fairseq:.cache/wav2vec2/pretrained.pt", "hf:.cache/wav2vec2/pretrained-hf")
def test_pretrained(parity, reference_model, candidate_model, batch, kernel):
    assert candidate_model.config._attn_implementation == kernel
    check_encoder(parity, reference_model, candidate_model, batch)
