"""References in other frameworks. The recordings were made from it: do not change it.

mlp.onnx, which `toy_mlp.write_onnx` wrote, is not kept.
"""

import pytest
import toy

pytestmark = pytest.mark.parity(candidate="py:toy_mlp:port")
X = toy.numbers((12, 8), 2) * 2


@pytest.mark.parity(reference="py:toy_mlp:in_numpy")
def test_numpy(parity, reference_model, candidate_model):
    parity.inputs(X)
    parity.stage("given", reference_model, candidate_model, atol=2e-5)
    parity.stage("measured", reference_model, candidate_model)


@pytest.mark.parity(reference="onnx:mlp.onnx")
def test_onnx(parity, reference_model, candidate_model):
    parity.inputs(X)
    parity.stage("given", lambda x: reference_model(x)["y"], candidate_model, atol=2e-5)
    parity.bisect(reference_model, candidate_model, ref_call=lambda model, x: model(x)["y"])


@pytest.mark.parity(reference="py:toy_mlp:in_keras")
def test_keras(parity, reference_model, candidate_model):
    parity.inputs(X)
    parity.stage("given", reference_model, candidate_model, atol=2e-5)
    parity.bisect(reference_model, candidate_model)
    parity.weights(reference_model, candidate_model)
