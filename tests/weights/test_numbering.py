"""Blocks may be numbered in any way that keeps their order, under names that share no word."""

import itertools

import pytest
import torch
from torch import nn

from pytest_parity.checks.weights import weights

BLOCKS = range(6)
PARTS = {"norm1": "ln_a", "norm2": "ln_b", "mlp.fc1": "up", "mlp.fc2": "down", "scale1": "g"}
PLACE = {part: index for index, part in enumerate(PARTS)}
NUMBERINGS = {
    "same": lambda i, part: f"blocks.{i}.{PARTS[part]}",
    "offset": lambda i, part: f"block{i + 8}.{PARTS[part]}",
    "stride": lambda i, part: f"net.{3 * i + 1}.{PARTS[part]}",
    "sequential": lambda i, part: f"net.{i}.{2 * PLACE[part]}",
    "flat": lambda i, part: f"dense_{5 * i + PLACE[part]}".removesuffix("_0"),
    "stages": lambda i, part: f"stages.{i // 3}.blocks.{i % 3}.{PARTS[part]}",
    "lists": lambda i, part: f"list{PLACE[part]}.{i}",
}


def port(state, name, exchanged=()):
    """`exchanged` holds pairs of (block, part)."""
    origin = {a: b for two in exchanged for a, b in (two, two[::-1])}
    return {
        f"{name(*place)}.w": state["layer.{}.{}.weight".format(*origin.get(place, place))]
        for place in itertools.product(BLOCKS, PARTS)
    }


@pytest.fixture
def state(normal):
    return {f"layer.{i}.{part}.weight": normal(8) for i in BLOCKS for part in PARTS}


def faulty(a, b):
    return {finding.reference for finding in weights(a, b).findings}


@pytest.mark.parametrize("name", NUMBERINGS.values(), ids=NUMBERINGS)
def test_parts_of_two_blocks_exchanged(diff, state, name):
    right = port(state, name)
    assert diff(state, right).code == diff(right, state).code == 0
    for blocks, parts in (((4, 5), ["mlp.fc1", "mlp.fc2"]), ((0, 1), ["norm1"]), ((2, 3), PARTS)):
        wrong = port(state, name, [[(i, part) for i in blocks] for part in parts])
        moved = {f"layer.{i}.{part}.weight" for i in blocks for part in parts}
        found = diff(state, wrong).tensors
        assert {a for a in found if found[a]["status"] == "crossed"} == moved
        assert faulty(state, wrong) == moved and len(faulty(wrong, state)) == len(moved)


@pytest.mark.parametrize("other", [(4, "norm2"), (5, "norm2"), (1, "scale1")])
def test_a_part_that_is_renamed_unlike_that_of_the_other_blocks(state, other):
    wrong = port(state, NUMBERINGS["offset"], [[(4, "norm1"), other]])
    assert faulty(state, wrong) >= {"layer.4.norm1.weight", "layer.{}.{}.weight".format(*other)}


@pytest.mark.parametrize("numbering", ["flat", "stages", "sequential", "lists"])
def test_two_parts_exchanged_within_one_block(state, numbering):
    wrong = port(state, NUMBERINGS[numbering], [[(4, "norm1"), (4, "scale1")]])
    assert faulty(state, wrong) == {"layer.4.norm1.weight", "layer.4.scale1.weight"}


def test_a_part_that_left_its_block_for_a_stack_of_another_name(state):
    def name(i, part):
        return f"{'early' if i < 3 else 'late'}.{i % 3}.{PARTS[part]}"

    assert not faulty(state, port(state, name))
    wrong = port(state, name, [[(2, "scale1"), (3, "scale1")]])
    assert faulty(state, wrong) == {"layer.2.scale1.weight", "layer.3.scale1.weight"}


@pytest.mark.parametrize("name", NUMBERINGS.values(), ids=NUMBERINGS)
def test_untrained_and_copied_layers_raise_no_alarm(state, name):
    for i in (0, 1, 3, 5):
        state |= {f"layer.{i}.{part}.weight": torch.ones(8) for part in ("norm1", "norm2")}
        state[f"layer.{i}.mlp.fc1.weight"] = state["layer.2.mlp.fc2.weight"].clone()
    assert not faulty(state, port(state, name)) and not faulty(port(state, name), state)


def test_an_order_that_the_shapes_force_is_no_mistake(normal):
    shapes = {"w1": (12, 8), "w3": (12, 8), "w2": (8, 12)}
    a = {f"layer.{i}.{part}.weight": normal(*shapes[part]) for i in range(3) for part in shapes}
    b = {f"net.{n}.w": value for n, value in enumerate(a.values())}
    assert not faulty(a, b)
    b["net.2.w"], b["net.5.w"] = b["net.5.w"], b["net.2.w"]
    assert faulty(a, b) == {"layer.0.w2.weight", "layer.1.w2.weight"}
    ups = {f"up.{i}.weight": normal(width) for i, width in enumerate((8, 12, 16, 16))}
    assert not faulty(ups, {f"rise.{3 - i}.w": value for i, value in enumerate(ups.values())})


def test_two_live_models_whose_loose_parameters_only_values_can_pair(normal):
    def model(names, scales, **more):
        blocks = (nn.ParameterDict(dict(zip(names, two))) for two in scales)
        return nn.ModuleDict({"blocks": nn.ModuleList(blocks), **more})

    scales = [[normal(8), normal(8)] for _ in range(3)]
    reference = model(["ls1", "ls2"], scales, extra=nn.ParameterList([normal(8)]))
    assert faulty(reference, model(["g_a", "g_b"], scales)) == {"extra.0"}
    scales[1][0], scales[2][0] = scales[2][0], scales[1][0]
    moved = faulty(reference, model(["g_a", "g_b"], scales))
    assert moved == {"extra.0", "blocks.1.ls1", "blocks.2.ls1"}
