"""The float64 rerun and bisect inside JAX's and Flax's transforms, and TF32."""

import jax
import numpy as np
import pytest
import torch
from flax import linen, nnx
from jax import lax
from jax import numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from torch import nn

from pytest_parity import Parity, backends
from pytest_parity.backends.jax import adapter
from pytest_parity.backends.jax.adapter import uses_tf32

pytestmark = pytest.mark.slow

KEY = jax.random.key(0, impl="unsafe_rbg")  # the default takes seconds to compile
HALF = jnp.bfloat16
X = np.random.default_rng(0).normal(size=(4, 8)).astype(HALF).astype("float32")
W = (np.random.default_rng(1).normal(size=(8, 8)) / 3).astype(HALF)


def step(x, w):
    return jnp.tanh((x.astype(HALF) @ w).astype("float32")).astype(HALF)


def once(x, w):
    """A while loop, whose condition depends on the row."""

    def body(carry):
        return carry[0] + 1, step(*carry[1:]), carry[2]

    return lax.while_loop(lambda c: (c[0] < 1) & (c[1].max() < 99), body, (0, x, w))[1]


def branch(x, w):
    return lax.cond(x.max() < 99, step, lambda x, w: x, x, w)


with_jvp, with_vjp = jax.custom_jvp(step), jax.custom_vjp(step)
with_jvp.defjvp(lambda primals, tangents: jax.jvp(step, primals, tangents))
with_vjp.defvjp(lambda *args: (step(*args), args), lambda args, g: jax.vjp(step, *args)[1](g))


def sharded(x, w):
    mesh, whole = Mesh(np.array(jax.devices()[:1]), ("rows",)), PartitionSpec()
    return jax.shard_map(step, mesh=mesh, in_specs=whole, out_specs=whole)(x, w)


WRAPPED = {
    "jit": jax.jit(step),
    "scan": lambda x, w: lax.scan(lambda x, w: (step(x, w), None), x, w[None])[0],
    "while": once,
    "cond": branch,
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "remat": jax.checkpoint(with_vjp),
    "remat, with a static argument": lambda x, w: jax.checkpoint(
        lambda f, x, gain: f(x * gain.astype(x.dtype), w), static_argnums=0
    )(step, x, 1.0),
    "remat, with a keyword": lambda x, w: jax.checkpoint(step)(x, w=w),
    "remat of a cond that gives a weight": jax.checkpoint(
        lambda x, w: step(x, lax.cond(x.max() < 99, lambda: w, lambda: w * 2))
    ),
    "vmap of a while": jax.vmap(once, (0, None)),
    "vmap of a cond": jax.vmap(branch, (0, None)),
    "shard_map": sharded,
}


@pytest.mark.parametrize("name", WRAPPED)
def test_the_rerun_reaches_inside(name):
    function, w = WRAPPED[name], jnp.asarray(W)
    with backends.running("bfloat16"):
        wide = np.asarray(function(jnp.asarray(X, "float64"), w))
    np.testing.assert_allclose(wide, np.tanh(X @ W.astype("float64")), atol=1e-14, rtol=0)
    assert function(jnp.asarray(X, HALF), w).dtype == HALF


@pytest.mark.parametrize("name", ["custom_jvp", "remat"])
def test_and_inside_the_backward_pass(name):
    with backends.running("bfloat16"):
        total = jax.grad(lambda x: WRAPPED[name](x, jnp.asarray(W)).sum())
        gradient = np.asarray(total(jnp.asarray(X, "float64")))
    w = W.astype("float64")
    np.testing.assert_allclose(gradient, (1 - np.tanh(X @ w) ** 2) @ w.T, atol=1e-14, rtol=0)


def test_a_callback_in_16_bits_is_not_taken_for_a_float64_run():
    result = jax.ShapeDtypeStruct(X.shape, HALF)
    with backends.running("bfloat16"), pytest.raises(TypeError, match="cannot run in float64"):
        jax.pure_callback(lambda x: np.tanh(x).astype(HALF), result, jnp.asarray(X))


DEPTH = 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(DEPTH))).eval()


def kernels(net, dtype):
    return {
        name: jnp.asarray([getattr(block, name).weight.detach().numpy().T for block in net], dtype)
        for name in ("up", "down")
    }


class NnxBlock(nnx.Module):
    def __init__(self, weights, gain):
        self.gain = gain
        for name, kernel in weights.items():
            layer = nnx.Linear(8, 8, use_bias=False, rngs=nnx.Rngs(KEY))
            layer.kernel = nnx.Param(kernel)
            setattr(self, name, layer)

    @nnx.remat
    def __call__(self, x):
        return x + self.down(jnp.tanh(self.up(x) * self.gain))


class NnxScanned(nnx.Module):
    def __init__(self, weights, gain):
        self.blocks = NnxBlock(weights, gain)

    def __call__(self, x):
        scan = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return scan(x, self.blocks)


class LinenBlock(linen.Module):
    gain: float

    @linen.compact
    def __call__(self, x, _):
        h = jnp.tanh(linen.Dense(8, use_bias=False, name="up")(x) * self.gain)
        return x + linen.Dense(8, use_bias=False, name="down")(h), None


class LinenScanned(linen.Module):
    gain: float

    @linen.compact
    def __call__(self, x):
        lifting = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": DEPTH}
        return linen.scan(linen.remat(LinenBlock), **lifting)(self.gain, name="blocks")(x, None)[0]


def scanned(api, net, dtype, gain=1.0):
    weights = kernels(net, dtype)
    if api == "nnx":
        return NnxScanned(weights, gain)
    blocks = {name: {"kernel": kernel} for name, kernel in weights.items()}
    return LinenScanned(gain).bind({"params": {"blocks": blocks}})


@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_a_16_bit_port_with_scan_and_remat_passes_and_a_fault_below_its_noise_fails(api, net):
    parity, port = Parity(), scanned(api, net, HALF)
    parity.inputs(X)
    assert parity.stage("good", net, port) and parity.bisect(port, net), parity.report()
    assert port(jnp.asarray(X, HALF)).dtype == HALF
    check = parity.bisect(net, scanned(api, net, HALF, 1 + 2**-7))
    assert not check and check.rows[0].max < 0.05
    assert {finding.candidate for finding in check.findings} <= {"blocks", "blocks.down"}


def test_a_faint_fault_under_remat_is_placed_in_its_layer(net):
    weights = kernels(net, "float32")
    weights["up"] = weights["up"].at[1].multiply(1.0001)
    each = [{name: kernel[n] for name, kernel in weights.items()} for n in range(DEPTH)]
    port = nnx.Sequential(*(NnxBlock(own, 1.0) for own in each))
    (finding,) = Parity().bisect(net, port, inputs=X).findings
    assert (finding.reference, finding.candidate) == ("1.up", "layers.1.up")


def test_weights_that_a_transform_writes_back_keep_their_dtype_in_any_model(net):
    port = scanned("nnx", net, HALF)
    before = jax.tree.leaves(nnx.state(port))
    with backends.running("bfloat16"):
        assert port(jnp.asarray(X, "float64")).dtype == "float64"
    assert all(old is new for old, new in zip(before, jax.tree.leaves(nnx.state(port))))


def test_each_rerun_starts_from_the_same_state_but_with_fresh_random_numbers():
    model = nnx.Sequential(
        nnx.BatchNorm(8, rngs=nnx.Rngs(KEY)), nnx.Dropout(0.5, rngs=nnx.Rngs(KEY))
    )
    model.table = table = jnp.ones(2)
    outputs = []
    for _ in range(2):
        with backends.named("jax").resetting(model):
            outputs.append(model(jnp.asarray(X)))
            model.table = table * 2
    assert not np.array_equal(*outputs)
    assert not model.layers[0].mean[...].any() and model.table is table


@pytest.mark.parametrize(
    ("setting", "coarse_on"),
    [
        (None, "ampere rocm tpu"),
        ("high", "ampere rocm tpu"),
        ("highest", ""),
        ("float32", ""),
        ("BF16_BF16_F32_X6", ""),
        ("TF32_TF32_F32", "cpu volta ampere rocm tpu"),
    ],
)
def test_which_devices_take_coarse_products(setting, coarse_on):
    devices = {
        "cpu": ("cpu", None),
        "volta": ("gpu", "7.0"),
        "ampere": ("gpu", "8.0"),
        "rocm": ("gpu", "gfx942"),
        "tpu": ("tpu", None),
    }
    found = [name for name, device in devices.items() if adapter.is_coarse(setting, *device)]
    assert found == coarse_on.split()


def test_a_coarse_algorithm_on_the_cpu_counts_as_tf32_and_the_rerun_is_free_of_it(net):
    port = scanned("nnx", net, "float32")
    assert not uses_tf32(port) and not uses_tf32(LinenScanned(1.0))
    with jax.default_matmul_precision("F16_F16_F16"):
        assert uses_tf32(port) and uses_tf32(scanned("linen", net, "float32"))
        coarse = np.asarray(port(jnp.asarray(X)))
        with backends.running("float32"):
            wide, exact = np.asarray(port(jnp.asarray(X))), net(torch.tensor(X)).numpy()
        assert Parity().stage("all", net, port, inputs=X)
        assert not Parity().stage("all", net, scanned("nnx", net, "float32", 1.0001), inputs=X)
    assert abs(coarse - exact).max() > 1e-4 and abs(wide - exact).max() < 1e-12
