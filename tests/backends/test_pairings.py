"""numpy, torch and Keras, in every pairing and width."""

import functools
import itertools

import numpy as np
import pytest
import torch

from pytest_parity import Parity

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6, 32))
WEIGHT = (RNG.normal(size=(32, 32)) / 6).astype(np.float32)


def in_numpy(dtype="float32", gain=1.0):
    return lambda x: np.tanh(np.asarray(x, np.float32) @ WEIGHT * np.float32(gain))


def in_torch(dtype="float32", gain=1.0):
    linear = torch.nn.Linear(32, 32, bias=False)
    linear.weight.data = torch.tensor(WEIGHT.T * gain)
    return torch.nn.Sequential(linear, torch.nn.Tanh()).to(getattr(torch, dtype)).eval()


def in_keras(dtype="float32", gain=1.0):
    import keras

    dense = keras.layers.Dense(32, "tanh", use_bias=False, dtype=dtype)
    dense.build(X.shape)
    dense.set_weights([WEIGHT * gain])
    return dense


def cases(*values):
    return [pytest.param(*v, marks=pytest.mark.slow if in_keras in v else ()) for v in values]


@pytest.mark.parametrize(
    ("ref", "cand"), cases(*itertools.product([in_numpy, in_torch, in_keras], repeat=2))
)
def test_each_pairing_in_float32(ref, cand):
    for inputs in (X, torch.tensor(X).float()):
        assert Parity().stage("x", ref(), cand(), inputs=inputs)
        assert not Parity().stage("x", ref(), cand(gain=1.0005), inputs=inputs)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize(
    ("ref", "cand"), cases(*itertools.product([in_numpy, in_torch, in_keras], [in_torch, in_keras]))
)
def test_each_pairing_in_other_widths(ref, cand, dtype):
    check = Parity().stage("x", ref(), cand(dtype), inputs=X)
    assert check and check.rows[0].cand_dtype == dtype, str(check)
    assert not Parity().stage("x", ref(), cand(dtype, gain=1.2), inputs=X)


class Wrapper:
    def __init__(self, model):
        self.parts = {"net": model}

    def predict(self, x):
        return self.parts["net"](x)

    __call__ = predict


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model.forward,
        lambda model: lambda x: model(x),
        lambda model: lambda x, model=model: model(x),
        lambda model: functools.partial(lambda model, x: model(x), model),
        lambda model: Wrapper(model).predict,
        Wrapper,
        lambda model: torch.no_grad()(lambda x: model(x)),
    ],
)
def test_the_framework_is_that_of_the_model_behind_a_function(wrap):
    assert Parity().stage("x", in_numpy(), wrap(in_torch()), inputs=X)


def test_frameworks_may_be_named_and_otherwise_values_go_as_given():
    def kind(x):
        return type(x).__name__

    check = Parity().stage("x", kind, kind, inputs=X, frameworks=("pytorch", None))
    assert (check.ref, check.cand) == ("Tensor", "ndarray")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.to_sparse(),
        lambda x: torch.nn.Parameter(x),
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: torch.quantize_per_tensor(x, 0.5, 0, torch.qint8),
        lambda x: torch.nested.nested_tensor(list(x)),
        lambda x: torch.complex(x, -x).conj().imag,
    ],
)
def test_unusual_torch_tensors(make):
    x = torch.tensor([[0.0, 1.5], [-2, 4]])
    assert Parity().compare("x", x.numpy(), make(x))
    assert not Parity().compare("x", x.numpy(), make(x * 2))


@pytest.mark.slow
class TestKeras:
    def test_tensorflow_values(self):
        import tensorflow as tf

        assert Parity().stage("x", torch.exp, tf.exp, inputs=tf.constant(X, tf.float32))
        assert Parity().compare("x", tf.Variable([1, 2]), torch.tensor([1, 2]))
        assert Parity().compare("x", tf.constant(X, tf.bfloat16), torch.tensor(X).bfloat16())
        assert not Parity().compare("x", tf.constant(["a"]), tf.constant(["b"]))
        ragged = [tf.ragged.constant(rows) for rows in ([[1], [2, 3]], [[1, 2], [3]])]
        assert not Parity().compare("x", *ragged)

    def test_integer_inputs_move_the_weights_and_put_them_back(self):
        import keras

        table = keras.layers.Embedding(6, 32, weights=[X])
        ref, cand = (keras.Sequential([table, in_keras()]) for _ in range(2))
        ids = np.arange(6)[None]
        before = ref(ids).numpy()
        check = Parity().stage("x", ref, lambda ids: cand(ids) * 3 / 3, inputs=ids)
        assert check and "one ulp" in check.rows[0].allowed.basis
        assert not Parity().stage("x", ref, lambda ids: cand(ids) * 1.001, inputs=ids)
        np.testing.assert_array_equal(ref(ids), before)

    def test_training_is_a_finding_and_leaves_no_trace(self):
        import keras

        model = keras.Sequential([keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)])
        model(X)
        before = [variable.numpy().tolist() for variable in model.variables]
        check = Parity().stage("x", model, lambda x: model(x, training=True), inputs=X)
        assert check.findings[0].cause == "training-mode"
        assert [variable.numpy().tolist() for variable in model.variables] == before
