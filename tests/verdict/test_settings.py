"""Settings that differ, lengths that no input passed, and the files beside a model."""

import copy
import json
from pathlib import Path

import pytest
import tokenizers
import transformers as tf

from fixtures.folders import (
    BERT_INPUTS,
    SIZES,
    autoencoder,
    bert,
    byte_tokenizer,
    decoder,
    edit,
    exported,
    llava,
    pooling_stage,
    saved,
    trained,
    twins,
)
from pytest_parity import Parity

DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}


@pytest.fixture
def differs(check):
    """Asserts that one known difference alone keeps `a` and `b` from passing."""

    def run(name):
        result = check("a", "b")
        assert (result.code, result.accepts) == (1, [name]), result.said
        assert check("a", "b", "--accept", name).code == 0

    return run


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("eos_token_id", [7, 8]),
        ("do_sample", False),
        ("temperature", 2.0),
        ("repetition_penalty", 1.5),
    ],
)
def test_another_way_to_generate(cli, differs, name, value):
    model = decoder()
    model.generation_config.update(do_sample=True, temperature=0.6, pad_token_id=0)
    edit(twins(model)[1] / "generation_config.json", **{name: value})
    differs(f"setting:generation_config.{name}")


def test_the_same_way_to_generate_in_other_words(cli, check):
    a, b = twins(decoder())
    edit(b / "generation_config.json", eos_token_id=[2], pad_token_id=2, top_k=50, use_cache=False)
    edit(b / "generation_config.json", generation_kwargs={})  # as transformers 4.40 has it
    assert check(a, b).code == 0


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"id2label": {0: "good", 1: "LABEL_1"}}, "id2label.0"),
        ({"sbert_ce_default_activation_function": "torch.nn.Sigmoid"}, "activation_fn"),
        ({"problem_type": "multi_label_classification"}, "problem_type"),
    ],
)
def test_a_classifier_that_answers_otherwise(cli, differs, change, name):
    edit(twins(bert("BertForSequenceClassification"))[1] / "config.json", **change)
    differs(f"setting:{name}")


def test_a_classifier_whose_labels_are_exchanged(cli, check):
    a, b = twins(bert("BertForSequenceClassification", id2label={0: "no", 1: "yes"}))
    edit(b / "config.json", id2label={0: "yes", 1: "no"})
    result = check(a, b)
    assert (result.code, result.accepts) == (1, ["setting:id2label.0", "setting:id2label.1"])


def test_a_classifier_whose_labels_have_other_numbers(cli, differs, unsure):
    a, b = twins(bert("BertForSequenceClassification", id2label={0: "no", 1: "yes"}))
    edit(a / "config.json", label2id={"no": 0, "yes": 1})
    edit(b / "config.json", label2id={"no": 1, "yes": 0})
    differs("setting:label2id")
    edit(b / "config.json", drop=["label2id"])
    unsure([a, b], "setting:label2id")


def test_the_numbers_of_labels_beside_a_graph(cli, check, differs, unsure):
    labels = {"id2label": {0: "no", 1: "yes"}, "label2id": {"no": 0, "yes": 1}}
    model = bert("BertForSequenceClassification", **labels)
    a, b = twins(model)
    (b / "model.safetensors").unlink()
    exported(b / "model.onnx", model, lambda made: made.logits, BERT_INPUTS, ["logits"])
    result = check(a, b)
    assert result.code == 0, result.said
    edit(b / "config.json", label2id={"no": 1, "yes": 0})
    differs("setting:label2id")
    edit(b / "config.json", drop=["label2id"])
    unsure([a, b], "setting:label2id")


class TestADtype:
    def test_that_casts_the_same_checkpoint(self, cli, check, differs):
        a, b = twins(decoder())
        edit(b / "config.json", dtype="bfloat16")
        differs("setting:dtype")
        assert check(a, b, "--candidate-option=dtype=float32").code == 0

    def test_that_was_saved_or_asked_for_is_a_port(self, cli, check):
        a, b = twins(decoder())
        assert check(a, b, "--candidate-option=dtype=bfloat16").code == 0
        assert check(a, saved("c", decoder().bfloat16())).code == 0


def test_a_head_that_no_class_in_the_config_claims(cli, check):
    for folder in twins(bert("BertForSequenceClassification")):
        edit(folder / "config.json", drop=["architectures"])
    assert check("a", "b").accepts == ["head"]
    assert check(saved("c", bert("BertForSequenceClassification")), "b").code == 0
    option = 'architectures=["BertForSequenceClassification"]'
    assert check("a", "b", "--reference-option", option, "--candidate-option", option).code == 0


def test_an_option_for_the_config_is_no_setting_for_generation(cli, check):
    assert check(*twins(decoder()), "--candidate-option=attention_dropout=0.1").code == 0


def test_a_model_type_that_the_named_class_overrules(cli, unsure):
    convolutions = {"conv_dim": (8, 8), "conv_kernel": (40, 20), "conv_stride": (40, 20)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = tf.HubertConfig(**SIZES, **convolutions, **positions)
    a, b = twins(trained(tf.HubertForSequenceClassification, config))
    edit(b / "config.json", model_type="wav2vec2")
    unsure([a, b], "setting:model_type")


def test_an_end_token_that_the_generation_config_overrules(cli, check):
    a, b = twins(decoder())
    edit(b / "config.json", eos_token_id=9)
    assert check(a, b).code == 0
    for folder in (a, b):
        (folder / "generation_config.json").unlink()
    assert check(a, b).code == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "value"), [("scaling_factor", 0.13025), ("force_upcast", False), ("sample_size", 4)]
)
def test_an_autoencoder_that_a_pipeline_uses_otherwise(cli, differs, name, value):
    edit(twins(autoencoder())[1] / "config.json", **{name: value})
    differs(f"setting:{name}")


def test_a_setting_that_no_code_reads_is_harmless(cli, check):
    a, b = twins(decoder())
    edit(
        b / "config.json", pretraining_tp=2, trained_by="us", attention_dropout=0.5, pad_token_id=0
    )
    result = check(a, b)
    assert result.code == 0 and "pretraining_tp" in result.said, result.said


def test_a_setting_that_only_a_picture_shows(cli, check):
    a, b = twins(llava())
    edit(b / "config.json", vision_feature_select_strategy="full")
    result = check(a, b)
    assert result.code == 1 and "vision_feature_select_strategy" in result.said, result.said


def test_a_rope_scaling_in_the_older_words(cli, check):
    a, b = twins(decoder(max_position_embeddings=64, rope_parameters=DYNAMIC))
    older = {"rope_scaling": {"type": "dynamic", "factor": 4.0}, "rope_theta": 1e4}
    edit(b / "config.json", drop=["rope_parameters"], **older)
    assert (result := cli("check", a, b)).code == 0, result.said


def test_a_rope_scaling_that_was_lost(cli, check):
    a, b = twins(decoder(max_position_embeddings=16384, rope_parameters=DYNAMIC))
    edit(b / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    assert "setting:rope_parameters.rope_type" in check(a, b).accepts


class TestALength:
    def test_that_an_input_passed_is_harmless(self, cli, check, unsure):
        a, b = twins(decoder())
        edit(b / "config.json", max_position_embeddings=128)
        unsure([a, b], "setting:max_position_embeddings")
        assert check(a, b, "--budget=300").code == 0

    @pytest.mark.parametrize(
        ("settings", "name"),
        [
            ({"kind": "mistral", "sliding_window": 8192}, "sliding_window"),
            ({"rope_parameters": DYNAMIC}, "max_position_embeddings"),
        ],
    )
    def test_that_none_passed_is_a_gap_in_other_code(self, cli, check, unsure, settings, name):
        a, b = twins(decoder(**settings, max_position_embeddings=32768))
        assert check(a, b).code == 0
        unsure([a, b, "--candidate-option=attn_implementation=eager"], f"length:{name}")

    def test_that_only_an_inner_layer_ignores(self):
        original, port = (
            decoder("mistral", sliding_window=4096, max_position_embeddings=32768) for _ in "ab"
        )
        port.model.config = copy.deepcopy(port.config)
        port.model.config.sliding_window = None
        first, *_ = Parity().check(original, port, budget=0)
        assert not first and [gap.name for gap in first.gaps] == ["length:sliding_window"]


class TestPreprocessing:
    def test_a_lost_merge(self, cli, check):
        saved("a", decoder(), byte_tokenizer([("z", "q")]))
        result = check("a", saved("b", decoder(), byte_tokenizer()))
        assert result.code == 1 and "'zq'" in result.said and not result.accepts

    def test_a_tokenizer_that_gives_no_mask(self, cli, check):
        a, b = twins(decoder(), byte_tokenizer())
        edit(b / "tokenizer_config.json", model_input_names=["input_ids"])
        result = check(a, b)
        assert result.code == 1 and "model_input_names" in result.said, result.said

    def test_a_lack_of_normalisation_can_be_accepted_alone(self):
        composing = byte_tokenizer()
        composing.backend_tokenizer.normalizer = tokenizers.normalizers.NFC()
        name = "tokenizer:unicode-normalisation"
        check = Parity().tokenizers(composing, byte_tokenizer())
        assert [finding.accept for finding in check.findings] == [name]
        assert Parity().tokenizers(composing, byte_tokenizer(), accept=name)
        assert not Parity().tokenizers(composing, byte_tokenizer(padding_side="left"), accept=name)

    def test_a_branch_of_a_template_that_no_chat_takes(self, cli, unsure):
        template = "{% if messages | length > 99 %}TOOLS{% endif %}{{ messages[-1].content }}"
        saved("a", decoder(), byte_tokenizer(chat_template=template))
        saved("b", decoder(), byte_tokenizer(chat_template=template.replace("TOOLS", "")))
        unsure(["a", "b"], "setting:tokenizer.chat_template")

    def test_a_comment_in_a_template_is_harmless(self, cli, check):
        template = "{{ messages[-1].content }}"
        saved("a", decoder(), byte_tokenizer(chat_template=template))
        saved("b", decoder(), byte_tokenizer(chat_template="{#- Why. -#}\n" + template))
        assert check("a", "b").code == 0

    def test_an_unknown_token_that_no_text_can_need_is_harmless(self, cli, check):
        a, b = twins(decoder(), byte_tokenizer())
        model = json.loads((b / "tokenizer.json").read_text())["model"]
        edit(b / "tokenizer.json", model=model | {"unk_token": "<s>", "fuse_unk": True})
        assert check(a, b).code == 0

    def test_an_added_token_that_is_spelt_out(self):
        adding, plain = byte_tokenizer([("z", "q")]), byte_tokenizer([("z", "q")])
        adding.add_tokens(["<image>"])
        check = Parity().tokenizers(adding, plain)
        assert [finding.accept for finding in check.findings] == ["tokenizer:added-tokens"]

    def test_a_folder_that_lost_its_tokenizer(self, cli, unsure):
        pair = saved("a", decoder(), byte_tokenizer()), saved("b", decoder())
        unsure(pair, "lone-file:tokenizer")

    def test_the_tokenizer_beside_a_graph(self, cli, check):
        model = bert("BertForSequenceClassification")
        saved("a", model, byte_tokenizer())
        saved("b", model.config, byte_tokenizer())
        exported("b/model.onnx", model, lambda out: out.logits, BERT_INPUTS, ["logits"])
        assert check("a", "b").code == 0
        saved("b", byte_tokenizer(bos_token="<s>", add_bos_token=True))
        assert check("a", "b").code == 1

    def test_a_step_that_only_the_file_beside_a_graph_has(self, cli, differs):
        model = bert("BertForSequenceClassification")
        tokenizer = tf.BertTokenizer({"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "[PAD]": 3, "hello": 4})
        saved("a", model, tokenizer)
        file = saved("b", model.config, tokenizer) / "tokenizer.json"
        exported("b/model.onnx", model, lambda out: out.logits, BERT_INPUTS, ["logits"])
        edit(file, normalizer=json.loads(file.read_text())["normalizer"] | {"lowercase": False})
        differs("file:tokenizer")

    def test_the_processor_of_a_tower_that_was_given_no_picture(self, cli, check):
        a, b = twins(llava(), tf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16))
        edit(b / "preprocessor_config.json", do_convert_rgb=False)
        assert check(a, b).accepts == ["setting:image_processor.do_convert_rgb"]
        edit(b / "preprocessor_config.json", do_rescale=False)
        assert check(a, b).code == 1

    def test_another_sampling_rate(self, cli, differs):
        convolutions = {"conv_dim": (8, 8), "conv_kernel": (40, 20), "conv_stride": (40, 20)}
        positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
        model = trained(tf.Wav2Vec2Model, tf.Wav2Vec2Config(**SIZES, **convolutions, **positions))
        b = twins(model, tf.Wav2Vec2FeatureExtractor())[1]
        edit(b / "preprocessor_config.json", sampling_rate=8000)
        differs("setting:feature_extractor.sampling_rate")


class TestOtherFiles:
    def test_another_pooling(self, cli, check):
        twins(bert())
        pooling_stage("a", "mean_tokens")
        assert "lone-file:modules.json" in check("a", "b").accepts
        pooling_stage("b", "cls_token")
        result = check("a", "b")
        assert result.code == 1 and "pooling is 'mean' in the reference" in result.said

    def test_one_that_no_loader_reads(self, cli, check, unsure):
        for folder in twins(bert()):
            (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 256}')
        Path("b/sentence_bert_config.json").write_text('{\r\n "max_seq_length": 256\r\n}')
        assert check("a", "b").code == 0
        edit("b/sentence_bert_config.json", max_seq_length=128)
        assert "max_seq_length" in unsure(["a", "b"], "file:sentence_bert_config.json").said

    def test_those_for_people_and_our_own_reports_are_harmless(self, cli, check):
        twins(bert())
        for name in ("README.md", "LICENSE", "train.py", "eval_results.json", "training_args.bin"):
            Path("a", name).write_text(json.dumps(name))
        for _ in range(2):
            assert (result := check("a", "b", "--json=b/report.json")).code == 0, result.said
