import numpy as np
import pytest
import torch
from torch import nn

from pytest_parity import UsageError, transfer
from pytest_parity.checks.weights import weights

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def keras():
    import keras

    return keras


@pytest.fixture
def both_ways(keras, seeded, normal):
    """Transfers into Keras and back into a scrambled torch model, checking outputs and weights."""

    def check(source, target, shape, *, call=lambda model, x: model(x), rules=None):
        x = normal(*shape)
        target(x.numpy())
        found = transfer(seeded(source), target, rules=rules)
        with torch.no_grad():
            expected = call(source, x)
            np.testing.assert_allclose(target(x.numpy()), expected, atol=2e-5)
            assert weights(source, target, rules=rules).ok
            if not rules:
                assert weights(target, source).ok
                transfer(target, seeded(source, seed=1))
                np.testing.assert_allclose(call(source, x), expected, atol=2e-5)
        return found

    return check


def channels_first(model, x):
    return model(x.movedim(-1, 1)).movedim(1, -1)


# Every axis has one length, so that no shape can give the layout away.
LAYERS = {
    "dense": (lambda: nn.Linear(3, 3), lambda kl: kl.Dense(3), 0),
    "conv1d": (lambda: nn.Conv1d(3, 3, 3), lambda kl: kl.Conv1D(3, 3), 1),
    "conv2d": (lambda: nn.Conv2d(3, 3, 3), lambda kl: kl.Conv2D(3, 3), 2),
    "conv3d": (lambda: nn.Conv3d(3, 3, 3), lambda kl: kl.Conv3D(3, 3), 3),
    "pointwise as dense": (lambda: nn.Conv1d(3, 3, 1), lambda kl: kl.Dense(3), 1),
    "transposed 1d": (lambda: nn.ConvTranspose1d(3, 3, 3), lambda kl: kl.Conv1DTranspose(3, 3), 1),
    "transposed 2d": (
        lambda: nn.ConvTranspose2d(3, 3, 3, 2),
        lambda kl: kl.Conv2DTranspose(3, 3, 2),
        2,
    ),
    "depthwise": (
        lambda: nn.Conv2d(3, 9, 3, groups=3),
        lambda kl: kl.DepthwiseConv2D(3, depth_multiplier=3),
        2,
    ),
    "separable": (
        lambda: nn.Sequential(nn.Conv2d(3, 3, 3, groups=3, bias=False), nn.Conv2d(3, 3, 1)),
        lambda kl: kl.SeparableConv2D(3, 3),
        2,
    ),
    "batch norm": (lambda: nn.BatchNorm2d(3), lambda kl: kl.BatchNormalization(epsilon=1e-5), 2),
    "layer norm": (lambda: nn.LayerNorm(3), lambda kl: kl.LayerNormalization(epsilon=1e-5), 0),
    "group norm": (
        lambda: nn.GroupNorm(1, 3),
        lambda kl: kl.GroupNormalization(1, epsilon=1e-5),
        1,
    ),
    "prelu": (lambda: nn.PReLU(3), lambda kl: kl.PReLU(shared_axes=[1, 2]), 2),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_the_layout_comes_from_the_layers_type(keras, both_ways, kind):
    source, target, axes = LAYERS[kind]
    both_ways(source(), target(keras.layers), (2, *[5] * axes, 3), call=channels_first)


@pytest.mark.parametrize(
    ("ours", "theirs"), [("LSTM", "LSTM"), ("GRU", "GRU"), ("RNN", "SimpleRNN")]
)
def test_recurrent_layers_in_two_levels_and_both_directions(keras, both_ways, ours, theirs):
    layer = getattr(keras.layers, theirs)
    levels = [keras.layers.Bidirectional(layer(3, return_sequences=True)) for _ in range(2)]
    source = getattr(nn, ours)(6, 3, num_layers=2, bidirectional=True, batch_first=True)
    both_ways(source, keras.Sequential(levels), (2, 4, 6), call=lambda model, x: model(x)[0])


def test_a_gru_cell(keras, both_ways):
    target = keras.layers.RNN(keras.layers.GRUCell(4))
    both_ways(
        nn.GRUCell(4, 4), target, (2, 2, 4), call=lambda cell, x: cell(x[:, 1], cell(x[:, 0]))
    )


def test_a_gru_that_resets_first_is_refused(keras):
    target = keras.Sequential([keras.Input((2, 4)), keras.layers.GRU(4, reset_after=False)])
    with pytest.raises(UsageError, match="reset_after=False"):
        transfer(nn.GRU(4, 4), target)


def test_an_unbuilt_target_is_refused(keras):
    with pytest.raises(UsageError, match="call it once first"):
        transfer(nn.Linear(2, 2), keras.layers.Dense(2))


def test_a_transformer_layer(keras, both_ways):
    kl = keras.layers
    x = start = keras.Input((5, 8))
    x = kl.LayerNormalization(epsilon=1e-5)(x + kl.MultiHeadAttention(2, 4)(x, x))
    x = kl.LayerNormalization(epsilon=1e-5)(x + kl.Dense(8)(kl.Dense(8, "relu")(x)))
    source = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    both_ways(source, keras.Model(start, x), (2, 5, 8))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.c, self.d = nn.BatchNorm2d(4), nn.BatchNorm2d(4)

    def forward(self, x):
        return self.d(self.a(x)).relu() + self.c(self.b(x))


def residual(keras, epsilon=1e-5):
    kl = keras.layers
    x = start = keras.Input((5, 5, 4))
    for _ in range(2):
        side = kl.BatchNormalization(epsilon=epsilon)(kl.Conv2D(4, 1)(x))
        x = side + kl.ReLU()(
            kl.BatchNormalization(epsilon=epsilon)(kl.Conv2D(4, 3, padding="same")(x))
        )
    return keras.Model(start, x)


def test_norms_on_parallel_branches_are_told_apart_by_what_feeds_them(keras, both_ways):
    source = nn.Sequential(Residual(), Residual())
    found = both_ways(source, residual(keras), (2, 5, 5, 4), call=channels_first)
    assert "what feeds it" in str(found) and "epsilon" not in str(found)
    assert "1e-05 in the source, but 0.001" in str(transfer(source, residual(keras, 1e-3)))


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.mu, self.log_var = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.mu(x) - self.log_var(x)


def test_parallel_heads_need_names_and_attributes_are_names(keras, both_ways, seeded):
    class Subclassed(keras.Layer):
        def __init__(self):
            super().__init__()
            self.logvar, self.mean = keras.layers.Dense(4), keras.layers.Dense(4)

        def call(self, x):
            return self.mean(x) - self.logvar(x)

    both_ways(Heads(), Subclassed(), (2, 4))
    x = keras.Input((4,))
    first, second = keras.layers.Dense(4), keras.layers.Dense(4)
    nameless, source = keras.Model(x, second(x) - first(x)), seeded(Heads())
    with pytest.raises(UsageError, match="parallel branches"):
        transfer(source, nameless)
    both_ways(source, nameless, (2, 4), rules={second.kernel.path: "mu.weight"})
    assert weights(source, nameless).ok
    for layer in (first, second):
        layer.kernel.assign(layer.kernel.numpy().T)
    assert [finding.cause for finding in weights(source, nameless).findings] == [
        "weight-transposed"
    ] * 2


def test_a_dense_layer_after_a_flatten_needs_the_printed_rule(keras, both_ways, suggested, normal):
    kl = keras.layers
    source = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(18, 4))
    target = keras.Sequential([keras.Input((3, 4, 2)), kl.Conv2D(3, 2), kl.Flatten(), kl.Dense(4)])
    with pytest.raises(UsageError, match="follows a flatten") as error:
        transfer(source, target)
    both_ways(
        source, target, (2, 3, 4, 2), call=lambda m, x: m(x.movedim(-1, 1)), rules=suggested(error)
    )
    before = source[2].weight.detach().clone()
    with pytest.raises(UsageError, match="follows a flatten") as error:
        transfer(target, source)
    transfer(target, source, rules=suggested(error))
    assert torch.equal(source[2].weight, before)
    layers = [kl.Conv2D(3, 2), kl.Permute((3, 1, 2)), kl.Flatten(), kl.Dense(4)]
    both_ways(source, keras.Sequential(layers), (2, 3, 4, 2), call=lambda m, x: m(x.movedim(-1, 1)))


@pytest.fixture
def lstms(keras, seeded):
    source = seeded(nn.LSTM(4, 4, batch_first=True))
    target = keras.Sequential([keras.Input((3, 4)), keras.layers.LSTM(4, name="rnn")])
    transfer(source, target)
    return source, target


def test_a_dropped_lstm_bias_is_found(lstms):
    source, target = lstms
    target.weights[2].assign(source.bias_ih_l0.detach().numpy())
    (finding,) = weights(source, target).findings
    assert (finding.candidate, finding.cause) == ("rnn.lstm_cell.bias", "weight-differs")
    assert "equals the reference's bias_ih_l0" in finding.message
    assert not weights(target, source).ok


def test_each_of_two_summed_biases_has_the_gradient_of_the_sum(lstms, normal, carry):
    import tensorflow as tf

    source, target = lstms
    x = normal(2, 3, 4)
    source(x)[0][:, -1].sum().backward()
    ours = {name: weight.grad.numpy() for name, weight in source.named_parameters()}
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(target(x.numpy()))
    names = (f"rnn.lstm_cell.{weight.name}" for weight in target.weights)
    theirs = dict(zip(names, map(np.asarray, tape.gradient(loss, target.weights))))
    for models, given, expected in ((lstms, ours, theirs), (lstms[::-1], theirs, ours)):
        carried = carry(*models, given)
        assert carried.keys() == expected.keys()
        for name in expected:
            np.testing.assert_allclose(carried[name], expected[name], atol=1e-5)


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5", "m.h5"])
def test_keras_files_equal_their_model_and_its_torch_source(keras, seeded, tmp_path, diff, name):
    kl = keras.layers
    source = nn.ModuleList([nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.LSTM(4, 5), nn.Linear(5, 5)])
    layers = [kl.Embedding(9, 4), kl.BatchNormalization(), kl.LSTM(5), kl.Dense(5, name="head")]
    model = keras.Sequential([keras.Input((3,)), *layers])
    transfer(seeded(source), model)
    save = model.save_weights if "weights" in name else model.save
    save(path := tmp_path / name)
    assert weights(model, path).ok and weights(source, path).ok
    layers[-1].kernel.assign(layers[-1].kernel.numpy().T)
    save(changed := tmp_path / f"changed_{name}")
    assert [f.cause for f in weights(source, changed).findings] == ["weight-transposed"]
    moved = [layer["name"] for layer in diff(path, changed).pair["layers"] if layer["changed"]]
    assert len(moved) == 1 and moved[0].endswith("head")


def test_bfloat16_survives_a_transfer_and_a_file(keras, seeded, tmp_path):
    source = seeded(nn.Linear(3, 4)).bfloat16()
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, dtype="bfloat16")])
    transfer(source, model)
    model.save(tmp_path / "m.keras")
    assert weights(source, model).ok and weights(source, tmp_path / "m.keras").ok


def test_a_mangled_keras_file_reads_or_is_refused(keras, tmp_path, mangle):
    keras.Sequential([keras.Input((3,)), keras.layers.Dense(4)]).save(path := tmp_path / "m.keras")
    mangle(path)


def test_the_suggested_joins_and_slices_follow_the_layout(keras, seeded, suggested, normal):
    parts = seeded(nn.ModuleDict({name: nn.Linear(3, 3) for name in ("query", "key", "value")}))
    fused = keras.Sequential([keras.Input((3,)), keras.layers.Dense(9, name="qkv")])
    x = normal(2, 3)
    expected = torch.cat([part(x) for part in parts.values()], 1).detach()
    for source, target in ((parts, fused), (fused, parts)):
        with pytest.raises(UsageError, match="may be fused") as error:
            transfer(source, target)
        transfer(source, target, rules=suggested(error))
        np.testing.assert_allclose(fused(x.numpy()), expected, atol=1e-5)
        if target is fused:
            seeded(parts, seed=1)
    torch.testing.assert_close(torch.cat([part(x) for part in parts.values()], 1), expected)
