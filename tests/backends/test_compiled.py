"""Compiled, scripted and quantised candidates."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from pytest_parity import Parity
from pytest_parity.sides.models import open_model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

X = torch.randn(4, 9, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def net():
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    return nn.Sequential(nn.LayerNorm(16), inner, nn.Linear(16, 5)).eval()


def with_epsilon(net, epsilon=1e-3):
    other = copy.deepcopy(net)
    other[0].eps = epsilon
    return other


def said(check):
    return " ".join(str(check).split())


def wrapped(model, backend="aot_eager"):
    return torch.compile(model, backend=backend)


def in_place(model, backend="aot_eager"):
    model.compile(backend=backend)
    return model


@pytest.mark.parametrize("compiled", [wrapped, in_place])
def test_bisect_goes_inside_torch_compile(net, compiled):
    parity, model = Parity(), compiled(copy.deepcopy(net))
    assert parity.stage("y", net, model, inputs=X), parity.report()
    assert parity.weights(net, model), parity.report()
    assert parity.bisect(net, model, inputs=X), parity.report()
    (finding,) = Parity().bisect(net, compiled(with_epsilon(net)), inputs=X).findings
    assert finding.reference == "0"


def test_a_fault_of_the_compiler_alone_is_reported_as_such(net):
    def approximating(graph, examples):
        for node in graph.graph.nodes:
            if "gelu" in str(node.target):
                node.args, node.kwargs = node.args[:1], {"approximate": "tanh"}
        graph.recompile()
        return graph

    check = Parity().bisect(net, wrapped(copy.deepcopy(net), approximating), inputs=X)
    assert not check
    assert "only when compiled by torch.compile" in said(check)


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


def test_the_compiler_is_not_blamed_for_what_differs_without_it_too():
    """Each layer is off by too little to be a fault, and together they move the output."""
    reference = nn.Sequential(*(Scale(1.01) for _ in range(100)))
    port = nn.Sequential(*(Scale(1.01 + 1.2e-7) for _ in range(100)))
    check = Parity().bisect(reference, wrapped(port, "eager"), inputs=X)
    assert not check
    assert "every paired layer agrees" in said(check) and "only when compiled" not in said(check)


@pytest.mark.parametrize("script", [torch.jit.script, lambda model: torch.jit.trace(model, X)])
def test_torchscript_is_judged_whole_and_bisect_says_so(net, script):
    parity, model = Parity(), script(copy.deepcopy(net))
    assert parity.stage("y", net, model, inputs=X), parity.report()
    assert parity.weights(net, model), parity.report()
    assert parity.bisect(net, model, inputs=X), parity.report()
    assert not Parity().stage("y", net, script(with_epsilon(net)), inputs=X)
    check = Parity().bisect(net, script(with_epsilon(net)), inputs=X)
    assert not check
    assert "TorchScript" in said(check)


def test_a_scripted_part_is_one_place(net):
    model = copy.deepcopy(net)
    model[1][1].approximate = "tanh"
    model[1] = torch.jit.script(model[1])
    check = Parity().bisect(net, model, inputs=X)
    assert [finding.candidate for finding in check.findings] == ["1"]
    assert "TorchScript" in said(check)


def int8(model):
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear, nn.LSTM})


def test_int8_fails_unless_a_tolerance_is_given(net):
    model = int8(net)
    for exact in net, copy.deepcopy(net).bfloat16():
        assert "the candidate is quantised" in said(Parity().stage("y", exact, model, inputs=X))
        assert not Parity().stage("y", exact, model, inputs=X)
        assert not Parity().stage("y", model, exact, inputs=X)
    assert not Parity().bisect(net, model, inputs=X)
    assert Parity().stage("y", net, model, inputs=X, atol=0.05)
    assert Parity().bisect(net, model, inputs=X, atol=0.05)


def test_int8_layers_are_ranked_by_the_error_that_each_adds(net):
    net[1][2].weight.data[0, 0] = 8  # one outlier coarsens the grid of the whole matrix
    net[1][0].weight.data[0], net[1][0].bias.data[0] = 0, 0
    (finding,) = Parity().bisect(net, int8(net), inputs=X).findings
    assert finding.details[1].split()[0] == "1.2"


@pytest.mark.parametrize("make", [lambda: nn.Linear(16, 8), lambda: nn.LSTM(16, 8)])
def test_int8_weights_are_read_as_floats_and_can_be_written(make):
    reference = nn.Sequential(make()).eval()
    model = int8(reference)
    assert not Parity().weights(reference, model)
    assert Parity().weights(reference, model, atol=2e-3)
    opened = open_model(model)
    names = [weight.name for layer in opened.layers() for weight in layer.weights]
    before = [opened.read(name).copy().data for name in names]
    with opened.rounded(names, "bfloat16"):
        assert not np.array_equal(opened.read(names[-1]).data, before[-1])
    assert all(np.array_equal(opened.read(n).data, old) for n, old in zip(names, before))


def keras_port(net, epsilon):
    import keras

    from pytest_parity import transfer

    norm = keras.layers.LayerNormalization(epsilon=epsilon, name="norm")
    dense = [keras.layers.Dense(32, "gelu"), keras.layers.Dense(16), keras.layers.Dense(5)]
    model = keras.Sequential([keras.Input((9, 16)), norm, *dense])
    transfer(net, model)
    return model


@pytest.mark.slow
def test_bisect_goes_inside_tf_function(net):
    import tensorflow as tf

    right, wrong = (keras_port(net, epsilon) for epsilon in (1e-5, 1e-3))
    assert Parity().stage("y", net, tf.function(right), inputs=X)
    assert not Parity().stage("y", net, tf.function(wrong), inputs=X)
    check = Parity().bisect(net, wrong, inputs=X, cand_call=lambda m, x: tf.function(m)(x))
    assert [finding.candidate for finding in check.findings] == ["norm"]
    assert not tf.config.functions_run_eagerly()


@pytest.mark.slow
def test_a_saved_model_is_judged_whole_and_bisect_says_so(net, tmp_path):
    import keras

    keras_port(net, 1e-3).export(tmp_path, verbose=False)
    model = keras.layers.TFSMLayer(tmp_path)
    assert Parity().stage("y", with_epsilon(net), model, inputs=X)
    check = Parity().bisect(net, model, inputs=X)
    assert not check
    assert "SavedModel" in said(check)


@pytest.mark.slow
def test_a_bare_tf_module_is_one_layer(net):
    import tensorflow as tf

    class Scale(tf.Module):
        gain = None

        @tf.function
        def __call__(self, x):
            return x * self.gain

    model, events, original = Scale(), [], vars(Scale)["__call__"]
    model.gain = tf.Variable(2.0)
    with open_model(model).intercept(events.append):
        model(tf.ones(3))
    assert [(event.layer, event.edge) for event in events] == [("", "in"), ("", "out")]
    assert vars(Scale)["__call__"] is original
