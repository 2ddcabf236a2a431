"""A file that a model names is not followed out of the model's folder, or the hub's cache."""

import os

import numpy as np
import onnx
import pytest

from pytest_parity import UsageError, load
from tests.formats import files

WEIGHTS = {"a.weight": np.arange(200, dtype="float32")}


def run(path):
    return {"a.weight": load(f"onnx:{path}")()["a.weight/out"]}


each_reader = pytest.mark.parametrize(
    ("write", "named", "read"),
    [
        (files.onnx_external, "model.data", files.read),
        (files.onnx_external, "model.data", run),
        (files.sharded, "shard-0.safetensors", files.read),
        (files.distributed, "__0_0.distcp", files.read),
    ],
    ids=["onnx file", "onnx runtime", "index", "distributed"],
)


def made(folder):
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def move(file, target):
    """Leaves a link in its place."""
    file.rename(made(target.parent) / target.name)
    file.symlink_to(os.path.relpath(target, file.parent))


def assert_reads(read, path):
    np.testing.assert_array_equal(read(path)["a.weight"], WEIGHTS["a.weight"])


@each_reader
@pytest.mark.parametrize("place", ["private/key", "model-2/data", "blobs/2e"])
def test_a_link_out_of_the_folder_is_refused(tmp_path, write, named, read, place):
    path = write(WEIGHTS, made(tmp_path / "model"))
    move(path.with_name(named), tmp_path / place)
    with pytest.raises(UsageError, match=f"{named}' is a link to .*outside its folder.*cp -rL"):
        read(path)
    with pytest.raises(UsageError, match="outside its folder"):
        files.read(path.parent)


@each_reader
def test_a_link_within_the_folder_is_followed(tmp_path, write, named, read):
    path = write(WEIGHTS, tmp_path)
    move(path.with_name(named), tmp_path / "store/2e")
    assert_reads(read, path)


@each_reader
def test_the_folder_itself_may_be_reached_by_a_link(tmp_path, write, named, read):
    path = write(WEIGHTS, made(tmp_path / "disk/run-7"))
    (tmp_path / "latest").symlink_to(path.parent)
    assert_reads(read, tmp_path / "latest" / path.name)


@each_reader
def test_a_loop_of_links_is_refused(tmp_path, write, named, read):
    path = write(WEIGHTS, tmp_path)
    path.with_name(named).unlink()
    path.with_name(named).symlink_to(named)
    with pytest.raises(UsageError, match=named):
        read(path)


def in_hub_cache(cache, write, subfolder=""):
    repository = cache / "models--owner--name"
    path = write(WEIGHTS, made(repository / "snapshots/1a2b" / subfolder))
    for number, file in enumerate(sorted(path.parent.iterdir())):
        move(file, repository / f"blobs/{number}")
    return path


@each_reader
@pytest.mark.parametrize("subfolder", ["", "onnx"])
def test_the_hubs_cache_is_read(tmp_path, write, named, read, subfolder):
    path = in_hub_cache(tmp_path / "hub", write, subfolder)
    assert_reads(read, path)
    move(path.with_name(named).resolve(), tmp_path / "hub/blobs/2e/2e3f")  # the store of all models
    assert_reads(read, path)
    (tmp_path / "latest").symlink_to(path.parent)
    assert_reads(read, tmp_path / "latest" / path.name)


@each_reader
def test_a_link_out_of_the_hubs_cache_is_refused(tmp_path, write, named, read):
    path = in_hub_cache(tmp_path / "hub", write)
    move(path.with_name(named).resolve(), tmp_path / "token")
    with pytest.raises(UsageError, match="outside its folder"):
        read(path)


@pytest.mark.parametrize("read", [files.read, run])
@pytest.mark.parametrize("holder", ["initializer", "sparse initializer", "attribute"])
def test_a_linked_subfolder_is_refused_whichever_tensor_names_it(tmp_path, holder, read):
    (made(tmp_path / "private") / "key").write_bytes(bytes(4))
    path = files.onnx_graph(WEIGHTS, made(tmp_path / "model"))
    path.with_name("data").symlink_to(tmp_path / "private")
    tensor = onnx.TensorProto(name="t", dims=[1], data_type=1, data_location=1)
    tensor.external_data.add(key="location", value="data/key")
    model = onnx.load(path)
    if holder == "initializer":
        model.graph.initializer.append(tensor)
    elif holder == "attribute":
        model.graph.node.append(onnx.helper.make_node("ConstantOfShape", [], ["c"], value=tensor))
    else:
        indices = onnx.numpy_helper.from_array(np.zeros(1, "int64"))
        model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(tensor, indices, [2]))
    path.write_bytes(model.SerializeToString())
    with pytest.raises(UsageError, match="outside its folder"):
        read(path)
