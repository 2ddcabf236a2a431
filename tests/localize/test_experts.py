"""Mixtures of experts: each way of writing one against each other, and ties in the routing."""

import itertools
import sys

import pytest
import torch
import transformers

from benchmarks.zoo.towers import whole_zoo
from benchmarks.zoo.variants import port_of
from pytest_parity import Parity, load
from tests.localize.experts import BySlot, ByToken, Dense, Model, Stacked, WrittenOut
from tests.localize.ports import Calling, bisect, noise, places

IDS = torch.arange(48).reshape(2, 24)
MANY = torch.arange(200)[None]
PAIRS = [*itertools.permutations([Dense, ByToken, Stacked], 2), (ByToken, BySlot)]
BF16 = torch.bfloat16


def tells_of_a_tie(check):
    return any("came to a tie" in note for note in check.notes)


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize(("ref_style", "cand_style"), PAIRS)
class TestEachWayAgainstEachOther:
    def test_a_correct_port_passes_with_every_expert_judged(self, ref_style, cand_style, dtype):
        check = bisect(Model(ref_style), Model(cand_style).to(dtype), IDS)
        assert check and not check.caveats, check
        assert check.coverage.parameters == check.coverage.total_parameters
        assert not any("counterpart" in note or "no effect" in note for note in check.notes), check

    def test_one_wrong_expert_is_placed(self, ref_style, cand_style, dtype):
        candidate = Model(cand_style).to(dtype)
        experts = candidate.mixture.experts
        matrix = experts.down.data[3] if cand_style is Stacked else experts[3].down.weight.data
        matrix.mul_(1.05)
        (place,) = places(check := bisect(Model(ref_style), candidate, IDS))
        right = ["mixture", "mixture.experts"] if Stacked in (ref_style, cand_style) else []
        assert place in [*right, "mixture.experts.3.down"], check

    def test_one_expert_too_few_is_placed(self, ref_style, cand_style, dtype):
        (place,) = places(
            check := bisect(Model(ref_style), Model(cand_style, top=1).to(dtype), IDS)
        )
        right = ["mixture", "mixture.experts"] if cand_style is Stacked else ["mixture"]
        assert place in right, check


def test_a_faint_fault_inside_an_expert_is_placed_there():
    candidate = Model(BySlot).to(BF16)
    candidate.mixture.experts[1].act = type("Other", (torch.nn.Module,), {"forward": near_silu})()
    assert places(check := bisect(Model(Dense), candidate, IDS)) == ["mixture.experts.1.act"], check


def near_silu(self, x):
    return x * (x * 1.001).sigmoid()


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_a_kernel_that_lists_the_tokens_in_another_order(dtype):
    def experts(order):
        def forward(m, x):
            return (m.act(x.flatten(0, 1)[order] @ m.up) @ m.up.T)[order.argsort()]

        up = torch.nn.Parameter(noise(32, 48) / 6)
        return torch.nn.Sequential(Calling(forward, up=up, act=torch.nn.SiLU()), torch.nn.Tanh())

    order = noise(14).argsort()
    check = bisect(experts(torch.arange(14)), experts(order).to(dtype))
    assert check and not check.caveats and "no effect" not in str(check), check
    candidate = experts(order).to(dtype)
    candidate[0].up.data *= 1.05
    assert not bisect(experts(torch.arange(14)), candidate)


@pytest.mark.parametrize("ref_style", [Dense, Stacked])
def test_experts_that_no_token_chose_are_not_counted_as_judged(ref_style):
    check = bisect(Model(ref_style), Model(ByToken), torch.tensor([[5]]))
    assert check and str(check).splitlines()[0].endswith("and 2 more never ran"), check


def near_tie(model, apart, seed=0):
    rows = model.mixture.router.weight.data
    rows[2] = rows[1] * (1 + apart * noise(32, seed=seed))
    return model


def tied(seed):
    """Two experts' scores differ by rounding, and so do the two sides' norms."""
    models = Model(Dense, seed=seed), Model(ByToken, norm=WrittenOut, seed=seed)
    return [near_tie(model, 1e-7, seed) for model in models]


def stage(reference, candidate, ids):
    return Parity().stage("s", reference, candidate, inputs=ids)


def decode(reference, candidate, ids):
    steps = (lambda ids: reference(ids)[:, -1]), (lambda ids: candidate(ids[:, -1:])[:, 0])
    return Parity().decode(*steps, ids.reshape(-1, 2), steps=3)


@pytest.mark.parametrize("check", [bisect, stage, decode])
class TestTies:
    @pytest.mark.parametrize("seed", range(3))
    def test_in_float32(self, check, seed):
        reference, candidate = tied(seed)
        assert (result := check(reference, candidate, MANY)) and tells_of_a_tie(result), result
        candidate.head.weight.data *= 1.0001
        assert not check(reference, candidate, MANY)

    @pytest.mark.parametrize("side", [0, 1])
    def test_in_16_bits(self, check, side):
        models = [dense(), near_tie(Model(Stacked), 1e-2)]
        models[side].to(BF16)
        assert (result := check(*models, MANY)) and tells_of_a_tie(result), result
        models[1].norm.eps = 1e-4
        assert not check(*models, MANY)

    @pytest.mark.parametrize("dtype", [torch.float32, BF16])
    def test_a_choice_that_differs_by_logic_is_none(self, check, dtype):
        """However narrowly: this favour is far under the router's noise in 16 bits."""

        class Favouring(ByToken):
            def route(self, x):
                scores = self.router(x)
                chosen = (scores + torch.arange(6) * 0.004).topk(self.top).indices
                return scores.gather(-1, chosen).softmax(-1), chosen

        assert not check(Model(Dense), Model(Favouring).to(dtype), MANY)


def test_the_outputs_of_a_tied_check_are_the_models_own():
    reference, candidate = tied(0)
    check = stage(reference, candidate, MANY)
    assert torch.equal(check.cand, candidate(MANY)) and (check.ref - check.cand).abs().max() > 1e-3


def test_a_fault_of_the_compiled_model_alone_is_not_lost_with_the_ties():
    def faulty(graph, inputs):
        return lambda *args: [
            out * 1.01 if torch.is_tensor(out) and out.shape[-1:] == (200,) else out
            for out in graph(*args)
        ]

    reference, candidate = tied(0)
    candidate.head.compile(backend=faulty)
    assert not stage(reference, candidate, MANY)


def dense():
    return near_tie(Model(Dense), 1e-2)


@pytest.mark.slow
def test_ties_with_a_reference_in_another_interpreter():
    reference = load(f"py:{__name__}:dense", python=sys.executable)
    check = bisect(reference, near_tie(Model(Stacked), 1e-2).to(BF16), MANY)
    assert check and tells_of_a_tie(check), check


@pytest.mark.slow
class TestAMixtureAsTransformersLoadsIt:
    """In bfloat16, with a grouped product that refuses float64."""

    @pytest.fixture(scope="class")
    @classmethod
    def spec(cls, tmp_path_factory):
        torch.manual_seed(0)
        config = transformers.MixtralConfig(
            vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
            num_attention_heads=4, num_key_value_heads=2, num_local_experts=4,
            initializer_range=0.1,
        )  # fmt: skip
        folder = tmp_path_factory.mktemp("mixture")
        transformers.MixtralForCausalLM(config).bfloat16().save_pretrained(folder)
        return f"hf:{folder}"

    @staticmethod
    def bisect(reference, candidate):
        how = dict.fromkeys(["ref_call", "cand_call"], lambda model, ids: model(ids).logits)
        return bisect(reference, candidate, IDS, **how)

    @pytest.mark.parametrize("options", [{"attn_implementation": "eager"}, {"dtype": "float32"}])
    def test_a_correct_port_passes(self, spec, options):
        check = self.bisect(load(spec), load(spec, **options))
        assert check and not check.caveats, check

    def test_a_fault_behind_the_first_experts_is_placed(self, spec):
        candidate = load(spec)
        candidate.model.layers[1].self_attn.o_proj.weight.data *= 1.05
        check = self.bisect(load(spec, dtype=torch.float32), candidate)
        assert places(check) == ["model.layers.1.self_attn.o_proj"], check


@pytest.mark.slow
def test_rows_that_no_call_was_given_keep_their_rounding():
    """One norm follows every expert. Of the port's calls to it, only the first is patched."""
    port = port_of(whole_zoo()["muse_spark_text"], "bf16-reference")
    calls = {"ref_call": port.ref_call, "cand_call": port.cand_call}
    check = Parity().bisect(port.reference, port.candidate, inputs=port.inputs, **calls)
    assert check, check

    port.candidate.layers[1].mlp.experts.down_proj.data[-1, :100] *= 1.05
    check = Parity().bisect(port.reference, port.candidate, inputs=port.inputs, **calls)
    assert places(check) == ["layers.1.mlp.experts"], check
