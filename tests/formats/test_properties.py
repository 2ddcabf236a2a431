"""Each parser reads a valid file back whole, and reads or refuses a damaged one."""

import contextlib
import io
import json
import pickle
import tempfile
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from pytest_parity import UsageError, load
from pytest_parity.formats.gguf_parser import parse
from pytest_parity.formats.pickles import read_pickle
from pytest_parity.inputs.files import read_inputs
from tests.formats import files
from tests.sides.fuzzing import ODD_VALUES, capped, slots

FLOATS = ["float16", "float32", "float64"]
SIGNED = [*FLOATS, "int8", "int16", "int32", "int64"]
EVERY = [*SIGNED, "uint8", "bool", "complex64"]
DTYPES = {
    files.safetensors: EVERY,
    files.sharded: EVERY,
    files.torch_zip: EVERY,
    files.torch_legacy: EVERY,
    files.pickled_arrays: EVERY,
    files.pickled_arrays_5: EVERY,
    files.distributed: EVERY,
    files.npz: EVERY,
    files.npz_big_endian: EVERY,
    files.hdf5: EVERY,
    files.keras_archive: EVERY,
    files.onnx_graph: FLOATS,  # a graph's few integers are constants, and no tensors
    files.onnx_external: FLOATS,
    files.gguf_file: SIGNED,
    files.gguf_big_endian: SIGNED,
}
SAMPLE = {"a.weight": np.arange(6, dtype="float32").reshape(2, 3), "b.bias": np.ones(3, "float16")}
# The files are some kilobytes long.
MEMORY_BYTES = 2**26

each_format = pytest.mark.parametrize("write", DTYPES, ids=lambda write: write.__name__)
shapes = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
# What a length or a count would be, were it hostile.
large_numbers = st.sampled_from([2**15, 2**31 - 1, 2**32 - 1, 2**50, 2**64 - 1]).map(
    lambda number: number.to_bytes(8, "little").rstrip(b"\0")
)


def states(dtypes):
    names = st.sampled_from(["a.weight", "a.bias", "blk.0.w", "caf\u00e9.scale"])
    values = arrays.arrays(st.sampled_from(dtypes), shapes)
    return st.dictionaries(names, values, min_size=1, max_size=3)


@st.composite
def damaged(draw, content):
    """With bytes overwritten, added or dropped, or cut short."""
    random = draw(st.randoms(use_true_random=True))  # Hypothesis would favour the file's start
    data = bytearray(content)
    for _ in range(draw(st.integers(1, 3))):
        start = random.randrange(len(data) + 1)
        new = draw(large_numbers | st.binary(min_size=1, max_size=2))
        replaced = random.choice([len(new), len(new), len(new), len(new), 0, 4, len(data)])
        data[start : start + replaced] = new
    return bytes(data)


@contextlib.contextmanager
def new_folder():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def reads_or_refuses(read, path):
    with capped(MEMORY_BYTES):
        try:
            read(path)
        except UsageError as error:
            refusal = str(error)
        else:
            return
    assert str(path.parent) in refusal and "MemoryError" not in refusal


@each_format
def test_a_valid_file_reads_back_whole(write):
    @settings(max_examples=25)
    @given(states(DTYPES[write]))
    def holds(state):
        with new_folder() as folder:
            found = files.read(write(state, folder))
        assert found.keys() == state.keys()
        for name, array in state.items():
            np.testing.assert_array_equal(found[name], array, strict=True)

    holds()


@each_format
def test_a_damaged_file_reads_or_is_refused(tmp_path, write):
    path = write(SAMPLE, tmp_path)
    valid = {file: file.read_bytes() for file in sorted(tmp_path.iterdir())}
    files.read(path)  # what it imports must not count towards the cap

    @settings(max_examples=80)
    @given(st.sampled_from(list(valid)), st.data())
    def holds(file, data):
        file.write_bytes(data.draw(damaged(valid[file])))
        reads_or_refuses(files.read, path)
        file.write_bytes(valid[file])

    holds()


@pytest.mark.parametrize(
    ("write", "member"),
    [
        (files.torch_zip, "model/data.pkl"),
        (files.pickled_arrays, "model/data.pkl"),
        (files.npz, "a.weight.npy"),
        (files.keras_archive, "config.json"),
    ],
)
def test_so_is_a_damaged_member_under_a_right_checksum(tmp_path, write, member):
    path = write(SAMPLE, tmp_path)
    members = files.members_of(path.read_bytes())
    files.read(path)

    @settings(max_examples=80)
    @given(damaged(members[member]))
    def holds(content):
        reads_or_refuses(files.read, files.zipped(path, members | {member: content}))

    holds()


def odd_fields(text):
    """The JSON with each of its values in turn replaced by each odd one."""
    for place in range(len(slots(json.loads(text)))):
        for value in ODD_VALUES:
            container, key = slots(changed := json.loads(text))[place]
            container[key] = value
            yield json.dumps(changed).encode()


def test_any_field_of_a_safetensors_header_may_be_odd(tmp_path):
    path = files.safetensors(SAMPLE, tmp_path)
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    for header in odd_fields(content[8:end]):
        path.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])
        reads_or_refuses(files.read, path)


def test_any_field_of_an_index_may_be_odd(tmp_path):
    path = files.sharded(SAMPLE, tmp_path)
    for index in odd_fields(path.read_bytes()):
        path.write_bytes(index)
        reads_or_refuses(files.read, path)


def test_a_damaged_graph_loads_or_is_refused(tmp_path):
    path = files.onnx_external(SAMPLE, tmp_path)
    load(f"onnx:{path}")

    @settings(max_examples=150)
    @given(damaged(path.read_bytes()))
    def holds(content):
        path.write_bytes(content)
        reads_or_refuses(lambda path: load(f"onnx:{path}"), path)

    holds()


@settings(max_examples=40)
@given(arrays.arrays(st.sampled_from(EVERY), shapes), st.sampled_from([(1, 0), (2, 0), (3, 0)]))
def test_each_version_of_npy_reads_back(array, version):
    with new_folder() as folder:
        with (folder / "array.npy").open("wb") as file:
            np.lib.format.write_array(file, array, version)
        found = files.read(folder / "array.npy")
    np.testing.assert_array_equal(found["tensor"], array, strict=True)


plain_data = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda items: st.lists(items) | st.tuples(items, items) | st.dictionaries(st.text(), items),
    max_leaves=8,
)


@given(plain_data, st.integers(2, pickle.HIGHEST_PROTOCOL))
def test_a_pickle_of_plain_data_reads_back(value, protocol):
    assert read_pickle(io.BytesIO(pickle.dumps([value, value], protocol))) == [value, value]


gguf_scalars = [
    st.booleans(),
    st.integers(-(2**31), 2**31 - 1),
    st.floats(width=32, allow_nan=False),
    st.text(min_size=1),
]
gguf_values = st.one_of(*gguf_scalars, *(st.lists(kind, min_size=1) for kind in gguf_scalars))


@settings(max_examples=50)
@given(st.lists(gguf_values, max_size=4), st.sampled_from(gguf.GGUFEndian))
def test_the_metadata_of_a_gguf_file_reads_back(values, byte_order):
    metadata = {f"key.{number}": value for number, value in enumerate(values)}
    with new_folder() as folder:
        writer = gguf.GGUFWriter(folder / "model.gguf", "llama", endianess=byte_order)
        for key, value in metadata.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        files.finish(writer)
        assert parse(folder / "model.gguf").metadata == {
            "general.architecture": "llama",
            **metadata,
        }


@pytest.mark.parametrize("kind", ["BF16", "Q4_0", "Q8_0", "TQ2_0"])
def test_a_quantised_tensor_has_the_values_that_the_gguf_package_reads(tmp_path, kind):
    kind = gguf.GGMLQuantizationType[kind]
    weight = np.random.default_rng(0).standard_normal((2, 3, 256), np.float32)
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", "llama")
    writer.add_custom_alignment(128)
    writer.add_tensor("norm", weight[0, 0, :5])
    writer.add_tensor("weight", gguf.quantize(weight, kind), raw_dtype=kind)
    files.finish(writer)
    expected = gguf.dequantize(gguf.GGUFReader(path).tensors[1].data, kind)
    np.testing.assert_array_equal(files.read(path)["weight"], expected, strict=True)


ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
lines = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1)


@settings(max_examples=60)
@given(st.lists(lines, min_size=1), st.sampled_from(ENCODINGS), st.sampled_from(["\n", "\r\n"]))
def test_texts_read_back(texts, encoding, newline):
    with new_folder() as folder:
        (folder / "texts.txt").write_bytes(newline.join(texts).encode(encoding))
        assert read_inputs(folder / "texts.txt") == texts


@settings(max_examples=60)
@given(
    arrays.arrays(st.sampled_from(["float32", "int64", "bool"]), arrays.array_shapes(max_side=3)),
    st.sampled_from(ENCODINGS),
)
def test_inputs_in_json_read_back(array, encoding):
    with new_folder() as folder:
        (folder / "inputs.json").write_text(json.dumps({"x": array.tolist()}), encoding)
        np.testing.assert_array_equal(read_inputs(folder / "inputs.json")["x"], array, strict=True)


INPUTS = json.dumps({"input_ids": [[5, 6.0], [7, 8]], "mask": [True, False]})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("a.json", INPUTS), ("a.txt", "One.\nA caf\u00e9\n")])
def test_damaged_inputs_read_or_are_refused(tmp_path, name, text, encoding):
    @settings(max_examples=50)
    @given(damaged(text.encode(encoding)))
    def holds(content):
        (tmp_path / name).write_bytes(content)
        reads_or_refuses(read_inputs, tmp_path / name)

    holds()


def test_any_field_of_the_inputs_may_be_odd(tmp_path):
    for content in odd_fields(INPUTS):
        (tmp_path / "inputs.json").write_bytes(content)
        reads_or_refuses(read_inputs, tmp_path / "inputs.json")
