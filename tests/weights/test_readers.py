import argparse
import io
import json
import os
import pickle
import subprocess
import sys
import types
import zipfile

import h5py
import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import save_file

from pytest_parity import UsageError
from pytest_parity.formats.opening import open_checkpoint


@pytest.fixture
def state(normal):
    matrix = normal(6, 4)
    return {
        "a.weight": matrix,
        "a.turned": matrix.T,
        "a.slice": matrix[2:5, 1:3],
        "a.tail": matrix[3:],
        "b.half": normal(5).half(),
        "b.brain": normal(2, 3).bfloat16(),
        "b.double": normal(3).double(),
        "c.count": torch.tensor(7),
        "c.ids": torch.arange(4).expand(3, 4),
        "c.mask": normal(5) > 0,
        "c.empty": torch.zeros(0, 3),
    }


def dense(state):
    return {name: value.contiguous().clone() for name, value in state.items()}


def arrays(state):
    return {n: (v.float() if v.dtype == torch.bfloat16 else v).numpy() for n, v in state.items()}


def save_npz(save):
    def write(state, path):
        with path.open("wb") as file:
            save(file, **arrays(state))

    return write


def save_h5(state, path, **options):
    with h5py.File(path, "w") as file:
        for name, array in arrays(state).items():
            file.create_dataset(
                name.replace(".", "/"), data=array, **(options if array.ndim else {})
            )


def save_deflated(state, path):
    torch.save(state, plain := io.BytesIO())
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


def save_onnx(state, path, *, raw=True, **options):
    tensors = []
    for name, array in arrays(state).items():
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        values = array.tobytes() if raw else array
        tensors.append(onnx.helper.make_tensor(name, code, array.shape, values, raw))
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], tensors))
    del model.opset_import[:]  # it follows the graph, so a cut there would lose no weight
    onnx.save(model, str(path), format="protobuf", **options)


WRITERS = {
    "torch": torch.save,
    "torch protocol 5": lambda state, path: torch.save(state, path, pickle_protocol=5),
    "torch legacy": lambda s, path: torch.save(s, path, _use_new_zipfile_serialization=False),
    "torch zipped again": save_deflated,
    "safetensors": lambda state, path: save_file(dense(state), path, {"format": "pt"}),
    "npz": save_npz(np.savez),
    "npz compressed": save_npz(np.savez_compressed),
    "h5": save_h5,
    "h5 compressed": lambda state, path: save_h5(state, path, compression="gzip"),
    "onnx": save_onnx,
    "onnx by element": lambda state, path: save_onnx(state, path, raw=False),
    "onnx external": lambda s, p: save_onnx(s, p, save_as_external_data=True, size_threshold=0),
}


def read(path, key=None):
    with open_checkpoint(path, key) as checkpoint:
        return {name: entry.values() for name, entry in checkpoint.entries.items()}


def assert_holds(path, state, key=None):
    found = read(path, key)
    assert found.keys() == state.keys()
    for name, expected in arrays(state).items():
        np.testing.assert_array_equal(found[name], expected, strict=True)


@pytest.mark.parametrize("writer", WRITERS)
def test_every_format_is_known_by_its_content(tmp_path, state, writer):
    WRITERS[writer](state, path := tmp_path / "misnamed.txt")
    if "onnx" in writer:  # where one integer is a literal of the graph, such as an axis
        del state["c.count"]
    assert_holds(path, state)


@pytest.mark.parametrize("writer", ["torch", "safetensors"])
@pytest.mark.parametrize("dtype", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])
def test_every_float8_code_has_torchs_value(tmp_path, writer, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(getattr(torch, f"float8_{dtype}"))
    WRITERS[writer]({"w": codes}, tmp_path / "f")
    assert_holds(tmp_path / "f", {"w": codes.float()})


@pytest.mark.parametrize("writer", ["torch", "safetensors"])
def test_float4_is_unpacked(tmp_path, writer):
    pairs = torch.tensor([[0x21, 0xF7], [0x09, 0x53]], dtype=torch.uint8)
    WRITERS[writer]({"w": pairs.view(torch.float4_e2m1fn_x2)}, tmp_path / "f")
    assert_holds(tmp_path / "f", {"w": torch.tensor([[0.5, 1, 6, -6], [-0.5, 0, 1.5, 3]])})


def test_one_array_of_numpys_is_a_checkpoint(tmp_path, normal):
    np.save(tmp_path / "w.npy", (w := normal(3, 2)).numpy())
    assert_holds(tmp_path / "w.npy", {"tensor": w})


def test_a_whole_module_reads_like_its_state_dict(tmp_path, seeded):
    model = seeded(torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)))
    for writer in ("torch", "torch legacy"):
        WRITERS[writer](model, tmp_path / "f")
        assert_holds(tmp_path / "f", model.state_dict())


@pytest.mark.parametrize("writer", ["torch", "torch legacy"])
@pytest.mark.parametrize("key", ["model", "state_dict", "model_state_dict", "generator"])
def test_the_state_dict_is_found_among_training_state(tmp_path, state, monkeypatch, writer, key):
    library = types.ModuleType("not_installed")
    library.Config = type("Config", (), {"__module__": "not_installed"})
    config = library.Config()
    config.parent = config
    optimizer = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}
    whole = {
        key: state,
        "cfg": config,
        "args": argparse.Namespace(seeds={1, 2}, scale=np.float64(2), grid={(1, 2): b"x"}),
        "optimizer_states": [optimizer],
        "best_loss": torch.tensor(0.5),
    }
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "not_installed", library)
        WRITERS[writer](whole, tmp_path / "f")
    assert_holds(tmp_path / "f", state)
    with open_checkpoint(tmp_path / "f") as checkpoint:
        assert (checkpoint.key, checkpoint.skipped) == (key, ("optimizer_states", "best_loss"))


@pytest.mark.parametrize("other", ["model_ema", "model_avg", "ema"])
def test_two_state_dicts_need_a_key(tmp_path, normal, diff, other):
    first, second = {"w": normal(3)}, {"w": normal(3)}
    torch.save({"model": first, other: second}, path := tmp_path / "two.pt")
    result = diff(path, path)
    assert result.code == 2
    assert all(text in result.err for text in (str(path), repr(other), "--key model"))
    assert_holds(path, second, other)
    assert diff(path, first, "--key", "model").code == 0
    assert diff(path, path, "--key", "model", "--key", other).code == 1
    assert "no state dict under 'modle'" in diff(path, path, "--key", "modle").err


def test_parts_of_one_model_are_all_read(tmp_path, normal):
    parts = {"encoder": {"w": normal(3)}, "decoder": {"w": normal(4)}}
    torch.save({**parts, "optimizer": {"state": {0: normal(2)}}, "epoch": 3}, tmp_path / "f")
    assert list(read(tmp_path / "f")) == ["encoder.w", "decoder.w"]


def test_pickled_code_does_not_run(tmp_path, state):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": state, "hook": MakesFolder()}, tmp_path / "f")
    assert_holds(tmp_path / "f", state)
    assert not (tmp_path / "ran").exists()


def test_reading_imports_no_framework(tmp_path, state):
    torch.save(state, path := tmp_path / "f.pt")
    code = (
        "import sys; from pytest_parity.cli import main; code = main(sys.argv[1:]); "
        "assert not {'torch', 'safetensors', 'h5py'} & set(sys.modules); sys.exit(code)"
    )
    subprocess.run([sys.executable, "-c", code, "diff", path, path], check=True)


@pytest.fixture
def sharded(tmp_path, state):
    (folder := tmp_path / "model").mkdir()
    shards = {n: f"model-0000{1 + n.startswith('a')}-of-00002.safetensors" for n in state}
    for shard in set(shards.values()):
        save_file({n: v for n, v in dense(state).items() if shards[n] == shard}, folder / shard)
    index = json.dumps({"weight_map": shards})
    (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8-sig")
    return folder


def test_shards_read_as_one(sharded, state):
    assert_holds(sharded, state)
    assert_holds(sharded / "model.safetensors.index.json", state)


@pytest.mark.parametrize(
    ("lost", "cause"),
    [
        ("model-00002-of-00002.safetensors", "model-00002-of-00002.safetensors is missing"),
        ("model.safetensors.index.json", ".index.json is missing"),
    ],
)
def test_a_missing_shard_or_index_is_named(sharded, diff, lost, cause):
    (sharded / lost).unlink()
    result = diff(sharded, sharded)
    assert result.code == 2 and cause in result.err


def header(text):
    return len(text).to_bytes(8, "little") + text.encode()


def declaring(shape):
    return header(json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, 4]}}))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\r\noid sha256:ab\r\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>Sign in</title>", "a web page"),
        (b"hello", "not a torch, safetensors"),
        (b'{"hidden_size": 4}', "not an index of shards"),
        (pickle.dumps({"a": 1}), "a plain pickle"),
        (header("{}"), "holds no tensors"),
        ((2**31).to_bytes(8, "little") + b"{", "the limit is 100 MiB"),
        (declaring([2**30, 2**30]), "over the limit of 256 GiB"),
        (declaring([1] * 40), "the limit is 32"),
        (declaring([-1]), "no valid shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_exits_2_with_the_file_and_the_cause(tmp_path, diff, content, cause):
    (path := tmp_path / "bad.bin").write_bytes(content)
    result = diff(path, path)
    assert result.code == 2 and not result.out
    assert str(path) in result.err and cause in result.err and result.err.count("\n") == 1


def test_a_missing_file_is_not_taken_for_a_hub_name(diff):
    assert "no such file or folder" in diff("runs/last.pt", "runs/best.pt").err


def test_deep_and_vast_trees_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("pytest_parity.formats.nested.NODES", 10_000)
    deep = vast = [torch.ones(1)]
    for level in range(120):
        deep, vast = [deep], [vast, vast] if level < 50 else vast
    for tree, cause in ((deep, "more than 100 levels"), (vast, "more than 10,000 objects")):
        torch.save(tree, tmp_path / "f")
        with pytest.raises(UsageError, match=cause):
            read(tmp_path / "f")


@pytest.mark.parametrize("writer", ["torch", "torch legacy", "safetensors", "npz"])
def test_two_files_in_one_are_not_read_as_one_of_them(tmp_path, state, writer):
    WRITERS[writer](state, path := tmp_path / "f")
    path.write_bytes(2 * path.read_bytes())
    with pytest.raises(UsageError, match="several archives in a row|follows? its last tensor"):
        read(path)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_cut_file_is_always_refused(tmp_path, state, writer):
    WRITERS[writer](state, path := tmp_path / "f")
    whole = path.read_bytes()
    for length in [*range(1, len(whole), len(whole) // 25), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(UsageError, match=f"cannot read {path}"):
            read(path)


def test_a_mangled_file_reads_consistently_or_is_refused(tmp_path, state, sharded, mangle):
    for name, write in WRITERS.items():
        write(state, tmp_path / name)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    torch.save({"model": model, "args": argparse.Namespace(seeds={1})}, tmp_path / "module")
    files = [tmp_path / name for name in (*WRITERS, "module")]
    mangle(*files, sharded / "model.safetensors.index.json")


def test_a_damaged_table_of_strings_does_not_hang_hdf5(tmp_path):
    with h5py.File(path := tmp_path / "f", "w") as file:
        file.create_dataset("w", data=[1.0]).attrs["dtype"] = "longer than one read" * 400
    assert list(read(path)) == ["w"]
    content = path.read_bytes()
    at = content.index(b"GCOL") + 16
    path.write_bytes(content[:at] + bytes(16) + content[at + 16 :])
    # In a process of its own, since nothing could interrupt the hang.
    command = [
        sys.executable,
        "-c",
        "from pytest_parity.cli import main; main()",
        "diff",
        path,
        path,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert "table of strings is damaged" in done.stderr


@pytest.mark.parametrize("field", [20, 24], ids=["packed", "unpacked"])
@pytest.mark.parametrize("writer", ["torch", "npz compressed"])
def test_a_member_may_not_declare_more_than_the_archive_holds(tmp_path, state, writer, field):
    WRITERS[writer](state, path := tmp_path / "f")
    content = path.read_bytes()
    at = content.index(b"PK\x01\x02") + field
    path.write_bytes(content[:at] + (2**31).to_bytes(4, "little") + content[at + 4 :])
    with pytest.raises(UsageError, match="declares more bytes than the file can hold"):
        read(path)


def vast_npz(path, shape):
    with zipfile.ZipFile(path, "w") as archive, archive.open("w.npy", "w") as file:
        about = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, about)


def vast_h5(path, shape):
    with h5py.File(path, "w") as file:
        file.create_dataset("w", shape, "f4", chunks=(1, 1))


def vast_onnx(path, shape):
    tensor = onnx.TensorProto(name="w", dims=shape, data_type=1, raw_data=bytes(4))
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [tensor]))
    path.write_bytes(model.SerializeToString())


def vast_torch(path, shape):
    torch.save({"w": torch.ones(1).expand(shape)}, path)


@pytest.mark.parametrize("write", [vast_npz, vast_h5, vast_onnx, vast_torch])
@pytest.mark.parametrize(
    ("side", "cause"), [(2**20, "over the limit of 256 GiB"), (2**15, r"\(32768, 32768\)")]
)
def test_a_tensor_that_is_only_declared_is_refused_on_opening(tmp_path, write, side, cause):
    write(tmp_path / "f", (side, side))
    with pytest.raises(UsageError, match=cause):
        open_checkpoint(tmp_path / "f")


@pytest.mark.parametrize(
    ("writer", "limit", "cause"),
    [
        ("torch", "limits.HEADER_BYTES", "its header declares"),
        ("torch legacy", "limits.HEADER_BYTES", "its header declares"),
        ("onnx", "limits.NAME_CHARACTERS", "it has a name of"),
        ("onnx", "onnx.GRAPH_NODES", "more than 0 objects"),
        ("h5", "limits.NESTING", "more than 0 levels"),
        ("h5", "keras_file.NODES", "more than 0 groups"),
    ],
)
def test_each_reader_applies_the_limits(tmp_path, state, monkeypatch, writer, limit, cause):
    WRITERS[writer](state, path := tmp_path / "f")
    monkeypatch.setattr(f"pytest_parity.formats.{limit}", 0)
    with pytest.raises(UsageError, match=cause):
        open_checkpoint(path)
