"""The torch extra. `make bounds` runs this folder on the oldest releases that are allowed."""

import copy

import pytest
import torch
from torch import nn

from pytest_parity import Parity
from pytest_parity.backends.torch import state
from tests.localize import ports
from tests.localize.experts import ByToken, Dense, Model, Stacked
from tests.localize.ports import WIDTH, Calling, X, bisect, linears, noise, places, scaled

BF16 = torch.bfloat16
FAULT = "tower.0.mix.value"


def stage(reference, candidate, inputs=X):
    return Parity().stage("s", reference, candidate, inputs=inputs)


def total(model, x):
    return model(x).square().sum()


def autocast(model, x):
    with torch.autocast("cpu", BF16):
        return model(x)


@pytest.mark.parametrize("check", [stage, bisect])
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_a_port_passes_and_a_fault_is_placed(check, dtype):
    reference, candidate = ports.encoders(1)
    assert (result := check(reference, candidate.to(dtype))) and not result.caveats, result
    candidate.tower[0].pre_feed.eps = 1e-3
    (finding,) = check(reference, candidate).findings
    assert (finding.candidate, finding.cause) == ("tower.0.pre_feed", "norm-epsilon")
    assert finding.confirmed


def test_padding_is_not_judged():
    reference, candidate = ports.encoders(1)
    candidate.padding, real = 0.0, torch.arange(7) < torch.tensor([[7], [4]])
    assert (check := bisect(reference, candidate, (X, real), mask=real)) and not check.notes, check


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_fused_transformer_is_seen_inside():
    def encoder():
        layer = ports.seeded(nn.TransformerEncoderLayer, WIDTH, 4, 48, batch_first=True)
        return nn.TransformerEncoder(layer, 1).eval()

    padded = torch.arange(7) >= torch.tensor([[7], [4]])
    inputs = {"src": X, "src_key_padding_mask": padded}
    assert (check := bisect(encoder(), encoder(), inputs, mask=~padded)), check
    check = bisect(encoder(), scaled(encoder(), "layers.0.linear1"), inputs, mask=~padded)
    assert places(check) == ["layers.0.linear1"], check


def test_autocast_in_a_call_and_around_the_check():
    reference, candidate = ports.encoders(1)
    assert (check := bisect(reference, candidate, cand_call=autocast)), check
    with torch.autocast("cpu", BF16):
        assert (check := bisect(reference, candidate)) and not check.caveats, check
        assert places(bisect(reference, scaled(candidate, FAULT, 1.001))) == [FAULT]


def test_a_tie_in_a_router_is_no_fault_and_a_wrong_expert_is():
    reference, candidate, ids = Model(Dense), Model(Stacked), torch.arange(200)[None]
    for model in (reference, candidate):
        rows = model.mixture.router.weight.data
        rows[2] = rows[1] * (1 + 1e-2 * noise(WIDTH))
    check = bisect(reference, candidate.to(BF16), ids)
    assert check and any("came to a tie" in note for note in check.notes), check
    wrong = scaled(Model(ByToken), "mixture.experts.3.down", 1.05).to(BF16)
    assert places(bisect(Model(Dense), wrong, ids)) == ["mixture.experts.3.down"]


@pytest.mark.parametrize("size", [WIDTH, 1 << 19])
def test_a_stateful_model_starts_each_run_alike_and_is_left_as_it_was(size):
    def streaming(leak):
        def forward(m, x):
            m.memory[:WIDTH] += m.a(x).mean((0, 1)) * leak
            return x + m.memory[:WIDTH]

        model = Calling(forward, **linears("a"))
        model.register_buffer("memory", torch.zeros(size))
        return model

    reference = streaming(1.0)
    assert (check := bisect(reference, streaming(1.0).to(BF16))), check
    assert not bisect(reference, streaming(1.01))
    assert not reference.memory.any()


def test_models_that_were_made_in_inference_mode():
    with torch.inference_mode():
        reference, candidate = ports.encoders(1)
        scaled(candidate, FAULT, 1.05).to(BF16)
    assert places(check := bisect(reference, candidate)) == [FAULT], check
    assert not any("cannot be differentiated" in note for note in check.notes)


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_weights_and_gradients(dtype):
    def gradients(candidate):
        return Parity().gradients(reference, candidate, inputs=X, ref_loss=total, cand_loss=total)

    reference, candidate = ports.encoders(1)
    assert Parity().weights(copy.deepcopy(reference).to(dtype), candidate.to(dtype))
    assert (check := gradients(candidate)), check
    candidate.tower[0].feed.register_forward_pre_hook(lambda module, args: args[0].detach())
    assert not gradients(candidate)
    assert places(Parity().weights(reference, scaled(ports.encoders(1)[1], FAULT))) == [
        f"{FAULT}.weight"
    ]


def test_a_bfloat16_scalar():
    loss = torch.tensor(1.5, dtype=BF16)
    assert Parity().compare("loss", loss.float(), loss, atol=0.1)
    assert not Parity().compare("loss", loss.float(), loss + 1, atol=0.1)


def test_a_compiled_model_is_seen_inside_and_a_fault_of_its_compiler_is_told_apart():
    def inflating(graph, examples):
        return lambda *args: [each * 1.01 for each in graph(*args)]

    reference = Calling(lambda m, x: m.b(m.a(x).tanh()), **linears("ab"))
    candidate = torch.compile(copy.deepcopy(reference), backend="eager")
    assert (check := bisect(reference, candidate)), check
    assert places(bisect(reference, scaled(candidate, "b"))) == ["_orig_mod.b"]
    torch._dynamo.reset()
    check = bisect(reference, torch.compile(copy.deepcopy(reference), backend=inflating))
    assert not check and "only when compiled" in " ".join(str(check).split()), check


class TestTheSwitchesOfTF32:
    """Read from torch itself, for a device that is said to have TF32."""

    @pytest.fixture(autouse=True)
    def _capable(self, monkeypatch):
        import torch.backends.cudnn.rnn

        monkeypatch.setattr(state, "has_tf32", lambda device: True)
        yield
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = False, True

    def test_products_have_it_only_when_asked(self):
        assert not state.uses_tf32(nn.Linear(1, 1))
        torch.backends.cuda.matmul.allow_tf32 = True
        assert state.uses_tf32(nn.Linear(1, 1))

    @pytest.mark.filterwarnings("ignore::DeprecationWarning")
    @pytest.mark.parametrize("wrap", [nn.Sequential, torch.jit.script])
    @pytest.mark.parametrize("layer", [nn.LSTM, nn.Conv1d])
    def test_cudnn_has_it_unless_asked(self, layer, wrap):
        model = wrap(layer(1, 1, 1))
        assert state.uses_tf32(model)
        torch.backends.cudnn.allow_tf32 = False
        assert not state.uses_tf32(model)
