"""Flax ports, in nnx and in linen, against a torch reference."""

import jax
import numpy as np
import pytest
import torch
from flax import linen, nnx
from flax.core import freeze
from jax import numpy as jnp
from jax.extend.core import Primitive
from torch import nn
from torch.nn import functional as F

from pytest_parity import Parity, backends, transfer
from pytest_parity.errors import UsageError
from pytest_parity.sides.models import open_model

pytestmark = pytest.mark.slow

IDS = np.random.default_rng(0).integers(0, 40, (2, 7))
KEY = jax.random.key(0, impl="unsafe_rbg")  # the default takes seconds to compile


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.blocks = nn.Embedding(40, 16), nn.Sequential(Block(), Block())
        self.head = nn.Linear(16, 5)

    def forward(self, ids):
        return self.head(self.blocks(self.words(ids) / 8))


def finish(h, fault):
    h = jax.nn.gelu(h, approximate=fault == "gelu")
    return jax.lax.stop_gradient(h) if fault == "cut" else h


class NnxBlock(nnx.Module):
    def __init__(self, fault, rngs):
        self.fault = fault
        self.ln = nnx.LayerNorm(16, epsilon=1e-6 if fault == "epsilon" else 1e-5, rngs=rngs)
        self.wide, self.narrow = nnx.Linear(16, 32, rngs=rngs), nnx.Linear(32, 16, rngs=rngs)
        self.drop = nnx.Dropout(0.5, deterministic=fault != "dropout", rngs=rngs)

    def __call__(self, x):
        return x + self.drop(self.narrow(finish(self.wide(self.ln(x)), self.fault)))


class NnxNet(nnx.Module):
    def __init__(self, fault):
        rngs = nnx.Rngs(KEY)
        self.table = nnx.Embed(40, 16, rngs=rngs)
        self.stack = nnx.List([NnxBlock(None, rngs), NnxBlock(fault, rngs)])
        self.out = nnx.Linear(16, 5, rngs=rngs)

    def __call__(self, ids):
        x = self.table(ids) / 8
        for block in self.stack:
            x = block(x)
        return self.out(x)


class LinenBlock(linen.Module):
    fault: str | None

    @linen.compact
    def __call__(self, x):
        h = linen.LayerNorm(epsilon=1e-6 if self.fault == "epsilon" else 1e-5)(x)
        h = finish(linen.Dense(32)(h), self.fault)
        return x + linen.Dropout(0.5, deterministic=self.fault != "dropout")(linen.Dense(16)(h))


class LinenNet(linen.Module):
    fault: str | None = None

    def setup(self):
        self.table, self.out = linen.Embed(40, 16), linen.Dense(5)
        self.stack = [LinenBlock(None), LinenBlock(self.fault)]

    def __call__(self, ids):
        x = self.table(ids) / 8
        for block in self.stack:
            x = block(x)
        return self.out(x)


def bound(module, x, wrap=dict, **options):
    variables = wrap(module.init(KEY, x))
    return module.bind(variables, rngs={"dropout": KEY}, **options)


def seeded(make):
    torch.manual_seed(0)
    model = make().eval()
    for tensor in model.state_dict().values():
        tensor += 0.1 * torch.rand(tensor.shape) if tensor.is_floating_point() else 0
    return model


@pytest.fixture(scope="module")
def net():
    return seeded(Net)


@pytest.fixture(params=["nnx", "linen"])
def api(request):
    return request.param


@pytest.fixture
def port(net, api):
    def make(fault=None):
        model = NnxNet(fault) if api == "nnx" else bound(LinenNet(fault), IDS)
        transfer(net, model)
        return model

    return make


def squares(model, ids):
    return (model(ids) ** 2).mean()


def gradients(reference, candidate):
    return Parity().gradients(reference, candidate, inputs=IDS, ref_loss=squares, cand_loss=squares)


def test_a_correct_port_passes_every_check_in_either_role(net, port):
    parity = Parity()
    parity.inputs(IDS)
    for sides in (net, port()), (port(), net):
        assert parity.stage("logits", *sides), parity.report()
        assert parity.weights(*sides), parity.report()
        assert parity.bisect(*sides), parity.report()
    assert (check := gradients(net, port())), str(check)


@pytest.mark.parametrize(
    ("fault", "places"),
    [
        ("epsilon", {"stack.1.ln", "stack_1.LayerNorm_0"}),
        ("gelu", {"stack.1", "stack.1.narrow", "stack_1", "stack_1.Dense_1"}),
        ("dropout", {"stack.1.drop", "stack_1.Dropout_0"}),
    ],
)
def test_a_default_left_in_is_found(net, port, fault, places):
    model = port(fault)
    assert not Parity().stage("logits", net, model, inputs=IDS)
    (finding,) = Parity().bisect(net, model, inputs=IDS).findings
    assert finding.candidate in places


def test_bisect_sees_inside_jit(net, port, api):
    model = port("epsilon")
    call = nnx.jit(lambda m, x: m(x)) if api == "nnx" else lambda m, x: jax.jit(m.__call__)(x)
    (finding,) = Parity().bisect(net, model, inputs=IDS, cand_call=call).findings
    assert finding.reference == "blocks.1.norm"


def test_a_stopped_gradient_is_found(net, port):
    finding = gradients(net, port("cut")).findings[0]
    assert finding.reference.startswith("blocks.1.up")
    assert "stop_gradient" in finding.message


def test_weights_names_the_one_that_differs(net, port):
    other = seeded(Net)
    other.blocks[1].down.bias.data[3] += 1e-3
    assert [f.reference for f in Parity().weights(other, port()).findings] == ["blocks.1.down.bias"]


def test_weights_go_back_to_torch(net, port):
    blank = Net()
    transfer(port(), blank)
    assert all(map(torch.equal, blank.parameters(), net.parameters()))


def test_the_float64_run_matches_torchs(net, port):
    model = port()
    with backends.running("float32"):
        ours, theirs = np.asarray(model(jnp.asarray(IDS))), net(torch.tensor(IDS)).numpy()
    np.testing.assert_allclose(ours, theirs, atol=1e-12, rtol=0)
    assert model(IDS).dtype == "float32"


def test_settings_classes_and_random_state_are_as_they_were(net, port):
    def state():
        hooks = Primitive.bind, jnp.finfo, nnx.Linear.__call__, NnxBlock.__call__
        return dict(jax.config.values), hooks, "_parity_place" in vars(model)

    def fails_in_float64(model, ids):
        output = model(ids)
        assert output.dtype == "float32"
        return output

    model = port("dropout")
    before = state()
    Parity().bisect(net, model, inputs=IDS, cand_call=fails_in_float64)
    gradients(net, model)
    assert state() == before
    assert np.array_equal(model(IDS), port("dropout")(IDS))


def test_a_flax_reference_tells_which_rows_are_padding(port):
    model = port()

    def run():
        output = model(IDS)
        cotangent = np.ones(output.shape, np.float32) * (np.arange(7) < 4)[:, None]
        return [(output, backends.export(cotangent))]

    live = open_model(model).gradient_masks(run)["table", 0, "out", ""].data
    assert live[:, :4].all() and not live[:, 4:].any()


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.grow = nn.ConvTranspose2d(4, 8, 2, stride=2)
        self.attend = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        x = self.grow(self.norm(self.conv(x.permute(0, 3, 1, 2)))).flatten(2).transpose(1, 2)
        return self.attend(x, x, x)[0]


class NnxVision(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(3, 4, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
        self.grow = nnx.ConvTranspose(4, 8, (2, 2), strides=2, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)

    def __call__(self, x):
        return self.attend(self.grow(self.norm(self.conv(x))).reshape(len(x), -1, 8))


class LinenVision(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=True)(linen.Conv(4, (3, 3))(x))
        x = linen.ConvTranspose(8, (2, 2), strides=(2, 2))(x).reshape(len(x), -1, 8)
        return linen.MultiHeadDotProductAttention(2)(x)


def test_convolutions_statistics_and_attention_heads_are_transferred(api):
    reference, x = seeded(Vision), torch.randn(2, 3, 3, 3)
    model = NnxVision(nnx.Rngs(KEY)) if api == "nnx" else bound(LinenVision(), x.numpy())
    transfer(reference, model)
    parity = Parity()
    assert parity.bisect(reference, model, inputs=x), parity.report()
    assert parity.weights(reference, model), parity.report()


def test_statistics_are_put_back_after_a_run_in_training_mode(api):
    x = np.ones((4, 3), np.float32)
    model = nnx.BatchNorm(3, rngs=nnx.Rngs(KEY))
    if api == "linen":
        model = bound(linen.BatchNorm(use_running_average=False), x, mutable=["batch_stats"])
    assert not Parity().stage("norm", nn.BatchNorm1d(3).eval(), model, inputs=x)
    assert not open_model(model).read("mean").data.any()
    assert open_model(model).layers()[0].training


@pytest.mark.parametrize("wrap", [freeze, lambda tree: jax.tree.map(lambda leaf: leaf, tree)])
def test_frozen_and_sorted_variables_take_a_transfer(net, wrap):
    model = bound(LinenNet(), IDS, wrap)
    model(IDS)
    transfer(net, model)
    assert Parity().stage("logits", net, model, inputs=IDS)
    assert Parity().stage("logits", net, lambda x: LinenNet().apply(model.variables, x), inputs=IDS)


def test_transfer_does_not_take_alphabetical_order_for_the_models():
    class Pair(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(4, name="after")(linen.Dense(4, name="before")(x))

    model = bound(Pair(), np.ones((1, 4)), lambda tree: jax.tree.map(lambda leaf: leaf, tree))
    with pytest.raises(UsageError, match="not sure"):
        transfer(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), model)


def test_a_dense_layer_after_a_flatten_needs_a_rule():
    rngs = nnx.Rngs(KEY)
    layers = nnx.Conv(3, 4, (2, 2), rngs=rngs), jnp.ravel, nnx.Linear(16, 5, rngs=rngs)
    source = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Flatten(), nn.Linear(16, 5))
    with pytest.raises(UsageError, match="follows a flatten"):
        transfer(source, nnx.Sequential(*layers))


def test_an_unbound_module_works_in_a_stage_and_elsewhere_says_to_bind_it(net):
    model = bound(LinenNet(), IDS)
    transfer(net, model)
    module, variables = model.unbind()
    assert Parity().stage("logits", net, lambda x: module.apply(variables, x), inputs=IDS)
    with pytest.raises(UsageError, match=r"pass module\.bind\(variables\)"):
        Parity().weights(net, module)


def test_plain_jax_functions():
    x = torch.randn(64, generator=torch.Generator().manual_seed(0))
    exact = jax.jit(lambda x: jax.nn.gelu(x, approximate=False))
    assert Parity().stage("gelu", F.gelu, exact, inputs=x, frameworks=("torch", None))
    assert not Parity().stage("gelu", F.gelu, jax.nn.gelu, inputs=x)


def test_an_id_that_does_not_fit_32_bits_is_refused():
    with pytest.raises(UsageError, match="does not fit JAX's int32"):
        Parity().stage("same", np.abs, jnp.abs, inputs=np.array([1 << 40]))
