import copy

import pytest
import torch
from safetensors.torch import save_model
from torch import nn

from pytest_parity import UsageError
from pytest_parity.checks.weights import weights


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 8)
        self.query, self.key = nn.Linear(8, 8), nn.Linear(8, 8)
        self.gru = nn.GRU(8, 6)
        self.norm = nn.BatchNorm1d(6)
        self.head = nn.Linear(8, 50, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("angles", torch.linspace(0, 1, 5), persistent=False)


@pytest.fixture
def net(seeded):
    return seeded(Net())


def found(check):
    return [(finding.reference, finding.candidate, finding.cause) for finding in check.findings]


def test_a_model_equals_its_copy_its_state_dict_and_its_files(net, tmp_path):
    torch.save({"state_dict": nn.DataParallel(net).state_dict()}, tmp_path / "a.ckpt")
    save_model(net, tmp_path / "model.safetensors")
    for other in (copy.deepcopy(net), net.state_dict(), tmp_path / "a.ckpt", str(tmp_path)):
        for check in (weights(net, other), weights(other, net)):
            assert check.ok and len(check.rows) >= 15
            assert {row.allowed.source for row in check.rows} == {"exact"}
    assert "angles" in " ".join(weights(net, tmp_path).notes)


def test_a_layer_under_two_names_and_a_spectral_norms_state(seeded):
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    model = seeded(nn.Sequential(layer, layer))
    assert weights(model, model.state_dict()).ok
    port = copy.deepcopy(model)
    port[0].parametrizations.weight[0]._u[0] += 1
    assert [finding.cause for finding in weights(model, port).findings] == ["buffer-differs"]


def one_row(w):
    w[17, 3] += 1e-6
    return w


def swap_gates(w):
    return torch.cat([w[6:12], w[:6], w[12:]])


FAULTS = [
    ("query.weight", lambda w: w.T, "weight-transposed", "transposed"),
    ("gru.weight_ih_l0", lambda w: w.T.reshape(18, 8), "weight-transposed", "reshaped"),
    ("gru.weight_hh_l0", swap_gates, "weight-permuted", "order 1, 0, 2"),
    ("key.weight", lambda w: w[[0, 2, 4, 6, 1, 3, 5, 7]], "weight-permuted", "0, 2, 4, 6, 1"),
    ("query.weight", lambda w: w / 8**0.5, "scale", "times 0.353553"),
    ("norm.weight", lambda w: w + 1, "offset", "plus 1"),
    ("key.weight", lambda w: w.bfloat16().float(), "precision", "bfloat16"),
    ("embed.weight", one_row, "weight-differs", "only row 17 of 50"),
    ("key.bias", torch.zeros_like, "weight-differs", "all 0"),
    ("norm.running_var", torch.ones_like, "buffer-differs", "all 1"),
    ("angles", lambda w: w**2, "buffer-differs", "1 to 3"),
]  # fmt: skip


@pytest.mark.parametrize(("name", "fault", "cause", "text"), FAULTS)
def test_each_fault_is_named(net, name, fault, cause, text):
    port = copy.deepcopy(net)
    tensor = dict([*port.named_parameters(), *port.named_buffers()])[name].data
    tensor.copy_(fault(tensor.clone()))
    check = weights(net, port, ignore="head")
    assert found(check) == [(name, name, cause)] and not check.ok
    assert check.findings[0].confirmed and text in check.findings[0].message


def test_swapped_layers_are_not_taken_for_renamed_ones(net):
    port = copy.deepcopy(net)
    port.query, port.key = port.key, port.query
    renamed = {
        n.replace("query", "wq").replace("key", "wk"): v for n, v in port.state_dict().items()
    }
    for other in (port, renamed):
        check = weights(net, other)
        assert len(check.findings) == 4
        assert "equals the reference's key.weight" in check.findings[0].message


def test_a_square_matrix_must_follow_the_layout_of_the_others(normal):
    ref = {"a.weight": normal(8, 8), "b.weight": normal(8, 12)}
    a, b = ref.values()
    assert weights(ref, {"x.kernel": a, "y.kernel": b}).ok
    assert weights(ref, {"x.kernel": a.T, "y.kernel": b.T}).ok
    for port in ({"x.kernel": a, "y.kernel": b.T}, {"x.kernel": a.T, "y.kernel": b}):
        assert found(weights(ref, port)) == [("a.weight", "x.kernel", "weight-transposed")]
    check = weights(ref, {"a.weight": a, "b.weight": b.T})
    assert found(check) == [("b.weight", "b.weight", "weight-transposed")]


def test_dtype_shape_structure_and_nan(normal):
    ref = {
        "a": normal(4).half().float(),
        "b": normal(4, 1),
        "c": normal(5),
        "n": torch.tensor([torch.nan]),
    }
    port = {"a": ref["a"].half(), "b": ref["b"][:, 0], "d": normal(6), "n": ref["n"]}
    assert found(weights(ref, port, atol=1)) == [
        ("a", "a", "dtype"),
        ("b", "b", "shape"),
        ("n", "n", "non-finite"),
        ("c", None, "structure"),
        (None, "d", "structure"),
    ]


def test_a_given_tolerance_is_what_is_checked():
    ref, port = {"w": torch.tensor([1.0, 100])}, {"w": torch.tensor([1.0, 100.5])}
    assert weights(ref, port, atol=0.5).ok and weights(ref, port, rtol=0.006).ok
    assert not weights(ref, port, atol=0.4).ok and not weights(ref, port, rtol=0.004).ok


def test_it_never_passes_vacuously(net):
    assert not weights(net, net, ignore="*").ok
    assert not weights({"w": torch.zeros(0)}, {"w": torch.zeros(0)}).ok
    assert not weights(
        {"num_batches_tracked": torch.tensor(1)}, {"w": torch.ones(2)}, ignore="w"
    ).ok
    for nothing in ({}, {"epoch": 3}, nn.ReLU(), None, net.parameters(), "missing.pt"):
        with pytest.raises(UsageError):
            weights(nothing, nothing)


def test_a_lone_buffer_of_one_number_is_only_noted_unless_a_file_lost_it():
    original, port = nn.Linear(3, 3), nn.Linear(3, 3)
    port.load_state_dict(original.state_dict())
    original.register_buffer("steps", torch.tensor([3.0]))
    check = weights(original, port)
    assert check.ok and "only the reference keeps such buffers: steps" in str(check)
    assert not weights(original, port.state_dict()).ok
    original.register_buffer("mean", torch.zeros(3))
    assert not weights(original, port).ok


def test_keys_and_rules(normal):
    both = {"model": {"w": (w := normal(4))}, "model_ema": {"w": normal(4)}}
    with pytest.raises(UsageError, match="key='model'"):
        weights(both, both)
    assert weights(both, {"w": w}, key="model").ok
    assert not weights(both, both, key=("model", "model_ema")).ok
    assert weights({"w": w}, {"v": w + 1}, rules={"v": ("w", lambda w: w + 1)}).ok
    assert not weights({"w": w}, {"v": w + 1}, rules={"v": "w"}).ok


@pytest.mark.slow
def test_fairseq_in_its_own_interpreter_against_transformers():
    from fixtures import wav2vec2
    from pytest_parity import load

    wav2vec2.build()
    reference = load(f"fairseq:{wav2vec2.FINETUNED}", python=wav2vec2.FAIRSEQ_PYTHON)
    port = wav2vec2.load_hub_model()
    weight = port.wav2vec2.encoder.layers[7].attention.v_proj.weight
    weight.data = weight.data.T.contiguous()
    check = weights(reference, port)
    assert len(check.rows) == 213
    assert found(check) == [
        (
            "w2v_encoder.w2v_model.encoder.layers.7.self_attn.v_proj.weight",
            "wav2vec2.encoder.layers.7.attention.v_proj.weight",
            "weight-transposed",
        )
    ]
