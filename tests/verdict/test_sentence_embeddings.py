"""Folders and objects of sentence-transformers, whose stages make the embedding."""

import copy
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from torch.nn.functional import normalize

from fixtures.embedders import embedder, in_the_older_words, pooled_export, saved_embedder
from fixtures.folders import (
    BERT_INPUTS,
    bert,
    byte_tokenizer,
    edit,
    exported,
    rewrite,
    saved,
    trained,
)
from fixtures.gguf_files import LLAMA, converted, downloaded, with_metadata
from pytest_parity import Parity, load
from tests.verdict.test_recorded_check import Gate, outcome

SAME = "same", [], []
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WHOLE = "config_sentence_transformers.json"
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def mean(tokens, mask):
    return (tokens * mask).sum(1) / mask.sum(1)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """`new` as the library saves it, `old` as the hub has it, and `dense` with a further stage."""
    root = tmp_path_factory.mktemp("embedders")
    saved_embedder(embedder(root / "encoder"), root / "new")
    saved_embedder(embedder(root / "encoder", dense=True), root / "dense")
    in_the_older_words(shutil.copytree(root / "new", root / "old"))
    return root


@pytest.fixture
def without_the_library(monkeypatch):
    def hide():
        for name in list(sys.modules):
            if name.startswith("sentence_transformers"):
                monkeypatch.setitem(sys.modules, name, None)

    return hide


def copy_of(root, name):
    return Path(shutil.copytree(root / name, "b"))


def edit_stages(folder, change):
    file = folder / "modules.json"
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


class TestTwoFolders:
    @pytest.mark.parametrize("scheme", ["", "hf:"])
    def test_two_releases_write_the_same_stages(self, root, check, scheme):
        result = check(f"{scheme}{root}/old", f"{scheme}{root}/new")
        assert result.code == 0, result.said
        assert ("outputs: sentence_embedding" in result.said) == (not scheme)

    def test_hf_still_gives_the_model_of_transformers(self, root):
        assert type(load(f"hf:{root / 'old'}")) is tf.BertModel

    @pytest.mark.parametrize(
        ("file", "change", "said"),
        [
            ("1_Pooling/config.json", {"pooling_mode": "cls"}, "DIFFERENT: 1 fault, in pooling"),
            ("1_Pooling/config.json", {"pooling_mode": "max"}, "DIFFERENT: 1 fault, in pooling"),
            ("1_Pooling/config.json", {"include_prompt": False}, "pooling.include_prompt is"),
            ("tokenizer_config.json", {"model_max_length": 32}, "max_seq_length is 48 in the"),
            ("tokenizer_config.json", {"truncation_side": "left"}, "'side' is right against left"),
            ("sentence_bert_config.json", {"do_lower_case": True}, "tokenizers, ids"),
            ("config.json", {"layer_norm_eps": 0.01}, "fix set layer_norm_eps=1e-12"),
            (WHOLE, {"prompts": {"query": "query: "}}, "prompts.query is"),
            (WHOLE, {"similarity_fn_name": "dot"}, "similarity_fn_name is"),
            (WHOLE, {"truncate_dim": 8}, "truncate_dim is"),
        ],
    )
    def test_a_setting_that_acts(self, root, check, file, change, said):
        edit(copy_of(root, "new") / file, **change)
        result = check(root / "old", "b")
        assert result.code == 1 and said in result.said, result.said

    def test_a_lost_normalising(self, root, check):
        edit_stages(copy_of(root, "new"), lambda stages: stages[:-1])
        result = check(root / "old", "b")
        assert result.code == 1 and "ref normalize" in result.said, result.said

    def test_a_dense_stages_weights_are_read_with_no_unpickling(self, root, check, monkeypatch):
        stage = copy_of(root, "dense") / "2_Dense"
        weights = load_file(stage / "model.safetensors")
        torch.save(weights, stage / "pytorch_model.bin")
        (stage / "model.safetensors").unlink()
        monkeypatch.delattr(torch, "load")
        assert check(root / "dense", "b").code == 0
        torch.save(
            {name: 2 * value for name, value in weights.items()}, stage / "pytorch_model.bin"
        )
        assert "DIFFERENT: 1 fault, in dense.linear" in check(root / "dense", "b").said

    def test_a_checkpoint_with_no_pooler_and_the_name_of_a_head(self, root, check):
        folder = copy_of(root, "old")
        rewrite(folder, lambda tensors: {n: t for n, t in tensors.items() if "pooler" not in n})
        edit(folder / "config.json", architectures=["BertForMaskedLM"])
        result = check("b", root / "new")
        assert result.code == 0 and "random" not in result.said, result.said

    def test_a_stage_from_elsewhere_is_not_imported(self, root, check, unsure):
        folder = copy_of(root, "new")
        edit_stages(folder, lambda stages: [*stages[:2], stages[2] | {"type": "own.Scale"}])
        (folder / "own.py").write_text("open('imported', 'w')")
        other = Path(shutil.copytree(folder, "c"))
        assert check("b", "c").code == 0
        (other / "own.py").write_text("open('imported', 'w')  # and more")
        unsure(["b", "c"], "file:own.py")
        assert "has the stage own.Scale" in check("st:b", "c").said
        assert not Path("imported").exists()

    def test_a_stage_outside_the_folder_is_refused(self, root, check):
        edit_stages(copy_of(root, "new"), lambda stages: [*stages, stages[1] | {"path": "../c"}])
        assert "outside its own" in check("b", "b").said

    def test_the_first_blocks_alone(self, root, check):
        assert check(root / "old", root / "new", "--layers=1").code == 0


class TestExports:
    @pytest.mark.parametrize("outputs", [["token_embeddings", "sentence_embedding"], ["pooled"]])
    def test_a_right_one(self, root, cli, outputs):
        pooled_export("b.onnx", bert(), lambda *given: normalize(mean(*given)), outputs)
        result = cli("check", root / "old", "b.onnx")
        assert result.code == 0 and "outputs: sentence_embedding" in result.said, result.said

    @pytest.mark.parametrize(
        ("head", "stage"),
        [
            (lambda tokens, mask: normalize(tokens.mean(1)), "pooling"),
            (lambda tokens, mask: normalize(tokens[:, 0]), "pooling"),
            (mean, "normalize"),
        ],
        ids=["pools the padding", "takes the first token", "does not normalise"],
    )
    def test_the_stage_at_fault_is_named(self, root, cli, head, stage):
        result = cli("check", root / "old", pooled_export("b.onnx", bert(), head))
        assert result.code == 1 and f"ref {stage} " in result.said, result.said

    def test_tokens_alone_will_do_unless_a_stage_has_weights(self, root, check, unsure):
        exported("b.onnx", bert(), lambda output: output[0], BERT_INPUTS, ["last_hidden_state"])
        result = check(root / "old", "b.onnx")
        assert result.code == 0 and "reference's sentence_embedding" in result.said
        assert "only the reference has max_seq_length=48" in result.said
        unsure([root / "dense", "b.onnx"], "output:sentence_embedding")

    def test_a_graph_cannot_leave_a_prompt_out_of_its_pooling(self, root, check):
        folder = copy_of(root, "old")
        edit(folder / "1_Pooling/config.json", include_prompt=False)
        pooled_export("pooled.onnx", bert(), lambda *given: normalize(mean(*given)))
        assert (result := check(folder, "pooled.onnx")).code == 0, result.said
        edit(folder / WHOLE, prompts={"query": "query: "})
        result = check(folder, "pooled.onnx")
        assert result.code == 1 and result.accepts == ["setting:pooling.include_prompt"]
        exported("tokens.onnx", bert(), lambda output: output[0], BERT_INPUTS, ["output"])
        result = check(folder, "tokens.onnx")
        assert result.code == 0 and "include_prompt=False" in result.said, result.said

    def test_its_tokenizer_must_lower_the_case_where_the_first_stage_does(self, root, check):
        source = shutil.copytree(root / "old", Path("a"))
        edit(source / "sentence_bert_config.json", do_lower_case=True)
        (copy_of(root, "encoder") / "model.safetensors").unlink()
        exported("b/model.onnx", bert(), lambda output: output[0], BERT_INPUTS, ["output"])
        assert (result := check(source, "b")).out.startswith("DIFFERENT: the tok"), result.said
        lowering = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}]}
        edit(Path("b/tokenizer.json"), normalizer=lowering)
        assert (result := check(source, "b")).code == 0, result.said

    def test_its_tokenizer_may_cut_at_either_limit_and_at_no_other(self, root, check):
        folder = copy_of(root, "encoder")
        (folder / "model.safetensors").unlink()
        exported("b/model.onnx", bert(), lambda output: output[0], BERT_INPUTS, ["output"])
        for limit, code in {64: 0, 48: 0, 32: 1}.items():
            edit(folder / "tokenizer_config.json", model_max_length=limit)
            assert check(root / "old", "b").code == code


class TestWithoutTheLibrary:
    @pytest.mark.parametrize("modes", [*MODES, ["max", "cls"]], ids=str)
    def test_each_pooling_gives_the_librarys_embedding(
        self, root, check, without_the_library, modes
    ):
        folder = copy_of(root, "new")
        edit(folder / "1_Pooling/config.json", pooling_mode=modes)
        edit_stages(folder, lambda stages: stages[:-1])
        with_it = load("st:b")
        without_the_library()
        without = load("st:b")
        assert type(with_it.pooling) is not type(without.pooling)
        ids, mask = torch.arange(5, 17).view(3, 4), [[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 1, 1]]
        results = (model(ids, torch.tensor(mask)) for model in (with_it, without))
        torch.testing.assert_close(*results)

    def test_a_folder_is_checked_against_the_librarys_own_model(self, root, without_the_library):
        model = embedder(root / "encoder", dense=True)
        without_the_library()
        assert outcome(Parity().check(model, load(f"st:{root / 'dense'}"))) == SAME


class TestObjects:
    def test_one_is_taken_as_it_is_now(self, root):
        model, folder = embedder(root / "encoder"), load(f"st:{root / 'old'}")
        assert outcome(Parity().check(model, folder, budget=0)) == SAME
        model.max_seq_length = 20
        assert outcome(Parity().check(model, folder, budget=0))[1] == ["settings"]
        other = embedder(root / "encoder", "max")
        assert Parity().check(model, other, budget=0)[0].findings[0].candidate == "1"

    def test_of_t5_the_encoder_alone_is_run(self, check):
        config = tf.T5Config(vocab_size=270, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
        model = embedder("t5", encoder=trained(tf.T5EncoderModel, config))
        edit(saved_embedder(model, "b") / "config.json", architectures=["T5Model"])
        assert outcome(Parity().check(model, load("st:b"), budget=0)) == SAME

    def test_a_cross_encoder_and_its_activation(self, check):
        from sentence_transformers import CrossEncoder

        saved("a", bert("BertForSequenceClassification", num_labels=1), byte_tokenizer())
        edit(
            "a/config.json", sbert_ce_default_activation_function="torch.nn.modules.linear.Identity"
        )
        edit("a/tokenizer_config.json", model_max_length=64)
        model = CrossEncoder(str(Path("a").absolute()), device="cpu").eval()
        result = check("a", saved_embedder(model, "b"))
        assert result.code == 0, result.said
        assert outcome(Parity().check(model, load("hf:a"), budget=0)) == SAME
        other = copy.deepcopy(model)
        other.activation_fn = torch.nn.Sigmoid()
        assert outcome(Parity().check(model, other, budget=0))[1] == ["settings"]
        assert check("a", saved_embedder(other, "c")).accepts == ["setting:activation_fn"]


def test_a_recording_holds_the_stages(root, check, tmp_path):
    gate = Gate(tmp_path, load(f"st:{root / 'old'}"), load(f"st:{root / 'new'}"))
    folder = copy_of(root, "new")
    assert outcome(gate.replay(load("st:b"))) == SAME
    edit(folder / WHOLE, prompts={"query": "query: "})
    assert outcome(gate.replay(load("st:b"))) == ("different", ["settings"], [])
    edit(folder / "1_Pooling/config.json", pooling_mode="cls")
    assert gate.replay(load("st:b"))[0].findings[0].candidate == "pooling"


@pytest.mark.slow
def test_minilm_against_its_graph_on_the_hub(check):
    from huggingface_hub import hf_hub_download

    graph = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    result = check(MINILM, graph)
    assert result.code == 0 and "reference's sentence_embedding" in result.said, result.said


@pytest.mark.slow
def test_minilm_against_the_pooling_that_a_gguf_file_states(check):
    right = converted(downloaded(MINILM), Path("mean.gguf").absolute())
    wrong = with_metadata(right, Path("cls.gguf"), "bert.pooling_type", 2)
    for file, is_reported in ((right, False), (wrong, True)):
        result = check(MINILM, file, f"--candidate-python={LLAMA}")
        assert ("setting:pooling" in result.accepts) == is_reported, result.said
