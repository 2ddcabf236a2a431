"""Faults that spoil only some frames, or some part of a result, where few layers can be paired."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_parity import Parity
from tests.localize.test_by_value import layers, linear, places
from tests.localize.test_unlike_sides import normal
from tests.localize.unlike import WIDTH


class Functional(nn.Module):
    """A reference with the port's weights and no layers."""

    def __init__(self, port, steps):
        super().__init__()
        self.weights = nn.ParameterList(weight.detach().clone() for weight in port.parameters())
        self.steps = steps

    def forward(self, x):
        return self.steps(x, *self.weights)


class StreamedEcho(nn.Module):
    """It should add the frame that came `lag` frames before, and takes the one after that."""

    def __init__(self, lag):
        super().__init__()
        self.lag, self.mix, self.frames = lag, linear(), []

    def forward(self, frame):
        self.frames.append(frame)
        if len(self.frames) > self.lag:
            frame = frame + self.frames[-self.lag]
        return self.mix(frame).tanh()


def test_the_first_fault_is_the_one_nearest_the_input_though_it_shows_in_a_later_frame():
    def echo(x, mix, lag):
        return ((x + F.pad(x, (0, 0, lag, 0))[:, :-lag]) @ mix.T).tanh()

    def streamed(model, x):
        model.early.frames, model.late.frames = [], []
        return torch.stack([model(frame) for frame in x.unbind(1)], 1)

    port = layers(stem=linear(), early=StreamedEcho(5), late=StreamedEcho(2), head=linear())
    reference = Functional(port, lambda x, a, b, c, d: echo(echo(x @ a.T, b, 5), c, 2) @ d.T)
    check = Parity().bisect(reference, port, inputs=normal(1, 12, WIDTH), cand_call=streamed)
    assert places(check) == ["early"], check


@pytest.mark.parametrize("rows", [1, 2])
def test_a_fault_after_the_prompt_of_a_reference_is_no_padding(rows):
    def steps(x, up, down, more, head):
        function = torch.tanh if x.shape[1] > 1 else torch.sin
        return function(x @ up.T) @ down.T @ more.T @ head.T

    def prompt_then_tokens(model, x):
        results = [model(x[:, :9])]
        results += [model(token) for token in x[:, 9:].split(1, 1)]
        return torch.cat(results, 1)

    port = layers(up=linear(), act=nn.Tanh(), down=linear(), more=linear(), head=linear())
    reference, inputs = Functional(port, steps), normal(rows, 12, WIDTH)
    check = Parity().bisect(reference, port, inputs=inputs, ref_call=prompt_then_tokens)
    assert places(check) == ["act"], check


def trimmed_rows(model, x, real):
    rows = [model(row[is_real]) for row, is_real in zip(x, real)]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def padded_rows(model, x, real):
    return model(x)


def with_padding(reference, port, ref_call, cand_call):
    real = torch.arange(9) < torch.tensor([9, 7, 8])[:, None]
    calls = {"ref_call": ref_call, "cand_call": cand_call}
    return Parity().bisect(reference, port, inputs=(normal(3, 9, WIDTH), real), mask=real, **calls)


@pytest.mark.parametrize("ref_call", [trimmed_rows, padded_rows])
@pytest.mark.parametrize("wrong", [nn.LeakyReLU(0.9), nn.ELU()])
def test_a_function_that_is_right_for_half_of_its_values_is_no_padding(ref_call, wrong):
    port = layers(up=linear(), act=wrong, down=linear(), head=linear())
    reference = Functional(port, lambda x, a, b, c: (x @ a.T).relu() @ b.T @ c.T)
    check = with_padding(reference, port, ref_call, padded_rows)
    assert places(check) == ["act"], check


def each_row_as_a_batch(model, x):
    return torch.cat([model(row) for row in x.split(1)])


class PostNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.norm = nn.Sequential(linear(), nn.Tanh(), linear()), nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(x + self.mlp(x))


def test_a_lost_residual_is_placed_in_the_block_and_not_in_its_branch():
    class Forgetful(PostNorm):
        def forward(self, x):
            return self.norm(self.mlp(x.transpose(0, 1))).transpose(0, 1)

    reference = layers(stem=linear(), block=PostNorm(), head=linear())
    port = copy.deepcopy(reference)
    port.block.__class__ = Forgetful
    inputs = normal(3, 7, WIDTH)
    check = Parity().bisect(reference, port, inputs=inputs, ref_call=each_row_as_a_batch)
    assert places(check) == ["block"], check


def test_a_tensor_that_is_cut_to_fit_at_a_wrong_offset_adds_no_finding():
    def drops_its_marker_last(model, x):
        return model.head(model.block(F.pad(x, (0, 0, 1, 4), value=1)))[:, 1:-4]

    def drops_its_marker_first(model, x):
        return model.head(model.block(F.pad(x, (0, 0, 1, 0), value=1))[:, 1:])

    reference = layers(block=PostNorm(), head=linear())
    port = copy.deepcopy(reference)
    port.block.mlp[1] = nn.Softsign()
    calls = {"ref_call": drops_its_marker_last, "cand_call": drops_its_marker_first}
    check = Parity().bisect(reference, port, inputs=normal(3, 14, WIDTH), **calls)
    assert places(check) == ["block.mlp.1"], check


def test_a_port_that_goes_wrong_only_when_it_is_patched_passes():
    class Accumulating(nn.Linear):
        def forward(self, x, state):
            state["sum"] = (state["sum"][:, :1] + self.total(x)).expand(x.shape)
            return super().forward(x)

        def total(self, x):
            return x.sum(1, keepdim=True)

    class RoundingOtherwise(Accumulating):
        def total(self, x):
            return (x / 3).sum(1, keepdim=True) * 3

    def in_pieces(model, x):
        # An expanded tensor cannot be overwritten, so its patch gives the layer a copy of the dict.
        state = {"sum": x[:, :1]}
        results = [model.mix(piece, state) for piece in x.split(4, 1)]
        return torch.cat(results, 1) + state["sum"][:, :1]

    reference = layers(mix=Accumulating(WIDTH, WIDTH))
    port = copy.deepcopy(reference)
    port.mix.__class__ = RoundingOtherwise
    calls = {"ref_call": in_pieces, "cand_call": in_pieces}
    check = Parity().bisect(reference, port, inputs=normal(2, 12, WIDTH), **calls)
    assert check.ok, check


def test_exchanged_norms_are_named_where_padding_is_too_small_to_show_before_them():
    def steps(x, stem, gain, bias, mix, late_gain, late_bias):
        mixed = F.layer_norm(x @ stem.T, [WIDTH], gain, bias) @ mix.T
        return F.layer_norm(mixed, [WIDTH], late_gain, late_bias)

    def with_faint_padding(model, x):
        return model(torch.cat([x, 0.1 * x[:, :20]], 1))[:, :-20]

    port = layers(stem=linear(), early=nn.LayerNorm(WIDTH), mix=linear(), late=nn.LayerNorm(WIDTH))
    reference = Functional(port, steps)
    port.early, port.late = port.late, port.early
    calls = {"ref_call": each_row_as_a_batch, "cand_call": with_faint_padding}
    check = Parity().bisect(reference, port, inputs=normal(3, 90, WIDTH), **calls)
    assert places(check) == ["early", "late"], check
    assert {(f.cause, f.confirmed) for f in check.findings} == {("weight-permuted", True)}
