"""GGUF files that llama.cpp's own tools made of tiny seeded models, run on llama.cpp."""

import json
import os
import shutil
import signal
import subprocess
from functools import cache

import numpy as np
import pytest
import torch

from fixtures import gguf_files
from fixtures.gguf_files import LLAMA, unpermuted, with_metadata, with_rows
from pytest_parity import Parity, load, transfer
from pytest_parity.cli import main
from pytest_parity.errors import UsageError, WorkerError
from pytest_parity.sides.proxy import remote_of

pytestmark = pytest.mark.slow

IDS = np.random.default_rng(0).integers(10, 49152, (2, 12))
EPSILON, BASE = "llama.attention.layer_norm_rms_epsilon", "llama.rope.freq_base"
ARCHITECTURES = {
    "llama": {"rope_theta": 100_000.0, "rms_norm_eps": 1e-5, "tie_word_embeddings": True},
    "starcoder2": {},  # biases, layer norms, and a GELU that ggml looks up in a table
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    | {"head_dim": 64, "norm_topk_prob": True},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    gguf_files.tiny(folder, ARCHITECTURES)
    return folder


@cache
def file(folder, kind="F32", name="llama"):
    exact = folder / f"{name}.gguf"
    return exact if kind == "F32" else gguf_files.quantised(exact, kind)


@pytest.fixture(scope="module")
def reference(folder):
    return load(f"hf:{folder / 'llama'}")


def port(path, **options):
    return load(f"gguf:{path}", python=LLAMA, **options)


def logits(model, ids):
    return model(ids).logits


def bisect(reference, candidate, **options):
    return Parity().bisect(reference, candidate, inputs=IDS, ref_call=logits, **options)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("llama", kind) for kind in ("F32", "F16", "Q4_K_M")),
        ("starcoder2", "Q4_0"),
        ("qwen3_moe", "Q8_0"),
    ],
)
def test_a_correct_file_agrees_to_the_rounding_of_float32(folder, name, kind):
    model = load(f"hf:{folder / name}")
    before = {key: value.clone() for key, value in model.state_dict().items()}
    check = bisect(model, port(file(folder, kind, name)))
    assert check, str(check)
    assert check.rows[0].max < 1e-4
    assert {"blk.0.attn_q", "blk.1.ffn_norm"} <= {place.candidate for place in check.places}
    said = " ".join(check.quantisation)
    assert "llama.cpp's defaults" in said
    assert ("mean KL" in said.partition("defaults")[0]) == ("added by" in said) == (kind != "F32")
    assert all(torch.equal(before[key], value) for key, value in model.state_dict().items())


def test_the_cost_is_that_of_plain_runs(folder, reference):
    candidate = port(file(folder, "Q4_K_M"))
    with torch.no_grad():
        expected = logits(reference, torch.tensor(IDS)).log_softmax(-1)
    actual = torch.tensor(candidate(IDS)).log_softmax(-1)
    kl = (expected.exp() * (expected - actual)).sum(-1).mean()
    same = (expected.argmax(-1) == actual.argmax(-1)).sum()
    cost = bisect(reference, candidate).quantisation[1]
    assert f"KL of {kl:.1e}, and top-1 agreement at {same} of 24" in cost


def test_a_reference_in_bfloat16_keeps_its_weights_and_their_tie(folder, tmp_path):
    model = load(f"hf:{folder / 'llama'}", dtype="bfloat16")
    rounded = load(f"hf:{folder / 'llama'}", dtype="bfloat16").float()
    candidate = port(file(folder))
    transfer(rounded, candidate)
    assert bisect(model, candidate).rows[0].max < 1e-4
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("key", "wrong", "right", "cause", "place"),
    [
        (BASE, 1e4, 1e5, "rope", "blk.0.kqv_out"),
        (EPSILON, 1e-6, 1e-5, "norm-epsilon", "blk.0.attn_norm"),
    ],
)
def test_a_wrong_setting_in_a_quantised_file_is_named_by_its_key(
    folder, reference, tmp_path, key, wrong, right, cause, place
):
    path = with_metadata(file(folder, "Q8_0"), tmp_path / "wrong.gguf", key, wrong)
    check = bisect(reference, port(path))
    first = check.findings[0]
    assert (first.candidate, first.cause, first.confirmed) == (place, cause, True)
    assert first.setting == (key, right)
    assert f"set {key}=" in str(check)
    assert bisect(reference, port(path, **{key: right}))


def test_unpermuted_queries_and_keys_are_named(folder, reference, tmp_path):
    path = with_rows(file(folder, "Q8_0"), tmp_path / "wrong.gguf", unpermuted)
    check = bisect(reference, port(path))
    assert {(f.candidate, f.cause, f.confirmed) for f in check.findings} == {
        (f"blk.{n}.attn_{role}", "weight-permuted", True) for n in (0, 1) for role in "qk"
    }


def scaled(rows):
    """The first two bytes of a block of Q4_0 are its scale."""
    blocks = rows.reshape(-1, 18)
    blocks[:, :2] = (blocks[:, :2].copy().view(np.float16) * 1.03).view(np.uint8)
    return blocks.reshape(rows.shape)


def one_block(rows):
    rows[7, 2:18] = rows[8, 2:18]
    return rows


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("blk.1.ffn_up.weight", scaled),
        ("blk.1.ffn_up.weight", one_block),
        ("blk.0.attn_v.weight", lambda rows: np.roll(rows, 18, axis=1)),
        ("token_embd.weight", lambda rows: rows[[1, 0, *range(2, len(rows))]]),  # which IDS lack
    ],
)
def test_a_wrong_weight_does_not_pass_for_a_rounding(folder, reference, tmp_path, name, change):
    def changed(each, rows):
        return change(rows) if each == name else None

    path = with_rows(file(folder, "Q4_0"), tmp_path / "wrong.gguf", changed)
    [finding] = bisect(reference, port(path)).findings[:1]
    assert (finding.candidate, finding.cause) == (name, "weight-differs")


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K_M"])
def test_fine_tuning_far_under_a_step_does_not_pass(folder, kind):
    tuned = load(f"hf:{folder / 'llama'}")
    weight = tuned.model.layers[1].self_attn.q_proj.weight
    weight.data += 0.01 * weight.std() * torch.randn(weight.shape, generator=torch.manual_seed(0))
    [finding] = bisect(tuned, port(file(folder, kind))).findings
    assert (finding.candidate, finding.cause) == ("blk.1.attn_q.weight", "weight-differs")


def test_one_expert_of_a_fused_stack_is_compared(folder, tmp_path):
    def dead(name, experts):
        return (
            experts * [[[1]], [[0]], [[1]], [[1]]] if name == "blk.1.ffn_up_exps.weight" else None
        )

    model, path = load(f"hf:{folder / 'qwen3_moe'}"), file(folder, name="qwen3_moe")
    assert Parity().weights(model, port(path))
    check = Parity().weights(model, port(with_rows(path, tmp_path / "m.gguf", dead)))
    assert [(f.candidate, f.cause) for f in check.findings] == [
        ("blk.1.ffn_up_exps.weight", "weight-differs")
    ]


def test_an_importance_matrix_is_a_gap(folder, reference, tmp_path):
    (text := tmp_path / "text.txt").write_text("The channels that matter are kept. " * 40)
    tool, matrix = LLAMA / "bin" / "llama-imatrix", tmp_path / "matrix.gguf"
    command = [tool, "-m", file(folder), "-f", text, "-o", matrix, "-c", "64", "--no-ppl"]
    subprocess.run(command, check=True, capture_output=True)
    candidate = port(gguf_files.quantised(file(folder), "Q2_K", "--imatrix", matrix))
    check = bisect(reference, candidate)
    assert check and "importance matrix" in check.caveats[0]
    first, *_ = Parity().check(reference, candidate, budget=0)
    assert first.verdict == "unsure" and [gap.name for gap in first.gaps] == ["rounding"]


def test_a_tolerance_is_for_the_port_as_it_is(folder, reference):
    candidate = port(file(folder, "Q8_0"))
    assert not bisect(reference, candidate, atol=1e-3)
    assert bisect(reference, candidate, atol=1.0).quantisation


def test_what_a_file_cannot_do_is_refused(folder, reference):
    with pytest.raises(UsageError, match="cannot differentiate"):
        Parity().gradients(
            reference,
            port(file(folder)),
            inputs=IDS,
            ref_loss=lambda m, ids: logits(m, ids).sum(),
            cand_loss="py:numpy:sum",
        )


def test_a_file_agrees_with_itself_in_a_batch_and_after_a_copy(folder):
    candidate, path = port(file(folder)), file(folder)
    with Parity() as parity:
        parity.invariance(candidate, inputs=IDS)
        parity.roundtrip(
            candidate,
            lambda _, to: shutil.copy(path, to),
            lambda at: port(f"{at}/{path.name}"),
            inputs=IDS,
        )


def test_two_files_are_compared_with_each_other(folder, tmp_path):
    path = file(folder, "Q8_0")
    assert Parity().bisect(port(path), port(path), inputs=IDS)
    other = port(path, **{BASE: 1e4})
    assert Parity().bisect(port(path), other, inputs=IDS).findings[0].candidate == "blk.0.Qcur"


def test_stage_probe_decode_and_tokenizers(folder, reference):
    def step(tokens):
        return logits(reference, tokens)[:, -1]

    for options in ({}, {BASE: 1e4}):
        candidate, parity = port(file(folder, "Q8_0"), **options), Parity()
        parity.inputs(IDS)
        parity.stage("logits", lambda ids: logits(reference, ids), candidate)
        parity.probe(reference, candidate, ref_call=logits, budget=20)
        parity.decode(step, candidate.step, torch.tensor(IDS), steps=4)
        assert [check.ok for check in parity.checks] == [not options] * 3, parity.report()
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "llama" / "tokenizer.json"))
    assert Parity().tokenizers(tokenizer, candidate)
    assert not Parity().tokenizers("distilbert/distilgpt2", candidate)


def test_parity_check_takes_a_bare_file(folder, capsys):
    sides = [str(folder / "llama"), str(file(folder, "Q8_0")), "--candidate-python", str(LLAMA)]
    assert main(["check", *sides, "--budget", "12"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "departs from the reference's tokenizer.json" in said
    assert all(word in said for word in ("decode", "weights", "quantising costs"))


def test_weights_see_through_the_names_and_the_order_of_rows(folder, reference, tmp_path, capsys):
    path = file(folder)
    assert Parity().weights(reference, port(path))
    assert main(["diff", str(folder / "llama"), str(path)]) == 0

    wrong = with_rows(path, tmp_path / "wrong.gguf", unpermuted)
    assert not Parity().weights(reference, port(wrong))
    assert Parity().weights(folder / "llama", wrong).findings[0].cause == "weight-permuted"
    wrong, report = with_metadata(path, wrong, BASE, 1e4), tmp_path / "diff.json"
    assert main(["diff", str(folder / "llama"), str(wrong), "--json", str(report)]) == 1
    assert json.loads(report.read_text())["pairs"][0]["settings"][0]["name"] == BASE


def test_exchanged_weights_of_one_shape_show_between_files(folder, tmp_path):
    held = {each.name: each.data for each in gguf_files.reader(file(folder)).tensors}
    other = {
        "blk.0.ffn_up.weight": "blk.0.ffn_gate.weight",
        "blk.0.ffn_gate.weight": "blk.0.ffn_up.weight",
    }
    path = with_rows(file(folder), tmp_path / "w.gguf", lambda name, _: held.get(other.get(name)))
    assert {f.candidate for f in Parity().weights(folder / "llama", path).findings} == set(other)


def test_a_file_in_shards_is_one_model(folder, reference, tmp_path):
    tool = LLAMA / "bin" / "llama-gguf-split"
    command = [tool, "--split-max-tensors", "12", file(folder, "F16"), tmp_path / "m"]
    subprocess.run(command, check=True, capture_output=True)
    first, second = sorted(tmp_path.iterdir())
    assert bisect(reference, port(first))
    assert main(["diff", str(file(folder, "F16")), str(first)]) == 0
    second.unlink()
    with pytest.raises(UsageError, match=f"shard {second.name} is missing"):
        port(first)


def replaced(old, new):
    return lambda content: content.replace(old, new)


def other_quantisation(content):
    at = content.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8
    return content[:at] + (200).to_bytes(4, "little") + content[at + 4 :]


@pytest.mark.parametrize(
    ("damage", "said", "by_diff"),
    [
        (lambda content: content[:-1000], "cut short.*download it again", True),
        (lambda content: content[:1000], "cut short.*download it again", True),
        (lambda content: b"GGML" + content[4:], "no GGUF file.*convert_hf_to_gguf", False),
        (lambda content: content[:4] + b"\x09" + content[5:], "version.*upgrade", True),
        (other_quantisation, "quantisation.*upgrade", True),
        (replaced(b"llama", b"lemur"), "architecture.*lemur.*newer release", False),
    ],
)
def test_a_file_that_cannot_be_used_says_why(folder, tmp_path, damage, said, by_diff):
    (path := tmp_path / "bad.gguf").write_bytes(damage(file(folder, "Q8_0").read_bytes()))
    with pytest.raises(UsageError, match=said):
        port(path)
    if by_diff:
        with pytest.raises(UsageError, match=said):
            Parity().weights(path, path)


def test_bad_options_inputs_and_interpreters_say_what_to_do(folder, reference, program):
    path = file(folder)
    with pytest.raises(UsageError, match="12 tokens is longer than the context of 8.*n_ctx"):
        bisect(reference, port(path, n_ctx=8))
    with pytest.raises(UsageError, match=f"unknown option 'rope.freq_base'.*{BASE}"):
        port(path, **{"rope.freq_base": 1.0})
    with pytest.raises(UsageError, match="unknown option 'llama.rope.freq_bas'"):
        port(path, **{"llama.rope.freq_bas": 1.0})
    with pytest.raises(UsageError, match="of the wrong type"):
        port(path, **{BASE: "abc"})
    with pytest.raises(UsageError, match="llama-cpp-python is not installed.*parity env"):
        load(f"gguf:{path}", python=program("oldest"))
    with pytest.raises(WorkerError, match="outside the file's 49,152 tokens"):
        port(path)(np.array([49152]))


def test_a_crash_is_an_error_and_this_process_goes_on(folder, tmp_path):
    candidate = port(shutil.copy(file(folder), tmp_path / "m.gguf"))
    os.kill(remote_of(candidate).channel.process._child.pid, signal.SIGABRT)
    with pytest.raises(WorkerError, match="died of signal 6"):
        candidate(IDS)
