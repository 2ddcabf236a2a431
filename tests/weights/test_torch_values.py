"""Values that a torch file keeps outside the dense tensors of its state dict."""

import collections
import io
import types

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from pytest_parity.checks.weights import weights
from pytest_parity.formats.opening import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

STATE = {"fc.weight": torch.arange(12.0).reshape(4, 3), "fc.bias": torch.arange(4.0)}
Stats = collections.namedtuple("Stats", "mean std")


@pytest.fixture
def saved(tmp_path):
    def save(value, **options):
        torch.save(value, path := tmp_path / f"{len(list(tmp_path.iterdir()))}.pt", **options)
        return path

    return save


def read(path):
    with open_checkpoint(path) as checkpoint:
        return {name: entry.values() for name, entry in checkpoint.entries.items()}


def tagged(tensor, **attributes):
    vars(tensor).update(attributes)
    return tensor


def module(**attributes):
    torch.manual_seed(0)
    return tagged(nn.Linear(2, 2), **attributes)


def beside(key, value):
    return {"model": STATE, key: value}


def inside(value):
    return {**STATE, "x": value}


# What to save for a matrix `w`, and how the name of the difference starts.
PLACES = {
    "array": (lambda w: inside(w.numpy()), "x"),
    "array of objects": (lambda w: inside(np.array([w.numpy(), None], object)), "x."),
    "masked array": (lambda w: inside(np.ma.array(w.numpy(), mask=np.eye(4))), "x."),
    "numpy scalar": (lambda w: inside(w.numpy()[0, 0]), "x"),
    "number": (lambda w: inside(w[0, 0].item()), "x"),
    "list": (lambda w: inside(w[0].tolist()), "x"),
    "bytes": (lambda w: inside(io.BytesIO(w.numpy().tobytes())), "x."),
    "named tuple": (lambda w: inside(Stats(w, 1)), "x.0"),
    "object": (lambda w: inside(types.SimpleNamespace(table=w)), "x.table"),
    "storage": (lambda w: inside(w.untyped_storage()), "x"),
    "blocks": (lambda w: inside(w.to_sparse_bsr((2, 2))), "x.bsr.values"),
    "nested": (lambda w: inside(torch.nested.nested_tensor([w, w[:2]])), "x."),
    "subclass": (lambda w: {"fc.weight": TwoTensor(torch.eye(4), w)}, "fc.weight.b"),
    "on a parameter": (lambda w: inside(tagged(nn.Parameter(torch.ones(2)), s=w)), "x.s"),
    "extra state": (lambda w: {"a": STATE["fc.bias"], "fc._extra_state": {"s": w}}, "fc._extra"),
    "on a module": (lambda w: module(table=w), "table"),
    "a module's setting": (lambda w: nn.LayerNorm(2, eps=w[0, 0].abs().item()), "eps"),
    "a module named like training": (
        lambda w: nn.ModuleDict({"net": module(), "sampler": nn.ParameterDict({"w": w})}),
        "sampler.w",
    ),
    "beside the model": (lambda w: beside("logit_scale", w), "logit_scale"),
    "beside it, by a name in it": (lambda w: {"model": {"w": torch.eye(2)}, "w": w}, "../w"),
    "statistics": (lambda w: beside("stats", {"max": w.numpy()}), "stats.max"),
    "a feature scaler": (lambda w: beside("scaler", {"mean": w}), "scaler.mean"),
    "a learned loss": (lambda w: beside("criterion", {"centres": w}), "criterion.centres"),
    "a layer named like a loss": (lambda w: beside("loss_net", {"weight": w}), "loss_net.weight"),
}


@pytest.mark.parametrize(("make", "name"), PLACES.values(), ids=PLACES)
def test_a_value_is_compared_wherever_it_is_kept(changed, saved, normal, make, name):
    first, second = normal(4, 4), normal(4, 4)
    assert changed(saved(make(first)), saved(make(first.clone()))) == []
    (found,) = changed(saved(make(first)), saved(make(second)))
    assert found.startswith(name)


@pytest.mark.parametrize("place", ["array", "numpy scalar", "number", "list", "statistics"])
def test_a_state_dict_in_memory_is_read_like_its_file(saved, normal, place):
    first, second = (PLACES[place][0](normal(4, 4)) for _ in range(2))
    assert weights(first, saved(first)).ok
    assert not weights(first, saved(second)).ok and not weights(first, second).ok


def test_the_state_of_a_run_is_only_noted(diff, normal):
    def checkpoint(step):
        optimizer = torch.optim.Adam((model := module()).parameters(), lr=0)
        model(normal(2)).sum().backward()
        optimizer.step()
        return {
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "opt_state": {"mu": {"dense": {"kernel": normal(2, 2)}}},
            "scaler": {"scale": 2.0**step},
            "rng_state": np.random.RandomState(step).get_state(),
            "global_step": step,
            "best_acc1": torch.tensor(step / 10),
            "train_losses": [0.5] * step,
        }

    result = diff(checkpoint(2), checkpoint(3))
    assert result.code == 0
    assert "not compared: optimizer, opt_state, rng_state, best_acc1" in result.out


def test_a_key_leaves_the_rest_out_and_a_star_takes_every_model(diff, normal):
    def checkpoint():
        return {"model": STATE, "ema": {"fc.weight": normal(4, 3)}, "optimizer": {0: normal(2)}}

    assert diff(checkpoint(), checkpoint(), "--key", "model").code == 0
    result = diff(checkpoint(), checkpoint(), "--key", "*")
    assert [name for name, tensor in result.tensors.items() if tensor["changed"]] == [
        "ema.fc.weight"
    ]


def test_a_modules_attributes_are_noted_against_its_state_dict(diff, changed, saved, normal):
    whole = saved(module(table=normal(3)))
    result = diff(whole, module().state_dict())
    assert result.code == 0 and "table" in result.pair["constants"]["only_a"]
    assert changed(whole, saved(module())) == ["table"]


ARRAYS = {
    "transposed": lambda w: w.T,
    "in another order": lambda w: w.reshape(2, 2, 3).transpose(1, 0, 2),
    "big-endian": lambda w: w.astype(">f4"),
    "empty": lambda w: w[:0],
    "flags": lambda w: w > 0,
    "bfloat16": lambda w: w.astype(ml_dtypes.bfloat16),
}


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 5}], ids=["default", "protocol 5"])
def test_arrays_have_numpys_values(saved, normal, options):
    arrays = {name: make(normal(4, 3).numpy()) for name, make in ARRAYS.items()}
    found = read(saved(arrays, **options))
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name].astype("f4"), array.astype("f4"), strict=True)


LAYOUTS = {
    "conjugate": lambda w: torch.complex(w, w + 1).conj(),
    "negative": lambda w: torch.complex(w, w + 1).conj().imag,
    "coo": lambda w: w.relu().to_sparse(),
    "coo by rows": lambda w: w.bfloat16().to_sparse(1),
    "coo with repeats": lambda w: torch.sparse_coo_tensor([[1, 1, 2]], w[0], (4,)),
    "csr": lambda w: w.relu().to_sparse_csr(),
    "csc": lambda w: w.relu().to_sparse_csc(),
    "quantised": lambda w: torch.quantize_per_tensor(w, 0.1, 128, torch.quint8),
    "by channel": lambda w: torch.quantize_per_channel(
        w, torch.tensor([0.1, 0.2, 0.3]), torch.tensor([1, 0, -2]), 1, torch.qint8
    ),
}


@pytest.mark.parametrize("make", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("zipped", [True, False])
def test_a_tensor_has_torchs_values_in_any_layout(saved, normal, make, zipped):
    tensor = make(normal(4, 3))
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    expected = (
        dense.resolve_conj().resolve_neg().to(torch.promote_types(dense.dtype, torch.float32))
    )
    found = read(saved({"w": tensor}, _use_new_zipfile_serialization=zipped))
    np.testing.assert_array_equal(found["w"], expected.numpy(), strict=True)


def test_a_conjugate_is_not_the_tensor(changed):
    z = torch.tensor([1 + 2j, 3 - 4j])
    assert changed({"w": z}, {"w": z.conj()}) == ["w"]


def test_a_vast_sparse_tensor_is_compared_by_its_parts(changed, saved):
    a, b = (torch.sparse_coo_tensor([[n], [5]], [1.0], (2**17, 2**17)) for n in (1, 2))
    assert changed(saved({"w": a}), saved({"w": b})) == ["w.indices.0"]


@pytest.mark.parametrize("layer", [nn.Linear, nn.LSTM])
@pytest.mark.parametrize("whole", [True, False], ids=["module", "state dict"])
def test_packed_weights_are_compared(changed, saved, seeded, layer, whole):
    def save(seed):
        model = torch.ao.quantization.quantize_dynamic(seeded(nn.Sequential(layer(4, 4)), seed))
        return saved(model if whole else model.state_dict())

    assert not changed(save(0), save(0)) and changed(save(0), save(1))


def test_what_torchscript_traced_as_a_constant_is_compared(changed, tmp_path, normal):
    class Net(nn.Module):
        def __init__(self, shift):
            super().__init__()
            self.fc, self.shift = module(), shift

        def forward(self, x):
            return self.fc(x) + self.shift

    for name in "ab":
        torch.jit.trace(Net(normal(2)), normal(2), check_trace=False).save(tmp_path / name)
    assert changed(tmp_path / "a", tmp_path / "a") == []
    assert changed(tmp_path / "a", tmp_path / "b") == ["CONSTANTS.0"]


@pytest.mark.parametrize(
    ("tensor", "why"),
    [
        (torch.ones(2, device="meta"), "no values"),
        (torch.ones(2).half().view(torch.chalf), "dtype"),
    ],
)
def test_a_tensor_that_cannot_be_read_is_never_the_same(diff, saved, tensor, why):
    path = saved(inside(tensor))
    result = diff(path, path)
    assert (result.code, result.json["same"], result.pair["differs"]) == (2, False, False)
    assert "cannot tell: 1 could not be read" in result.out and why in result.out
    assert "'x' was not compared" in result.err and "--ignore" in result.err
    assert diff(path, path, "--ignore", "x").code == diff(path, path, "--include", "fc").code == 0
    assert diff(path, inside(tensor) | {"fc.bias": torch.ones(4)}).code == 1
    assert not weights(path, path).ok and weights(path, path, ignore="x").ok


def test_a_module_in_a_state_dict_is_not_passed_over():
    check = weights(inside(module()), inside(module()))
    assert check.verdict == "unsure" and not check
    assert "'x' was not compared: it is a Linear" in check.gaps[0].message


def save_distributed(folder, state, shards=2):
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, thread_count=shards), no_dist=True)
    return folder


def test_a_distributed_checkpoint_is_read_whole_or_by_shard(changed, diff, tmp_path, normal):
    def save(name, w):
        state = {"model": {**STATE, "m": w, "n": w.numpy()}, "optim": {"m": normal(3)}, "step": 1}
        return save_distributed(tmp_path / name, state, shards=1)

    a, same, b = save("a", w := normal(4, 4)), save("same", w), save("b", normal(4, 4))
    assert changed(a, same) == changed(a, {**STATE, "m": w, "n": w}) == []
    assert changed(a, b) == changed(a / "__0_0.distcp", b / "__0_0.distcp") == ["m", "n"]
    (a / ".metadata").unlink()
    for source in (a, a / "__0_0.distcp"):
        result = diff(source, source)
        assert result.code == 2 and ".metadata" in result.err


class Halves(torch.Tensor):
    """Saved in two chunks, as two ranks would save it."""

    def chunks(self):
        sizes = torch.Size((len(self) // 2, self.shape[1]))
        corners = (torch.Size((row, 0)) for row in (0, sizes[0]))
        return [dcp.ChunkStorageMetadata(corner, sizes) for corner in corners]

    __create_chunk_list__ = chunks

    def __create_write_items__(self, name, _):
        properties = dcp.metadata.TensorProperties(self.dtype)
        return [
            dcp.WriteItem(
                dcp.metadata.MetadataIndex(name, chunk.offsets),
                dcp.planner.WriteItemType.SHARD,
                tensor_data=dcp.planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.chunks()
        ]

    def __get_tensor_shard__(self, index):
        return self.as_subclass(torch.Tensor)[index.offset[0] :][: len(self) // 2]


def test_the_chunks_of_a_tensor_are_joined(tmp_path, normal, diff):
    w = normal(6, 3)
    folder = save_distributed(tmp_path / "d", {"w": w.as_subclass(Halves)})
    np.testing.assert_array_equal(read(folder)["w"], w.numpy())
    halves = read(folder / "__0_0.distcp") | read(folder / "__0_1.distcp")
    np.testing.assert_array_equal(np.concatenate([halves["w@0,0"], halves["w@3,0"]]), w.numpy())
    (folder / "__0_1.distcp").unlink()
    assert "its shard __0_1.distcp is missing" in diff(folder, folder).err


def test_mangled_files_with_such_values_read_or_are_refused(saved, normal, mangle):
    layouts = {name: make(normal(4, 3)) for name, make in LAYOUTS.items()}
    arrays = {name: make(normal(4, 3).numpy()) for name, make in ARRAYS.items()}
    mangle(saved(layouts), saved(arrays), saved(module(table=normal(2), sizes=[0.5, 2])))
