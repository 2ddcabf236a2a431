import pytest


@pytest.mark.parity(
    reference="fairseq:.cache/wav2vec2/pretrained.pt",
    reference_python=".envs/fairseq/bin/python",
    candidate="hf:.cache/wav2vec2/pretrained-hf",
)
def test_port(parity, reference_model, candidate_model, audio):
    def fairseq(model, x):
        return model(x, mask=False, features_only=True)["x"]

    def transformers(model, x):
        return model(x).last_hidden_state

    parity.inputs(audio)
    parity.bisect(reference_model, candidate_model, ref_call=fairseq, cand_call=transformers)
