"""A Flax port with Flax's own epsilon and GELU left in. Run: pytest --parity examples/flax"""

import jax
import numpy as np
import pytest
import transformers

from examples.flax.minilm import DEPTH, MiniLM
from pytest_parity import Parity, transfer

pytestmark = pytest.mark.parity

NAME = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def reference():
    return transformers.BertModel.from_pretrained(NAME, add_pooling_layer=False).eval()


@pytest.fixture(scope="module")
def batch():
    texts = ["Flax has defaults of its own.", "They differ."]
    return transformers.AutoTokenizer.from_pretrained(NAME)(
        texts, padding=True, return_tensors="np"
    )


@pytest.fixture(scope="module")
def variables(reference, batch):
    shapes = jax.eval_shape(MiniLM().init, jax.random.key(0), **batch)
    port = MiniLM().bind(jax.tree.map(lambda s: jax.device_put(np.zeros(s.shape, s.dtype)), shapes))
    print(transfer(reference, port))
    return port.variables


def hidden(model, **batch):
    return model(**batch).last_hidden_state


def test_the_mended_port_is_the_same_model(parity, reference, variables, batch):
    port = MiniLM(epsilon=1e-12, approximate=False).bind(variables)
    parity.weights(reference, port)
    parity.bisect(reference, port, inputs=batch, ref_call=hidden)


def test_the_defaults_are_found(reference, variables, batch):
    # A Parity of its own, so that the expected difference does not fail this test.
    check = Parity().bisect(reference, MiniLM().bind(variables), inputs=batch, ref_call=hidden)
    print(check)
    causes = [finding.cause for finding in check.findings]
    assert (check.findings[0].candidate, causes[0]) == ("embedding_norm", "norm-epsilon")
    assert causes.count("activation") == DEPTH
    assert set(causes) == {"norm-epsilon", "activation"}
