"""A table that the code computes may round otherwise where a recording is replayed.

That must pass, and damage must not, even in a row that no input reads.
"""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch import nn

from pytest_parity import Parity
from pytest_parity.checks.inventory.weight_prints import Grid, Leeway, print_of_a_table
from pytest_parity.core.tensors import Tensor
from tests.verdict.test_recorded_check import Gate, outcome

ROWS, READ, UNREAD = 300, 100, 203
SAME = "same", [], []
WEIGHTS_DIFFER = "different", ["weights"], []


def frequencies():
    return 1e6 ** -(torch.arange(16) / 16)


def waves(frequencies):
    return torch.outer(torch.arange(ROWS), frequencies).sin()


class Positions(nn.Module):
    def __init__(self, table=None, name="table", persistent=False):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = nn.Embedding(ROWS, 16), nn.Linear(16, 20)
        self.extra, self.name = nn.Module(), name
        table = waves(frequencies()) if table is None else table
        self.extra.register_buffer(name, table, persistent=persistent)

    def forward(self, input_ids):
        rows = getattr(self.extra, self.name)[input_ids % READ]
        return self.head(self.words(input_ids) + rows.real)


def damaged(table=None, by=0.123):
    table = waves(frequencies()) if table is None else table.clone()
    table[UNREAD, 3] += by
    return table


def rounded_otherwise(table):
    return torch.from_numpy(Tensor.of(table.numpy()).perturbed(0).data)


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("tables"), Positions(), Positions(), budget=8e6)


def test_another_machine_s_rounding_passes(gate):
    assert outcome(gate.replay(Positions(rounded_otherwise(waves(frequencies()))))) == SAME


@pytest.mark.parametrize("by", [0.123, 1e-3, torch.nan, torch.inf])
def test_one_value_in_an_unread_row_is_found(gate, by):
    port = Positions(damaged(by=by))
    assert outcome(gate.replay(port)) == outcome(Parity().check(Positions(), port))
    assert outcome(gate.replay(port)) == WEIGHTS_DIFFER


def test_damage_does_not_hide_among_rounding(gate):
    port = Positions(damaged(rounded_otherwise(waves(frequencies()))))
    assert outcome(gate.replay(port)) == WEIGHTS_DIFFER


def test_what_a_large_angle_s_rounding_could_do_is_neither_passed_nor_blamed(gate):
    table, nudged = waves(frequencies()), waves(torch.nextafter(frequencies(), torch.tensor(2.0)))
    table[READ:, :2] = nudged[READ:, :2]
    for port in (Positions(table), Positions(damaged(by=1e-5))):
        assert outcome(gate.replay(port)) == ("unsure", [], ["recording"])


@pytest.mark.parametrize("persistent", [False, True])
def test_a_table_that_was_renamed_is_still_held_to_its_values(tmp_path, persistent):
    def model(table=None, name="table"):
        return Positions(table, name, persistent)

    gate = Gate(tmp_path, model(), model(), budget=8e6)
    assert outcome(gate.replay(model(name="sines"))) == SAME
    port = model(damaged(), name="sines")
    assert outcome(gate.replay(port)) == outcome(Parity().check(model(), port)) == WEIGHTS_DIFFER


class OnTheFly(Positions):
    def __init__(self):
        super().__init__()
        del self.extra.table

    def forward(self, input_ids):
        return self.head(self.words(input_ids) + waves(frequencies())[input_ids % READ])


def test_a_table_that_the_port_did_not_yet_have_is_held_to_the_reference_s(tmp_path):
    gate = Gate(tmp_path, Positions(), OnTheFly(), budget=8e6)
    assert outcome(gate.replay(Positions(rounded_otherwise(waves(frequencies()))))) == SAME
    assert outcome(gate.replay(Positions(damaged()))) == WEIGHTS_DIFFER


def test_a_table_that_was_damaged_passes_once_it_is_mended(tmp_path):
    gate = Gate(tmp_path, Positions(), Positions(damaged()), budget=8e6)
    assert outcome(gate.replay(Positions(damaged()))) == WEIGHTS_DIFFER
    assert outcome(gate.replay(Positions(rounded_otherwise(waves(frequencies()))))) == SAME


def test_a_complex_table(tmp_path):
    table = torch.polar(torch.ones(ROWS, 16), torch.outer(torch.arange(ROWS), frequencies()))
    gate = Gate(tmp_path, Positions(table), Positions(table.clone()), budget=8e6)
    elsewhere = torch.view_as_complex(rounded_otherwise(torch.view_as_real(table)))
    assert outcome(gate.replay(Positions(elsewhere))) == SAME
    assert outcome(gate.replay(Positions(damaged(table, by=0.01j)))) == WEIGHTS_DIFFER


def test_a_table_in_16_bits(tmp_path):
    def model(table=None):
        return Positions(table).bfloat16()

    gate, tipped = Gate(tmp_path, model(), model(), budget=8e6), model()
    tipped.extra.table.view(torch.int16)[READ::7, 2] += 1
    assert outcome(gate.replay(tipped)) == SAME
    assert outcome(gate.replay(model(damaged()))) == WEIGHTS_DIFFER


def test_a_table_that_is_too_large_for_the_budget_is_a_gap_once_it_changes(tmp_path):
    table = torch.arange(300_000 * 16).sin().reshape(-1, 16)
    gate = Gate(tmp_path, Positions(table), Positions(table.clone()), budget=1e6)
    assert gate.size <= 1e6
    assert outcome(gate.replay(Positions(table))) == SAME
    assert outcome(gate.replay(Positions(damaged(table)))) == ("unsure", [], ["recording"])


def likeness(then, now):
    return print_of_a_table(Tensor.of(then), with_grids=True).likeness(Tensor.of(now))


def test_the_lowest_frequency_counts_as_much_as_the_highest():
    then = frequencies().numpy()
    now = then.copy()
    now[-1] *= 1.01
    assert likeness(then, now) == "other"


@pytest.mark.parametrize("fill", [-1e4, -np.inf, np.finfo(np.float32).min])
def test_a_mask_s_fill_hides_no_change_in_a_bias(fill):
    then = np.triu(np.full((40, 40), fill, np.float32), 1) - np.float32(0.5)
    now = then.copy()
    now[30, 7] += 0.001
    assert likeness(then, now) == "other"


FLOATS = arrays(np.float32, st.integers(1, 50), elements=st.floats(width=32))


@given(FLOATS)
def test_one_ulp_in_every_value_is_the_same_table(values):
    assert likeness(values, Tensor.of(values).perturbed(0).data) == "same"


@given(arrays(float, 20, elements=st.floats(-100, 100)), st.integers(0, 19), st.floats(-1, 1))
def test_a_grid_holds_within_its_leeway_and_breaks_at_five_times_that(values, index, share):
    grid = Grid.of(values, Leeway(absolute=1e-4, relative=1e-3))
    leeway = np.maximum(1e-4, 1e-3 * np.abs(values))
    assert grid.holds(values + 0.99 * share * leeway)
    values[index] += np.copysign(5, share) * leeway[index]
    assert not grid.holds(values)
