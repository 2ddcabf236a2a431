"""`transfer` with inputs, between two sides that are built differently."""

import logging
import runpy
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

from fixtures.small_nets import D, Net, attend, dense, heads, matrix, rotated, trained
from pytest_parity import UsageError, transfer


def convolutions(by_item, channels_last=False):
    def whole(m, x):
        maps = m.first(x).tanh()
        if channels_last:
            return m.out(m.a(maps.mT) * m.b(maps.mT).tanh())
        return m.out(m.b(maps) * m.a(maps).tanh()).mT

    def compute(m, x):
        return torch.cat([whole(m, item) for item in x.split(1)]) if by_item else whole(m, x)

    def mixing():
        return dense(6, 6) if channels_last else nn.Conv1d(6, 6, 1)

    return Net(compute, first=nn.Conv1d(7, 6, 3), a=mixing(), b=mixing(), out=mixing())


def in_pieces(length):
    def compute(m, x):
        return torch.cat([m.out(m.up(piece).tanh()) for piece in x.split(length, 1)], 1)

    return Net(compute, up=dense(D, 6), out=dense(6, 6))


def with_an_encoder(decoder):
    """It is declared first and never runs, and its layers have the shapes of the others."""
    encoder = nn.ModuleDict({"down": nn.Sequential(*(nn.Conv1d(6, 6, 1) for _ in range(10)))})
    return Net(lambda m, x: m.decoder(x), encoder=encoder, decoder=decoder)


def grouped_attention(tiled, interleaved=None, packed=False):
    real = torch.arange(7) < torch.tensor([[7], [4]])

    def compute(m, x):
        rows, positions = real.nonzero(as_tuple=True) if packed else (None, torch.arange(7))
        x = x[real][None] if packed else x
        q, k, v = (layer(x).unflatten(-1, (-1, 4)).transpose(1, 2) for layer in (m.q, m.k, m.v))
        visible = positions[:, None] >= positions
        if packed:
            visible &= rows[:, None] == rows
        if interleaved is not None:
            q, k = rotated(q, interleaved), rotated(k, interleaved)
        k, v = (t.repeat(1, 2, 1, 1) if tiled else t.repeat_interleave(2, 1) for t in (k, v))
        out = m.o(F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2).flatten(2))
        out = m.last(out.tanh())
        return out[0] if packed else out[real]

    return Net(compute, q=dense(), k=dense(D, 8), v=dense(D, 8), o=dense(), last=dense(), heads=4)


def codec(norm, bare):
    def wrap(layer):
        return norm(layer) if norm else layer

    def activation(channels):
        if not bare:
            return nn.PReLU(channels)
        return Net(lambda m, x: torch.where(x > 0, x, m.slope * x), slope=matrix(1, channels, 1))

    layers = nn.Conv1d(7, 6, 3), nn.ConvTranspose1d(6, 4, 2, 2), nn.Conv1d(4, 4, 1)
    steps = [step for conv in layers for step in (wrap(conv), activation(conv.out_channels))]
    return nn.Sequential(*steps)


def normed_by_hand():
    def compute(m, x):
        return m.out(F.linear(x, m.gain[:, None] * F.normalize(m.inner.weight), m.inner.bias))

    return Net(compute, inner=dense(D, 9), gain=matrix(9), out=dense(9, 3))


def decaying(as_logarithm):
    def compute(m, x):
        return m.out(torch.tanh(x * (m.rate.exp() if as_logarithm else m.rate)))

    return Net(compute, rate=matrix(D), out=dense())


def merging(order):
    def compute(m, x):
        quarters = m.first(x).tanh().chunk(4, -1)
        return m.out(m.norm(torch.cat([quarters[n] for n in order], -1)))

    return Net(compute, first=dense(), norm=nn.LayerNorm(D), out=dense(D, 5))


def modulated(order):
    def compute(m, x):
        shift, scale, gate, power = (m.modulation(x).chunk(4, -1)[n] for n in order)
        return m.out((x * scale + shift) * gate.sigmoid() + power**2)

    return Net(compute, modulation=dense(D, 4 * D), out=dense(D, 5))


def gated_mixer(by_head):
    """Two heads, with keys that are narrower than the values."""

    def compute(m, x):
        if by_head:
            q, k, v, gate = m.packed(x).unflatten(-1, (2, -1)).split([4, 4, 6, 6], -1)
        else:
            parts = *m.qkv(x).split([8, 8, 12], -1), m.gate(x)
            q, k, v, gate = (part.unflatten(-1, (2, -1)) for part in parts)
        return m.out(((q * k.tanh()).sum(-1, keepdim=True) * v * gate.sigmoid()).flatten(2))

    parts = {"packed": dense(D, 40)} if by_head else {"qkv": dense(D, 28), "gate": dense(D, 12)}
    return Net(compute, **parts, out=dense(12), heads=2, head_k_dim=4, head_v_dim=6)


def side_by_side(fused):
    """An attention and an MLP, which one side computes with two layers in all."""

    def compute(m, x):
        if fused:
            *qkv, hidden = m.first(x).split([D, D, D, 40], -1)
            total = m.second(torch.cat([attend(*map(heads, qkv)), hidden.tanh()], -1))
        else:
            total = m.o(attend(*map(heads, (m.q(x), m.k(x), m.v(x))))) + m.down(m.up(x).tanh())
        return m.out(total.tanh())

    if fused:
        return Net(compute, first=dense(D, 3 * D + 40), second=dense(D + 40), out=dense())
    parts = {name: dense() for name in ("q", "k", "v", "o", "out")}
    return Net(compute, **parts, up=dense(D, 40), down=dense(40))


def towers(order):
    def tower():
        return nn.Sequential(*(dense() for _ in range(10)))

    def compute(m, x):
        results = {name: getattr(m, name)(x.tanh() if name == "left" else x) for name in order}
        return results["left"] * results["right"].tanh()

    return Net(compute, **{name: tower() for name in order})


def experts(stacked, count=6):
    def compute(m, x):
        out = torch.zeros_like(x)
        for n in range(count):
            rows = torch.arange(7) % count == n
            if stacked:
                gate, up = F.linear(x[:, rows], m.gate_up[n]).chunk(2, -1)
                out[:, rows] = F.linear(gate.tanh() * up, m.down[n])
            else:
                out[:, rows] = m.listed[n](x[:, rows])
        return out

    def expert():
        parts = {"a": dense(D, 5, False), "b": dense(D, 5, False), "c": dense(5, D, False)}
        return Net(lambda m, x: m.c(m.a(x).tanh() * m.b(x)), **parts)

    def block():
        if stacked:
            return Net(compute, gate_up=matrix(count, 10, D), down=matrix(count, D, 5))
        return Net(compute, listed=nn.ModuleList(expert() for _ in range(count)))

    return nn.Sequential(block(), nn.LayerNorm(D), block())


def recurrent(kind):
    layer = kind(D, 6, batch_first=True)
    return Net(lambda m, x: m.out(m.rnn(x)[0]), rnn=layer, out=dense(6, 3))


def lstm_by_steps():
    """It has one bias, and its forget gate comes first."""

    def compute(m, x):
        hidden = state = x.new_zeros(len(x), 6)
        steps = []
        for step in x.unbind(1):
            forget, enter, new, show = (m.of_input(step) + m.of_state(hidden)).chunk(4, -1)
            state = forget.sigmoid() * state + enter.sigmoid() * new.tanh()
            hidden = show.sigmoid() * state.tanh()
            steps.append(hidden)
        return m.out(torch.stack(steps, 1))

    return Net(compute, of_input=dense(D, 24, False), of_state=dense(6, 24), out=dense(6, 3))


def gru_by_steps():
    def compute(m, x):
        hidden, steps = x.new_zeros(len(x), 6), []
        for step in m.of_input(x).unbind(1):
            (r, z, n), (hr, hz, hn) = step.chunk(3, -1), m.of_state(hidden).chunk(3, -1)
            hidden = torch.lerp((n + (r + hr).sigmoid() * hn).tanh(), hidden, (z + hz).sigmoid())
            steps.append(hidden)
        return m.out(torch.stack(steps, 1))

    return Net(compute, of_input=dense(D, 18), of_state=dense(6, 18), out=dense(6, 3))


# Each is converted in both directions.
PAIRS = {
    "item by item": lambda: (convolutions(True), convolutions(False, channels_last=True)),
    "other pieces of a text": lambda: (in_pieces(1), in_pieces(4)),
    "packed tokens": lambda: (grouped_attention(True, packed=True), grouped_attention(False)),
    "tiled heads and RoPE": lambda: (
        grouped_attention(True, True),
        grouped_attention(False, False),
    ),
    "weight norm and a slope for each channel": lambda: (
        codec(weight_norm, True),
        codec(None, False),
    ),
    "weight norm by a hook": lambda: (codec(nn.utils.weight_norm, False), codec(None, True)),
    "channels in another order": lambda: (merging([0, 1, 2, 3]), merging([3, 0, 2, 1])),
    "four blocks in another order": lambda: (modulated([0, 1, 2, 3]), modulated([1, 2, 0, 3])),
    "fused by head and end to end": lambda: (gated_mixer(True), gated_mixer(False)),
    "joined inputs": lambda: (side_by_side(True), side_by_side(False)),
    "towers in another order": lambda: (towers(["left", "right"]), towers(["right", "left"])),
    "stacked experts": lambda: (experts(True), experts(False)),
    "a GRU by steps": lambda: (recurrent(nn.GRU), gru_by_steps()),
}
ONE_WAY = {
    "an encoder that never runs": lambda: (
        with_an_encoder(convolutions(True)),
        convolutions(False),
    ),
    "weight norm by hand": lambda: (normed_by_hand(), nn.Sequential(dense(D, 9), dense(9, 3))),
    "a logarithm": lambda: (decaying(True), decaying(False)),
    "an LSTM by steps": lambda: (recurrent(nn.LSTM), lstm_by_steps()),
    "an LSTM from steps": lambda: (lstm_by_steps(), recurrent(nn.LSTM)),
}
BACKWARDS = {f"{name}, back": lambda build=build: build()[::-1] for name, build in PAIRS.items()}
ALL = PAIRS | BACKWARDS | ONE_WAY


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("name", ALL)
def test_converts_and_the_script_gives_the_same_bytes(name, tmp_path, monkeypatch):
    source, target = map(trained, ALL[name]())
    x, unseen = torch.randn(2, 2, 7, D)
    result = transfer(source, target, inputs=x)
    torch.testing.assert_close(target(unseen), source(unseen), atol=1e-4, rtol=1e-4)

    result.script(tmp_path / "convert.py")
    save_file(source.state_dict(), tmp_path / "a.safetensors")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["convert.py", "a.safetensors", "b.safetensors"])
    runpy.run_path("convert.py", run_name="__main__")
    torch.testing.assert_close(
        load_file("b.safetensors"), dict(target.state_dict()), atol=0, rtol=0
    )


def test_a_bare_weight_of_a_model_that_is_called_by_a_method():
    """It is decided first, and every layer of the source has its shape."""
    source = trained(
        Net(lambda m, x: m.head(m.body(x)), body=chain(*[D] * 11), head=dense(D, D, False))
    )
    target = trained(Net(None, body=chain(*[D] * 11), projection=matrix(D, D)))
    transfer(
        source, target, inputs=torch.randn(2, D), cand_call=lambda m, x: m.body(x) @ m.projection
    )
    assert torch.equal(target.projection.T, source.head.weight)


def with_spares(**spares):
    return trained(Net(lambda m, x: m.used(x), used=dense(), **spares))


def chain(*widths):
    return nn.Sequential(*(dense(a, b) for a, b in pairwise(widths)))


def test_renamed_layers_that_no_input_reaches_go_by_their_place():
    source = with_spares(critic=chain(D, D, D, 1), token=matrix(1, 1, D))
    target = with_spares(baseline=chain(D, D, D, 1), filler=matrix(D))
    result = transfer(source, target, inputs=torch.randn(2, D))
    torch.testing.assert_close(target.baseline.state_dict(), source.critic.state_dict())
    assert result["filler"] == ("token",)
    assert "7 that no output showed go by their place and shape" in str(result)


@pytest.mark.parametrize(
    "spares",
    [
        lambda: ({"one": dense(), "two": dense()}, {"left": dense(), "right": dense()}),
        lambda: ({"words": chain(D, D, 30)}, {"pooler": dense()}),
        lambda: ({"mixing": matrix(D, D)}, {"blend": matrix(D, D)}),
    ],
    ids=["twins", "a layer of another head", "a square with no layout"],
)
def test_an_unreached_weight_that_is_in_doubt_is_refused(spares):
    source, target = (with_spares(**parts) for parts in spares())
    with pytest.raises(UsageError, match="nothing shows whether"):
        transfer(source, target, inputs=torch.randn(2, D))


def two_kinds(**lists):
    def compute(m, x):
        for name in lists:
            x = getattr(m, name)(x)
        return x

    return Net(compute, **lists)


def test_blocks_in_two_lists_are_not_taken_for_missing_ones():
    source = two_kinds(blocks=chain(D, D, D), spare=nn.LayerNorm(D))
    target = two_kinds(local=chain(D, D), wide=chain(D, D))
    with pytest.raises(UsageError) as caught:
        transfer(trained(source), target)
    assert "against" not in str(caught.value)


def test_sides_that_run_in_other_pieces_need_no_search(caplog):
    source, target = trained(in_pieces(1)), trained(in_pieces(3))
    with caplog.at_level(logging.DEBUG, "pytest_parity"):
        transfer(source, target, inputs=torch.randn(2, 18, D))
    assert not [message for message in caplog.messages if "is off by" in message]
