"""A small file that would take all memory or time is refused in words, under caps on both."""

import json
import os
import pickle
import struct
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import onnx
import pytest
import torch

from pytest_parity import Parity, UsageError
from tests.formats import files
from tests.formats.files import ARRAY, STRING, UINT8, UINT32
from tests.formats.files import gguf_array as array
from tests.formats.files import gguf_header as header
from tests.formats.files import gguf_key as key
from tests.formats.files import gguf_tensor as tensor
from tests.formats.files import gguf_text as text

CPU_SECONDS = 30
MEMORY_BYTES = 2**31
CAPPED = f"""
import resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_CPU, ({CPU_SECONDS}, {CPU_SECONDS}))
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_BYTES}, {MEMORY_BYTES}))
from pytest_parity.cli import main
sys.exit(main())
"""
WEIGHTS = {"a.weight": np.ones((2, 3), "float32"), "b.weight": np.ones(3, "float32")}


def assert_refused(command, path, cause, *options):
    arguments = [sys.executable, "-c", CAPPED, command, path, path, *options]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # each thread's stack counts as memory
    done = subprocess.run(arguments, capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    refusal = done.stderr.splitlines()[-1]
    assert str(path) in refusal and cause in refusal
    assert "; " in refusal  # a remedy follows the cause


def setting(name, value):
    architecture = key("general.architecture", STRING, text("llama"))
    return header(architecture, key(name, UINT32, struct.pack("<I", value)), keys=2)


def with_data(content):
    return content + bytes(256)


GGUF = {
    "array": (header(key("a", ARRAY, array(UINT8, 2**50)), keys=1), "items in one array"),
    "short array": (header(key("a", ARRAY, array(UINT8, 10**6)), keys=1), "cut short"),
    "strings": (header(key("a", ARRAY, array(STRING, 2**32)), keys=1), "items in one array"),
    "string": (header(key("a", STRING, struct.pack("<Q", 2**40)), keys=1), "cut short"),
    "name": (header(struct.pack("<Q", 2**40), keys=1), "it has a name of"),
    "nested": (header(key("a", ARRAY, array(ARRAY, 1) * 5000), keys=1), "100 levels deep"),
    "many arrays": (
        header(key("a", ARRAY, array(ARRAY, 3 * 10**6) * 2), keys=1),
        "more than 5,000,000 values",
    ),
    "keys": (header(keys=2**40), "keys; the limit is 100,000"),
    "tensors": (header(tensors=2**40), "tensors; the limit is 100,000"),
    "axes": (header(text("w"), struct.pack("<I", 2**31), tensors=1), "axes; the limit is 32"),
    "shape": (header(tensor("w", [2**32, 2**32]), tensors=1), "256 GiB"),
    "blocks": (setting("llama.block_count", 10**9), "block_count is 1,000,000,000"),
    "vocabulary": (setting("llama.vocab_size", 10**9), "vocab_size is 1,000,000,000"),
    "alignment": (setting("general.alignment", 0), "not a power of two"),
    "shards": (setting("split.count", 60_000), "one of 60000 shards"),
    "twice": (with_data(header(tensor("w", [1]), tensor("w", [1]), tensors=2)), "both named 'w'"),
}


@pytest.mark.parametrize("case", GGUF)
def test_a_gguf_file_is_refused_by_diff_and_by_weights(tmp_path, case):
    content, cause = GGUF[case]
    (path := tmp_path / "model.gguf").write_bytes(content)
    assert_refused("diff", path, cause)
    with pytest.raises(UsageError, match=cause):
        Parity().weights(path, path)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["array", "string", "tensors", "blocks", "vocabulary"])
def test_and_by_check_before_llama_cpp_sees_it(tmp_path, program, case):
    content, cause = GGUF[case]
    (path := tmp_path / "model.gguf").write_bytes(content)
    assert_refused("check", path, cause, "--reference-python", program("llama"))


def written(path, content):
    path.write_bytes(content)
    return path


def torch_pickle(folder, content):
    return files.zipped(folder / "model.pt", {"model/data.pkl": b"\x80\x02" + content + b"."})


def saved(folder, value):
    torch.save(value, path := folder / "model.pt")
    return path


def gguf_shards(folder):
    return written(folder / "model-00001-of-99999.gguf", header())


def gguf_overlap(folder):
    content = with_data(header(tensor("a", [8]), tensor("b", [8]), tensors=2))
    return written(folder / "model.gguf", content)


def safetensors_overlap(folder):
    about = {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}
    table = json.dumps({"a": about, "b": about}).encode()
    return written(folder / "model.safetensors", struct.pack("<Q", len(table)) + table + bytes(4))


def deep_index(folder):
    return written(folder / "model.index.json", b'{"weight_map": ' + b"[" * 10**6)


def index_of_many_shards(folder):
    shards = {"weight_map": {"w": [str(number) for number in range(100_001)]}}
    return written(folder / "model.index.json", json.dumps(shards).encode())


def npy_header(folder):
    return written(folder / "model.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff{")


def bzip2_member(folder):
    return files.zipped(folder / "model.npz", {"w.npy": bytes(10)}, zipfile.ZIP_BZIP2)


def members_on_the_same_bytes(folder):
    with zipfile.ZipFile(path := folder / "model.npz", "w") as archive:
        archive.writestr("w.npy", bytes(10_000))
        archive.filelist *= 3
    return path


def long_pickle(folder):
    return torch_pickle(folder, pickle.EMPTY_DICT * 9 * 10**7)


def pickle_that_copies_a_table(folder):
    """OrderedDict(pairs), again and again, with the function and the pairs from the memo."""
    pairs = pickle.EMPTY_LIST + pickle.MARK + b"K\x01K\x02\x86" * 10**5 + pickle.APPENDS
    start = b"ccollections\nOrderedDict\nq\x00" + pairs + b"\x85q\x01"
    return torch_pickle(folder, start + b"h\x00h\x01R" * 10**5)


def shared_list(folder):
    return saved(folder, [[0.5] * 10**5] * 10**5)


def shared_branches(folder):
    tree = [None]
    for _ in range(60):
        tree = [tree, tree]
    return saved(folder, tree)


def shared_key(folder):
    return saved(folder, {"k" * 60_000: [torch.ones(1)] * 10**5})


def shared_array(folder):
    return saved(folder, [np.zeros(10**6, ">f4")] * 10**5)


def expanded_tensors(folder):
    return saved(folder, [torch.ones(1).expand(2**26)] * 1000)


def sparse_tensors(folder):
    empty = torch.sparse_coo_tensor(size=(2**12, 2**12), check_invariants=True)
    return saved(folder, [empty] * 1000)


def keras_config(folder, config):
    path = files.keras_archive(WEIGHTS, folder)
    return files.zipped(path, files.members_of(path.read_bytes()) | {"config.json": config})


def vast_keras_config(folder):
    return keras_config(folder, b'{"config": [' + b"{}," * 3 * 10**7 + b"{}]}")


def keras_config_with_a_long_key(folder):
    return keras_config(folder, json.dumps({"config": {"k" * 60_000: [[0.5]] * 10**5}}))


def linked_groups(folder):
    with h5py.File(path := folder / "model.h5", "w") as file:
        group = file
        for _ in range(60):
            group["b"] = inner = group.create_group("a")
            group = inner
    return path


def unwritten(folder, count=1, **dataset):
    with h5py.File(path := folder / "model.h5", "w") as file:
        file["padding"] = np.zeros(10**5, "uint8")
        for number in range(count):
            file.create_dataset(f"w{number}", **dataset)
    return path


def tiny_chunks(folder):
    return unwritten(folder, shape=(10**8,), dtype="uint8", chunks=(1,))


def vast_chunk(folder):
    return unwritten(folder, shape=(1,), maxshape=(None,), dtype="uint8", chunks=(2**31,))


def unwritten_arrays(folder):
    return unwritten(folder, 200, shape=(10**8,), dtype="uint8")


def unwritten_strings(folder):
    return unwritten(folder, 200, shape=(100,), dtype="S1000000")


def changed_metadata(folder, change):
    path = files.distributed(WEIGHTS, folder)
    metadata = pickle.loads(path.read_bytes())
    change(metadata)
    return written(path, pickle.dumps(metadata))


def chunks_on_the_same_bytes(folder):
    def change(metadata):
        for place in metadata.storage_data.values():
            place.offset, place.length = 0, (folder / place.relative_path).stat().st_size

    return changed_metadata(folder, change)


def changed_graph(folder, change):
    path = files.onnx_external(WEIGHTS, folder)
    model = onnx.load(path, load_external_data=False)
    change(model.graph)
    return written(path, model.SerializeToString())


def negative_offset(folder):
    def change(graph):
        graph.initializer[0].external_data[1].value = "-8"

    return changed_graph(folder, change)


def vast_initializer(folder):
    return changed_graph(folder, lambda graph: graph.initializer[0].dims.extend([2**30, 2**30]))


def vast_sparse_initializer(folder):
    values = onnx.numpy_helper.from_array(np.ones(1, "float32"), "sparse")
    indices = onnx.numpy_helper.from_array(np.zeros(1, "int64"))
    sparse = onnx.helper.make_sparse_tensor(values, indices, [2**16, 2**16])
    return changed_graph(folder, lambda graph: graph.sparse_initializer.append(sparse))


def pipe(folder):
    os.mkfifo(path := folder / "model.onnx")
    return path


def name_of(value):
    return getattr(value, "__name__", "")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (gguf_shards, "model-00002-of-99999.gguf is missing"),
        (gguf_overlap, "lies on top of another tensor"),
        (safetensors_overlap, "its tensors overlap"),
        (deep_index, "nested too deeply"),
        (index_of_many_shards, "100,001 shards"),
        (npy_header, "declares 4,294,967,295 bytes"),
        (bzip2_member, "another method than deflate"),
        (members_on_the_same_bytes, "more bytes than the file can hold"),
        (long_pickle, "5,000,000 values in its pickle"),
        (pickle_that_copies_a_table, "5,000,000 values in its pickle"),
        (shared_list, "5,000,000 numbers in lists"),
        (shared_branches, "250,000 repeated objects"),
        (shared_key, "characters in its names"),
        (shared_array, "elements in only"),
        (expanded_tensors, "elements in only"),
        (sparse_tensors, "elements in only"),
        (vast_keras_config, "values; the limit is 5,000,000"),
        (keras_config_with_a_long_key, "characters in its names"),
        (linked_groups, "10,000 further links"),
        (tiny_chunks, "in chunks of (1,)"),
        (vast_chunk, "in chunks of (2147483648,)"),
        (unwritten_arrays, "elements in only"),
        (unwritten_strings, "elements in only"),
        (chunks_on_the_same_bytes, "overlap"),
        (negative_offset, "no valid place in its data file"),
    ],
    ids=name_of,
)
def test_diff_refuses(tmp_path, write, cause):
    assert_refused("diff", write(tmp_path), cause)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (negative_offset, "no valid place in its data file"),
        (vast_initializer, "256 GiB"),
        (vast_sparse_initializer, "elements in only"),
        (pipe, "not a regular file"),
        pytest.param(vast_keras_config, "the limit is 5,000,000", marks=pytest.mark.slow),
    ],
    ids=name_of,
)
def test_check_refuses(tmp_path, write, cause):
    assert_refused("check", write(tmp_path), cause)


def test_a_gguf_vocabulary_as_large_as_any_real_one_is_read(tmp_path):
    count = 300_000
    tables = [
        key("tokenizer.ggml.tokens", ARRAY, array(STRING, count) + text("token") * count),
        key("tokenizer.ggml.merges", ARRAY, array(STRING, 2 * count) + text("a b") * 2 * count),
        key("tokenizer.ggml.token_type", ARRAY, array(UINT32, count) + bytes(4 * count)),
    ]
    content = with_data(header(*tables, tensor("w", [4]), keys=3, tensors=1))
    assert list(files.read(written(tmp_path / "model.gguf", content))) == ["w"]
