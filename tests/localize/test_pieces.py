"""`bisect` where each side takes its input in other pieces, and keeps a state between them."""

import copy
import itertools

import pytest

from tests.localize.stateful import (
    Attention,
    Convolution,
    Decoder,
    Fused,
    Recurrence,
    bisect,
    chunks,
    prompt,
    rows,
    tokens,
    trimmed,
    whole,
)
from tests.localize.test_by_value import places

WAYS = whole, rows, trimmed, tokens, chunks, prompt
# Every two ways, with the kinds of layer taken in turn.
PAIRINGS = [
    (*ways, mixer)
    for ways, mixer in zip(
        itertools.permutations(WAYS, 2), itertools.cycle([Attention, Convolution, Recurrence])
    )
]


@pytest.mark.parametrize(("ref_call", "cand_call", "mixer"), PAIRINGS)
def test_a_correct_port_passes(ref_call, cand_call, mixer):
    port = Decoder(mixer)
    check = bisect(Fused(port), port, ref_call, cand_call)
    assert check.ok, check
    assert not check.caveats


@pytest.mark.parametrize("twin", [Fused, copy.deepcopy])
def test_rows_of_which_only_the_longest_is_paired_keep_their_noise(twin):
    port = Decoder(Attention)
    check = bisect(twin(port), port, whole, trimmed)
    assert check.ok, check


def test_a_patch_leaves_each_layer_its_own_state():
    port = Decoder(Recurrence)
    check = bisect(Fused(port), port, chunks, chunks)
    assert {place.verdict for place in check.places} == {"ok"}, check


def test_a_row_that_the_port_has_in_several_calls_is_found_whole():
    port = Decoder(Attention)
    reference = Fused(port)
    port.blocks[1].mix.out.bias.data.zero_()
    check = bisect(reference, port, trimmed, prompt)
    assert places(check) == ["blocks.1.mix.out"], check


@pytest.mark.parametrize("ref_call", [whole, prompt])
def test_a_fault_at_the_start_of_each_chunk_is_no_padding(ref_call):
    port = Decoder(Convolution)
    reference = Fused(port)
    port.blocks[0].mix.mistake = "stale"
    check = bisect(reference, port, ref_call, chunks)
    assert places(check) in (["blocks.0.mix"], ["blocks.0.mix.conv"]), check


def test_an_edit_to_a_line_that_every_layer_runs_is_placed_in_the_wrong_layer():
    port = Decoder(Recurrence)
    reference = copy.deepcopy(port)
    port.blocks[0].mix.mistake = "start"
    (finding,) = bisect(reference, port, rows, whole).findings
    assert (finding.candidate, finding.confirmed) == ("blocks.0.mix", True)
    assert "has 0.3, and needs 0" in finding.message


def test_a_wrong_residual_is_not_placed_at_the_weights_that_the_model_itself_holds():
    port = Decoder(Convolution)
    reference = Fused(port)
    port.blocks[0].mistake = "residual"
    check = bisect(reference, port, whole, whole)
    assert places(check) == ["blocks.0"], check
