"""A torch model in another interpreter, whose torch may be older than the extra allows."""

import os

import numpy as np
import pytest
import torch

from pytest_parity import Parity, load
from tests.bounds import legacy
from tests.localize.ports import bisect, noise, places, scaled

pytestmark = pytest.mark.slow

# Folders of .envs. `make bounds` names the old ones.
WORKERS = os.environ.get("WORKER_ENVIRONMENTS", "fairseq").split()
X = noise(2, 6, 8)


@pytest.fixture(scope="module", params=WORKERS)
def remote(request, program):
    return load("py:tests.bounds.legacy:tagger", python=program(request.param))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_as_the_reference(remote, dtype):
    parity, candidate = Parity(), legacy.tagger().to(dtype)
    assert parity.stage("y", remote, candidate, inputs=X), parity.report()
    assert parity.bisect(remote, candidate, inputs=X), parity.report()
    assert places(check := bisect(remote, scaled(candidate, "head", 1.05), X)) == ["head"], check
    assert not remote.calls.any()


def test_as_the_candidate(remote):
    assert (check := bisect(legacy.tagger(), remote, X)), check
    assert places(check := bisect(scaled(legacy.tagger(), "first"), remote, X)) == ["first"], check


def test_padding_is_not_judged(remote):
    real, candidate = np.arange(6) < [[6], [3]], legacy.tagger()
    candidate.first.register_forward_hook(lambda _, x, y: y * torch.tensor(real)[..., None])
    assert (check := bisect(remote, candidate, X, mask=real)), check
    assert check.coverage.parameters == check.coverage.total_parameters, check


def test_weights_and_gradients(remote):
    parity, losses = Parity(), {"ref_loss": "py:tests.bounds.legacy:loss", "cand_loss": legacy.loss}
    right, wrong = legacy.tagger(), scaled(legacy.tagger(), "head")
    assert parity.weights(remote, right), parity.report()
    assert parity.gradients(remote, right, inputs=X, **losses), parity.report()
    assert places(parity.weights(remote, wrong)) == ["head.weight"]
    assert not parity.gradients(remote, wrong, inputs=X, **losses)
