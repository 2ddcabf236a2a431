"""Writes arrays in each format, with that format's own library, and GGUF headers byte by byte."""

import io
import json
import struct
import warnings
import zipfile

import gguf
import h5py
import numpy as np
import onnx
import torch
import torch.distributed.checkpoint as dcp
from safetensors.numpy import save_file

from pytest_parity.formats.opening import open_checkpoint

UINT8, UINT32, STRING, ARRAY = 0, 4, 8, 9  # GGUF's types of value


def read(path):
    with open_checkpoint(path) as checkpoint:
        for constant in checkpoint.constants:
            constant.entry.values()
        arrays = {name: entry.values() for name, entry in checkpoint.entries.items()}
        assert all(arrays[name].shape == entry.shape for name, entry in checkpoint.entries.items())
    return arrays


def tensors(arrays):
    return {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}


def zipped(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


# Each writer is given an empty folder, and returns the file to open.


def safetensors(arrays, folder):
    save_file(arrays, path := folder / "model.safetensors")
    return path


def sharded(arrays, folder):
    shards = {name: f"shard-{number % 2}.safetensors" for number, name in enumerate(arrays)}
    for shard in set(shards.values()):
        save_file({name: arrays[name] for name in arrays if shards[name] == shard}, folder / shard)
    (path := folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return path


def torch_zip(arrays, folder):
    torch.save(tensors(arrays), path := folder / "model.pt")
    return path


def torch_legacy(arrays, folder):
    torch.save(tensors(arrays), path := folder / "model.pt", _use_new_zipfile_serialization=False)
    return path


def pickled_arrays(arrays, folder, protocol=2):
    in_fortran_order = {name: array.copy(order="F") for name, array in arrays.items()}
    torch.save(in_fortran_order, path := folder / "model.pt", pickle_protocol=protocol)
    return path


def pickled_arrays_5(arrays, folder):
    return pickled_arrays(arrays, folder, protocol=5)


def distributed(arrays, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is no process group
        dcp.save(tensors(arrays), storage_writer=dcp.FileSystemWriter(folder), no_dist=True)
    return folder / ".metadata"


def npz(arrays, folder):
    np.savez(path := folder / "model.npz", **arrays)
    return path


def npz_big_endian(arrays, folder):
    swapped = {name: array.astype(array.dtype.newbyteorder(">")) for name, array in arrays.items()}
    np.savez_compressed(path := folder / "model.npz", **swapped)
    return path


def hdf5(arrays, folder):
    with h5py.File(path := folder / "model.h5", "w") as file:
        for name, array in arrays.items():
            file[name.replace(".", "/")] = array
    return path


def keras_archive(arrays, folder):
    config = {"class_name": "Sequential", "config": {"layers": [{"config": {"epsilon": 0.5}}]}}
    weights = hdf5(arrays, folder)
    members = {"config.json": json.dumps(config), "model.weights.h5": weights.read_bytes()}
    weights.unlink()
    return zipped(folder / "model.keras", members, zipfile.ZIP_STORED)


def onnx_graph(arrays, folder, **options):
    """A graph that can be run, and gives each array."""
    stored = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    nodes = [onnx.helper.make_node("Identity", [name], [f"{name}/out"]) for name in arrays]
    outputs = [onnx.ValueInfoProto(name=node.output[0]) for node in nodes]
    graph = onnx.helper.make_graph(nodes, "graph", [], outputs, stored)
    opsets = [onnx.helper.make_opsetid("", 17)]
    model = onnx.helper.make_model(graph, ir_version=9, opset_imports=opsets)
    onnx.save(model, path := folder / "model.onnx", **options)
    return path


def onnx_external(arrays, folder):
    options = {"save_as_external_data": True, "location": "model.data", "size_threshold": 0}
    return onnx_graph(arrays, folder, **options)


def gguf_file(arrays, folder, **options):
    writer = gguf.GGUFWriter(path := folder / "model.gguf", "llama", **options)
    writer.add_block_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_token_list(["a", "caf\u00e9"])
    writer.add_array("llama.feed_forward_length", [3, 4])
    for name, array in arrays.items():
        writer.add_tensor(name, array.copy())
    finish(writer)
    return path


def gguf_big_endian(arrays, folder):
    return gguf_file(arrays, folder, endianess=gguf.GGUFEndian.BIG)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_header(*parts, tensors=0, keys=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + b"".join(parts)


def gguf_text(text):
    return struct.pack("<Q", len(text)) + text.encode()


def gguf_array(kind, count):
    return struct.pack("<IQ", kind, count)


def gguf_key(key, kind, value):
    return gguf_text(key) + struct.pack("<I", kind) + value


def gguf_tensor(name, shape, kind=0, offset=0):
    return gguf_text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def members_of(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}
