import sys

import pytest
import torch
from torch import nn

import pytest_parity
from pytest_parity import Parity
from pytest_parity.errors import UsageError

LENGTHS = [9, 6, 3]


class Encoder(nn.Module):
    def __init__(self, masked=True):
        super().__init__()
        torch.manual_seed(0)
        self.masked = masked
        self.embed = nn.Embedding(30, 32)
        self.mix = nn.Identity()
        self.attention = nn.MultiheadAttention(32, 4, batch_first=True)

    def forward(self, ids, mask):
        x = self.mix(self.embed(ids).mT).mT
        is_padding = (mask == 0) if self.masked else None
        x, weights = self.attention(x, x, x, key_padding_mask=is_padding)
        pooled = (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return {"states": x, "weights": weights, "pooled": pooled, "loss": pooled.mean()}


def leaky():
    return Encoder(masked=False).eval()


def batch(side="right"):
    mask = (torch.arange(9) < torch.tensor(LENGTHS)[:, None]).long()
    ids = torch.randint(1, 30, (3, 9), generator=torch.Generator().manual_seed(0)) * mask
    if side == "left":
        return ids.flip(1), mask.flip(1)
    return ids, mask


def check(model, side="right", **options):
    options.setdefault("inputs", batch(side))
    options.setdefault("lengths", LENGTHS)
    return Parity().invariance(model, **options)


def faults(result):
    return [(finding.candidate, finding.cause) for finding in result.findings]


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_masked_model_passes(side):
    result = check(Encoder().eval(), side)
    assert result, result
    shapes = {row.path: row.shape for row in result.rows}
    assert (shapes["row 2, states"], shapes["row 2, weights"]) == ((1, 3, 32), (1, 3, 3))
    assert "not compared by row: loss" in result.notes
    assert ("the padding is on the left" in result.notes) == (side == "left")


@pytest.mark.parametrize("side", ["right", "left"])
def test_an_ignored_mask_is_padding(side):
    result = check(leaky(), side)
    assert faults(result) == [("attention", "padding")]
    assert all(row.ok for row in result.rows if row.path.startswith("row 0"))


def test_a_norm_over_time_is_the_place():
    model = Encoder()
    model.mix = nn.GroupNorm(32, 32)
    result = check(model.eval())
    assert faults(result) == [("mix", "padding")]
    assert "GroupNorm" in str(result)


def test_batch_statistics_are_training_mode():
    model = Encoder().eval()
    model.mix = nn.BatchNorm1d(32)
    assert faults(check(model)) == [("mix", "training-mode")]
    assert model.mix.training and not model.mix.running_mean.any()


@pytest.mark.parametrize("atol", [None, 1e-4])
def test_dropout_differs_from_run_to_run(atol):
    model = Encoder().eval()
    model.mix = nn.Dropout(0.2)
    rng = torch.get_rng_state()
    first = check(model, atol=atol).findings[0]
    assert (first.candidate, first.cause) == ("second run, states", "training-mode")
    assert "mix is in training mode" in first.message
    assert torch.equal(rng, torch.get_rng_state())


def test_rows_that_mix_without_any_padding():
    x = torch.randn(4, 20, generator=torch.Generator().manual_seed(0))
    assert Parity().invariance(lambda x: x.softmax(1), inputs=x)
    assert Parity().invariance(lambda x: x.softmax(0), inputs=x).findings[0].cause == "unknown"


def test_a_time_major_output():
    assert check(Encoder().eval(), call=lambda m, *a: m(*a)["states"].transpose(0, 1))
    assert not check(leaky(), call=lambda m, *a: m(*a)["states"].transpose(0, 1))


def test_the_side_can_be_given_where_the_inputs_do_not_show_it():
    x = torch.randn(3, 9, 16, generator=torch.Generator().manual_seed(0))

    def last(x):
        return x[:, -1]

    assert check(last, inputs=x, padding_side="left")
    assert check(last, inputs=x).findings[0].cause == "padding"


def test_lists_go_by_row():
    words = ["a", "bbb", "cc"]

    def padded_to_the_longest(texts):
        width = max(len(text) for text in texts)
        return [text.ljust(width) for text in texts]

    assert Parity().invariance(lambda texts: [text.upper() for text in texts], inputs=words)
    result = Parity().invariance(padded_to_the_longest, inputs=words)
    assert [finding.candidate for finding in result.findings] == ["row 0", "row 2"]


def test_an_output_with_no_rows_does_not_pass():
    result = check(leaky(), call=lambda m, *a: m(*a)["loss"])
    assert not result and "no output has an axis for the rows" in str(result)


def test_a_given_tolerance():
    assert check(leaky(), atol=10)
    assert check(leaky(), atol=1e-3).findings[0].cause == "padding"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [9, 6]}, "fits no input"),
        ({"lengths": [10, 6, 3]}, r"up to 10, which fits no input tensor \(shapes: \(3, 9\)"),
        ({"lengths": [9, 6, 0]}, "1 or more"),
        ({"lengths": [9, 6, 0.5]}, "whole number"),
        ({"lengths": batch()[1]}, r"mask.sum\(1\)"),
        ({"padding_side": "lef"}, "did you mean 'left'"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(UsageError, match=message):
        check(Encoder().eval(), **options)


@pytest.mark.slow
def test_a_model_in_another_interpreter():
    remote = pytest_parity.load(f"py:{__name__}:leaky", python=sys.executable)
    assert faults(check(remote)) == [("attention", "padding")]
    remote.masked = True
    assert check(remote)
