"""A small random BLOOM: transformers' against KerasHub's.

The reference takes the whole text, and has one layer for Q, K and V, with each head's three parts
together. The port has three layers. It takes a prompt at once and then a token at a time, and
always attends over all the slots of a cache that is longer than the text.
"""

import numpy as np

from benchmarks.independent.calls import as_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.support import randomise, tokens
from benchmarks.independent.wild.gemma import keras_hub

VOCABULARY, WIDTH, LAYERS = 80, 48, 2
HEADS, HEAD_WIDTH = 6, 8
LENGTH, PROMPT, SLOTS = 10, 7, 13
PROJECTIONS = ["query_dense", "key_dense", "value_dense"]


def ref_call(model, ids):
    return model(as_torch(ids, model), use_cache=False).logits


def cand_call(model, ids):
    from keras import ops

    ids = ops.convert_to_tensor(ids)
    rows, length = ids.shape
    cache = ops.zeros((rows, LAYERS, 2, SLOTS, HEADS, HEAD_WIDTH), model.compute_dtype)
    logits, _, cache = model.call_with_cache(ids[:, :PROMPT], cache, 0)
    steps = [logits]
    for position in range(PROMPT, length):
        logits, _, cache = model.call_with_cache(ids[:, position : position + 1], cache, position)
        steps.append(logits)
    return ops.concatenate(steps, axis=1)


def make_reference():
    from transformers import BloomConfig, BloomForCausalLM

    config = BloomConfig(vocab_size=VOCABULARY, hidden_size=WIDTH, n_layer=LAYERS, n_head=HEADS)
    return randomise(BloomForCausalLM(config))


def make_candidate(**changes):
    models = keras_hub().models
    backbone = models.BloomBackbone(VOCABULARY, LAYERS, HEADS, WIDTH, 4 * WIDTH, **changes)
    return models.BloomCausalLM(backbone, preprocessor=None)


def split_by_head(fused):
    """`fused` is a kernel or a bias, with its outputs last."""
    by_head = fused.reshape(*fused.shape[:-1], HEADS, 3, HEAD_WIDTH)
    return [by_head[..., part, :] for part in range(3)]


def split_in_thirds(fused):
    """Right for GPT-2, which has all of Q first."""
    thirds = np.split(fused, 3, axis=-1)
    return [third.reshape(*fused.shape[:-1], HEADS, HEAD_WIDTH) for third in thirds]


def arrays_of(module):
    """The weight and the bias of a linear layer or a norm, as Keras holds them."""
    return [module.weight.detach().numpy().T, module.bias.detach().numpy()]


def fill_layer(layer, block, split):
    attention = layer._self_attention_layer
    kernels, biases = map(split, arrays_of(block.self_attention.query_key_value))
    for name, kernel, bias in zip(PROJECTIONS, kernels, biases):
        getattr(attention, f"_{name}").set_weights([kernel, bias])
    attention._output_dense.set_weights(arrays_of(block.self_attention.dense))
    layer._pre_attention_layernorm.set_weights(arrays_of(block.input_layernorm))
    layer._post_attention_layernorm.set_weights(arrays_of(block.post_attention_layernorm))
    layer._mlp_intermediate_dense.set_weights(arrays_of(block.mlp.dense_h_to_4h))
    layer._mlp_output_dense.set_weights(arrays_of(block.mlp.dense_4h_to_h))


def build(split=split_by_head, **changes):
    reference, candidate = make_reference(), make_candidate(**changes)
    source, backbone = reference.transformer, candidate.backbone
    backbone.token_embedding.set_weights([source.word_embeddings.weight.detach().numpy()])
    backbone.embeddings_layer_norm.set_weights(arrays_of(source.word_embeddings_layernorm))
    backbone.layer_norm.set_weights(arrays_of(source.ln_f))
    for layer, block in zip(backbone.transformer_layers, source.h):
        fill_layer(layer, block, split)
    return Case(reference, candidate, (tokens(2, LENGTH, VOCABULARY),), ref_call, cand_call)


def attentions(case):
    return [layer._self_attention_layer for layer in case.candidate.backbone.transformer_layers]


def clean_port():
    return build()


def clean_scale_in_the_queries():
    case = build()
    for attention in attentions(case):
        for variable in attention._query_dense.weights:
            variable.assign(variable * attention.inv_norm_factor)
        attention.inv_norm_factor = 1.0
    return case


def qkv_split_in_thirds():
    places = ["self_attention", *PROJECTIONS]
    return build(split=split_in_thirds).expect(places, ["weight-permuted", "layout"])


def output_kernel_not_transposed():
    """In the last layer's attention. It is square, so it still loads."""
    case = build()
    kernel = attentions(case)[-1]._output_dense.kernel
    kernel.assign(kernel.numpy().T)
    return case.expect(["output_dense"], ["weight-transposed"])


def epsilon_of_keras():
    places = [
        "embedding_layernorm",
        "pre_attention_layernorm",
        "post_attention_layernorm",
        "final_layernorm",
    ]
    return build(layer_norm_epsilon=1e-3).expect(places, ["norm-epsilon"])


def slopes_of_another_range():
    """Unlisted: ALiBi's slopes run down to 2 ** -16, as some MPT models have them, not 2 ** -8."""
    case = build()
    places = ["self_attention", "softmax"]  # the reference's bias is functional code
    for attention in attentions(case):
        attention._alibi_layer.alibi_bias_max = 16
        places.append(attention._alibi_layer.name)  # Keras numbers these layers by itself
    return case.expect(places, ["unknown", "scale", "buffer-differs"])


def embedding_norm_left_out():
    """The pass with a cache is written as for models that have no norm after the embedding."""
    from keras import ops

    case = build()

    class Unnormalised(type(case.candidate)):
        def call_with_cache(self, token_ids, cache, cache_update_index):
            x, caches = self.backbone.token_embedding(token_ids), []
            for index, layer in enumerate(self.backbone.transformer_layers):
                x, updated = layer(x, cache=cache[:, index], cache_update_index=cache_update_index)
                caches.append(updated)
            x = self.backbone.layer_norm(x)
            return self.backbone.token_embedding(x, reverse=True), x, ops.stack(caches, axis=1)

    rewrite(case.candidate, Unnormalised)
    places = ["", case.candidate.name, "transformer_layer_0", "pre_attention_layernorm"]
    return case.expect(places, ["missing-op"])


def mask_ignores_the_cached_tokens():
    """The causal mask starts at 0 in every step, so a new token sees only the first slot."""
    case = build()
    layers = case.candidate.backbone.transformer_layers

    class FromTheStart(type(layers[0])):
        def _compute_attention_mask(self, **options):
            return super()._compute_attention_mask(**{**options, "cache_update_index": 0})

    for layer in layers:
        rewrite(layer, FromTheStart)
    # The mask is made in the layer, and first acts in its attention's softmax.
    places = [*(layer.name for layer in layers), "self_attention", "softmax"]
    return case.expect(places, ["mask", "cache"])


BUILDERS = [
    clean_port,
    clean_scale_in_the_queries,
    qkv_split_in_thirds,
    output_kernel_not_transposed,
    epsilon_of_keras,
    slopes_of_another_range,
    embedding_norm_left_out,
    mask_ignores_the_cached_tokens,
]
