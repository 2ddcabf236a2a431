"""A PEFT adapter against its merge and its base, and other modules that stand around a model."""

import copy
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from peft import LoraConfig

from fixtures.embedders import tuned
from fixtures.folders import (
    TEXT,
    autoencoder,
    bert,
    byte_tokenizer,
    decoder,
    edit,
    rewrite,
    saved,
    trained,
)
from pytest_parity import Parity, load
from tests.verdict.test_recorded_check import UNUSED_ID, Gate, outcome

SAME = "same", [], []
KINDS = {
    "plain": {"target_modules": ["q_proj", "v_proj"]},
    "modules_to_save": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "DoRA": {"target_modules": ["v_proj"], "use_dora": True},
    "rsLoRA": {"target_modules": ["v_proj"], "use_rslora": True},
    "embeddings": {"target_modules": ["embed_tokens"]},
}


def adapter(base=None, size=0.1, **settings):
    """Saved as `adapter`, beside its `base`."""
    saved("base", base or decoder(num_hidden_layers=2), byte_tokenizer())
    config = LoraConfig(task_type="CAUSAL_LM", r=2, **settings or KINDS["plain"])
    model = tuned("base", config, size=size)
    model.save_pretrained("adapter")
    return model


def merged(model, scales=None):
    """`scales` multiply the adapter in the layers whose names end so."""
    model = copy.deepcopy(model)
    for ending, scale in (scales or {}).items():
        for name, layer in model.named_modules():
            if name.endswith(ending):
                layer.scaling["default"] *= scale
    return model.merge_and_unload()


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_is_its_merge_and_not_its_base(check, kind):
    saved("merged", merged(adapter(**KINDS[kind])))
    result = check("adapter", "merged")
    assert result.code == 0 and "other values" not in result.said, result.said
    assert check("adapter", "base").code == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_wrong_merge_of_a_faint_adapter_is_placed(check, dtype):
    model = adapter(decoder(num_hidden_layers=2).to(dtype), size=0.003)
    assert check("adapter", saved("merged", merged(model).bfloat16())).code == 0
    faults = {"0.self_attn.q_proj": {"q_proj": 2}, "1.self_attn.v_proj": {"1.self_attn.v_proj": 0}}
    for place, scales in faults.items():
        result = check("adapter", saved("merged", merged(model, scales)), "-v")
        assert result.code == 1 and result.place.startswith(f"model.layers.{place}")


def test_a_row_of_a_merged_table_that_no_run_reads(check):
    port = merged(adapter(**KINDS["embeddings"]))
    port.model.embed_tokens.weight.data[UNUSED_ID] += 0.1
    result = check("adapter", saved("merged", port))
    assert result.code == 1 and "embed_tokens" in result.said


def test_pefts_own_merge_is_not_taken_on_trust(check):
    """It merges into a table that the head shares, though the adapter left the head alone."""
    model = adapter(decoder(tie_word_embeddings=True), **KINDS["embeddings"])
    result = check("adapter", saved("merged", merged(model)), "-v")
    assert result.code == 1 and result.place == "lm_head"


def test_a_layer_that_merges_to_something_else_stays_as_it_is(check):
    model = adapter()
    port = merged(model)
    layer = model.get_base_model().model.layers[0].self_attn.v_proj
    layer.register_forward_hook(lambda module, args, output: output * 1.01)
    assert outcome(Parity().check(model, port, budget=0))[0] == "different"


def test_a_new_head_and_a_longer_vocabulary(check):
    saved("base", bert("BertForPreTraining"))
    how = {"id2label": dict(enumerate("abc")), "vocab_size": 280, "ignore_mismatched_sizes": True}
    config = LoraConfig(task_type="SEQ_CLS", r=2)
    model = tuned("base", config, "AutoModelForSequenceClassification", **how)
    model.save_pretrained("adapter", save_embedding_layers=True)
    result = check("adapter", saved("merged", merged(model)))
    assert result.code == 0, result.said


def test_the_tokenizer_of_a_merge_is_held_to_the_bases(check):
    saved("merged", merged(adapter()), byte_tokenizer())
    assert check("adapter", "merged").code == 0
    result = check("adapter", saved("merged", byte_tokenizer(padding_side="left")))
    assert result.code == 1 and result.accepts == ["tokenizer:padding-side"]


def test_hf_gives_a_model_of_transformers_that_computes_the_same(check):
    model, ids = adapter(), torch.arange(5, 12)[None]
    loaded = load("hf:adapter")
    assert type(loaded) is tf.LlamaForCausalLM
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits)


def test_a_peft_model_is_checked_and_left_as_it_was(check):
    model = adapter(**KINDS["modules_to_save"])
    before = {name: (w.clone(), w.requires_grad) for name, w in model.named_parameters()}
    assert outcome(Parity().check(model, merged(model), budget=0)) == SAME
    search = Parity().check(model, merged(model, {"q_proj": 2}), budget=0)[0]
    assert search.findings[0].candidate == "model.layers.0.self_attn.q_proj"
    for name, weight in model.named_parameters():
        assert torch.equal(weight, before[name][0]) and weight.requires_grad == before.pop(name)[1]
    assert not before


@pytest.mark.parametrize("as_an_object", [False, True])
def test_a_recorded_adapter(check, tmp_path, as_an_object):
    model = adapter(**KINDS["modules_to_save"])
    gate = Gate(tmp_path, model if as_an_object else load("hf:adapter"), merged(model))
    assert outcome(gate.replay(merged(model))) == SAME
    assert outcome(gate.replay(merged(model, {"1.self_attn.q_proj": 0})))[0] == "different"


def test_learnt_tokens_cannot_be_merged_and_are_run(check):
    saved("base", decoder())
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    tuned("base", config).save_pretrained("a")
    assert check("a", shutil.copytree("a", "b")).code == 0
    rewrite("b", lambda tensors: {n: -t for n, t in tensors.items()}, "adapter_model.safetensors")
    assert check("a", "b").code == 1


class TestBadAdapters:
    def test_without_peft(self, check, monkeypatch):
        adapter()
        monkeypatch.setitem(sys.modules, "peft", None)
        said = check("adapter", "base").said
        assert "is a PEFT adapter" in said and "[peft] extra" in said

    def test_a_base_that_has_moved(self, check):
        saved("merged", merged(adapter()))
        Path("base").rename("moved")
        assert "give the option base=FOLDER" in check("adapter", "merged").said
        assert check("adapter", "merged", "--reference-option=base=moved").code == 0

    def test_weights_under_other_names_would_leave_it_as_its_base(self, check):
        adapter()
        renamed = lambda tensors: {f"module.{name}": t for name, t in tensors.items()}  # noqa: E731
        rewrite("adapter", renamed, "adapter_model.safetensors")
        result = check("adapter", "base")
        assert result.code == 2 and "missing adapter keys" in result.said

    def test_a_bare_name_unpickles_and_imports_nothing(self, check):
        adapter().save_pretrained("pickled", safe_serialization=False)
        assert "if you trust it, write hf:pickled" in check("pickled", "base").said
        edit("adapter/adapter_config.json", megatron_config={"size": 1}, megatron_core="absent")
        assert "trust_remote_code" in check("adapter", "base").said


class TestCompiled:
    def test_it_is_called_as_its_model_is(self):
        model = decoder()
        compiled = torch.compile(copy.deepcopy(model), backend="eager")
        checks = Parity().check(model, compiled, budget=0)
        assert outcome(checks) == SAME and "decode" in [check.kind for check in checks]

    def test_what_runs_is_the_compilers_work(self):
        def doubling(graph, example):
            return lambda *args: [2 * result for result in graph(*args)]

        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()).eval()
        compiled = torch.compile(copy.deepcopy(model), backend=doubling)
        assert outcome(Parity().check(model, compiled, budget=0))[0] == "different"


def test_a_classifier_with_no_padding_id_is_given_one_row(check):
    saved("a", trained(tf.LlamaForSequenceClassification, tf.LlamaConfig(**TEXT)))
    assert check("a", "a").code == 0
    assert check("a", "a", "--candidate-option=rms_norm_eps=0.1").code == 1


@pytest.mark.parametrize("option", ["dtpye=bfloat16", "device=nowhere"])
def test_an_unknown_option_of_diffusers_is_refused(check, option):
    saved("a", autoencoder())
    result = check("a", "a", f"--candidate-option={option}")
    assert result.code == 2 and "unknown option" in result.said
