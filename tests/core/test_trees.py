"""Inputs and outputs are copied through `map_leaves`. What it misses, one side can spoil."""

import collections
import dataclasses
from types import MappingProxyType

import pytest

from pytest_parity.core.tensors import Tensor
from pytest_parity.core.trees import Record, children, leaves, map_leaves

Point = collections.namedtuple("Point", "x")


@dataclasses.dataclass(frozen=True)
class Output:
    logits: object


def double(path, leaf):
    return 2 * leaf


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: [x],
        lambda x: {"a": (x, 0)},
        lambda x: MappingProxyType({"a": x}),
        lambda x: collections.UserDict(a=x),
        lambda x: Record(a=x),
        Point,
        Output,
    ],
)
def test_leaves_are_replaced_in_a_copy(wrap):
    tree = wrap(1)
    assert map_leaves(double, tree) == wrap(2) and tree == wrap(1)


def test_a_container_is_copied_only_if_it_changed_or_must_be_fresh():
    tree = {"cache": [0]}
    assert map_leaves(double, tree) is tree
    copied = map_leaves(double, tree, fresh=True)
    assert copied == tree and copied["cache"] is not tree["cache"]


def test_a_tensor_and_a_class_are_leaves():
    assert children(Tensor.of(1.0)) is None and children(Output) is None


def test_a_walk_ends_at_any_depth():
    nested = 1
    for _ in range(5000):
        nested = [nested]
    assert list(leaves([nested, 2])) == ["1"]


def test_a_record_is_read_as_a_model_output_is():
    record = Record(loss=1, logits=2)
    assert (record.logits, record["logits"], record[1], record[:1]) == (2, 2, 2, (1,))
    assert not hasattr(record, "hidden")
