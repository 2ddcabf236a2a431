"""One mistake is one finding, at its own layer, where the sides run in other pieces."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_parity import Parity
from pytest_parity.checks.findings.first_place import as_in_a_later_layer
from pytest_parity.results import Finding, Line
from tests.localize import unlike
from tests.localize.test_by_value import (
    RowByRow,
    a_row_at_a_time,
    against_rows,
    layers,
    linear,
    places,
)
from tests.localize.unlike import WIDTH, Stacked, Unrolled


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def summary(check):
    return [(finding.candidate, finding.cause, finding.confirmed) for finding in check.findings]


class Dense(nn.Linear):
    """It includes its activation, as Keras's does."""

    def forward(self, x):
        return F.silu(super().forward(x))


def test_a_wrong_activation_is_not_one_missing_from_a_layer_that_includes_its_own():
    reference = layers(up=Dense(WIDTH, WIDTH, bias=False), down=linear(), head=linear())
    port = layers(up=linear(), act=nn.LeakyReLU(0.1), down=linear(), head=linear())
    port.load_state_dict(reference.state_dict())
    check = Parity().bisect(reference, port, inputs=normal(3, 7, WIDTH))
    assert summary(check) == [("act", "activation", True)], check


def test_a_factor_beside_the_right_activation_is_no_other_activation():
    class Scaled(nn.Module):
        def forward(self, x):
            return 0.7 * F.silu(x)

    port = layers(up=linear(), act=Scaled(), down=linear(), head=linear())
    check = against_rows(port, lambda x, a, b, c: F.silu(x @ a.T) @ b.T @ c.T)
    assert summary(check) == [("act", "scale", True)], check


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(WIDTH), nn.Sequential(linear(), nn.Tanh(), linear())

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Forgetful(Block):
    def forward(self, x):
        return x + self.mlp(x)


@pytest.mark.parametrize("ref_call", [None, a_row_at_a_time])
def test_a_norm_that_is_never_called_is_placed_in_its_block(ref_call):
    reference = layers(stem=linear(), block=Block(), head=linear())
    port = copy.deepcopy(reference)
    port.block.__class__ = Forgetful
    check = Parity().bisect(reference, port, inputs=normal(3, 7, WIDTH), ref_call=ref_call)
    (finding,) = check.findings
    assert (finding.candidate, finding.cause) == ("block", "missing-op"), check
    assert "leaves out the reference's block.norm, a LayerNorm" in finding.message


def test_a_lost_bias_is_named_where_the_reference_adds_it_apart():
    class Affine(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T + self.bias

    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            self.both = Affine(WIDTH, 2 * WIDTH)

        def forward(self, x):
            gate, up = self.both(x).chunk(2, -1)
            return gate * up

    class Apart(nn.Module):
        def __init__(self, fused):
            super().__init__()
            self.gate, self.up = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
            self.gate.weight.data, self.up.weight.data = fused.weight.data.clone().chunk(2)
            self.gate.bias.data, self.up.bias.data = fused.bias.data.clone().chunk(2)

        def forward(self, x):
            return self.gate(x) * self.up(x)

    reference = layers(mix=Fused(), down=linear())
    port = copy.deepcopy(reference)
    port.mix = Apart(reference.mix.both).eval()
    port.mix.up.bias.data.zero_()
    check = Parity().bisect(
        reference,
        port,
        inputs=normal(3, 7, WIDTH),
        ref_call=lambda model, x: torch.stack([model(part) for part in x.unbind(1)], 1),
    )
    assert summary(check) == [("mix.up", "weight-differs", True)], check


def test_a_flipped_kernel_that_only_rearranges_the_output_is_named():
    class Upscale(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Sequential(*(nn.Conv2d(6, 6, 1) for _ in range(9)))
            self.up, self.head = nn.ConvTranspose2d(6, 4, 2, 2), nn.Conv2d(4, 3, 1)

        def forward(self, x):
            return self.head(self.up(self.mix(x)).tanh())

    def in_tiles(model, batch):
        return torch.cat([model(tile) for tile in batch.split([2, 3], -1)], -1)

    reference = layers(upscale=Upscale())
    port = copy.deepcopy(reference)
    port.upscale.up.weight.data = port.upscale.up.weight.data.flip(-1)
    check = Parity().bisect(reference, port, inputs=normal(2, 6, 4, 5), ref_call=in_tiles)
    assert summary(check) == [("upscale.up", "weight-permuted", True)], check


def test_a_kernel_that_is_applied_tap_by_tap_is_named_whole():
    class Taps(nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel = nn.Parameter(torch.empty(3, WIDTH))

        def forward(self, x):
            return sum(self.kernel[tap] * x[:, tap : tap + 5] for tap in range(3))

    def steps(x, up, kernel, down):
        return F.conv1d((x @ up.T).T, kernel, groups=WIDTH).T @ down.T

    port = layers(up=linear(), conv=Taps(), down=linear())
    reference = RowByRow(port, steps)
    reference.weights[1].data = port.conv.kernel.data.T.flip(-1)[:, None].clone()
    (finding,) = against_rows(port, None, reference=reference).findings
    assert (finding.candidate, finding.cause) == ("conv", "weight-permuted")
    assert finding.message.startswith("conv.kernel: along axis 0")


def test_a_small_setting_of_a_recurrence_is_not_taken_for_an_epsilon():
    class Decay(nn.Module):
        def __init__(self, **settings):
            super().__init__()
            self.rate, self.skip, self.shift = (nn.Parameter(torch.ones(WIDTH)) for _ in range(3))
            vars(self).update(settings)

        def forward(self, x):
            step = x.sigmoid()
            step = step.cumprod(-2) if hasattr(self, "least_step") else step
            return step * self.rate + x * self.skip + self.shift

    reference = layers(up=linear(), decay=Decay(eps=1e-5), down=linear())
    port = layers(up=linear(), decay=Decay(least_step=1e-3), down=linear())
    check = Parity().bisect(reference, port, inputs=normal(3, 7, WIDTH), ref_call=a_row_at_a_time)
    (finding,) = check.findings
    assert finding.candidate == "decay"
    assert finding.cause != "norm-epsilon"


def test_a_step_that_only_moves_values_is_shown_where_the_rest_is_alike():
    class Shuffled(nn.Linear):
        def forward(self, x):
            return super().forward(x.roll(5, -1).flip(-1))

    port = layers(up=linear(), down=Shuffled(WIDTH, WIDTH, bias=False), head=linear())
    check = against_rows(port, lambda x, a, b, c: F.linear(F.linear(F.linear(x, a), b), c))
    (finding,) = check.findings
    assert finding.candidate == "down"
    assert "next, the candidate has roll, flip, linear" in finding.details, str(check)


def test_rows_that_go_on_with_more_padding_are_no_other_ids():
    def trimmed(model, ids, real):
        return F.pad(model(ids[:, :12], real[:, :12]), (0, 0, 0, 3))

    reference = Unrolled(Stacked()).eval()
    port = copy.deepcopy(reference)
    port.blocks[1].act = nn.Softsign()
    ids, real = (F.pad(given, (0, 3)) for given in unlike.inputs())
    check = Parity().bisect(reference, port, inputs=(ids * real, real), ref_call=trimmed, mask=real)
    assert places(check) == ["blocks.1.act"], check


class OnePlus(nn.RMSNorm):
    def forward(self, x):
        return F.rms_norm(x, (WIDTH,), 1 + self.weight, self.eps)


class Sandwich(nn.Module):
    def __init__(self, norm, forgets=False):
        super().__init__()
        self.mix, self.after, self.before = linear(), norm(WIDTH, 1e-6), norm(WIDTH, 1e-6)
        self.up, self.forgets = linear(), forgets

    def forward(self, x):
        mixed = self.mix(x)
        x = x + (mixed if self.forgets else self.after(mixed))
        return x + self.up(self.before(x))


def test_a_residual_is_not_blamed_for_a_forgotten_norm_whose_gain_is_stored_otherwise():
    reference = layers(stem=linear(), block=Sandwich(OnePlus), head=linear())
    port = layers(stem=linear(), block=Sandwich(nn.RMSNorm, forgets=True), head=linear())
    port.block.after.weight.data += 1
    port.block.before.weight.data += 1
    check = Parity().bisect(reference, port, inputs=normal(3, 7, WIDTH), cand_call=a_row_at_a_time)
    (finding,) = check.findings
    assert (finding.candidate, finding.cause) == ("block", "missing-op"), check
    assert "its own block.after is never called" in finding.message


def test_a_small_map_with_a_row_and_a_column_more_is_placed_where_it_is_made():
    class Padded(nn.Conv2d):
        def forward(self, x):
            return super().forward(F.pad(x, (0, 1, 0, 1)))

    def net(pool):
        wide = nn.Conv2d(12, 12, 7, padding=3)
        mean = nn.AdaptiveAvgPool2d(1)
        return layers(stem=nn.Conv2d(5, 8, 1), pool=pool(8, 12, 2, 2), wide=wide, mean=mean)

    check = Parity().bisect(net(nn.Conv2d), net(Padded), inputs=normal(2, 5, 7, 7))
    (finding,) = check.findings
    assert (finding.candidate, finding.cause) == ("pool", "shape"), check


def test_a_dropout_that_is_off_is_not_among_the_steps_or_the_settings_that_differ():
    class Squashing(nn.Module):
        def __init__(self, function, dropout):
            super().__init__()
            self.function, self.dropout, self.mix = function, dropout, linear()

        def forward(self, x):
            return self.mix(self.function(F.dropout(x, self.dropout, self.training)))

    reference = layers(stem=linear(), block=Squashing(torch.tanh, 0.0), head=linear())
    port = layers(stem=linear(), block=Squashing(torch.atan, 0.1), head=linear())
    check = Parity().bisect(reference, port, inputs=normal(3, 7, WIDTH), ref_call=a_row_at_a_time)
    (finding,) = check.findings
    assert any("the candidate has atan" in detail for detail in finding.details), check
    assert not any("dropout" in detail for detail in finding.details), check


def test_a_table_that_was_copied_to_other_rows_is_the_place_and_both_mends_are_given():
    class Positions(nn.Module):
        def __init__(self, first):
            super().__init__()
            self.first, self.table = first, nn.Embedding(first + 16, WIDTH)
            self.norm = nn.LayerNorm(WIDTH)

        def forward(self, x):
            return self.norm(x + self.table(torch.arange(x.shape[1]) + self.first))

    reference = layers(positions=Positions(0), head=linear())
    port = copy.deepcopy(reference)
    port.positions.first = 2
    rows = F.pad(reference.positions.table.weight.detach(), (0, 0, 0, 2))
    port.positions.table = nn.Embedding.from_pretrained(rows, freeze=False)
    check = Parity().bisect(reference, port, inputs=normal(3, 7, WIDTH))
    assert summary(check) == [("positions.table", "shift", True)], check
    assert "must be 2 lower" in check.findings[0].message
    assert "positions.table.weight must lie 2 higher" in check.findings[0].message


@pytest.mark.parametrize(
    ("later_place", "later_line", "cause"),
    [("blocks.1", 7, "op-order"), ("blocks.1", 8, "unknown"), ("head", 7, "unknown")],
)
def test_a_cause_proven_in_a_later_layer_is_likely_for_the_same_line(
    later_place, later_line, cause
):
    def at(number):
        return (Line("candidate", "port.py", number, ""),)

    first = Finding(None, "blocks.0", lines=at(7))
    later = Finding(None, later_place, "op-order", confirmed=True, lines=at(later_line))
    explained = as_in_a_later_layer(first, [later])
    assert (explained.cause, explained.confirmed) == (cause, False)
