"""What could widen a measured limit, or hide under one, until a wrong port passes."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from pytest_parity import Parity
from tests.localize.ports import WIDTH, Calling, X, bisect, linears, noise, seeded

CAUSAL = torch.ones(7, 7).triu(1).bool()
FILLS = [torch.finfo(torch.float32).min, -1e9]


def mlp():
    layers = nn.Linear, nn.LayerNorm, nn.GELU, nn.Linear
    sizes = (WIDTH, WIDTH), (WIDTH,), (), (WIDTH, WIDTH)
    return seeded(lambda: nn.Sequential(*(kind(*size) for kind, size in zip(layers, sizes))))


def stage(reference, candidate, inputs=X, **how):
    return Parity().stage("s", reference, candidate, inputs=inputs, **how)


def first_line(check):
    return str(check).splitlines()[0]


@pytest.mark.parametrize("fill", FILLS)
class TestAMasksFillSetsNoScale:
    @pytest.mark.parametrize("check", [bisect, stage])
    @pytest.mark.parametrize("size", [1, 400, 1e4])
    def test_beside_scores_of_any_size(self, check, fill, size):
        def scoring(gain, *, late=False):
            def forward(m, x):
                scores = m.q(x) @ m.k(x).mT * gain if late else m.q(x) * gain @ m.k(x).mT
                return scores.masked_fill(CAUSAL, fill)

            return Calling(forward, **linears("qk"))

        assert check(scoring(size), scoring(size, late=True))
        assert not check(scoring(size), scoring(size * 1.01))

    def test_beside_zeros(self, fill):
        mask = torch.zeros(7, 7).masked_fill(CAUSAL, fill)
        window = torch.ones(7, 7).tril(-4) * -1e4
        assert not stage(lambda x: x + mask, lambda x: x + mask + window, torch.zeros(7, 7))
        assert stage(lambda x: x + mask, lambda x: x + mask * (1 - 1e-7), torch.zeros(7, 7))

    def test_beside_another_masks(self, fill):
        mask = torch.zeros(7, 7).masked_fill(CAUSAL, fill * 1e3 if fill > -1e30 else fill)
        mask[:, 0] = -1e7
        assert not stage(lambda x: x + mask, lambda x: x * 1.01 + mask, noise(7, 7))

    def test_nor_for_a_derived_limit(self, fill):
        scores = (noise(7, 7) * 2000).masked_fill(torch.ones(7, 7).triu(-2).bool(), fill)
        assert not Parity().compare("x", scores, torch.where(scores > -1e8, scores * 1.01, scores))


def detector(gain=1.0, *, turned=False, sigmoid=torch.sigmoid):
    """Four columns of pixels, and scores a million times smaller."""

    def forward(m, x):
        y = m.net(x)
        found = torch.cat([y[..., :4].abs() * 3000 + 1500, sigmoid(y[..., 4:]) * 1e-3 * gain], -1)
        return found.mT if turned else found

    return Calling(forward, net=mlp())


class TestSmallValuesBesideLargeOnes:
    @pytest.mark.parametrize("inputs", [X, X[0, :1]], ids=["batch", "one row"])
    @pytest.mark.parametrize("turned", [False, True])
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_are_judged_on_their_own_scale(self, inputs, turned, dtype):
        reference = detector(turned=turned)
        other = detector(turned=turned, sigmoid=lambda y: 1 / (1 + (-y).exp()))
        assert (check := stage(reference, other.to(dtype), inputs)), check
        assert not stage(reference, detector(1.1, turned=turned).to(dtype), inputs)

    def test_the_report_says_which(self):
        check = stage(detector().forward, lambda x: detector(1.1)(x), X)
        assert "28 slices of axis 2 (4, 5, 6, 7 and 24 more)" in check.rows[0].detail, check

    def test_a_column_that_is_small_since_its_terms_cancel_is_no_alarm(self):
        def with_sum(order):
            return lambda x: torch.cat(
                [x * 1e3, (x - x.mean(-1, True))[..., order].sum(-1, True)], -1
            )

        assert stage(with_sum(torch.arange(WIDTH)), with_sum(torch.arange(WIDTH).flip(0)))

    def test_nor_are_the_tails_of_a_kernel_that_is_exact_to_a_rounding_of_one(self):
        x = (X - 13 * (torch.arange(WIDTH) > 8)).numpy()
        assert stage(
            lambda x: 1 / (1 + np.exp(-x)), lambda x: np.float32(np.tanh(x / 2) + 1) / 2, x
        )

    def test_with_nothing_to_rerun_a_pass_says_that_they_differ(self):
        ref = torch.cat([X.abs() * 3000, X[..., :4].sigmoid() * 1e-3], -1)
        cand = torch.cat([ref[..., :WIDTH], ref[..., WIDTH:] * 1.1], -1)
        assert "4 slices of axis 2" in first_line(Parity().compare("x", ref, cand))
        assert first_line(Parity().compare("x", ref, ref * (1 + 1e-6))) == "parity: 1 stage agrees"


class TestOtherWeightsIn16Bits:
    @pytest.mark.parametrize("side", [0, 1])
    def test_a_light_fine_tune_is_seen(self, side):
        models = [mlp(), mlp()]
        for seed, weight in enumerate(models[1].parameters()):
            weight.data += noise(*weight.shape, seed=seed) * weight.std() * 0.01
        models[side].bfloat16()
        assert not stage(*models)

    @pytest.mark.parametrize("side", [0, 1])
    @pytest.mark.parametrize("check", [bisect, stage])
    def test_a_folded_weight_passes_and_claims_no_more_than_was_shown(self, check, side):
        models = [Calling(lambda m, x: m.b(m.a(x) * m.gain), **linears("ab")) for _ in range(2)]
        models[0].gain, models[1].gain = 0.37, 1.0
        for weight in models[1].a.parameters():
            weight.data *= 0.37
        models[side].bfloat16()
        result = check(*models)
        assert result and "2 weights" in first_line(result), result
        assert "also agree" not in result.rows[0].allowed.basis


@pytest.mark.slow
class TestInputsWithAnOffset:
    """One ulp of a latitude is 4e-4 of its spread, and a side that is not upcast feels that."""

    LATITUDES = np.random.default_rng(0).normal(47.6, 0.01, (28, WIDTH)).astype("float32")

    @staticmethod
    def in_keras(gain, *, folded=False):
        import keras
        from keras import layers

        keras.utils.set_random_seed(0)
        first = layers.Normalization(mean=47.6, variance=1e-4, axis=None)
        first = layers.Rescaling(100, -4760) if folded else first
        rest = layers.Dense(WIDTH, "gelu"), layers.Dense(8), layers.Rescaling(gain)
        return keras.Sequential([keras.Input((WIDTH,)), first, *rest])

    @pytest.mark.parametrize("check", [bisect, stage])
    def test_keras(self, check):
        reference = self.in_keras(1.0)
        assert (result := check(reference, self.in_keras(1.0, folded=True), self.LATITUDES)), result
        assert not check(reference, self.in_keras(1.01), self.LATITUDES)

    @pytest.mark.filterwarnings("ignore")
    def test_onnx(self, tmp_path):
        from pytest_parity import load

        def exported(gain):
            model = Calling(lambda m, x: m.net((x - 47.6) * 100) * gain, net=mlp())
            path = tmp_path / f"{gain}.onnx"
            torch.onnx.export(model, (torch.tensor(self.LATITUDES),), path, dynamo=False)
            return load(f"onnx:{path}")

        assert not stage(exported(1.0), exported(1.01), self.LATITUDES)


class TestAPassSaysWhatItCouldNotJudge:
    def test_a_whole_pass_has_no_caveat(self):
        check = bisect(mlp(), mlp().bfloat16())
        assert first_line(check) == "parity: bisect finds no fault" and not check.caveats

    def test_a_part_that_never_ran(self):
        models = [Calling(lambda m, x: m.text(x), text=mlp(), vision=mlp()) for _ in range(2)]
        said = "but judged only 50% of the parameters: vision never ran"
        assert first_line(bisect(*models)).endswith(said)

    @pytest.mark.filterwarnings("ignore:.*torch.jit.*")
    @pytest.mark.parametrize("wrapped", [False, True])
    @pytest.mark.parametrize("kind", ["scripted", "flat"])
    def test_a_model_that_is_one_opaque_layer(self, kind, wrapped):
        def flat(m, x):
            for weight in m.parameters():
                x = (x @ weight).tanh()
            return x

        def build():
            weights = {f"w{n}": nn.Parameter(noise(WIDTH, WIDTH, seed=n) / 6) for n in range(9)}
            model = torch.jit.trace(mlp(), X) if kind == "scripted" else Calling(flat, **weights)
            return nn.Sequential(model, nn.Tanh()) if wrapped else model

        check = bisect(build(), build())
        if kind == "flat":  # its operations show, though it has no layers
            assert check and check.coverage.parameters == check.coverage.total_parameters, check
            return
        assert check and "one opaque layer" in first_line(check), check
        assert check.coverage.parameters == 0 and "100%" not in str(check)

    def test_a_share_is_never_rounded_up_to_all(self):
        parts = {"net": mlp(), "spare": nn.Sequential(nn.Linear(1, 1))}
        check = bisect(*(Calling(lambda m, x: m.net(x), **parts) for _ in range(2)))
        assert "judged 99% of parameters" in str(check) and "(spare never ran)" in str(check)

    def test_a_limit_that_fell_back_to_a_coarser_kind(self):
        saved = X.numpy()
        derived = stage(lambda: saved, lambda: saved * np.float32(1 + 1e-6), ())
        assert "the noise could not be measured" in first_line(derived)
        half = stage(torch.tanh, lambda x: x.bfloat16().tanh())
        assert "a fault below bfloat16 noise is unseen" in first_line(half)

    def test_among_several_checks(self):
        parity = Parity()
        parity.compare("first", X, X.clone())
        parity.stage("second", torch.tanh, lambda x: x.bfloat16().tanh(), inputs=X)
        assert parity.report().startswith("parity: 2 stages agree, but in 'second' a fault below")


def test_a_call_that_runs_a_third_model_fails():
    reference, candidate, stale = mlp(), mlp(), mlp()
    (finding,) = bisect(reference, candidate, cand_call=lambda m, x: stale(x)).findings
    assert finding.message.startswith("no layer of the candidate ran")


@pytest.mark.parametrize("kind", ["gradients", "decode"])
def test_one_model_on_both_sides_is_noted(kind):
    model, ids = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 9)).eval(), torch.tensor([[1, 2]])
    if kind == "decode":
        check = Parity().decode(lambda x: model(x)[:, -1], lambda x: model(x)[:, -1], ids)
    else:
        losses = dict.fromkeys(["ref_loss", "cand_loss"], lambda m, x: m(x).pow(2).mean())
        check = Parity().gradients(model, model, inputs=ids, **losses)
    assert "both sides run the very same model" in check.notes


def scaled_down(model, x):
    return x + model.gate(model.down(model.act(model.up(x))))


def branch(scale):
    gate = nn.Linear(WIDTH, WIDTH, bias=False)
    gate.weight.data = torch.eye(WIDTH) * scale
    layers = linears(["up", "down"])

    def functional(model, x):
        return x + scale * model.down(model.act(model.up(x)))

    return Calling(scaled_down, **layers, act=nn.GELU(), gate=gate), functional


@pytest.mark.parametrize("in_a_module", [True, False])
@pytest.mark.parametrize("fault", ["down", "act"])
def test_a_fault_in_a_branch_that_is_scaled_to_nearly_nothing_is_found(in_a_module, fault):
    reference, functional = branch(1e-6)
    if not in_a_module:
        reference = Calling(functional, **{n: getattr(reference, n) for n in ("up", "act", "down")})
    candidate = copy.deepcopy(reference)
    assert bisect(reference, candidate)
    if fault == "down":
        candidate.down.weight.data *= 1.05
    else:
        candidate.act = nn.ReLU()
    assert [finding.candidate for finding in bisect(reference, candidate).findings] == [fault]


def test_a_difference_behind_a_gate_of_zero_is_not_counted_as_judged():
    reference, _ = branch(0)
    candidate = copy.deepcopy(reference)
    candidate.down.weight.data *= 1.05
    (caveat,) = bisect(reference, candidate).caveats
    assert "down" in caveat and "did not reach the outputs" in caveat


@pytest.mark.parametrize("fill", [0.0, -torch.inf])
def test_outputs_that_hold_nothing_pass_with_a_caveat(fill):
    check = Parity().stage(
        "s", lambda x: x * 0 + fill, lambda x: torch.full_like(x, fill), inputs=X
    )
    assert check and check.caveats == ("no output holds anything but zeros or infinities",)


def test_a_smooth_error_among_infinite_fills_is_no_other_order():
    hidden = torch.arange(WIDTH) > 3

    def filled(x):
        return x.masked_fill(hidden, -torch.inf)

    check = Parity().stage("s", filled, lambda x: filled(x + x.sin() / 100), inputs=X)
    assert [finding.cause for finding in check.findings] == ["unknown"]
