"""Sides with fewer digits than float32: correct ones pass, and faint faults in them are placed."""

import copy
import sys

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from pytest_parity import Parity, load
from pytest_parity.backends.torch import state
from tests.localize.ports import WIDTH, Calling, X, bisect, linears, noise, places, scaled, seeded

BF16 = torch.bfloat16


def mlp(eps=1e-5):
    """It ends in a norm, so under autocast its output need not show the 16 bits."""
    torch.manual_seed(0)
    layers = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH, eps), nn.GELU(), nn.Linear(WIDTH, WIDTH)
    last = nn.LayerNorm(WIDTH)
    return Calling(lambda m, x: m.norm(m.body(x).float()), body=nn.Sequential(*layers), norm=last)


def stage(reference, candidate, inputs=X):
    return Parity().stage("s", reference, candidate, inputs=inputs)


def first_line(check):
    return str(check).splitlines()[0]


def autocast(model, x):
    with torch.autocast("cpu", BF16):
        return model(x)


@pytest.mark.parametrize("sides", [["ref_call"], ["cand_call"], ["ref_call", "cand_call"]])
def test_a_copy_agrees_under_autocast_and_a_faint_fault_does_not(sides):
    how = dict.fromkeys(sides, autocast)
    assert (check := bisect(mlp(), mlp(), **how)) and not check.caveats, check
    assert places(bisect(mlp(), mlp(eps=1e-4), **how)) == ["body.1"]


def test_so_it_is_when_the_whole_check_is_under_autocast():
    with torch.autocast("cpu", BF16):
        assert bisect(mlp(), mlp())
        assert places(bisect(mlp(), mlp(eps=1e-4))) == ["body.1"]


class Autocasting(nn.Sequential):
    def forward(self, x):
        return autocast(super().forward, x)


def autocasting():
    return Autocasting(mlp())


@pytest.mark.slow
def test_so_it_is_in_another_interpreter():
    reference = load(f"py:{__name__}:autocasting", python=sys.executable)
    assert (check := bisect(reference, mlp())), check
    assert places(bisect(reference, mlp(eps=1e-4))) == ["body.1"]


def tf32(tensor):
    return ((tensor.detach().contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class TensorCores(nn.Conv2d):
    """Rounds float32 operands as cuDNN does by default from Ampere on."""

    def forward(self, x):
        with torch._C.DisableTorchFunction():
            single = x.dtype == torch.float32
            operands = (tf32(x), tf32(self.weight)) if single else (x, self.weight)
        return self._conv_forward(*operands, self.bias)


@pytest.mark.parametrize("convs", [(nn.Conv2d, TensorCores), (TensorCores, nn.Conv2d)])
def test_tf32_is_noise_inside_bisect_and_hides_no_fault(monkeypatch, convs):
    def build(conv):
        torch.manual_seed(0)
        return nn.Sequential(conv(3, 32, 3), nn.ReLU(), conv(32, 32, 1)).eval()

    monkeypatch.setattr(state, "uses_tf32", lambda model: isinstance(model[0], TensorCores))
    reference, candidate, image = *map(build, convs), noise(1, 3, 16, 16)
    assert stage(reference, candidate, image)
    assert (check := bisect(reference, candidate, image)), check
    assert places(bisect(reference, scaled(candidate, "2", 1.0001), image)) == ["2"]


def kernel(name, *dtypes):
    """An attention that is compiled for some dtypes alone, as FlashAttention is."""

    @torch.library.custom_op(f"parity_tests::{name}", mutates_args=())
    def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        if q.dtype not in dtypes:
            raise RuntimeError(f"no kernel for {q.dtype}")
        return F.scaled_dot_product_attention(q, k, v)

    return attention


def guarded(attend):
    def attention(q, k, v):
        assert q.dtype in (torch.float16, BF16), "only 16 bits are supported"
        return attend(q, k, v)

    return attention


HALF_ONLY, NO_DOUBLE = kernel("half_only", BF16), kernel("no_double", BF16, torch.float32)
# With whether float64 leaves 16 bits' noise in each.
KERNELS = {
    "no-double": (NO_DOUBLE, False),
    "half-only": (HALF_ONLY, True),
    "guarded": (guarded(F.scaled_dot_product_attention), False),
    "guarded-half-only": (guarded(HALF_ONLY), True),
}


def attending(attend=F.scaled_dot_product_attention):
    def forward(m, x):
        return m.norm(x + m.out(attend(m.q(x), m.k(x), m.v(x))))

    torch.manual_seed(0)
    return Calling(forward, norm=nn.LayerNorm(WIDTH), **linears(["q", "k", "v", "out"]))


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("other", [torch.float32, BF16])
def test_a_kernel_that_refuses_float64_falls_back_alone(name, side, other):
    attend, rough = KERNELS[name]
    models = [attending().to(other)] * 2
    models[side] = attending(attend).to(BF16)
    assert (check := bisect(*models)), check
    assert check.coverage.parameters == check.coverage.total_parameters
    assert ("below bfloat16 noise is unseen" in first_line(check)) == rough, check
    models[1].norm.eps = 1e-4
    assert places(check := bisect(*models)) == ["norm"], check


def test_a_fault_in_front_of_such_a_kernel_is_seen():
    candidate = attending(lambda q, k, v: HALF_ONLY(q, k, v * 1.05)).to(BF16)
    assert not bisect(attending(), candidate)


@pytest.mark.parametrize("side", [0, 1])
def test_a_16_bit_side_that_cannot_be_upcast_at_all_says_so(side):
    def native(q, k, v):
        with torch._C.DisableTorchFunction():
            return HALF_ONLY(q, k, v)

    models = [attending()] * 2
    models[side] = attending(native).to(BF16)
    for check in (bisect(*models), stage(*models)):
        assert check and "below bfloat16 noise is unseen" in first_line(check), check
    assert places(bisect(models[0], scaled(models[1], "v", 1.1))) == ["v"]


class Rotary(nn.Module):
    def __init__(self, stored, base=1e4):
        super().__init__()
        self.base, self.first, self.last = base, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("table", self.computed(64) if stored else None, persistent=False)

    def computed(self, length):
        return (torch.arange(length)[:, None] * self.base ** -torch.linspace(0, 1, WIDTH)).cos()

    def forward(self, x):
        table = self.computed(x.shape[1]) if self.table is None else self.table[: x.shape[1]]
        return self.last(self.first(x) * table.to(x.dtype))


@pytest.mark.parametrize("check", [bisect, stage])
@pytest.mark.parametrize("side", [0, 1])
def test_a_table_that_a_cast_rounded_is_rounding_and_a_wrong_one_is_not(check, side):
    models = [seeded(Rotary, False)] * 2
    models[side] = seeded(Rotary, True).to(BF16)
    assert (result := check(*models)), result
    models[side] = seeded(Rotary, True, base=2e4).to(BF16)
    assert not check(*models)


@pytest.mark.parametrize("side", [0, 1])
def test_so_is_a_table_that_a_run_under_autocast_left_rounded(side):
    models = [seeded(Rotary, True) for _ in range(2)]
    models[side].table = models[side].table.to(BF16)
    how = {("ref_call", "cand_call")[side]: autocast}
    assert (check := bisect(*models, **how)), check
    assert places(bisect(models[0], scaled(models[1], "last", 1.0001), **how)) == ["last"]


def test_so_is_one_that_a_module_hands_out_as_it_is():
    def positioned(stored):
        rotary = seeded(Rotary, stored)
        table = Calling(lambda m, x: m.r.table[:7] if stored else m.r.computed(7), r=rotary)
        return Calling(lambda m, x: m.a(x) + m.b(m.table(x)), table=table, **linears("ab"))

    assert (check := bisect(positioned(False), positioned(True).to(BF16))), check


@pytest.mark.parametrize(("turns", "agrees"), [(1, True), (40, False)])
def test_angles_in_16_bits_are_rounding_until_they_are_large(turns, agrees):
    def positions(m, x):
        steps = torch.arange(1, 8, dtype=x.dtype) / 7 * (2 * torch.pi * turns)
        angles = steps[:, None] / 1.1 ** torch.arange(WIDTH, dtype=x.dtype)
        return angles[..., None].expand(7, WIDTH, 16).sin()

    def forward(m, x):
        return m.a(x + m.positions(x).mean(-1))

    reference = Calling(forward, positions=Calling(positions), **linears("a"))
    check = bisect(reference, copy.deepcopy(reference).to(BF16))
    assert places(check) == ["positions"] * (not agrees), check


def test_a_16_bit_model_with_most_of_its_values_in_a_float32_table():
    def forward(m, x):
        return m.b(m.a(x) + m.table[:7].to(x.dtype))

    table = nn.Parameter(noise(4096, WIDTH))
    reference, candidate = (Calling(forward, table=table, **linears("ab")) for _ in range(2))
    candidate.a.to(BF16), candidate.b.to(BF16)
    assert (check := bisect(reference, candidate)), check
    assert places(bisect(reference, scaled(candidate, "b", 1.05))) == ["b"]


def test_a_mask_filled_with_the_least_that_each_dtype_holds_is_the_same_mask():
    def forward(m, x):
        mask = torch.full((7, 7), torch.finfo(x.dtype).min, dtype=x.dtype).triu(1)
        return m.inner(x, mask)

    inner = Calling(lambda m, x, mask: (m.q(x) @ x.mT + mask).softmax(-1) @ x, **linears("q"))
    reference = Calling(forward, inner=inner)
    assert (check := bisect(reference, copy.deepcopy(reference).half())), check


class TestDevicesWithNoFloat64:
    """As on MPS, which raises when such a tensor is moved to it or made there."""

    @pytest.fixture(autouse=True)
    def _refusing(self, monkeypatch):
        to = torch.Tensor.to

        def refusing(self, *args, **kwargs):
            moved = to(self, *args, **kwargs)
            with torch._C.DisableTorchFunction():
                if moved.dtype == torch.float64:
                    raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            return moved

        monkeypatch.setattr(torch.Tensor, "to", refusing, raising=False)

    @pytest.mark.parametrize("dtype", [torch.float32, BF16])
    def test_a_faint_fault_is_still_placed(self, dtype):
        reference, candidate = attending(), attending().to(dtype)
        assert (check := bisect(reference, candidate)), check
        candidate.norm.eps = 1e-3
        assert places(check := bisect(reference, candidate)) == ["norm"], check
        assert not stage(reference, candidate)


def test_a_failure_is_reported_on_a_device_with_no_take(monkeypatch):
    def missing(*args):
        raise NotImplementedError("'aten::take' is not implemented for the MPS device")

    monkeypatch.setattr("pytest_parity.backends.torch.tensors.on_accelerator", lambda value: True)
    monkeypatch.setattr(torch.Tensor, "take", missing, raising=False)
    wrong = X.clone()
    wrong[1, 2, 3] += 1
    (row,) = Parity().compare("x", X, wrong, atol=1e-3).rows
    assert [(each.index, each.reference) for each in row.worst] == [((1, 2, 3), X[1, 2, 3].item())]


class TestInferenceMode:
    @pytest.mark.parametrize("dtype", [torch.float32, BF16])
    def test_models_that_were_made_in_it(self, dtype):
        with torch.inference_mode():
            reference, candidate = attending(), attending().to(dtype)
        candidate.norm.eps = 1e-2
        check = bisect(reference, candidate)
        assert places(check) == ["norm"] and check.findings[0].confirmed
        assert not any("cannot be differentiated" in note for note in check.notes)
        assert reference.q.weight.is_inference()

    def test_a_check_that_is_made_in_it(self):
        with torch.inference_mode():
            assert bisect(attending(), attending().to(BF16))
            check = bisect(attending(), scaled(attending(), "k"))
        assert places(check) == ["k"] and not check.notes, check


@pytest.mark.slow
class TestOffloadedWeights:
    @pytest.fixture
    def models(self, tmp_path):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)
        transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
        kept = ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb", "model.layers.0"]
        where = dict.fromkeys(kept, "cpu") | {"model.layers.1": "disk"}
        offloaded = load(f"hf:{tmp_path}", device_map=where, offload_folder=str(tmp_path / "disk"))
        return offloaded, load(f"hf:{tmp_path}")

    @pytest.mark.parametrize("order", [1, -1])
    def test_a_failing_stage_is_a_result_with_a_place(self, models, order):
        reference, candidate = models[::order]
        sides = (lambda ids: reference(ids).logits), (lambda ids: candidate(ids).logits)
        assert stage(*sides, torch.arange(12)[None])
        candidate.model.layers[1].mlp.act_fn = nn.GELU()
        assert places(stage(*sides, torch.arange(12)[None])) == ["model.layers.1.mlp.act_fn"]

    def test_against_16_bits_they_are_rounded_as_any_others(self, models):
        how = dict.fromkeys(["ref_call", "cand_call"], lambda model, ids: model(ids).logits)
        check = bisect(models[0], models[1].to(BF16), torch.arange(12)[None], **how)
        assert check and not check.caveats, check


class Heads(nn.Module):
    def forward(self, x):
        return x.unflatten(-1, (4, -1)).transpose(1, 2).contiguous()


class Table(nn.Module):
    def forward(self, x, table):
        return x * table


@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.half), (torch.half, torch.bfloat16)])
@pytest.mark.parametrize("seed", range(4))
def test_two_kinds_of_16_bits_agree_and_a_fault_between_them_is_placed(dtypes, seed):
    def forward(model, x):
        for layer in model.stack:
            x = model.heads(layer(x)).transpose(1, 2).flatten(2).tanh()
        return model.out(model.turn(x, model.table[:7]))

    stack = nn.ModuleList(seeded(nn.Linear, WIDTH, WIDTH, seed=8 * seed + n) for n in range(8))
    model = Calling(forward, stack=stack, heads=Heads(), turn=Table(), **linears(["out"]))
    model.register_buffer("table", noise(9, WIDTH, seed=seed))
    reference, candidate = (copy.deepcopy(model).to(dtype) for dtype in dtypes)
    assert (check := bisect(reference, candidate)), check
    assert places(bisect(reference, scaled(candidate, "stack.3", 1.05))) == ["stack.3"]
