import copy
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import pytest_parity
from pytest_parity import Parity
from pytest_parity.errors import UsageError

PAD, WORDS, WIDTH = 0, 40, 32


class Block(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused = fused
        self.norm = nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        h = self.norm(x)
        q, k, v = self.q(h), self.k(h), self.v(h)
        if self.fused:
            return x + self.out(F.scaled_dot_product_attention(q[None], k[None], v[None])[0])
        return x + self.out((q @ k.mT / WIDTH**0.5).softmax(-1) @ v)


class Tagger(nn.Module):
    def __init__(self, fused=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(Block(fused), Block(fused))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, ids):
        return self.head(self.blocks(self.embed(ids)))


def tagger():
    return Tagger().eval()


def loss(model, ids, labels):
    return F.cross_entropy(model(ids).mT, labels, ignore_index=PAD)


@pytest.fixture
def pair():
    return tagger(), Tagger(fused=True).eval()


@pytest.fixture
def batch():
    ids, labels = torch.randint(1, WORDS, (2, 3, 9), generator=torch.Generator().manual_seed(1))
    labels[1, 6:] = labels[2, 4:] = PAD
    return ids, labels


def compare(pair, batch, ref_loss=loss, cand_loss=loss, **options):
    return Parity().gradients(
        *pair, inputs=batch, ref_loss=ref_loss, cand_loss=cand_loss, **options
    )


def detach_output(module):
    module.register_forward_hook(lambda module, args, output: output.detach())


def test_a_correct_port_passes_in_backward_order(pair, batch):
    check = compare(pair, batch)
    assert check, check
    layers = list(dict.fromkeys(row.path.rpartition(".")[0] for row in check.rows))
    assert (check.rows[0].path, layers[1:3], layers[-1]) == (
        "loss",
        ["head", "blocks.1.out"],
        "embed",
    )
    assert len(check.rows) == 1 + len(list(pair[0].parameters()))


def test_a_key_bias_is_rounding_noise_and_no_alarm(pair, batch):
    check = compare(pair, batch)
    ours, theirs = check.ref["blocks.0.k.bias"], check.cand["blocks.0.k.bias"]
    assert np.abs(ours - theirs).max() > 0.1 * np.abs(ours).max()
    assert check
    assert "2 zero but for rounding, on both sides: blocks.1.k.bias, blocks.0.k.bias" in check.notes


def test_a_gradient_where_the_reference_has_only_rounding_is_a_fault(pair, batch):
    pair[1].blocks[0].k.bias.register_hook(lambda gradient: gradient + 1e-7)
    assert [f.candidate for f in compare(pair, batch).findings] == ["blocks.0.k.bias"]


def test_tiny_gradients_do_not_pass_vacuously(pair, batch):
    def tiny(*args):
        return loss(*args) * 1e-12

    assert compare(pair, batch, tiny, tiny)
    pair[1].blocks[0].q.weight.register_hook(lambda gradient: gradient * 1.001)
    assert [f.candidate for f in compare(pair, batch, tiny, tiny).findings] == ["blocks.0.q.weight"]


def test_a_small_gradient_left_by_cancellation_is_still_judged(pair, batch):
    def decayed(rate):
        return lambda model, *a: loss(model, *a) + rate * model.blocks[0].k.bias.square().sum()

    assert compare(pair, batch, decayed(1e-8), decayed(1e-8))
    check = compare(pair, batch, decayed(1e-8), decayed(1.2e-8))
    assert [f.candidate for f in check.findings] == ["blocks.0.k.bias"]


def test_a_stray_detach_is_a_gradient_on_one_side_only(pair, batch):
    detach_output(pair[1].blocks[1].v)
    check = compare(pair, batch)
    assert check.rows[0].ok
    assert check.findings[0].candidate.startswith("blocks.1.v.")
    assert "only the reference has a gradient" in check.findings[0].message
    assert "detach" in str(check)


def test_a_detach_beside_a_residual_is_placed_at_the_next_gradient(pair, batch):
    pair[1].blocks[1].norm.register_forward_pre_hook(lambda module, args: args[0].detach())
    first = compare(pair, batch).findings[0]
    assert first.candidate.startswith("blocks.0.out.")
    assert "Between here and blocks.1.norm" in first.message


def test_a_frozen_parameter_is_named_as_such(pair, batch):
    pair[0].embed.requires_grad_(False)
    (finding,) = compare(pair, batch).findings
    assert finding.candidate == "embed.weight"
    assert "frozen in the reference" in finding.message
    assert "1 ignored: embed.weight" in compare(pair, batch, ignore="embed").notes


@pytest.mark.parametrize(
    "counting",
    [
        lambda m, ids, labels: F.cross_entropy(m(ids).mT, labels),
        lambda m, ids, labels: F.cross_entropy(
            m(ids).mT, labels, ignore_index=PAD, reduction="none"
        ).mean(),
    ],
    ids=["in the sum", "in the divisor"],
)
def test_a_loss_that_counts_pad_labels(pair, batch, counting):
    first = compare(pair, batch, cand_loss=counting).findings[0]
    assert (first.candidate, first.cause) == ("loss", "padding")


def test_another_reduction_is_a_scale(pair, batch):
    first = compare(pair, batch, cand_loss=lambda *args: 3 * loss(*args)).findings[0]
    assert (first.cause, first.confirmed) == ("scale", True)
    assert "3 times" in first.message


def test_a_forward_fault_is_not_blamed_on_padding(pair, batch):
    pair[1].blocks[0].norm.eps = 1e-2
    first = compare(pair, batch).findings[0]
    assert (first.candidate, first.cause) == ("loss", "unknown")


def test_dropout_is_training_mode(pair, batch):
    pair[1].blocks.append(nn.Dropout(0.1))
    assert [f.cause for f in compare(pair, batch).findings] == ["training-mode"]


def test_a_tie_on_one_side_only(pair, batch):
    pair[0].head.weight = pair[0].embed.weight
    pair[1].head.weight.data = pair[1].embed.weight.data.clone()
    first = compare(pair, batch).findings[0]
    assert first.cause == "weight-differs"
    assert "in the reference only" in first.message
    pair[1].head.weight = pair[1].embed.weight
    assert compare(pair, batch)


def test_a_parameter_with_no_partner_counts_unless_its_gradient_is_zero(pair, batch):
    pair[1].blocks[0].k.bias = None
    assert compare(pair, batch)
    pair[0].head.bias.data.zero_()
    pair[1].head.bias = None
    (finding,) = compare(pair, batch).findings
    assert (finding.reference, finding.candidate) == ("head.bias", None)


def test_a_given_tolerance_is_what_is_checked(pair, batch):
    assert compare(pair, batch, atol=1e-5)
    assert not compare(pair, batch, atol=1e-12)


def test_a_bfloat16_candidate(pair, batch):
    pair[1].bfloat16()
    check = compare(pair, batch)
    assert check, check
    detach_output(pair[1].blocks[1].norm)
    assert not compare(pair, batch)


def test_no_trace_is_left(pair, batch):
    ref, cand = pair
    cand.blocks.append(nn.BatchNorm1d(9))
    ref.blocks.append(nn.BatchNorm1d(9))
    ref.head.weight.grad = held = torch.ones(WORDS, WIDTH)
    before, rng = copy.deepcopy(ref.state_dict()), torch.get_rng_state()
    assert compare(pair, batch)
    assert ref.head.weight.grad is held and bool((held == 1).all())
    assert ref.head.bias.grad is None and not ref.head.bias._backward_hooks
    assert ref.blocks[2].training and not ref.training
    assert torch.equal(rng, torch.get_rng_state())
    torch.testing.assert_close(ref.state_dict(), before, atol=0, rtol=0)
    loss(ref, *batch).backward()


@pytest.mark.parametrize(
    ("bad", "said"),
    [
        (lambda m, ids, labels: m(ids), r"shape \(3, 9, 40\), and is not a scalar"),
        (lambda *args: loss(*args).item(), "is a float, not a scalar tensor"),
        (lambda *args: loss(*args).detach(), "reaches no parameter"),
        (lambda *args: loss(*args) * 0, "every gradient is zero"),
    ],
)
def test_a_bad_loss_is_refused(pair, batch, bad, said):
    with pytest.raises(UsageError, match=said):
        compare(pair, batch, bad, bad)


def test_a_loss_that_raises_fails_the_check(pair, batch):
    assert compare(pair, batch, cand_loss=lambda *args: 1 / 0).findings[0].cause == "error"


def test_the_default_is_the_models_own_loss():
    class Scored(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    model = Scored(4, 4)
    assert len(Parity().gradients(model, copy.deepcopy(model), inputs=torch.ones(2, 4)).rows) == 3


@pytest.mark.slow
def test_a_reference_in_another_interpreter(pair, batch):
    remote = pytest_parity.load(f"py:{__name__}:tagger", python=sys.executable)
    check = compare((remote, pair[1]), batch, f"py:{__name__}:loss")
    assert check, check
    assert any("float64" in row.allowed.basis for row in check.rows)
    with pytest.raises(UsageError, match="py:module:function"):
        compare((remote, pair[1]), batch)
    detach_output(pair[1].embed)
    (finding,) = compare((remote, pair[1]), batch, f"py:{__name__}:loss").findings
    assert finding.reference == "embed.weight"


@pytest.mark.slow
@pytest.mark.parametrize("keras_first", [False, True])
def test_torch_against_keras(keras_first):
    import keras

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.conv = nn.Embedding(WORDS, 12), nn.Conv1d(12, 20, 3)
            self.rnn, self.score = nn.LSTM(20, 16, batch_first=True), nn.Linear(16, 1)

        def forward(self, ids):
            return self.score(self.rnn(self.conv(self.embed(ids).mT).mT)[0])

    torch.manual_seed(0)
    net, ids = Net().eval(), np.random.default_rng(0).integers(0, WORDS, (3, 8))
    layers = [
        keras.layers.Embedding(WORDS, 12),
        keras.layers.Conv1D(20, 3, name="conv"),
        keras.layers.LSTM(16, return_sequences=True),
        keras.layers.Dense(1),  # the softmax over time leaves its bias a gradient of zero
    ]
    port = keras.Sequential([keras.Input((8,), dtype="int32"), *layers])
    pytest_parity.transfer(net, port)

    def check():
        sides = [
            (net, lambda m, x: -m(x).log_softmax(1)[:, 0].mean()),
            (port, lambda m, x: -keras.ops.mean(keras.ops.log_softmax(m(x), axis=1)[:, 0])),
        ]
        (ref, ref_loss), (cand, cand_loss) = sides[:: -1 if keras_first else 1]
        return compare((ref, cand), ids, ref_loss, cand_loss)

    assert check(), check()
    layers[1].activation = keras.ops.stop_gradient
    first = check().findings[0]
    assert first.reference.startswith("conv.") and first.candidate.startswith("conv.")
