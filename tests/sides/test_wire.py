"""Values across the pipe, and bytes that are not a message."""

import collections
import contextlib
import dataclasses
import io
import json
import struct

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_parity import Parity, UsageError
from pytest_parity.core.modules import Weight
from pytest_parity.sides.worker import codec, wire
from tests.sides.fuzzing import MEMORY_BYTES, ODD_VALUES, capped, slots

PLAIN = [
    *(None, True, 2**70, -0.5, float("inf"), "é\n", b"\0\xff", 1j, ..., slice(1, None, 2), {1, 2}),
    {(1, 2): [3], "a": ()},
    collections.namedtuple("Output", "x y")(1, 2),
    Weight("a.b", "b", (2, 3), "float32"),
    torch.bfloat16,
    torch.device("cpu"),
]
TENSORS = [
    np.arange(6.0).reshape(2, 3).T,
    np.array(3, np.int8),
    np.float32(1.5),
    np.array(["a", "bc"]),
    np.arange(3, dtype=">u2"),
    np.array(["2020-01-01"], "datetime64[D]"),
    np.ma.array([1.0, 2.0], mask=[0, 1]),
    torch.arange(4.0).bfloat16()[::2],
    torch.tensor([True, False]),
    pd.DataFrame({"p": [0.5, 1], "label": ["a", None], "ids": [[1], []]}, index=[3, 4]),
]


def to_bytes(value):
    encoder, stream = codec.Encoder(repr), io.BytesIO()
    message = wire.frame(encoder.encode(value), encoder.buffers)
    wire.send(lambda view: stream.write(view[:7]), message)
    return stream.getvalue()


def from_bytes(data):
    return codec.decode(*wire.receive(io.BytesIO(data).readinto), other=str)


def framed(header, rest=b""):
    return struct.pack("<Q", len(header)) + header + rest


@pytest.mark.parametrize("value", PLAIN, ids=lambda value: type(value).__name__)
def test_plain_values_arrive_equal(value):
    assert from_bytes(to_bytes(value)) == value


@pytest.mark.parametrize("value", TENSORS, ids=lambda value: type(value).__name__)
def test_tensors_arrive_equal_and_of_their_own_type(value):
    arrived = from_bytes(to_bytes(value))
    check = Parity().compare("x", value, arrived, atol=0)
    assert type(arrived) is type(value) and check, str(check)
    assert all(row.dtype == row.cand_dtype for row in check.rows)


def test_an_empty_tensor_keeps_its_shape():
    assert from_bytes(to_bytes(torch.ones(0, 3))).shape == (0, 3)


@pytest.mark.parametrize("items", [["a", None, 1.5], [["a"], ["b"]], "ab"])
def test_an_array_of_objects_arrives_as_its_items(items):
    assert from_bytes(to_bytes(np.array(items, object))) == items


def test_a_dataclass_arrives_with_its_fields():
    arrived = from_bytes(to_bytes(dataclasses.make_dataclass("Output", ["x", "y"])(1, 2)))
    assert (arrived.x, arrived["y"], arrived[0]) == (1, 2, 1)


@pytest.mark.parametrize(
    "data",
    [
        b"Loading checkpoint shards: 100%",
        framed(b"[" * 100_000),
        framed(b"[null, [-1]]"),
        framed(b"[null, [%d]]" % 2**60),
        framed(b'[["ours", "Path", ["dict"]], []]'),
        framed(b'[["torch", "dtype", "load"], []]'),
        framed(b'[["tensor", 0, "|O", "object", [1], "numpy"], [8]]', bytes(8)),
        framed(b'[["tensor", 0, "<f4", "bfloat16", [2], "numpy"], [8]]', bytes(8)),
        framed(b'[["tensor", 0, "<f4", "float32", [3], "numpy"], [8]]', bytes(8)),
    ],
    ids=range(9),
)
def test_what_is_not_a_message_is_refused(data):
    with pytest.raises(wire.WireError):
        from_bytes(data)


VALID = to_bytes([PLAIN, TENSORS])
HEADER_END = 8 + struct.unpack("<Q", VALID[:8])[0]


def test_a_message_that_stops_short_is_the_end_of_the_pipe():
    for length in range(0, len(VALID), 13):
        with pytest.raises(EOFError):
            from_bytes(VALID[:length])


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.integers(0, HEADER_END), st.binary(min_size=1, max_size=2)), max_size=3)
)
def test_damaged_bytes_give_a_value_or_a_clear_error(damage):
    data = bytearray(VALID)
    for position, new in damage:
        data[position : position + len(new)] = new
    # A header is set aside at the size that it declares.
    cap = wire.MAX_HEADER_BYTES + MEMORY_BYTES
    with capped(cap), contextlib.suppress(wire.WireError, EOFError):
        assert isinstance(from_bytes(data), list)


@settings(max_examples=200)
@given(st.integers(0, 10**6), st.sampled_from(ODD_VALUES))
def test_a_damaged_value_gives_a_value_or_a_clear_error_in_little_memory(choice, new):
    header = json.loads(VALID[8:HEADER_END])
    places = slots(header[0])
    node, index = places[choice % len(places)]
    node[index] = new
    with capped(), contextlib.suppress(wire.WireError):
        from_bytes(framed(json.dumps(header).encode(), VALID[HEADER_END:]))


def test_nesting_has_one_limit_for_both_ends():
    value = np.ma.array([1.0], mask=[1])
    for _ in range(64):
        value = [value]
    assert len(from_bytes(to_bytes(value))) == 1
    with pytest.raises(UsageError, match="nested over 64 deep"):
        to_bytes([value])
    with pytest.raises(wire.WireError, match="nested over 64 deep"):
        from_bytes(framed(b"[" + b'["list",' * 70 + b"1" + b"]" * 70 + b", []]"))


@pytest.mark.parametrize("data", [struct.pack("<Q", 2**28 + 1), framed(b"[0, [%d]]" % (2**37 + 1))])
def test_a_size_past_its_limit_is_refused_before_memory_is_set_aside(data):
    with capped(), pytest.raises(wire.WireError, match="and the limit is"):
        from_bytes(data)


def test_the_fields_that_recordings_hold_keep_their_names():
    stored = {
        "Weight": "name role shape dtype buffer trainable persistent tied_to",
        "Layer": "path type kind weights settings training source fed_by alias",
        "RunLog": "autocast tf32 fallbacks no_float64 routes ties",
    }
    for name, names in stored.items():
        assert {*names.split()} <= {f.name for f in dataclasses.fields(codec.STORED_TYPES[name])}
