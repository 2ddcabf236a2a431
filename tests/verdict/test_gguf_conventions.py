"""What llama.cpp and its converter do in their own way, each with a fault that looks like it."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import PoolingType
from tokenizers import normalizers

from fixtures import gguf_files
from fixtures.folders import edit, exported, pooling_stage
from fixtures.gguf_by_hand import (
    CHAT,
    ID,
    TOKENS,
    TYPE,
    decoder_file,
    decoder_folder,
    encoder_file,
    encoder_folder,
)
from fixtures.gguf_files import LLAMA
from pytest_parity import Parity, load
from tests.verdict.test_recorded_check import Gate, outcome

pytestmark = pytest.mark.slow


@pytest.fixture
def against(check):
    def run(*args, reference="a", port="b.gguf"):
        return check(reference, port, f"--candidate-python={LLAMA}", *args)

    return run


def port(path="b.gguf", **options):
    return load(f"gguf:{path}", python=LLAMA, **options)


def test_composing_accents_is_a_note(against):
    decoder_file("b.gguf", decoder_folder("a", normalizer=normalizers.NFC()))
    result = against()
    assert result.code == 0 and "only the reference normalises accents" in result.said, result.said
    assert Parity().tokenizers(port(), "a")


@pytest.mark.parametrize(
    "steps", [[normalizers.NFKC()], [normalizers.NFC(), normalizers.Lowercase()]]
)
def test_any_other_normaliser_is_a_difference(against, steps):
    decoder_file("b.gguf", decoder_folder("a", normalizer=normalizers.Sequence(steps)))
    result = against()
    assert result.code == 1 and "tokenizers differ" in result.said, result.said


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"types": {"<|turn|>": TYPE.NORMAL}}, "<|turn|>"),
        ({"types": {"<think>": TYPE.NORMAL}}, "<think>"),
        ({"types": {"<think>": TYPE.CONTROL}}, "only the candidate has '<think>'"),
        ({"types": {"[CALL]": TYPE.USER_DEFINED}}, "only the reference has '[CALL]'"),
        ({"eos": "<|turn|>"}, f"'eos' is {ID['<|stop|>']} against {ID['<|turn|>']}"),
        ({"eos": None}, f"'eos' is {ID['<|stop|>']} against 11"),
        ({"pad": "<|turn|>"}, "'pad' is"),
        ({"eot": "<think>"}, "the candidate stops generating at '<think>'"),
        ({"tokens": [*TOKENS[:-1], "<|other|>"]}, "<|fill|>"),
    ],
)
def test_a_wrong_special_token_is_named(against, changes, said):
    decoder_file("b.gguf", decoder_folder("a"), **changes)
    result = against()
    assert result.code == 1 and said in result.said, result.said


def test_each_end_of_the_generation_settings_must_stop_the_file(against):
    model = decoder_folder("a", ends=["<|stop|>", "<|turn|>"])
    decoder_file("b.gguf", model)
    result = against()
    assert result.code == 1 and "stops generating at '<|turn|>'" in result.said, result.said
    assert against(*(f"--accept={name}" for name in result.accepts)).code == 0
    decoder_file("right.gguf", model, eot="<|turn|>")
    assert against(port="right.gguf").code == 0
    assert not all(Parity().check(port("right.gguf"), port(), budget=0))


def test_the_sampling_that_a_file_states_is_the_references(against):
    model = decoder_folder("a")
    edit(Path("a/generation_config.json"), do_sample=True, temperature=0.6, top_p=0.95, top_k=20)
    decoder_file("b.gguf", model, sampling={"temp": 0.6, "top_k": 20, "min_p": 0.0})
    assert (result := against()).code == 0, result.said
    decoder_file("hot.gguf", model, sampling={"temp": 1.5, "top_p": 0.95})
    result = against(port="hot.gguf")
    assert result.code == 1 and result.accepts == ["setting:generation_config.temperature"]
    assert "0.6 in the reference, and 1.5 in the candidate" in result.said


def test_a_template_may_have_every_tag_of_transformers(against):
    chat = CHAT.replace("{{", "{% generation %}{{").replace("}}", "| tojson }}{% endgeneration %}")
    chat = chat.replace("<|turn|>", "{% if each.role == 'system' %}{% continue %}{% endif %}")
    chat += "{{ '<\u00e9>' | tojson }}"
    model = decoder_folder("a", chat)
    decoder_file("b.gguf", model, chat)
    assert (result := against()).code == 0, result.said
    decoder_file("b.gguf", model, chat.replace("continue", "break"))
    assert (result := against()).code == 1 and "chat template" in result.said, result.said


def test_more_rows_than_a_context_takes_are_judged_layer_by_layer(against):
    decoder_file("b.gguf", decoder_folder("a"))
    Path("texts.txt").write_text("\n".join(f"{n:03}" for n in range(257)))
    result = against("--inputs=texts.txt")
    assert result.code == 0 and "judged 100%" in result.said and "decode" in result.out, result.said
    wrong = "--candidate-option=qwen3.rope.freq_base=100"
    result = against("--inputs=texts.txt", wrong)
    assert "DIFFERENT: 1 fault, in" in result.said and "freq_base=10000" in result.said, result.said


def test_rows_that_no_token_has_may_be_cut_off(against):
    model = decoder_folder("a", spare=5)
    decoder_file("b.gguf", model)
    for file in ("b.gguf", gguf_files.quantised(Path("b.gguf"), "Q8_0")):
        result = against("--budget=20", port=file)
        assert result.code == 0 and "only the reference has 5 rows" in result.said, result.said
    model.model.embed_tokens.weight.data[200] += 1  # which the first input does not have
    decoder_file("b.gguf", model)
    assert (result := against()).code == 1 and "in 1 row: 200" in result.said, result.said


def test_the_row_of_a_token_may_not(against):
    decoder_file("b.gguf", decoder_folder("a", spare=5), tokens=TOKENS[:-1])
    result = against()
    assert result.code == 1 and "bisect" in result.out.partition("\n")[0], result.said


def test_a_recording_has_the_spare_rows_and_the_special_tokens(tmp_path):
    model = decoder_folder(tmp_path / "a", spare=5, normalizer=normalizers.NFC())
    right = port(decoder_file(tmp_path / "right.gguf", model))
    gate = Gate(tmp_path, load(f"hf:{tmp_path / 'a'}"), right, budget=10**7)
    assert outcome(gate.checks) == outcome(gate.replay(right)) == ("same", [], [])
    wrong = decoder_file(tmp_path / "wrong.gguf", model, types={"<think>": TYPE.CONTROL})
    assert outcome(gate.replay(port(wrong))) == ("different", ["special tokens"], [])


def test_a_folder_of_shards_is_one_model(against, cli):
    decoder_file("whole.gguf", decoder_folder("a"))
    small = gguf_files.quantised(Path("whole.gguf"), "Q8_0")
    Path("b").mkdir()
    split = [LLAMA / "bin" / "llama-gguf-split", "--split-max-tensors", "5", small, "b/b"]
    subprocess.run(split, check=True, capture_output=True)
    first, second, _ = sorted(Path("b").iterdir())
    for name in ("b", first):
        assert (result := against(port=name)).code == 0, result.said
    assert (result := cli("diff", small, "b")).code == 0, result.said
    for shard in (second, first):
        shard.unlink()
        result = against(port="b")
        assert result.code == 2 and f"shard {shard.name} is missing" in result.said, result.said


def test_a_tensor_that_the_quantiser_passes_over_may_have_16_bits(against):
    model = encoder_folder("a", pooling=None)
    encoder_file("b.gguf", model, halved=["position_embd.weight"])
    assert (result := against()).code == 0, result.said
    model.embeddings.position_embeddings.weight.data[-1] *= 1.01
    encoder_file("b.gguf", model, halved=["position_embd.weight"])
    assert (result := against()).code == 1 and "position_embd" in result.said, result.said


@pytest.mark.parametrize("has_importance", [False, True])
def test_a_k_quant_of_a_fine_tuned_model_is_not_its_base(against, has_importance):
    def quantised(model):
        full, flags = decoder_file("full.gguf", model), []
        if has_importance:
            Path("text").write_text("The channels that matter are kept. " * 8)
            tool = [LLAMA / "bin" / "llama-imatrix", "-m", full, "-f", "text", "-c", "64"]
            subprocess.run([*tool, "-t", "1", "-o", "i.gguf"], check=True, capture_output=True)
            flags = ["--imatrix", "i.gguf"]
        return gguf_files.quantised(full, "Q4_K_M", *flags)

    model = decoder_folder("a", width=256)
    base = against(port=quantised(model))
    assert (base.code, base.accepts) == ((2, ["rounding"]) if has_importance else (0, []))
    for weight in model.parameters():
        if weight.dim() == 2:
            weight.data += 0.01 * weight.std() * torch.randn_like(weight)
    result = against(port=quantised(model))
    assert result.code == 1 and "weight-differs" in result.said, result.said


@pytest.mark.parametrize(("pooling", "stated"), [(PoolingType.CLS, "cls"), (None, "none")])
def test_another_pooling_is_a_difference(against, pooling, stated):
    encoder_file("b.gguf", encoder_folder("a"), pooling)
    result = against()
    assert result.code == 1 and f"'mean' in the reference, and '{stated}'" in result.said
    assert (result := against("--candidate-option=bert.pooling_type=1")).code == 0, result.said


@pytest.mark.parametrize("is_normalised", [False, True])
def test_the_pooled_vector_is_compared_as_its_caller_would_have_it(against, is_normalised):
    def embeddings(output):
        mean = output.last_hidden_state.mean(1)
        unit = torch.nn.functional.normalize(mean) if is_normalised else mean
        return output.last_hidden_state, unit

    model = encoder_folder("folder")
    exported("a.onnx", model, embeddings, ["input_ids"], ["token_embeddings", "sentence_embedding"])
    encoder_file("b.gguf", model)
    result = against(reference="a.onnx")
    assert result.code == 0 and "sentence_embedding" in result.said, result.said
    assert ("llama.cpp leaves that to its caller" in result.said) == is_normalised
    encoder_file("b.gguf", model, PoolingType.CLS)
    result = against(reference="a.onnx")
    assert result.code == 1 and "sentence_embedding" in result.said, result.said


def test_a_decoder_that_pools_is_a_model_of_embeddings(against):
    model = decoder_folder("a", head="Model")
    pooling_stage("a", "lasttoken")
    decoder_file("b.gguf", model, pooling=PoolingType.LAST)
    ids = np.array([[5, 6, 7], [9, 8, 7]])
    expected = model(torch.tensor(ids)).last_hidden_state[:, -1].detach()
    np.testing.assert_allclose(port().outputs(ids)["sentence_embedding"], expected, atol=1e-5)
    assert (result := against()).code == 0, result.said


def test_the_exact_gelu_differs_unless_it_is_asked_for(against):
    encoder_file("b.gguf", encoder_folder("a", activation="gelu"))
    assert against().code == 1
    assert (result := against("--candidate-option=exact_gelu=True")).code == 0, result.said
