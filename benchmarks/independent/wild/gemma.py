"""A small random Gemma 2: transformers against KerasHub, by KerasHub's converter."""

import tempfile

import numpy as np

from benchmarks.independent.calls import as_torch
from benchmarks.independent.case import Case
from benchmarks.independent.support import library, randomise, tokens

LAYERS = 3


def ref_call(model, ids, real):
    return model(as_torch(ids, model), as_torch(real, model), use_cache=False).logits


def cand_call(model, ids, real):
    return model({"token_ids": ids, "padding_mask": real})


def keras_hub():
    """KerasHub 0.32 imports two functions from a place that Keras 3.16 moved them out of."""
    from keras.src import backend
    from keras.src.backend.common import masking

    backend.get_keras_mask, backend.set_keras_mask = masking.get_keras_mask, masking.set_keras_mask
    return library("keras_hub")


def port(reference, **changes):
    models = keras_hub().models
    with tempfile.TemporaryDirectory() as folder:
        reference.save_pretrained(folder)
        return models.GemmaCausalLM(
            models.GemmaBackbone.from_preset(folder, **changes), preprocessor=None
        )


def build(pads=0, scalar=32, **changes):
    from transformers import Gemma2Config, Gemma2ForCausalLM

    config = Gemma2Config(
        vocab_size=300,
        hidden_size=64,
        intermediate_size=160,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        query_pre_attn_scalar=scalar,
        sliding_window=6,
        attn_implementation="eager",  # sdpa leaves the soft cap out
    )
    reference = randomise(Gemma2ForCausalLM(config), gain=0)
    ids, real = tokens(2, 18, 300), np.ones((2, 18), np.int32)
    real[1, 18 - pads :] = 0
    ids[real == 0] = 0
    return Case(
        reference,
        port(reference, **changes),
        (ids, real),
        ref_call,
        cand_call,
        real == 1 if pads else None,
    )


def blocks(case):
    return case.candidate.backbone.transformer_layers


def in_attention(case, causes):
    """Keras numbers each softmax layer by itself, so its name has to be read."""
    softmaxes = [block.attention.softmax.name for block in blocks(case)]
    return case.expect(["attention", "attention_output", *softmaxes], causes)


def clean_port():
    return build()


def clean_right_padded():
    return build(pads=5)


def clean_bf16():
    return build(dtype="bfloat16")


def attention_cap_left_out():
    """Unlisted: the attention scores are not capped at 50."""
    return in_attention(build(attention_logit_soft_cap=None), ["unknown", "missing-op"])


def final_cap_value():
    """Unlisted: the logits are capped at the attention's 50, and not at 30."""
    return build(final_logit_soft_cap=50.0).expect(["token_embedding"], ["unknown", "wrong-op"])


def window_off_by_one():
    return in_attention(build(sliding_window_size=7), ["mask"])


def natural_query_scale():
    """As in the 27B model, Q is scaled by hidden size over heads. KerasHub drops that setting."""
    return in_attention(build(scalar=16), ["scale"])


def output_reshaped_not_transposed():
    case = build()
    theirs = case.reference.model.layers[1].self_attn.o_proj.weight.detach().numpy()
    kernel = blocks(case)[1].attention.output_dense.kernel
    kernel.assign(theirs.reshape(kernel.shape))
    return case.expect(["attention_output"], ["weight-transposed", "weight-permuted"])


def one_added_twice():
    """The converter adds 1 to each gain, as llama.cpp's does, and the norm adds it again."""
    case = build()
    for block in blocks(case):
        block.pre_ffw_norm.scale.assign_add(np.ones(64, np.float32))
    return case.expect(["pre_ffw_norm", "scale"], ["scale", "offset", "weight-differs"])


BUILDERS = [
    clean_port,
    clean_right_padded,
    clean_bf16,
    attention_cap_left_out,
    final_cap_value,
    window_off_by_one,
    natural_query_scale,
    output_reshaped_not_transposed,
    one_added_twice,
]
