"""One torch model, and what a port of it to any other framework has to show."""

from torch import nn

from pytest_parity import Parity
from tests.localize.ports import bisect, noise, seeded

X = noise(2, 5, 8).numpy()
EPSILON, WRONG_EPSILON = 1e-5, 1e-3


def original(epsilon=EPSILON):
    def build():
        return nn.Sequential(nn.Linear(8, 12), nn.LayerNorm(12, epsilon), nn.Linear(12, 4))

    return seeded(build)


def call(model, x):
    output = model(x)
    return output["y"] if isinstance(output, dict) else output


def assert_told_apart(right, wrong):
    """`wrong` has the wrong epsilon in its norm."""
    parity, reference = Parity(), original()
    parity.inputs(X)
    assert parity.stage("y", reference, lambda x: call(right, x)), parity.report()
    assert parity.bisect(reference, right, cand_call=call), parity.report()
    assert parity.bisect(right, reference, ref_call=call), parity.report()
    assert parity.weights(reference, right), parity.report()
    assert not parity.stage("y", reference, lambda x: call(wrong, x))
    check = bisect(reference, wrong, X, cand_call=call)
    assert [finding.reference for finding in check.findings] == ["1"], check


def gradients(reference, port):
    def loss(model, x):
        y = model(x)
        return (y * y)[0, 0, 0]

    return Parity().gradients(reference, port, inputs=X, ref_loss=loss, cand_loss=loss)
