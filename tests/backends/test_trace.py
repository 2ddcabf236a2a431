"""`trace:DIR`: a runtime that left nothing but its tensors."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F
from transformers import LlamaConfig, LlamaForCausalLM

from pytest_parity import Parity, UsageError, load
from tests.localize.ports import seeded

WIDTH, HEADS, DEPTH = 48, 4, 3
CONFIG = LlamaConfig(
    vocab_size=90,
    hidden_size=WIDTH,
    intermediate_size=72,
    num_hidden_layers=DEPTH,
    num_attention_heads=HEADS,
    initializer_range=0.1,
)
MODEL = seeded(LlamaForCausalLM, CONFIG)
IDS = torch.tensor([[5, 17, 3, 80, 41, 9, 66, 2, 33]])


def runtime(fault=None, dtype=torch.float32, ids=IDS):
    """Llama as a C program has it: no batch, its own names, and tensors that no module shows."""
    weights = copy.deepcopy(MODEL).to(dtype).state_dict()
    tensors = {}

    def put(name, x):
        tensors[f"{len(tensors)}_{name}"] = x
        return x

    def norm(x, name, epsilon=1e-6):
        return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weights[f"{name}.weight"]

    def rope(x):
        x, size = x.unflatten(-1, (HEADS, -1)).transpose(0, 1), WIDTH // HEADS
        angles = torch.arange(x.shape[1])[:, None] * 1e4 ** (-torch.arange(0, size, 2) / size)
        cos, sin, (a, b) = angles.cos().to(dtype), angles.sin().to(dtype), x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    x = put("embd", weights["model.embed_tokens.weight"][ids[0]] * (2 if fault == "embd" else 1))
    for n in range(DEPTH):
        at, wrong = f"model.layers.{n}", fault if n == 1 else None

        def product(x, name, at=at, wrong=wrong):
            weight = weights[f"{at}.{name}_proj.weight"]
            return (
                x
                @ (weight if wrong == name else weight.T)
                * (1.3 if wrong == f"{name} gain" else 1)
            )

        h = put(f"norm-{n}", norm(x, f"{at}.input_layernorm", 1e-3 if wrong == "epsilon" else 1e-6))
        q, k, v = (put(f"{each}cur-{n}", product(h, f"self_attn.{each}")) for each in "qkv")
        q, k, v = put(f"qrope-{n}", rope(q)), rope(k), v.unflatten(-1, (HEADS, -1)).transpose(0, 1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=wrong != "mask")
        mixed = put(f"kqv-{n}", mixed.transpose(0, 1).flatten(1))
        x = put(f"ffn_inp-{n}", x + product(mixed, "self_attn.o"))
        h = norm(x, f"{at}.post_attention_layernorm")
        gate = put(f"gate-{n}", product(h, "mlp.gate"))
        gate = put(f"act-{n}", F.gelu(gate) if wrong == "gelu" else F.silu(gate))
        x = put(f"out-{n}", x + product(gate * product(h, "mlp.up"), "mlp.down"))
    put("logits", norm(x, "model.norm") @ weights["lm_head.weight"].T)
    return tensors


@pytest.fixture
def dump(tmp_path):
    def save(tensors):
        for name, tensor in tensors.items():
            np.save(tmp_path / name, tensor.float().numpy())
        return load(f"trace:{tmp_path}")

    return save


def logits(model, ids):
    return model(ids).logits


def bisect(trace, as_reference=False):
    if as_reference:
        return Parity().bisect(trace, MODEL, inputs=IDS, cand_call=logits)
    return Parity().bisect(MODEL, trace, inputs=IDS, ref_call=logits)


@pytest.mark.parametrize("as_reference", [False, True])
def test_a_right_dump_passes_and_names_what_has_no_counterpart(dump, as_reference):
    check = bisect(dump(runtime()), as_reference)
    assert check and not check.caveats, str(check)
    assert "5_qrope-0" in check.notes[0] and len(check.places) > 20


@pytest.mark.parametrize(
    ("fault", "place", "module", "cause"),
    [
        ("embd", "0_embd", "model.embed_tokens", "scale"),
        ("epsilon", "11_norm-1", "model.layers.1.input_layernorm", "norm-epsilon"),
        ("self_attn.q", "12_qcur-1", "model.layers.1.self_attn.q_proj", "unknown"),
        ("self_attn.k gain", "13_kcur-1", "model.layers.1.self_attn.k_proj", "scale"),
        ("mask", "16_kqv-1", "model.layers.1.self_attn", None),
        ("gelu", "19_act-1", "model.layers.1.mlp.act_fn", "activation"),
        ("mlp.down gain", "20_out-1", "model.layers.1", "scale"),
    ],
)
def test_one_fault_is_one_finding_at_the_first_wrong_tensor(dump, fault, place, module, cause):
    trace = dump(runtime(fault))
    check = bisect(trace)
    (finding,) = check.findings
    assert (finding.candidate, finding.reference) == (place, module), str(check)
    assert cause in (None, finding.cause) and finding.confirmed == (finding.cause != "unknown")
    assert "later places may inherit" in " ".join(finding.details) and not finding.inputs_agree
    (finding,) = bisect(trace, as_reference=True).findings
    assert (finding.reference, finding.candidate) == (place, module)


def test_names_need_only_sort_and_a_few_flat_tensors_will_do(dump):
    tensors = [t for name, t in runtime("gelu").items() if "out" in name or "logits" in name]
    check = bisect(dump({f"t{5 * n}": tensor.flatten() for n, tensor in enumerate(tensors)}))
    assert [(f.candidate, f.reference) for f in check.findings] == [("t5", "model.layers.1")]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_are_told_by_the_values_and_count_as_noise(dump, dtype):
    check = bisect(dump(runtime(dtype=dtype)))
    assert check and f"below {str(dtype).removeprefix('torch.')} noise" in check.caveats[0], str(
        check
    )
    check = bisect(dump(runtime("self_attn.k gain", dtype)))
    assert [finding.candidate for finding in check.findings] == ["13_kcur-1"]


def test_one_safetensors_file_and_two_dumps(tmp_path):
    for name, fault in (("right", None), ("wrong", "gelu")):
        tensors = {key: t.contiguous().clone() for key, t in runtime(fault).items()}
        save_file(tensors, tmp_path / f"{name}.safetensors")
    right, wrong = (load(f"trace:{tmp_path / name}.safetensors") for name in ("right", "wrong"))
    assert bisect(right)
    assert [finding.candidate for finding in Parity().bisect(right, wrong).findings] == ["19_act-1"]


def test_a_nan_is_placed(dump):
    tensors = runtime()
    for name in [*tensors][18:]:
        tensors[name][2, 3] = torch.nan
    (finding,) = bisect(dump(tensors)).findings
    assert (finding.candidate, finding.cause) == ("18_gate-1", "non-finite")


def test_a_dump_of_other_inputs_says_so(dump):
    (finding,) = bisect(dump(runtime(ids=IDS + 1))).findings
    assert finding.cause == "error" and "the same inputs" in finding.message


def test_a_bad_folder_gives_the_cause(tmp_path):
    with pytest.raises(UsageError, match="there is no file"):
        load(f"trace:{tmp_path / 'none'}")
    with pytest.raises(UsageError, match=r"holds no tensor; save each one"):
        load(f"trace:{tmp_path}")
    (tmp_path / "1.bin").write_bytes(b"raw")
    with pytest.raises(UsageError, match=r"holds no tensor, only 1\.bin"):
        load(f"trace:{tmp_path}")
    np.save(tmp_path / "2.npy", np.ones(9))
    with pytest.warns(UserWarning, match=r"not 1\.bin"):
        load(f"trace:{tmp_path}")
    (tmp_path / "3.npy").write_bytes((tmp_path / "2.npy").read_bytes()[:-4])
    with pytest.raises(UsageError, match=r"cannot read .*3\.npy"):
        load(f"trace:{tmp_path}")


@pytest.mark.parametrize("as_reference", [False, True])
@pytest.mark.parametrize("flat", [False, True])
def test_the_output_may_have_a_layout_of_its_own(dump, flat, as_reference):
    *_, (name, output) = (tensors := runtime()).items()
    tensors[name] = output.T.flatten() if flat else output.T
    assert (check := bisect(dump(tensors), as_reference)), str(check)


def test_rows_of_a_16_bit_table_do_not_make_it_a_16_bit_run(dump):
    model = copy.deepcopy(MODEL).bfloat16().float()
    with torch.no_grad():
        tensors = {"0": model.model.embed_tokens(IDS), "1": logits(model, IDS) * 1.002}
    assert not Parity().bisect(model, dump(tensors), inputs=IDS, ref_call=logits)


@pytest.mark.parametrize("shift", range(3))
def test_a_16_bit_dump_agrees_with_a_16_bit_model(dump, shift):
    trace = dump(runtime(dtype=torch.bfloat16, ids=IDS + shift))
    model = copy.deepcopy(MODEL).bfloat16()
    assert (check := Parity().bisect(trace, model, inputs=IDS + shift, cand_call=logits)), str(
        check
    )


@pytest.mark.parametrize("factor", [torch.nan, -3.0])
def test_a_wrong_tensor_that_nothing_follows_from_is_a_caveat(dump, factor):
    tensors = runtime()
    tensors["12_qcur-1"] *= factor
    (caveat,) = bisect(dump(tensors)).caveats
    assert "unlike the reference's" in caveat and "12_qcur-1" in caveat


def test_an_activation_is_named_with_the_dump_as_the_reference(dump):
    (finding,) = bisect(dump(runtime("gelu")), as_reference=True).findings
    assert (finding.cause, finding.confirmed) == ("activation", True)
