"""`bisect` where the two sides are built so differently that few modules can be paired."""

import copy
import logging
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_parity import Parity, load
from pytest_parity.report.faults import grouped
from tests.localize import unlike
from tests.localize.unlike import HEADS, WIDTH, Stacked, Unrolled, exchange


def pair():
    reference = Stacked().eval()
    return reference, Unrolled(reference).eval()


def bisect(reference, port):
    ids, real = unlike.inputs()
    return Parity().bisect(reference, port, inputs=(ids, real), mask=real)


def places(check):
    return [finding.candidate for finding in check.findings]


def sampling_runs(caplog):
    return [message for message in caplog.messages if "to sample all that it computes" in message]


def test_a_correct_port_is_judged_inside_without_a_pair():
    check = bisect(*pair())
    assert check.ok, check
    assert check.coverage.parameters == check.coverage.total_parameters
    assert not check.caveats


def test_a_layer_whose_values_are_its_own_is_not_counted_as_judged():
    reference, port = pair()
    for block in port.blocks:  # the factors cancel in the scores
        block.q.weight.data *= 3
        block.k.weight.data /= 3
    check = bisect(reference, port)
    assert check.ok, check
    unjudged = check.coverage.total_parameters - check.coverage.parameters
    assert unjudged == 4 * WIDTH * WIDTH


def test_a_pass_with_every_layer_paired_makes_no_further_run(caplog):
    _, port = pair()
    with caplog.at_level(logging.DEBUG, "pytest_parity"):
        assert bisect(port, copy.deepcopy(port)).ok
        assert not sampling_runs(caplog)
        assert bisect(*pair()).ok
        assert len(sampling_runs(caplog)) == 2


def other_activation(block):
    block.act = nn.Softsign()


def other_scale(block):
    block.scale = 0.1


def other_epsilon(block):
    block.norm.eps = 1e-2


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize(
    ("plant", "place"), [(other_activation, ".act"), (other_scale, ""), (other_epsilon, ".norm")]
)
def test_a_fault_in_the_code_is_placed_and_no_weight_is_blamed(plant, place, layer):
    reference, port = pair()
    plant(port.blocks[layer])
    check = bisect(reference, port)
    assert places(check) == [f"blocks.{layer}{place}"], check
    assert not check.findings[0].cause.startswith("weight")


@pytest.mark.parametrize(
    ("plant", "cause", "advice"),
    [
        (other_activation, "activation", "the reference computes tanh"),
        (other_scale, "scale", "has scale=0.1, and needs None"),
        (other_epsilon, "norm-epsilon", "the reference's 1e-05"),
    ],
)
def test_an_edit_to_the_code_is_confirmed_by_value(plant, cause, advice):
    reference, port = pair()
    plant(port.blocks[0])
    (finding,) = bisect(reference, port).findings
    assert (finding.cause, finding.confirmed) == (cause, True), finding
    assert advice in finding.message


def test_the_report_says_how_far_the_sides_agree_and_what_each_does_next():
    reference, port = pair()
    port.blocks[1].act = nn.Softmax(-1)  # which no edit of ours turns into a tanh
    (finding,) = bisect(reference, port).findings
    assert "next, the reference has tanh, matmul" in finding.details
    assert "next, the candidate has softmax, linear" in finding.details
    assert any("mixed.tanh()" in line.text for line in finding.lines)


def test_a_weight_that_was_not_loaded_is_named_with_its_source():
    reference, port = pair()
    port.blocks[1].norm.weight.data.fill_(1)
    (finding,) = bisect(reference, port).findings
    assert (finding.candidate, finding.cause) == ("blocks.1.norm", "weight-differs")
    assert finding.confirmed
    assert finding.fix == "fill blocks.1.norm.weight from the reference's gains[1]"


def test_a_stage_places_its_fault_in_the_same_way():
    reference, port = pair()
    port.blocks[1].act = nn.Softsign()
    ids, real = unlike.inputs()
    check = Parity().stage("hidden", reference, port, inputs=(ids, real), mask=real)
    assert places(check) == ["blocks.1.act"], check


def test_one_transposed_weight_is_not_looked_for_in_the_other_layers():
    reference, port = pair()
    port.blocks[0].out.weight.data = port.blocks[0].out.weight.data.T.contiguous()
    (finding,) = bisect(reference, port).findings
    assert (finding.candidate, finding.cause) == ("blocks.0.out", "weight-transposed")
    assert finding.fix == "fill blocks.0.out.weight from the reference's merges[0], transposed"


def test_exchanged_weights_are_one_fault():
    reference, port = pair()
    for block in port.blocks:
        exchange(block.k, block.v)
    check = bisect(reference, port)
    assert sorted(places(check)) == ["blocks.0.k", "blocks.0.v", "blocks.1.k", "blocks.1.v"]
    assert {(f.cause, f.confirmed) for f in check.findings} == {("weight-permuted", True)}
    assert len(grouped(check.findings)) == 1
    assert "blocks.0.k.weight from the reference's fused[0], columns 24:48" in check.findings[0].fix


def test_a_fused_weight_that_was_split_head_by_head():
    reference, port = pair()
    for block, fused in zip(port.blocks, reference.fused.data):
        parts = fused.T.reshape(HEADS, 3, -1, WIDTH).unbind(1)
        for linear, part in zip((block.q, block.k, block.v), parts):
            linear.weight.data = part.reshape(WIDTH, WIDTH).clone()
    before = copy.deepcopy(port.state_dict())
    check = bisect(reference, port)
    assert (check.findings[0].cause, check.findings[0].confirmed) == ("weight-permuted", True)
    assert "blocks.0.q.weight from the reference's fused[0], columns 0:24" in check.findings[0].fix
    assert all(torch.equal(before[name], weight) for name, weight in port.state_dict().items())


def test_later_layers_that_do_not_fit_in_memory_together_are_mended_in_turn(monkeypatch, caplog):
    monkeypatch.setenv("PARITY_MEMORY_MB", "0")
    reference, port = pair()
    for block in port.blocks:
        block.norm.weight.data.fill_(1)
    with caplog.at_level(logging.DEBUG, "pytest_parity"):
        check = bisect(reference, port)
    assert places(check) == ["blocks.0.norm", "blocks.1.norm"], check
    assert "other values mend blocks.1.norm.weight" in caplog.messages


def test_a_slice_of_the_candidates_stack_is_named():
    stacked, unrolled = pair()
    stacked.gains.data[1] = 1
    (finding,) = bisect(unrolled, stacked).findings
    assert finding.fix == "fill gains[1] from the reference's blocks.1.norm.weight"
    assert finding.confirmed


def test_a_repair_that_leaves_the_outputs_wrong_is_not_confirmed():
    reference, port = pair()
    port.blocks[0].norm.weight.data.fill_(1)
    port.blocks[1].act = nn.Softsign()
    first, *_ = bisect(reference, port).findings
    assert (first.candidate, first.cause, first.confirmed) == (
        "blocks.0.norm",
        "weight-differs",
        False,
    )


def test_the_reference_may_be_in_another_interpreter(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    reference = load("py:tests.localize.unlike:Stacked", python=sys.executable)
    _, port = pair()
    exchange(port.blocks[1].q, port.blocks[1].out)
    check = bisect(reference, port)
    assert sorted(places(check)) == ["blocks.1.out", "blocks.1.q"], check
    assert all(finding.confirmed for finding in check.findings)


def upsampler(output_padding):
    torch.manual_seed(0)
    up = nn.ConvTranspose1d(4, 8, 4, stride=2, padding=1, output_padding=output_padding)
    later = [nn.Conv1d(8, 8, 5, padding=2) for _ in range(3)]
    return nn.Sequential(nn.Conv1d(2, 4, 1), up, *later).eval()


def test_an_inner_length_that_is_a_frame_short_is_one_finding():
    def call(model, signal):
        return model(signal)[..., :80]

    check = Parity().bisect(
        upsampler(1), upsampler(0), inputs=torch.randn(2, 2, 40), ref_call=call, cand_call=call
    )
    (finding,) = check.findings
    assert (finding.candidate, finding.cause) == ("1", "shape")
    assert "(2, 8, 80), and the reference's (2, 8, 81)" in finding.message


class RowByRow(nn.Module):
    """Functional code, a row at a time, so none of the port's layers has a counterpart."""

    def __init__(self, port, steps):
        super().__init__()
        self.weights = nn.ParameterList(weight.detach().clone() for weight in port.parameters())
        self.steps = steps

    def forward(self, batch):
        return torch.stack([self.steps(row, *self.weights) for row in batch])


def layers(**named):
    torch.manual_seed(0)
    model = nn.Sequential(OrderedDict(named)).eval()
    for weight in model.parameters():
        weight.data = torch.randn_like(weight) / weight.shape[-1] ** 0.5 + (weight.dim() == 1)
    return model


def linear():
    return nn.Linear(WIDTH, WIDTH, bias=False)


def against_rows(port, steps, shape=(3, 7, WIDTH), reference=None):
    inputs = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    return Parity().bisect(reference or RowByRow(port, steps), port, inputs=inputs)


def a_row_at_a_time(model, batch):
    return torch.stack([model(row) for row in batch])


def test_a_missing_relu_is_placed_and_named():
    port = layers(stem=linear(), block=nn.Sequential(linear(), linear()), head=linear())
    reference = copy.deepcopy(port)
    reference.block.insert(1, nn.ReLU())
    check = Parity().bisect(
        reference, port, inputs=torch.randn(3, 7, WIDTH), ref_call=a_row_at_a_time
    )
    (finding,) = check.findings
    assert finding.candidate in ("block", "block.1")
    assert (finding.cause, finding.confirmed) == ("missing-op", True), str(check)


def test_a_relu_too_many_is_placed_though_the_reference_has_all_its_values():
    port = layers(up=linear(), act=nn.ReLU(), down=linear(), head=linear())
    check = against_rows(port, lambda x, a, b, c: x @ a.T @ b.T @ c.T)
    assert places(check) == ["act"], check


def test_a_relu_before_a_batch_norm_that_it_should_follow():
    def steps(x, up, gain, bias, down):
        return ((x @ up.T) * gain / (1 + 1e-5) ** 0.5 + bias).relu() @ down.T

    port = layers(up=linear(), act=nn.ReLU(), norm=nn.BatchNorm1d(WIDTH), down=linear())
    check = against_rows(port, steps, (20, WIDTH))
    # Without its ReLU, the norm agrees. That is no proof that the ReLU is one too many.
    assert not (check.findings[0].confirmed and check.findings[0].cause == "extra-op"), check
    assert places(check) == ["act"], check


def test_a_factor_that_a_norm_nearly_hides_is_placed_before_that_norm():
    def steps(x, a, gain, b):
        hidden = x @ a.T * 5
        return hidden + F.rms_norm(hidden, (WIDTH,), gain, 2e-5) @ b.T

    class Port(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.norm, self.mix = layers(
                a=linear(), b=nn.RMSNorm(WIDTH, 2e-5), c=linear()
            )

        def forward(self, x):
            hidden = self.stem(x)
            return hidden + self.mix(self.norm(hidden))

    (finding,) = against_rows(Port().eval(), steps).findings
    assert (finding.candidate, finding.cause) == ("norm", "scale")


def test_a_kernel_that_was_flattened_with_its_channels_first():
    kernel = torch.randn(WIDTH, 3, 2, 2, generator=torch.Generator().manual_seed(2))

    class Patches(nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel = nn.Parameter(kernel)

        def forward(self, batch):
            images = batch.view(-1, 1, 2, 2, 3).permute(0, 1, 4, 2, 3)
            return torch.cat([F.conv2d(image, self.kernel).flatten(1) for image in images]).tanh()

    port = layers(embed=nn.Linear(12, WIDTH, bias=False), act=nn.Tanh())
    port.embed.weight.data = kernel.flatten(1).clone()
    (finding,) = against_rows(port, None, (5, 12), Patches()).findings
    assert (finding.candidate, finding.confirmed) == ("embed", True)
    assert finding.fix.endswith("kernel, with its axes in the order (0, 2, 3, 1)")


def test_a_stack_of_a_gate_and_an_up_projection_in_the_other_order():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.stack = nn.Parameter(torch.empty(2, WIDTH, WIDTH))

        def forward(self, x):
            gate, up = torch.einsum("btw,pwv->pbtv", x, self.stack)
            return F.silu(gate) * up

    port = layers(gated=Gated(), down=linear())
    reference = RowByRow(port, lambda x, up, gate, down: (F.silu(x @ gate) * (x @ up)) @ down.T)
    parts = (*port.gated.stack.data, port.down.weight.data)
    reference.weights = nn.ParameterList(part.clone() for part in parts)
    (finding,) = against_rows(port, None, reference=reference).findings
    assert (finding.candidate, finding.cause) == ("gated", "weight-permuted")
    assert finding.confirmed


def test_a_window_that_only_a_few_queries_feel_is_not_taken_for_padding():
    """Most values stay right to the end, as they would if the rest were padding."""

    padded = Unrolled(Stacked()).eval()
    rows = copy.deepcopy(padded)

    def row_by_row(model, ids, real):
        hidden = torch.zeros(*ids.shape, WIDTH)
        results = []
        for row, is_real in zip(ids, real):
            row = model.words(row[is_real])
            visible = torch.ones(len(row), len(row), dtype=torch.bool)
            row = model.blocks[0](row, visible)
            results.append(model.blocks[1](row, visible.triu(-8)))
        return hidden.masked_scatter(real[..., None], torch.cat(results))

    ids, real = unlike.inputs()
    check = Parity().bisect(padded, rows, inputs=(ids, real), cand_call=row_by_row, mask=real)
    assert places(check) == ["blocks.1"], check


def test_a_sign_that_was_moved_on_purpose_is_not_blamed_for_a_later_fault():
    class Turned(nn.Module):
        def __init__(self, sign, act):
            super().__init__()
            torch.manual_seed(0)
            self.step, self.up, self.down = linear(), linear(), linear()
            self.step.weight.data *= sign
            self.sign, self.act = sign, act

        def forward(self, x):
            moved = x + self.sign * self.step(x)
            return self.down(self.act(self.up(moved)))

    reference, port = Turned(1, nn.Tanh()).eval(), Turned(-1, nn.ReLU()).eval()
    check = Parity().bisect(reference, port, inputs=torch.randn(3, 7, WIDTH))
    assert places(check) == ["act"], check


def test_a_fault_in_small_values_alone_is_placed_where_it_is():
    """The next layers work on each row by itself, so their largest values are right too."""

    def steps(x, up, down, head):
        return (x @ up.T).sinh() @ down.T @ head.T

    class NotForFaintRows(nn.Module):
        def forward(self, x):
            return torch.where(x.abs().amax(-1, keepdim=True) < 0.1, x.flip(-1) * 2, x.sinh())

    class Peaks(nn.Module):
        def forward(self, x):
            return x / x.abs().amax(-1, keepdim=True)

    port = layers(up=linear(), act=NotForFaintRows(), down=linear(), head=linear(), end=Peaks())
    reference = RowByRow(port, lambda *given: Peaks()(steps(*given)))
    inputs = torch.randn(2, 200, WIDTH, generator=torch.Generator().manual_seed(1)) / 2
    inputs[:, :40] /= 30
    check = Parity().bisect(reference, port, inputs=inputs)
    assert places(check) == ["act"], check


def test_each_item_keeps_the_counterparts_of_the_first():
    """No gain is the reference's, so only the order says which norm is which."""

    class OnePlus(nn.RMSNorm):
        def forward(self, x):
            return F.rms_norm(x, (WIDTH,), 1 + self.weight, self.eps)

    def stack(norm):
        return layers(**{f"n{n}": norm(WIDTH, 1e-6) if n % 2 else linear() for n in range(14)})

    reference, port = stack(OnePlus), stack(nn.RMSNorm)
    for norm in port[1::2]:
        norm.weight.data += 1
    inputs = torch.randn(2, 9, WIDTH, generator=torch.Generator().manual_seed(1))
    # One side's first layer includes a factor, so the first norm's input says nothing either.
    scaling = copy.deepcopy(port)
    scaling.n0.weight.data /= 4
    scaling.n1.register_forward_pre_hook(lambda layer, given: 4 * given[0])
    check = Parity().bisect(reference, scaling, inputs=inputs, cand_call=a_row_at_a_time)
    assert check.ok, check
    assert {place.reference for place in check.places if place.candidate == "n1"} <= {"n0", "n1"}

    # Stored in 16 bits, 1 + w is rounded far more coarsely than a small w.
    for ref_norm, norm in zip(reference[1::2], port[1::2]):
        ref_norm.weight.data /= 20
        norm.weight.data = 1 + ref_norm.weight.data
    check = Parity().bisect(reference, port.bfloat16(), inputs=inputs)
    assert check.ok and check.caveats, check


def test_a_kernel_that_only_the_prompt_shares_with_the_reference_keeps_its_noise():
    """The later steps take another path to the norm, so that one's input is not exact there."""

    class Sums(nn.Module):
        def forward(self, x):
            return x.cumsum(1)

    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.sums, self.up, self.head = Sums(), linear(), linear()

        def forward(self, x, before=None):
            x = self.up(x)
            if before is None:
                return self.head(self.sums(x).sin()), x.double().sum(1, keepdim=True)
            total = before + x
            return self.head(total.sin().to(x.dtype)), total

    def in_steps(model, x):
        result, total = model(x[:, :50])
        results = [result]
        for step in x[:, 50:].split(1, 1):
            result, total = model(step, total)
            results.append(result)
        return torch.cat(results, 1)

    inputs = 8 + torch.randn(2, 54, WIDTH, generator=torch.Generator().manual_seed(1))
    check = Parity().bisect(
        Running().eval(),
        Running().eval(),
        inputs=inputs,
        ref_call=lambda model, x: model(x)[0],
        cand_call=in_steps,
    )
    assert check.ok, check


def test_rows_that_are_cut_after_the_longest_text_are_no_other_ids():
    def trimmed(model, ids, real):
        return F.pad(model(ids[:, :12], real[:, :12]), (0, 0, 0, 3))

    reference = Unrolled(Stacked()).eval()
    port = copy.deepcopy(reference)
    port.blocks[1].act = nn.Softsign()
    ids, real = (F.pad(given, (0, 3)) for given in unlike.inputs())
    check = Parity().bisect(reference, port, inputs=(ids, real), cand_call=trimmed, mask=real)
    assert places(check) == ["blocks.1.act"], check
