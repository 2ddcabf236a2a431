"""Correct ports that tempt a false alarm, each also with a fault that must still be placed."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.localize import ports
from tests.localize.ports import (
    HEADS,
    WIDTH,
    Calling,
    X,
    attend,
    bisect,
    encoders,
    linears,
    noise,
    places,
    scaled,
    seeded,
)

IMAGES = noise(2, 3, 8, 8)


def holds(reference, candidate, faulty, inputs=X, *, factor=1.01, **how):
    """The port passes, and with the weight of `faulty` a little off it fails there alone."""
    check = bisect(reference, candidate, inputs, **how)
    assert check, check
    check = bisect(reference, scaled(candidate, faulty, factor), inputs, **how)
    assert places(check) == [faulty], check


def real_positions(*lengths):
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


@pytest.mark.parametrize("lengths", [(7, 4), (5, 2, 4, 1, 3)], ids=["plain", "square"])
@pytest.mark.parametrize("pooled", [False, True], ids=["masked", "pooled"])
@pytest.mark.parametrize("padding", [0.0, 1e3])
def test_padded_positions_are_not_judged(lengths, pooled, padding):
    real = real_positions(*lengths)
    reference, candidate = encoders()
    candidate.padding = padding

    def pool(model, x, real):
        return (model(x, real) * real[..., None]).sum(1)

    how = {"ref_call": pool, "cand_call": pool} if pooled else {"mask": real}
    holds(reference, candidate, "tower.1.feed.up", (noise(*real.shape, WIDTH), real), **how)


def test_padding_that_leaks_is_a_fault():
    real = real_positions(7, 4)
    reference, candidate = encoders()
    mix = candidate.tower[1].mix
    mix.register_forward_pre_hook(lambda _, args: (args[0], None))
    assert places(bisect(reference, candidate, (X, real), mask=real)) == ["tower.1.mix"]


@pytest.mark.parametrize("inplace", [(True, False), (False, True), (True, True)])
def test_in_place_activations(inplace):
    holds(*map(ports.convolutional, inplace), "3", IMAGES)


def test_padding_is_found_behind_an_in_place_activation():
    def model(code):
        return Calling(code, act=nn.ReLU(inplace=True), **linears("abc"))

    real = real_positions(7, 4)
    reference = model(lambda m, x: m.c(m.act(m.b(m.a(x)))))
    candidate = model(lambda m, x: m.c(m.act(m.b(m.a(x)) * real[..., None])))
    holds(reference, candidate, "b", mask=real)


def test_in_place_residuals_and_views():
    def in_place(m, x):
        h = m.a(x)
        h += m.b(h.tanh())
        h.mul_(0.5)[..., :8].zero_()
        return m.c(h)

    def pure(m, x):
        h = m.a(x)
        return m.c(F.pad(((h + m.b(h.tanh())) / 2)[..., 8:], (8, 0)))

    for codes in ((in_place, pure), (pure, in_place)):
        holds(*(Calling(code, **linears("abc")) for code in codes), "b")


def test_a_layer_that_returns_its_own_weight_is_not_overwritten():
    def model(table):
        rows = Calling(lambda m, x: m.weight[:7].expand(2, -1, -1), weight=nn.Parameter(table))
        return Calling(lambda m, x: m.a(x + m.rows(x)), rows=rows, **linears("a"))

    table = noise(9, WIDTH)
    candidate = model(table)
    holds(model(table), candidate, "rows")
    assert torch.equal(candidate.rows.weight, table * 1.01)


@pytest.mark.parametrize("side", [0, 1])
def test_calls_that_bypass_hooks(side):
    codes = [lambda m, x: m.c(m.b(m.a(x).relu()).relu())] * 2
    codes[side] = lambda m, x: m.c.forward(m.b.forward(m.a.forward(x).relu()).relu())
    holds(*(Calling(code, **linears("abc")) for code in codes), "b")


def test_a_model_called_through_another_method():
    how = dict.fromkeys(("ref_call", "cand_call"), lambda m, x: m.forward(x))
    holds(*encoders(), "tower.1.feed.up", **how)


def test_batch_norm_folded_in_the_candidate():
    reference = ports.convolutional()
    holds(reference, ports.folded(reference), "2", IMAGES)


def test_batch_norm_folded_in_the_reference():
    candidate = ports.convolutional()
    holds(ports.folded(candidate), candidate, "8", IMAGES)


def test_a_fault_in_a_batch_norm_that_the_reference_folded():
    candidate = ports.convolutional()
    reference = ports.folded(candidate)
    candidate[4].eps = 1e-3
    assert places(bisect(reference, candidate, IMAGES)) == ["4"]


@pytest.mark.parametrize("side", [0, 1])
def test_a_scale_folded_into_the_queries(side):
    models = [ports.candidate(), ports.candidate()]
    for storey in models[side].tower:
        storey.mix.scale = 1.0
        for parameter in storey.mix.query.parameters():
            parameter.data *= (WIDTH // HEADS) ** -0.5
    holds(*models, "tower.1.feed.up")


@pytest.mark.parametrize("has_a_fold", [False, True])
def test_a_scale_that_the_next_norm_undoes_and_the_residual_keeps(has_a_fold):
    """A projector's results are so large that the norm's epsilon does not show their scale."""

    def model(encoder, gain):
        project = seeded(nn.Linear, WIDTH, WIDTH)
        for weight in project.parameters():
            weight.data *= 300 * gain
        return nn.Sequential(project, encoder)

    reference, candidate = encoders()
    if has_a_fold:
        for storey in candidate.tower:
            storey.mix.scale = 1.0
            for weight in storey.mix.query.parameters():
                weight.data /= (WIDTH // HEADS) ** 0.5
    check = bisect(model(reference, 1), model(candidate, 1.05))
    assert places(check) == ["0"], check


def test_a_gain_in_a_module_of_its_own_is_not_taken_for_the_block_that_holds_it():
    class Gain(nn.Module):
        def forward(self, x):
            return x * self.gain

    reference = Calling(lambda m, x: m.b(x + m.gain * m.a(x)), **linears("ab"))
    candidate = Calling(lambda m, x: m.b(x + m.scale(m.a(x))), scale=Gain(), **linears("ab"))
    reference.gain, candidate.scale.gain = (nn.Parameter(noise(WIDTH)) for _ in range(2))
    check = bisect(reference, candidate)
    assert check and not check.notes, check


def test_a_key_bias_that_softmax_cannot_see():
    reference, candidate = encoders()
    candidate.tower[1].mix.key.bias = None
    assert "no effect on what follows: tower.1.mix.key" in bisect(reference, candidate).notes[0]
    holds(reference, candidate, "tower.1.mix.value")


def test_hidden_units_in_another_order():
    reference, candidate = encoders()
    feed, order = candidate.tower[1].feed, noise(48).argsort()
    feed.up.weight.data, feed.up.bias.data = feed.up.weight[order], feed.up.bias[order]
    assert places(bisect(reference, candidate)) == ["tower.1.feed.up"]
    feed.down.weight.data = feed.down.weight[:, order]
    holds(reference, candidate, "tower.2.feed.up")


def test_a_careless_but_honest_variance():
    def one_pass(m, x):
        mean = x.mean(-1, keepdim=True)
        variance = x.square().mean(-1, keepdim=True) - mean.square()
        return (x - mean) * (variance + 1e-5).rsqrt() * m.weight + m.bias

    reference, candidate = encoders(1)
    norm = candidate.tower[0].pre_mix
    candidate.tower[0].pre_mix = Calling(one_pass, weight=norm.weight, bias=norm.bias)
    holds(reference, candidate, "tower.0.pre_mix", X + 8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sides", [(1,), (0,), (0, 1)], ids=["candidate", "reference", "both"])
def test_16_bits_hide_no_faint_fault(dtype, sides):
    models = encoders()
    for side in sides:
        models[side].to(dtype)
    how = dict.fromkeys(("ref_call", "cand_call"), lambda m, x: m(x.to(next(m.parameters()).dtype)))
    check = bisect(*models, **how)
    assert check, check
    models[1].tower[1].feed.approximate = "tanh"
    check = bisect(*models, **how)
    assert places(check) == ["tower.1.feed"], check


def test_large_scores_in_16_bits_are_sound_and_a_variance_that_cancels_is_not():
    def attend(model, x):
        q, k = model.drop(x + 4), model.drop(x.flip(1) + 4)
        return model.drop((q @ k.mT / 128).softmax(-1))

    reference, x = Calling(attend, drop=nn.Dropout(), unused=nn.LayerNorm(1)), noise(2, 24, 256) / 4
    assert (check := bisect(reference, copy.deepcopy(reference).half(), x)), check

    def variance(model, x):
        h = model.drop(x + 4)
        return (h * h).mean(-1) - h.mean(-1) ** 2

    reference.code = variance
    (finding,) = bisect(reference, copy.deepcopy(reference).half(), x).findings
    assert finding.cause == "precision"


def test_batch_norm_folded_and_then_rounded_to_bf16():
    reference = ports.convolutional()
    candidate = ports.folded(reference).bfloat16()
    holds(reference, candidate, "2", IMAGES, factor=1.2, cand_call=lambda m, x: m(x.bfloat16()))


def test_float64_models_are_held_to_float64():
    reference, candidate = (model.double() for model in encoders())
    holds(reference, candidate, "tower.1.feed.up", X.double(), factor=1 + 1e-9)


@pytest.mark.parametrize("side", [0, 1])
def test_float64_against_float32(side):
    models = encoders()
    models[side].double()
    how = {("ref_call", "cand_call")[side]: lambda m, x: m(x.double())}
    holds(*models, "tower.1.feed.up", **how)


def test_outputs_of_a_few_elements():
    def model(code):
        parts = seeded(lambda: nn.ModuleDict({"a": nn.Linear(3, 4), "b": nn.Linear(4, 1)}))
        return Calling(code, **parts)

    reference = model(lambda m, x: m.b(m.a(x).sigmoid()))
    candidate = model(lambda m, x: m.b(0.5 + 0.5 * (m.a(x) / 2).tanh()))
    for seed in range(20):
        assert (check := bisect(reference, candidate, noise(1, 3, seed=seed))), check
    holds(reference, candidate, "a", noise(1, 3))


def split_attention(packed):
    parts = linears("qkvo")
    for name, weight, bias in zip(
        "qkv", packed.in_proj_weight.chunk(3), packed.in_proj_bias.chunk(3)
    ):
        parts[name].load_state_dict({"weight": weight, "bias": bias})
    parts["o"].load_state_dict(packed.out_proj.state_dict())
    return Calling(lambda m, x, real: m.o(attend(m.q(x), m.k(x), m.v(x), real)), **parts)


def attention_pair():
    packed, rest = seeded(nn.MultiheadAttention, WIDTH, HEADS, batch_first=True), linears("ab")

    def builtin(m, x):
        h = m.a(x)
        return m.b(m.attention(h, h, h)[0])

    return (
        Calling(builtin, attention=packed, **rest),
        Calling(lambda m, x: m.b(m.mix(m.a(x), None)), mix=split_attention(packed), **rest),
    )


def test_multihead_attention_against_a_written_out_one():
    holds(*attention_pair(), "b")
    reference, candidate = attention_pair()
    (place,) = places(bisect(reference, scaled(candidate, "mix.v")))
    assert place in ("mix", "mix.v")


def test_a_written_out_attention_against_multihead_attention():
    candidate, reference = attention_pair()
    assert bisect(reference, candidate)
    candidate.attention.in_proj_weight.data[:WIDTH] *= 1.01
    assert places(bisect(reference, candidate)) == ["attention"]


def transformer_pair():
    def make():
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 48, batch_first=True)
        return nn.TransformerEncoder(layer, 2)

    def block(m, x, real):
        x = m.first(x + m.mix(x, real))
        return m.second(x + m.down(m.up(x).relu()))

    def stack(m, x, real):
        return m.blocks[1](m.blocks[0](x, real), real)

    builtin = seeded(make)
    names = {"up": "linear1", "down": "linear2", "first": "norm1", "second": "norm2"}
    blocks = nn.ModuleList(
        Calling(
            block,
            mix=split_attention(layer.self_attn),
            **{name: getattr(layer, stock_name) for name, stock_name in names.items()},
        )
        for layer in builtin.layers
    )

    def padded(m, x, real):
        return m.encoder(x, src_key_padding_mask=None if real is None else ~real)

    return Calling(padded, encoder=builtin), Calling(stack, blocks=blocks)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("real", [None, real_positions(7, 4)], ids=["full", "padded"])
def test_transformer_encoder_against_a_written_out_one(real):
    holds(*transformer_pair(), "blocks.1.up", (X, real), mask=real)
    holds(*transformer_pair()[::-1], "encoder.layers.0.linear2", (X, real), mask=real)


def lstm_pair():
    builtin, parts = seeded(nn.LSTM, WIDTH, 12, batch_first=True), linears("a")
    parts["out"] = seeded(nn.Linear, 12, 5)
    gates = {"ih": nn.Linear(WIDTH, 48), "hh": nn.Linear(12, 48)}
    for name, gate in gates.items():
        gate.load_state_dict({r: getattr(builtin, f"{r}_{name}_l0") for r in ("weight", "bias")})

    def unrolled(m, x):
        h = c = x.new_zeros(len(x), 12)
        states = []
        for step in x.unbind(1):
            i, f, g, o = (m.ih(step) + m.hh(h)).chunk(4, -1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            states.append(h := o.sigmoid() * c.tanh())
        return torch.stack(states, 1)

    return (
        Calling(lambda m, x: m.out(m.lstm(m.a(x))[0]), lstm=builtin, **parts),
        Calling(lambda m, x: m.out(m.rnn(m.a(x))), rnn=Calling(unrolled, **gates), **parts),
    )


def test_lstm_against_a_written_out_one():
    holds(*lstm_pair(), "out")
    reference, candidate = lstm_pair()
    (place,) = places(bisect(reference, scaled(candidate, "rnn.hh")))
    assert place in ("rnn", "rnn.hh")


def test_a_written_out_lstm_against_lstm():
    candidate, reference = lstm_pair()
    assert bisect(reference, candidate)
    candidate.lstm.bias_hh_l0.data.zero_()
    assert places(bisect(reference, candidate)) == ["lstm"]


def test_packed_sequences():
    def packed(m, x, lengths):
        given = nn.utils.rnn.pack_padded_sequence(m.a(x), lengths, batch_first=True)
        return m.b(nn.utils.rnn.pad_packed_sequence(m.gru(given)[0], batch_first=True)[0])

    parts = {"gru": seeded(nn.GRU, WIDTH, WIDTH, batch_first=True), **linears("ab")}
    plain = Calling(lambda m, x, lengths: m.b(m.gru(m.a(x))[0]), **parts)
    inputs = X, torch.tensor([7, 4])
    holds(Calling(packed, **parts), plain, "a", inputs, mask=real_positions(7, 4))


def test_tied_embeddings_and_a_shared_layer():
    def model(code):
        return Calling(code, table=seeded(nn.Embedding, 50, WIDTH), **linears("a"))

    def run(m, ids):
        return m.a(m.a(m.table(ids)).tanh()) @ m.table.weight.T

    holds(model(run), model(run), "a", torch.arange(14).reshape(2, 7))


def test_a_weight_norm_that_was_removed():
    reference = seeded(lambda: nn.Sequential(nn.Conv1d(7, 8, 3), nn.SiLU(), nn.Conv1d(8, 4, 3)))
    candidate = copy.deepcopy(reference)
    nn.utils.parametrizations.weight_norm(reference[0])
    holds(reference, candidate, "0")


def test_parallel_branches_in_another_order():
    reference = Calling(lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)), **linears("abc"))
    candidate = Calling(lambda m, x: m.c(m.b(x) * F.silu(m.a(x))), **linears("abc"))
    holds(reference, candidate, "b")


def test_an_adapter_merged_into_its_layer():
    adapter = {"down": seeded(nn.Linear, WIDTH, 4, False), "up": seeded(nn.Linear, 4, WIDTH, False)}
    reference = Calling(
        lambda m, x: m.b((m.a(x) + m.up(m.down(x))).relu()), **adapter, **linears("ab")
    )
    candidate = Calling(lambda m, x: m.b(m.a(x).relu()), **linears("ab"))
    candidate.a.weight.data += reference.up.weight @ reference.down.weight
    assert bisect(candidate, reference)
    holds(reference, candidate, "b")


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: torch.stack([m(row) for row in x]),
        lambda m, x: torch.cat([m(piece) for piece in x.split(3, 1)], 1),
        lambda m, x: m(F.pad(x, (0, 0, 0, 3)))[:, :7],
        lambda m, x: m(x.transpose(0, 1)).transpose(0, 1),
    ],
    ids=["row by row", "in pieces", "padded further", "time-major"],
)
def test_the_same_work_in_other_batches(call):
    models = (Calling(lambda m, x: m.c(m.b(m.a(x).relu()).relu()), **linears("abc")) for _ in "rc")
    holds(*models, "b", cand_call=call)
