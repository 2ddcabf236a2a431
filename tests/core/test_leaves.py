"""Outputs as trees: what is paired with what, and what cannot be."""

import collections
import dataclasses
import enum
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from pytest_parity import Parity, UsageError

Point = collections.namedtuple("Point", "x y")
Colour = enum.Enum("Colour", "RED GREEN")


@dataclasses.dataclass(frozen=True)
class Output:
    logits: object


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class WithEquality(Plain):
    def __eq__(self, other):
        return vars(self) == vars(other)


class Opaque:
    __slots__ = ()


def compare(ref, cand, **how):
    return Parity().compare("x", ref, cand, **how)


CONTAINERS = {
    "1": lambda t: (1, t),
    "0.0": lambda t: [[t]],
    "a.b": lambda t: {"a": {"b": t}},
    "y": lambda t: Point("label", t),
    "logits": Output,
    "hidden": lambda t: SimpleNamespace(hidden=t),
    "cache.0": lambda t: Plain(cache=[t], hook=print, dtype=t.dtype, handle=Opaque()),
    "state": lambda t: WithEquality(state=t),
}


@pytest.mark.parametrize("path", CONTAINERS)
def test_a_tensor_is_found_in_any_container(path):
    wrap, x = CONTAINERS[path], torch.arange(1.0, 5)
    assert compare(wrap(x), wrap(x + 1e-6))
    assert [f.candidate for f in compare(wrap(x), wrap(x + 0.1)).findings] == [path]


@pytest.mark.parametrize(
    ("ref", "same", "other"),
    [
        ("the cat", np.str_("the cat"), "the hat"),
        (b"ab", b"ab", b"ac"),
        (Colour.RED, Colour.RED, Colour.GREEN),
        ({1, 2}, {2, 1}, {1, 3}),
        (2**70, 2**70, 2**70 + 1),
        (torch.float32, torch.float32, torch.float16),
        (["a", "b"], np.array(["a", "b"]), ["a", "c"]),
        (np.array(["a", "b"]), np.array(["a", "b"], "U9"), np.array(["a", "bc"])),
        ([[1, 2], [3]], [np.array([1, 2]), np.array([3])], [[1, 2], [3, 4]]),
        ([[1.0, 2.0], [3.0, 4.0]], torch.tensor([[1.0, 2], [3, 4]]), [[1.0, 3.0], [2.0, 4.0]]),
        ([[], [1]], [[], [1]], [[1], []]),
        ((1, 2), [1, 2], (1, 2, 3)),
        (Point(1, 2), (1, 2), (2, 1)),
        (pd.Series([1, 2]), np.array([1, 2]), pd.Series([1, 3])),
        (pd.DataFrame({"a": [1]}), {"a": [1]}, {"a": [2]}),
        (np.ma.masked_equal([1, 2], 2), np.ma.masked_equal([1, 3], 3), np.array([1, 2, 3])),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 2, "b": 1}),
        ({0: 1}, {0: 1}, {1: 1}),
        (SimpleNamespace(loss=0.1), SimpleNamespace(loss=0.1 + 1e-15), SimpleNamespace(loss=0.2)),
        ((1, None), (1, None), (1, 0)),
        (Plain(ids=1, extra=None), Plain(ids=1, extra=None), Plain(ids=1, extra=np.ones(2))),
        (Plain(ids=1, text="a"), Plain(ids=1, text="a"), Plain(ids=1, text="b")),
        (Plain(ids=1, f=len), Plain(ids=1, f=max), Plain(ids=1, f=np.ones(2))),
        (Plain(ids=1, f=torch.int8), Plain(ids=1, f=torch.int16), Plain(ids=1, f=np.ones(2))),
    ],
)
def test_other_values(ref, same, other):
    assert compare(ref, same)
    assert not compare(ref, other) and not compare(other, ref)


def test_a_key_on_one_side_is_a_finding_unless_ignored():
    ref, cand = {"logits": 1.0, "attn": [1.0, None]}, {"logits": 1.0, "cache": 1.0}
    places = [(f.reference, f.candidate, f.cause) for f in compare(ref, cand).findings]
    assert places == [("attn", None, "structure"), (None, "cache", "structure")]
    assert not compare(ref, cand, ignore="attn")
    check = compare(ref, cand, ignore=["att*", "cache", "loss"])
    assert check
    assert check.notes == ("2 ignored: attn, cache", "ignore= matched nothing with loss")


def test_ignore_does_not_match_a_longer_name():
    assert not compare({"a": 1, "ab": 1, "c": 1}, {"a": 2, "ab": 2, "c": 1}, ignore="a")


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: None, "both sides gave None"),
        (lambda: {"a": [], "b": None}, "nothing but empty containers"),
        (lambda: (x for x in [1]), "wrap it in list()"),
        (lambda: Plain(ids=1, stream=iter([1])), "wrap it in list()"),
        (Opaque, "an Opaque cannot be compared"),
        (lambda: (1, Opaque()), "an Opaque cannot be compared"),
        (lambda: (1, len), "cannot be compared"),
        (lambda: torch.nn.Linear(1, 1), "a Linear cannot be compared"),
        (lambda: collections.deque([torch.ones(2)]), "a deque cannot be compared"),
        (lambda: np.ones((0, 3)), "both tensors are empty"),
        (lambda: (1, np.ones(0)), "both tensors are empty"),
    ],
)
def test_what_has_no_values_never_passes(make, said):
    check = compare(make(), make())
    assert not check and said in check.findings[0].message


def test_what_went_uncompared_is_counted():
    check = compare((1, None, Plain(handle=Opaque())), (1, None, Plain(handle=Opaque())))
    assert check and check.notes == ("2 with no values to compare: 1, 2.handle",)
    assert "leaves nothing" in compare({"a": 1}, {"a": 1}, ignore="*").findings[0].message


def test_an_object_without_tensors_is_held_to_its_own_equality():
    class Tagged(str):
        """Its text is none of its attributes."""

    ref, same, other = Tagged("cat"), Tagged("cat"), Tagged("dog")
    ref.language = same.language = other.language = "en"
    assert compare(ref, same) and not compare(ref, other)


def test_a_tuple_is_not_a_mapping():
    assert "a tuple of 1 and the candidate a mapping of a" in str(compare((1,), {"a": 1}))


def test_a_cyclic_output():
    def cyclic():
        output = {"logits": np.ones(2)}
        output["again"] = output
        return output

    with pytest.raises(UsageError, match="contains itself"):
        Parity().stage("x", cyclic, cyclic)
    assert Parity().stage("x", cyclic, cyclic, ignore="again")


def test_an_output_nested_too_deep():
    nested = 1.0
    for _ in range(5000):
        nested = (nested,)
    with pytest.raises(UsageError, match="nested over 64 deep"):
        compare(nested, nested)


class TestMaskedArrays:
    def test_hidden_elements_are_left_out_and_counted(self):
        ref = np.ma.masked_invalid([[1.0, np.nan], [3.0, 4.0]])
        check = compare(ref, np.ma.masked_equal([[1.0, 9], [3, 4]], 9))
        assert check and (check.rows[0].compared, check.rows[0].masked) == (3, 1)
        assert compare(ref, ref + np.c_[0:2]).rows[0].worst[0].index[0] == 1
        assert compare(ref, ref + np.c_[0:2], mask=[True, False]).rows[0].compared == 1

    def test_the_masks_must_agree(self):
        data = np.arange(3.0)
        ref = np.ma.array(data, mask=[0, 1, 0])
        for cand in (data, np.ma.array(data, mask=[0, 1, 1])):
            assert "differ at 1 of" in compare(ref, cand).findings[0].message
            assert not compare(cand, ref)

    def test_all_hidden(self):
        assert not compare(np.ma.masked_all(3), np.ma.masked_all(3))


class TestDataFrames:
    @pytest.fixture
    def frame(self):
        columns = {
            "ok": [True, False],
            "p": np.float32([0.25, 0.75]),
            "label": ["cat", None],
            "count": pd.array([None, 3], "Int64"),
            "kind": pd.Categorical(["a", "b"]),
            "ids": [[1, 2], []],
            "embedding": [np.float32([1, 2]), np.float32([3])],
        }
        return pd.DataFrame(columns)

    def test_a_copy_agrees_in_any_order_of_columns(self, frame):
        assert compare(frame, frame[frame.columns[::-1]].assign(p=frame.p + np.float32(1e-7)))

    @pytest.mark.parametrize("column", ["ok", "p", "label", "count", "kind", "ids", "embedding"])
    def test_each_kind_of_cell_can_fail(self, frame, column):
        cand = frame.assign(**{column: frame[column][::-1].reset_index(drop=True)})
        failed = [row.path for row in compare(frame, cand).rows if not row.ok]
        assert {path.split(".")[0] for path in failed} == {column}

    def test_rows_columns_and_labels_count(self, frame):
        assert not compare(frame, frame[:1])
        assert not compare(frame, frame.drop(columns="ok"))
        assert compare(frame, frame.set_axis([5, 6])).findings[0].reference == "index"
        assert not compare(frame.p, frame.p.set_axis([1, 0]))
        assert not compare(frame[:0], frame[:0])

    def test_columns_of_one_name_are_all_compared(self):
        ref, cand = (pd.DataFrame([[value, 1]], columns=["a", "a"]) for value in (1, 2))
        assert not compare(ref, cand) and not compare(ref.iloc[:, ::-1], cand.iloc[:, ::-1])


class TestEveryPartOfAnObject:
    X = torch.arange(1.0, 5)

    def test_its_class_counts_if_it_has_methods(self):
        kinds = torch.distributions.Normal, torch.distributions.Laplace
        normal, laplace = (kind(self.X.clone(), self.X.clone()) for kind in kinds)
        (finding,) = compare({"d": normal}, {"d": laplace}).findings
        assert "a Normal and the candidate a Laplace" in finding.message
        assert compare({"d": normal}, {"d": laplace}, ignore="d.__class__")
        assert compare(Plain(logits=self.X), Output(self.X.clone()))

    def test_slots(self):
        class Slotted:
            __slots__ = ("unset", "value")

            def __init__(self, value):
                self.value = value

        ref, cand = (Plain(ids=1, inner=Slotted(each)) for each in (self.X, self.X + 1))
        assert [f.candidate for f in compare(ref, cand).findings] == ["inner.value"]

    @pytest.mark.parametrize("make", [lambda: Output(1), lambda: collections.UserDict(logits=1)])
    def test_a_tensor_that_was_set_on_a_container(self, make):
        ref, cand = make(), make()
        vars(ref)["extra"], vars(cand)["extra"] = self.X, self.X + 1
        assert [f.candidate for f in compare(ref, cand).findings] == ["extra"]

    @pytest.mark.parametrize("make", [lambda: torch.nn.Linear(2, 2), torch.Generator])
    def test_a_part_that_cannot_be_read_is_named_and_does_not_pass(self, make):
        ref, cand = (Plain(ids=1, part=make()) for _ in range(2))
        assert [f.candidate for f in compare(ref, cand).findings] == ["part"]
        assert compare(ref, cand, ignore="part")
