"""Measured tolerances: honest variants pass, and faint faults do not."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from pytest_parity import Parity
from pytest_parity.backends.torch import state

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


X = randn(8, 64)
IDS = torch.arange(16)


class Halves(nn.Module):
    """A linear layer that sums in another order."""

    def __init__(self, linear):
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x):
        return self.bias + x[..., 32:] @ self.weight[:, 32:].T + x[..., :32] @ self.weight[:, :32].T


def pair(fault=None, *, depth=3, tokens=False, outputs=64, seed=0):
    """A network, and a port of it that differs by rounding and by `fault`."""
    torch.manual_seed(seed)
    layers = [nn.Embedding(16, 64) if tokens else nn.Identity()]
    for _ in range(depth):
        layers += [nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)]
    ref = nn.Sequential(*layers, nn.Linear(64, outputs)).eval()
    cand = nn.Sequential(*(Halves(m) if type(m) is nn.Linear else m for m in copy.deepcopy(ref)))
    if fault == "gelu":
        cand[2].approximate = "tanh"
    if fault == "epsilon":
        cand[3].eps = 1e-4
    return ref, cand.eval()


def stage(ref, cand, inputs=X, **how):
    return Parity().stage("x", ref, cand, inputs=inputs, **how)


def basis(check):
    return check.rows[0].allowed.basis


@pytest.mark.parametrize("fault", [None, "gelu", "epsilon"])
@pytest.mark.parametrize("tokens", [False, True])
@pytest.mark.parametrize("metric", ["max", "mean", "cosine", "kl"])
def test_the_limit_parts_rounding_from_faint_faults(fault, tokens, metric):
    check = stage(*pair(fault, tokens=tokens), IDS if tokens else X, metric=metric)
    (row,) = check.rows
    assert row.max > 0 and row.allowed.source == "measured"
    assert check.ok == (fault is None) == (row.used <= 1)


def test_equal_outputs_need_no_rerun():
    calls = []
    check = stage(lambda x: calls.append(1) or x, torch.clone)
    assert check and check.rows[0].allowed.source == "exact" and calls == [1]


@pytest.mark.parametrize(("ulps", "agrees"), [(3, True), (6, False)])
def test_the_limit_is_eight_times_the_noise_or_the_roundoff(ulps, agrees):
    x = torch.ones(4, 16)
    assert stage(lambda x: x, lambda x: x * (1 + ulps * 2.0**-23), x).ok == agrees


def test_one_element_or_one_row_cannot_hide_in_the_whole():
    x = torch.ones(512, 64)
    spike, drift = x.clone(), x.clone()
    spike[7, 7] += 2e-6
    drift[7] += 7e-7
    assert stage(lambda x: x, lambda x: x * spike, x).rows[0].over == 1
    check = stage(lambda x: x, lambda x: x * drift, x)
    assert not check and check.rows[0].over == 0


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_limit_follows_the_outputs_scale(scale):
    for fault in (None, "gelu"):
        ref, cand = pair(fault)
        for head in (ref[-1], cand[-1]):
            head.weight.data *= scale
            head.bias.data *= scale
        assert stage(ref, cand).ok == (fault is None)


def test_a_single_number_has_no_false_alarm_over_many_seeds():
    for seed in range(60):
        check = stage(*pair(depth=1, outputs=1, seed=seed), randn(1, 64, seed=seed))
        assert check, f"seed {seed}: {check}"
    assert not stage(*pair("gelu", depth=1, outputs=1), X[:1])


def test_masked_rows_add_no_noise():
    x = torch.cat([X, X * 1e-3 + 1])
    norm = nn.LayerNorm(64, eps=0)
    assert not stage(norm, lambda x: norm(x) * (1 + 2e-5), x, mask=torch.arange(16) < 8)


class TestSidesThatDisagreeWithThemselves:
    @pytest.mark.parametrize("side", ["reference", "candidate"])
    def test_dropout_left_in_training_mode(self, side):
        models = dict(zip(("reference", "candidate"), pair()))
        models[side].append(nn.Dropout(0.1))
        (finding,) = stage(*models.values()).findings
        assert finding.cause == "training-mode"
        assert "call .eval()" in finding.message
        assert finding.candidate == "11" or "reference differ" in finding.message

    @pytest.mark.parametrize("size", [1e-5, 1e-4, 1e-1])
    def test_randomness_is_never_taken_for_noise(self, size):
        check = stage(lambda x: x + size * torch.randn_like(x), torch.clone)
        assert not check and check.findings[0].cause == "sampling"

    def test_nor_where_the_side_cannot_be_upcast(self):
        rng = np.random.default_rng(0)
        check = stage(lambda x: np.float32(x + rng.normal(0, 1e-4, x.shape)), np.float32, X.numpy())
        assert not check and check.findings[0].cause == "training-mode"

    def test_nor_where_it_is_the_16_bit_side(self):
        def cand(x):
            return (x + 0.01 * torch.randn_like(x)).bfloat16()

        assert stage(torch.clone, cand).findings[0].cause == "sampling"

    def test_the_order_of_a_parallel_sum_is_not_randomness(self):
        def shuffled(x):
            return x[:, torch.randperm(x.shape[1])].cumsum(1)[:, -1]

        assert stage(shuffled, lambda x: x.sum(1), randn(32, 4096))


class TestRoundingOnTheOtherSide:
    @staticmethod
    def variances(mean):
        def one_pass(x):
            return (x * x).mean(1) - x.mean(1) ** 2

        return stage(lambda x: x.var(1, correction=0), one_pass, randn(32, 256) + mean)

    def test_a_careless_formula_passes_if_both_agree_in_float64(self):
        check = self.variances(4)
        assert check and "the two agree in float64" in basis(check)

    def test_an_unstable_one_is_a_finding(self):
        (finding,) = self.variances(30).findings
        assert (finding.cause, finding.confirmed) == ("precision", True)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    @pytest.mark.parametrize("side", [0, 1])
    def test_a_stray_cast_to_16_bits_is_logic_and_not_noise(self, dtype, side):
        sides = [torch.exp, torch.exp]
        sides[side] = lambda x: x.to(dtype).float().exp()
        assert not stage(*sides)

    def test_an_epsilon_that_follows_the_dtype_is_not_noise(self):
        def norm(x, eps):
            return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()

        for ref in (nn.RMSNorm(64), lambda x: norm(x, torch.finfo(x.dtype).eps)):
            assert stage(ref, lambda x: norm(x, 2.0**-23), X * 0.02)
            assert not stage(ref, lambda x: norm(x, 0.0), X * 0.02)


class TestSidesThatCannotBeUpcast:
    @pytest.mark.parametrize("fault", [None, "gelu"])
    @pytest.mark.parametrize("tokens", [False, True])
    @pytest.mark.parametrize("scripted", [[0], [1], [0, 1]])
    def test_torchscript(self, fault, tokens, scripted):
        inputs = IDS if tokens else X
        models = list(pair(fault, tokens=tokens))
        for side in scripted:
            models[side] = torch.jit.trace(models[side], inputs)
        ref, cand = models
        check = stage(lambda x: ref(x).log_softmax(-1), lambda x: cand(x).log_softmax(-1), inputs)
        assert check.ok == (fault is None), str(check)
        assert ("one ulp" in basis(check)) == (len(scripted) == 2)

    @pytest.mark.parametrize("fault", [None, "gelu"])
    def test_a_float32_core_inside_code_that_can_be(self, fault):
        def opaque(model):
            def run(x):
                with torch._C.DisableTorchFunction():
                    output = model(x.float())
                return output * 0.3

            return run

        assert stage(*map(opaque, pair(fault, depth=24))).ok == (fault is None)

    @pytest.mark.parametrize("fault", [None, "gelu"])
    @pytest.mark.parametrize("wide", [[0], [1], [0, 1]])
    def test_float64_models(self, fault, wide):
        models = pair(fault)
        for side in wide:
            models[side].double()
        assert stage(*models, X.double() / 3).ok == (fault is None)

    def test_two_float64_sides_are_held_to_float64(self):
        assert not stage(torch.exp, lambda x: x.exp() * (1 + 1e-11), X.double())

    def test_with_nothing_to_rerun_the_tolerance_is_derived(self):
        saved = X.numpy()
        check = stage(lambda: saved, lambda: saved * np.float32(1 + 1e-6), ())
        assert check and "could not be measured" in basis(check)
        assert not stage(lambda: saved, lambda: saved * np.float32(1.001), ())

    def test_a_rerun_that_computes_something_else_sets_no_limit(self):
        def ref(x):
            return x * np.float32(1.05 if x.dtype == np.float64 else 1)

        assert not stage(ref, lambda x: np.float32(x * 1.01), X.numpy())

    def test_a_chaotic_side_sets_no_limit(self):
        assert not stage(lambda x: (x * 1e6).sin(), lambda x: (x * 1e6).sin() * 1.02)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
class TestHalfPrecision:
    @pytest.mark.parametrize("fault", [None, "gelu", "epsilon"])
    @pytest.mark.parametrize("halves", [[0], [1], [0, 1]])
    def test_faults_below_its_noise_are_seen_in_float64(self, dtype, fault, halves):
        models = pair(fault)
        for side in halves:
            models[side].to(dtype)
        before = copy.deepcopy([model.state_dict() for model in models])
        check = stage(*models)
        assert check.ok == (fault is None), str(check)
        torch.testing.assert_close([m.state_dict() for m in models], before, atol=0, rtol=0)

    def test_without_models_the_report_says_what_is_unseen(self, dtype):
        check = stage(torch.tanh, lambda x: x.to(dtype).tanh())
        assert check and "noise is unseen" in basis(check)
        assert not stage(torch.tanh, lambda x: x.to(dtype).tanh() * 1.1)


class Rotary(nn.Module):
    """Keeps its table until the length or the dtype changes, as many do."""

    def __init__(self, gain):
        super().__init__()
        self.gain, self.key = gain, None
        self.register_buffer("frequencies", 1e4 ** -torch.linspace(0, 1, 64))
        self.register_buffer("table", torch.ones(0))

    def forward(self, x):
        if self.key != (len(x), x.dtype):
            self.key = len(x), x.dtype
            self.table = torch.outer(torch.arange(len(x)).float(), self.frequencies).cos()
        return x * self.gain * self.table / self.gain


@pytest.mark.parametrize("training", [False, True])
def test_a_cached_rope_table_survives_the_float64_run(training):
    ref, cand = Rotary(1).train(training), Rotary(3).train(training)
    expected = Rotary(1)(X)
    assert "float64" in basis(stage(ref, cand))
    assert ref.table.dtype == torch.float32 and torch.equal(ref(X), expected)
    assert stage(ref, cand, X[:5]) and stage(ref, cand)


class TestTF32:
    """There may be no GPU, so the CPU stands in for one, and a hook for its tensor cores."""

    @pytest.fixture
    def ported(self, monkeypatch):
        def truncate(module, args):
            return args[0].half().float() if args[0].dtype == torch.float32 else None

        def port(fault, ours, capable=True):
            monkeypatch.setattr(state, "has_tf32", lambda device: capable)
            torch.backends.cuda.matmul.fp32_precision = ours
            ref, cand = pair(fault)
            for model in (ref, cand):
                for layer in (m for m in model if isinstance(m, (nn.Linear, Halves))):
                    layer.register_forward_pre_hook(truncate)
            return pair()[0] if ours != "tf32" or not capable else ref, cand

        before = torch.backends.cuda.matmul.fp32_precision
        yield port
        torch.backends.cuda.matmul.fp32_precision = before

    def test_it_is_noise_where_it_is_switched_on(self, ported):
        check = stage(*ported(None, "tf32"))
        assert check and "with TF32 on" in basis(check)

    @pytest.mark.parametrize("fault", ["gelu", "epsilon"])
    def test_and_hides_no_fault(self, ported, fault):
        assert not stage(*ported(fault, "tf32"))

    @pytest.mark.parametrize(("switch", "capable"), [("ieee", True), ("tf32", False)])
    def test_elsewhere_the_same_error_is_a_finding(self, ported, switch, capable):
        assert stage(*ported(None, switch, capable)).findings[0].cause == "precision"

    def test_cudnn_has_it_on_by_default(self, monkeypatch):
        assert not state.uses_tf32(nn.Conv1d(1, 1, 1))
        monkeypatch.setattr(state, "has_tf32", lambda device: True)
        assert state.uses_tf32(nn.Conv1d(1, 1, 1)) and state.uses_tf32(nn.GRU(1, 1))
        assert not state.uses_tf32(nn.Linear(1, 1))
        monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
        assert not state.uses_tf32(nn.Conv1d(1, 1, 1))
