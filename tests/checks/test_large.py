"""Models that are offloaded, mapped from their files, or cut to their first blocks."""

import ctypes
from pathlib import Path

import pytest
import torch
import transformers

from pytest_parity import Parity, UsageError, load
from pytest_parity.cli import main
from pytest_parity.core import memory

pytestmark = pytest.mark.slow

IDS = torch.arange(3, 15)[None]
WRONG = "model.layers.2.mlp.up_proj"


def saved(folder, change=lambda model: None):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.Qwen2Config(
        vocab_size=4096,
        num_hidden_layers=3,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        **sizes,
    )
    model = transformers.Qwen2ForCausalLM(config)
    change(model)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("right"))


@pytest.fixture(scope="module")
def wrong(tmp_path_factory):
    def change(model):
        model.get_submodule(WRONG).weight.data[5] *= 1.02

    return saved(tmp_path_factory.mktemp("wrong"), change)


def offloaded(folder, scratch, **options):
    where = {"model.rotary_emb": "cpu", "model.norm": "cpu"}
    where |= dict.fromkeys(["model.embed_tokens", "model.layers", "lm_head"], "disk")
    return load(f"hf:{folder}", device_map=where, offload_folder=str(scratch), **options)


def bisect(reference, candidate):
    calls = dict.fromkeys(["ref_call", "cand_call"], lambda model, ids: model(ids).logits)
    return Parity().bisect(reference, candidate, inputs=IDS, **calls)


def test_an_offloaded_weight_is_read_and_named(right, wrong, tmp_path):
    reference, candidate = offloaded(right, tmp_path / "a"), offloaded(wrong, tmp_path / "b")
    assert all(Parity().check(reference, offloaded(right, tmp_path / "c"), budget=0))
    search, weights = Parity().check(reference, candidate, budget=0)
    [finding] = search.findings
    assert (finding.candidate, finding.cause, finding.confirmed) == (WRONG, "weight-differs", True)
    assert [finding.candidate for finding in weights.findings] == [f"{WRONG}.weight"]
    assert candidate.get_submodule(WRONG).weight.is_meta


def test_an_offloaded_reference_is_rounded_for_a_16_bit_port_and_left_as_it_was(right, tmp_path):
    reference = offloaded(right, tmp_path)
    before = reference(IDS).logits
    check = bisect(reference, load(f"hf:{right}", dtype="bfloat16"))
    assert check and not check.caveats, str(check)
    faint = load(f"hf:{right}", dtype="bfloat16", rms_norm_eps=2e-6)
    assert bisect(reference, faint).findings[0].cause == "norm-epsilon"
    assert torch.equal(reference(IDS).logits, before)


def test_gradients_refuses_offloaded_weights(right, tmp_path):
    losses = dict.fromkeys(["ref_loss", "cand_loss"], lambda m, ids: m(ids, labels=ids).loss)
    with pytest.raises(UsageError, match="offloaded weight has no gradient"):
        Parity().gradients(load(f"hf:{right}"), offloaded(right, tmp_path), inputs=IDS, **losses)


def test_a_mapped_weight_is_never_written_to(right):
    reference = load(f"hf:{right}")
    table, libc = reference.lm_head.weight, ctypes.CDLL(None)
    inner = ctypes.c_void_p((table.data_ptr() | 0xFFFF) + 1), ctypes.c_size_t(1 << 16)
    assert libc.mprotect(*inner, 1) == 0  # a write would now end the process
    try:
        check = bisect(reference, load(f"hf:{right}", dtype="bfloat16"))
    finally:
        libc.mprotect(*inner, 3)
    assert check and not check.caveats


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="only Linux tells its memory")
def test_a_model_of_which_two_would_not_fit_moves_to_a_file(right, wrong, monkeypatch):
    held = iter([0, 8 << 30, 0] * 2)
    monkeypatch.setattr(memory, "held", lambda: next(held))
    monkeypatch.setattr(memory, "available", lambda: 4 << 30)
    with pytest.warns(UserWarning, match="two would not fit in memory"):
        reference, candidate = (load(f"hf:{each}", dtype="float64") for each in (right, wrong))
    at = reference.lm_head.weight.data_ptr()
    maps = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    [place] = (m for m in maps if at in range(*(int(end, 16) for end in m[0].split("-"))))
    assert place[-1] == "(deleted)"
    assert bisect(reference, candidate).findings[0].candidate == WRONG


def test_layers_checks_the_first_blocks_and_says_so(right, wrong, capsys):
    def check(*flags):
        code = main(["check", str(right), str(wrong), "--budget", "0", *flags])
        return code, " ".join("".join(capsys.readouterr()).split())

    code, said = check("--layers", "2")
    assert code == 2 and said.startswith("UNSURE") and "--accept layers" in said
    assert check("--layers", "2", "--accept", "layers")[0] == 0
    assert "only the first 2 of 3 blocks" in said and "layers.2" not in said
    assert check("--layers", "3")[0] == 1
    code, said = check("--layers", "1", "--candidate-option", "rms_norm_eps=1e-4")
    assert code == 1 and "set rms_norm_eps=1e-06" in said
    code, said = check("--layers", "0")
    assert code == 2 and "give 1 or more" in said
    assert main(["check", str(right), f"mlx:{right}", "--layers", "1"]) == 2
