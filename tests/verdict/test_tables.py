"""A table that the code computes may round otherwise in a port, or where a recording is replayed.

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
from pytest_parity.checks.inventory.weight_prints import Grid, Leeway, TablePrinter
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
    assert outcome(gate.replay(port)) == outcome(Parity().check(Positions(), port))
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


def test_a_table_that_is_computed_in_float64_passes(tmp_path):
    """The rows that are read stay as they are, so that only the weights are judged here."""
    table = waves(frequencies())
    table[READ:] = waves(1e6 ** -(torch.arange(16).double() / 16))[READ:].float()
    port, gate = Positions(table), Gate(tmp_path, Positions(), Positions(), budget=8e6)
    assert (table - waves(frequencies())).abs().max() > 2e-6
    assert outcome(Parity().check(Positions(), port)) == outcome(gate.replay(port)) == SAME
    assert outcome(Gate(tmp_path, Positions(), port, budget=8e6).replay(port)) == SAME
    port = Positions(damaged(table, by=1e-3))
    assert (
        outcome(Parity().check(Positions(), port)) == outcome(gate.replay(port)) == WEIGHTS_DIFFER
    )


def test_so_does_one_in_16_bits_where_few_values_show_that():
    def model(dtype):
        angles = torch.outer(
            torch.arange(6000, dtype=dtype), 1e4 ** -torch.linspace(0, 1, 32, dtype=dtype)
        )
        return Positions(angles.sin().float()[:, ::2]).bfloat16()

    checks = Parity().check(model(torch.float32), model(torch.float64))
    assert outcome(checks) == SAME
    assert max(row.max or 0 for row in checks[-1].rows) > 0


def test_a_weight_that_is_loaded_may_not_round_otherwise():
    port = Positions(persistent=True)
    port.extra.table[UNREAD] = rounded_otherwise(port.extra.table[UNREAD])
    assert outcome(Parity().check(Positions(persistent=True), port)) == WEIGHTS_DIFFER


def as_attribute(table):
    """Under another name, with a leading axis."""

    class Loose(OnTheFly):
        def forward(self, input_ids):
            return self.head(self.words(input_ids) + self.sines[0, input_ids % READ])

    model = Loose()
    model.sines = table[None]
    return model


@pytest.mark.parametrize("make", [Positions, as_attribute])
def test_a_table_that_is_a_plain_attribute_is_compared_too(tmp_path, make):
    table = waves(frequencies())
    gate = Gate(tmp_path, make(table), OnTheFly(), budget=8e6)
    for port, expected in [
        (as_attribute(rounded_otherwise(table)), SAME),
        (as_attribute(damaged()), ("unsure", [], ["table:sines"])),
    ]:
        assert outcome(Parity().check(make(table), port)) == outcome(gate.replay(port)) == expected


def test_a_table_in_a_layout_of_its_own_is_left_to_the_runs():
    port = OnTheFly()
    port.backwards = waves(frequencies()).flip(1)
    assert outcome(Parity().check(Positions(), port)) == SAME


def test_a_mask_may_have_another_dtype(tmp_path):
    mask = torch.ones(ROWS, 16).tril().bool()
    gate, port = (
        Gate(tmp_path, Positions(mask), Positions(mask), budget=8e6),
        Positions(mask.byte()),
    )
    assert outcome(Parity().check(Positions(mask), port)) == outcome(gate.replay(port)) == SAME


def test_a_replay_gives_no_count_that_it_only_estimates(gate):
    report = str(gate.replay(Positions(damaged()))[-1])
    assert "4,800 elements compared" in report and " over" not in report


def test_a_complex_table(tmp_path):
    table = torch.polar(torch.ones(ROWS, 16), torch.outer(torch.arange(ROWS), frequencies()))
    gate = Gate(tmp_path, Positions(table), Positions(table.clone()), budget=8e6)
    elsewhere = torch.view_as_complex(rounded_otherwise(torch.view_as_real(table)))
    assert outcome(gate.replay(Positions(elsewhere))) == SAME
    assert outcome(gate.replay(Positions(damaged(table, by=0.01j)))) == WEIGHTS_DIFFER


def test_a_table_in_16_bits(tmp_path):
    def model(table=None):
        return Positions(table).bfloat16()

    def moved(steps):
        port = model()
        port.extra.table.view(torch.int16)[UNREAD, 2] += steps
        return port

    gate = Gate(tmp_path, model(), model(), budget=8e6)
    assert outcome(Parity().check(model(), moved(1))) == SAME
    assert outcome(Parity().check(model(), moved(4))) == WEIGHTS_DIFFER
    for steps in (1, 2, 4):
        assert outcome(gate.replay(moved(steps)))[0] == "unsure"
    assert outcome(gate.replay(model(damaged()))) == WEIGHTS_DIFFER


@pytest.mark.parametrize("persistent", [False, True])
def test_a_16_bit_model_s_float32_table_is_held_to_float32(tmp_path, persistent):
    class Mixed(Positions):
        def __init__(self, table):
            super().__init__(persistent=persistent)
            self.bfloat16()
            self.extra.table = table

        def forward(self, input_ids):
            return self.head(self.words(input_ids) + self.extra.table[input_ids % READ].bfloat16())

    table = waves(frequencies())
    gate, port = Gate(tmp_path, Mixed(table), Mixed(table), budget=8e6), Mixed(damaged(by=1e-3))
    assert outcome(Parity().check(Mixed(table), port)) == WEIGHTS_DIFFER
    assert outcome(gate.replay(port)) == WEIGHTS_DIFFER


def test_a_very_long_table_may_not_hold_anything():
    then = np.sin(np.arange(3_000_000, dtype=np.float32))
    assert likeness(then, then + np.float32(0.2)) == "other"


def test_a_table_that_is_too_large_for_the_budget_is_a_gap_once_it_changes(tmp_path):
    table = torch.arange(300_000 * 16).sin().reshape(-1, 16)
    gate = Gate(tmp_path, Positions(table), Positions(table.clone()), budget=1e6)
    assert gate.size <= 1e6
    assert outcome(gate.replay(Positions(table))) == SAME
    assert outcome(gate.replay(Positions(damaged(table)))) == ("unsure", [], ["recording"])


def likeness(then, now):
    return TablePrinter(bits=np.inf).print_of(Tensor.of(then)).likeness(Tensor.of(now))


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
