"""Everything in a folder, on disk or on the hub, is compared or else named."""

import json
import shutil
import sys
import types

import h5py
import huggingface_hub
import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import save_file

from pytest_parity.checks.weights import weights

BASE = {"a.weight": torch.arange(12.0).reshape(4, 3), "a.bias": torch.arange(4.0)}
MAIN = {"model.safetensors": BASE, "config.json": b"{}"}


@pytest.fixture
def folder(tmp_path):
    """Writes bytes as they are, and a state dict in the format that its name asks for."""

    def write(files):
        root = tmp_path / f"folder{len(list(tmp_path.iterdir()))}"
        for name, content in files.items():
            (path := root / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                path.write_bytes(content)
            elif name.endswith(".onnx"):
                stored = [onnx.numpy_helper.from_array(v.numpy(), n) for n, v in content.items()]
                model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], stored))
                data = f"{path.stem}.bin"
                onnx.save(model, path, save_as_external_data=True, location=data, size_threshold=0)
            else:
                (save_file if name.endswith(".safetensors") else torch.save)(content, path)
        return root

    return write


@pytest.mark.parametrize(
    ("file", "prefix"),
    [
        ("2_Dense/model.safetensors", "2_Dense/"),  # sentence-transformers
        ("model_1.safetensors", "model_1/"),  # accelerate, with two models
        ("adapter_model.safetensors", "adapter_model/"),  # PEFT
        ("vae/diffusion_pytorch_model.fp16.bin", "vae/"),  # diffusers
        ("model.non_ema.safetensors", "model.non_ema/"),
        ("model.pt", "model.pt/"),
        ("head.onnx", "head/"),
        ("head.weights", "head.weights/"),
    ],
)
def test_further_weights_are_compared(changed, diff, folder, normal, file, prefix):
    a, b = (folder({**MAIN, file: {"linear.weight": normal(4, 4)}}) for _ in range(2))
    assert changed(a, b) == changed(a, folder(MAIN)) == [f"{prefix}linear.weight"]
    assert changed(a, shutil.copytree(a, a.with_name("copy"))) == []
    assert f"{file}  the whole file, 1 tensor" in diff(a, a / "model.safetensors").out
    assert f"only the reference has the weights in {file}" in weights(a, BASE).findings[0].message
    for glob in (file, prefix.rstrip("/")):
        result = diff(a, b, "--ignore", glob)
        assert result.code == 0 and not result.err
        assert weights(a, BASE, ignore=glob).ok


def test_the_parts_of_a_pipeline_pair_by_name_across_formats(changed, folder, normal):
    unet, vae = {"w": normal(3, 3)}, {"w": normal(3, 3)}

    def pipeline(suffix, **parts):
        return folder({f"{n}/diffusion_pytorch_model.{suffix}": w for n, w in parts.items()})

    first = pipeline("safetensors", unet=unet, vae=vae)
    assert changed(first, pipeline("bin", unet=unet, vae=vae)) == []
    assert changed(first, pipeline("bin", unet=vae, vae=unet)) == ["unet/w", "vae/w"]


def test_every_state_dict_of_a_further_file_is_compared(changed, folder, normal):
    def run():
        state = {"model": {"w": torch.eye(2)}, "ema": {"w": normal(2)}, "optimizer": [normal(2)]}
        return folder({**MAIN, "last.ckpt": state})

    assert changed(run(), run()) == ["last/ema.w"]


def test_an_ignored_file_does_not_stand_in_for_a_missing_tensor(diff, folder):
    lacking = folder({"model.safetensors": {"a.bias": BASE["a.bias"]}, "old/model.bin": BASE})
    result = diff(folder(MAIN), lacking, "--ignore", "old")
    assert [entry["name"] for entry in result.pair["only_a"]] == ["a.weight"]


@pytest.mark.parametrize(
    "file",
    [
        "pytorch_model.bin", "model.fp16.safetensors", "flax_model.msgpack", "tf_model.h5",
        "rust_model.ot", "onnx/model_O4.onnx", "openvino/openvino_model.bin", "last.ckpt",
        "consolidated.safetensors", "optimizer.pt", "scheduler.pt", "rng_state_0.pth",
        "training_args.bin", "global_step5/zero_pp_rank_0_mp_rank_00_optim_states.pt",
    ],
)  # fmt: skip
def test_a_second_format_and_training_state_are_only_noted(diff, folder, file):
    result = diff(whole := folder({**MAIN, file: BASE}), folder(MAIN))
    assert result.code == 0 and f"not compared: {file}" in result.out
    assert (check := weights(whole, BASE)).ok and file in check.notes[0]


def test_files_for_people_are_only_noted_and_a_tokenizer_is_not(diff, folder):
    others = {"LICENSE": "©".encode() * 3000, "loss.png": b"\n\0", ".git/index": b"\0"}
    result = diff(folder({**MAIN, **others}), folder(MAIN))
    assert result.code == 0 and "(no weights)" in result.out
    result = diff(folder({**MAIN, "spiece.model": b"\n\0"}), folder(MAIN))
    assert result.code == 2 and "--accept lone-file:tokenizer" in result.out


@pytest.mark.parametrize(
    ("file", "content", "why"),
    [
        ("head.gguf", b"GGUF\0", "cut short"),
        ("state/d/0f3a", b"\x0c\xdb\x3a\0", "it is not a torch"),
        ("head.safetensors", b"version https://git-lfs\noid ", "git lfs pull"),
        ("model-00003-of-00003.safetensors", b"\0", "it is a shard"),
    ],
)
def test_a_file_that_cannot_be_read_is_the_same_only_byte_for_byte(
    diff, folder, tmp_path, file, content, why
):
    a, same, b = (folder({**MAIN, file: content + end}) for end in (b"1", b"1", b"2"))
    result = diff(a, same)
    assert result.code == 0 and result.pair["identical_bytes"] == [file]
    for other in (b, folder(MAIN)):
        result = diff(a, other, "--html", tmp_path / "page.html")
        assert result.code == 2 and file in result.out and why in result.out
        assert result.pair["unread"][0]["name"] == file and not result.json["same"]
        assert "could not be compared in full" in (tmp_path / "page.html").read_text("utf-8")
        assert not weights(a, other).ok and weights(a, other, ignore=file).ok
    assert diff(a, b, "--ignore", file).code == diff(a, b, "--include", "a.bias").code == 0
    assert diff(a, b, "--include", "*.bias").code == 2


def test_a_linked_folder_is_followed_once(changed, folder, normal):
    a, b = folder(MAIN), folder(MAIN)
    for root in (a, b):
        (root / "head").symlink_to(head := folder({"model.safetensors": {"w": normal(3)}}))
        (head / "back").symlink_to(root)
    assert changed(a, b) == ["head/w"]


@pytest.mark.parametrize("files", [{"README.md": b"text"}, {"model.msgpack": b"\0"}])
def test_a_folder_with_nothing_to_read_is_refused(diff, folder, files):
    result = diff(root := folder(files), root)
    assert result.code == 2 and "it holds no checkpoint" in result.err


def save_objects(path, w):
    np.savez(path, w=np.ones(2), rest=np.array({"w": w}))


def save_records(path, w):
    with h5py.File(path, "w") as file:
        file["w"], file["rest"] = np.ones(2), np.rec.fromarrays([w, w])


def save_future_dtype(path, w):
    save_file({"w": torch.ones(2), "rest": torch.from_numpy(w)}, path)
    path.write_bytes(path.read_bytes().replace(b'"F64"', b'"X64"'))


@pytest.mark.parametrize("save", [save_objects, save_records, save_future_dtype])
def test_a_member_that_cannot_be_read_is_the_same_only_byte_for_byte(diff, tmp_path, save):
    a, b = tmp_path / "a.npz", tmp_path / "b.npz"
    save(a, np.ones(3))
    save(b, np.zeros(3))
    assert diff(a, a).code == diff(a, b, "--ignore", "rest").code == 0
    result = diff(a, b)
    assert result.code == 2 and [each["name"] for each in result.pair["unread"]] == ["rest"] * 2


def test_the_labels_and_attributes_of_an_hdf5_file_are_compared(changed, tmp_path):
    for name, scale in (("a", 1.0), ("b", 2.0)):
        with h5py.File(tmp_path / name, "w") as file:
            file["w"], file["labels"] = np.ones(2), ["cat", name]
            file["w"].attrs["scale"] = scale
    assert sorted(changed(tmp_path / "a", tmp_path / "b")) == ["labels", "w.scale"]


@pytest.mark.parametrize("beside", [True, False], ids=["beside the full model", "alone"])
def test_a_sharded_variant_is_read(changed, tmp_path, beside):
    from transformers import BertConfig, BertModel

    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 16}
    model = BertModel(BertConfig(num_attention_heads=2, **sizes))
    if beside:
        model.save_pretrained(tmp_path / "m", max_shard_size="10KB")
    model.save_pretrained(tmp_path / "m", variant="fp16", max_shard_size="10KB")
    assert len(list((tmp_path / "m").glob("model.fp16-0000*"))) > 1
    assert changed(tmp_path / "m", dict(model.state_dict())) == []


@pytest.mark.slow
def test_the_shards_of_keras_equal_its_whole_file(changed, tmp_path):
    import keras

    inner = [keras.layers.Dense(32, name=name) for name in ("first", "second", "third")]
    model = keras.Sequential([keras.Input((32,)), keras.Sequential(inner, name="body")])
    (sharded := tmp_path / "sharded").mkdir()
    model.save_weights(sharded / "m.weights.json", max_shard_size=3.9e-6)  # parts a layer
    model.save_weights(whole := tmp_path / "whole.weights.h5")
    assert changed(sharded / "m.weights.json", whole) == changed(sharded, whole) == []
    inner[2].bias.assign(np.ones(32))
    model.save_weights(whole)
    assert changed(sharded, whole) == ["body.third.1"]


@pytest.mark.slow
@pytest.mark.parametrize("kept", ["vocabulary", "vocabulary.txt", "Normalization.mean"])
def test_what_a_keras_archive_keeps_beside_its_weights_is_compared(changed, tmp_path, kept):
    import keras

    def save(name, value):
        if kept.endswith("mean"):
            first = keras.layers.Normalization(mean=[value / 2], variance=[1.0])
        elif kept.endswith("txt"):
            (first := keras.layers.IntegerLookup()).adapt(np.array([value]))
        else:
            first = keras.layers.IntegerLookup(vocabulary=[value])
        model = keras.Sequential([keras.Input((1,), dtype="int64"), first, head])
        model.save(path := tmp_path / f"{name}.keras")
        return path

    head = keras.layers.Embedding(9, 2)
    assert changed(save("a", 3), save("same", 3)) == []
    (name,) = changed(tmp_path / "a.keras", save("b", 4))
    assert name.endswith(kept)
    assert weights(head, tmp_path / "a.keras").ok


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves `owner/FOLDER` from the test's folders. Gives the files that were asked for."""
    asked = []

    def home(name):
        return tmp_path / name.removeprefix("owner/")

    def files(name):
        return [p.relative_to(home(name)).as_posix() for p in home(name).rglob("*") if p.is_file()]

    def download(name, path):
        asked.append(path)
        return str(home(name) / path)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return asked


def test_a_hub_name_fetches_the_further_weights_and_no_others(changed, folder, hub, normal):
    index = json.dumps({"weight_map": {"w": "part.safetensors"}}).encode()
    files = {**MAIN, "pytorch_model.bin": BASE, "2_Dense/model.safetensors.index.json": index}
    a, b = (folder({**files, "2_Dense/part.safetensors": {"w": normal(3)}}) for _ in range(2))
    assert changed(f"hf:owner/{a.name}", b) == ["2_Dense/w"]
    assert {*hub} == {
        "config.json",
        "model.safetensors",
        "2_Dense/model.safetensors.index.json",
        "2_Dense/part.safetensors",
    }


def test_a_hub_name_with_no_list_of_files_says_so(diff, folder, hub, monkeypatch):
    def offline(name):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    # As in huggingface_hub 0.23, which keeps its errors elsewhere.
    monkeypatch.setitem(sys.modules, "huggingface_hub.errors", types.ModuleType("errors"))
    result = diff(f"hf:owner/{folder(MAIN).name}", BASE)
    assert result.code == 0 and "the hub gave no list" in result.out


def config(**fields):
    return {**MAIN, "config.json": json.dumps(fields).encode()}


@pytest.mark.parametrize(
    ("a", "b", "named"),
    [
        ({"rope": {"theta": 1e5}}, {"rope": {"theta": 1e4}}, "rope.theta: 100000.0 in A, 10000.0"),
        ({"theta": 1e5}, {"rope": {"theta": 1e4}}, "theta: 100000.0 in A, 10000.0 in B"),
        ({"scaling": None}, {"scaling": {"factor": 2}}, "scaling: None in A, {'factor': 2}"),
        ({"scaling": {"factor": 2}}, {"scaling": None}, "scaling.factor: 2 in A, None"),
        ({"limit": [0, float("inf")]}, {"limit": [0, 1]}, "limit: [0, 'Infinity'] in A"),
    ],
)
def test_a_setting_that_differs_is_a_difference(diff, folder, a, b, named):
    result = diff(folder(config(**a)), folder(config(**b)))
    assert result.code == 1 and "different: 1 setting differs" in result.out
    assert f"config.json  {named}" in result.out
    assert diff(folder(config(**a)), folder(config(**b)), "--ignore", "config.json").code == 0


def test_settings_that_change_no_result_are_no_difference(diff, folder):
    a = config(transformers_version="4", dropout=0.1, id2label={"0": "a"}, eps=1)
    b = config(transformers_version="5", dropout=0.0, id2label={"0": "b"}, eps=1.0)
    assert diff(folder(a), folder(b)).code == 0
