"""A small random T5 with gated MLPs: KerasHub's against transformers'.

The reference is one graph that reads the whole target under a causal mask, and applies its
activation inside a dense layer. The port encodes once, then decodes a token at a time from a cache,
so its decoder runs many times and projects the source's keys and values only in the first.
"""

import numpy as np
import torch

from benchmarks.independent.calls import as_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, loaded, tokens
from benchmarks.independent.wild.gemma import keras_hub

VOCABULARY, WIDTH, INNER, HEADS, LAYERS = 80, 32, 48, 4, 2
SOURCE_LENGTHS, TARGET_LENGTH = (18, 11, 14), 5
STACKS = ("encoder", "decoder")
PROJECTIONS = {"q": "query", "k": "key", "v": "value", "o": "output"}
TABLE = "{}.block.0.layer.0.SelfAttention.relative_attention_bias"


def ref_call(model, source, real, target):
    inputs = {
        "encoder_token_ids": source,
        "encoder_padding_mask": real,
        "decoder_token_ids": target,
        "decoder_padding_mask": target * 0 + 1,  # Keras takes no arrays beside tensors
    }
    return model(inputs)["decoder_sequence_output"]


def decoded(model, memory, real, target):
    cache, steps = None, []
    for token in as_torch(target, model).split(1, dim=1):
        result = model.decoder(
            input_ids=token,
            encoder_hidden_states=memory,
            encoder_attention_mask=real,
            past_key_values=cache,
            use_cache=True,
        )
        cache = result.past_key_values
        steps.append(result.last_hidden_state)
    return torch.cat(steps, dim=1)


def encoded(model, source, real=None):
    return model.encoder(input_ids=as_torch(source, model), attention_mask=real).last_hidden_state


def cand_call(model, source, real, target):
    real = as_torch(real, model)
    return decoded(model, encoded(model, source, real), real, target)


def cand_call_by_text(model, source, real, target):
    rows = [
        decoded(model, encoded(model, text[None, :length]), None, answer[None])
        for text, length, answer in zip(source, real.sum(1), target)
    ]
    return torch.cat(rows)


def cand_call_without_source_mask(model, source, real, target):
    return decoded(model, encoded(model, source, as_torch(real, model)), None, target)


def make_reference():
    model = keras_hub().models.T5Backbone(
        VOCABULARY, LAYERS, HEADS, WIDTH, INNER, dropout=0.0, activation="gelu"
    )
    random = np.random.default_rng(0)
    for weight in model.weights:
        values = random.standard_normal(weight.shape)
        if weight.ndim == 1:
            values = 1 + 0.2 * values
        elif weight.name == "kernel":
            values /= weight.shape[0] ** 0.5
        if "query_projector" in weight.path:  # T5 does not scale its scores
            values /= (WIDTH // HEADS) ** 0.5
        weight.assign(values)
    return model


def converted_attention(name, attention, norm):
    state = {"layer_norm": norm.weight.numpy()}
    for short, long in PROJECTIONS.items():
        state[f"{name}.{short}"] = getattr(attention, f"{long}_projector").kernel.numpy().T
    if attention.use_relative_attention_bias:
        state[f"{name}.relative_attention_bias"] = attention.relative_attention_bias.numpy()
    return state


def converted_sublayers(layer):
    yield converted_attention(
        "SelfAttention", layer.self_attention, layer.self_attention_layer_norm
    )
    if layer.is_decoder:
        yield converted_attention(
            "EncDecAttention", layer.cross_attention, layer.cross_attention_layer_norm
        )
    yield {
        "layer_norm": layer.layer_norm.weight.numpy(),
        "DenseReluDense.wi_0": layer.input_projector.kernel.numpy().T,
        "DenseReluDense.wi_1": layer.gate_projector.kernel.numpy().T,
        "DenseReluDense.wo": layer.output_projector.kernel.numpy().T,
    }


def converted(model):
    """The weight of each of the port's modules."""
    state = {"shared": model.token_embedding.embeddings.numpy()}
    for stack in STACKS:
        state[f"{stack}.embed_tokens"] = state["shared"]
        state[f"{stack}.final_layer_norm"] = getattr(model, f"{stack}_layer_norm").weight.numpy()
        for index, layer in enumerate(getattr(model, f"{stack}_transformer_layers")):
            for position, sublayer in enumerate(converted_sublayers(layer)):
                prefix = f"{stack}.block.{index}.layer.{position}"
                state.update({f"{prefix}.{name}": value for name, value in sublayer.items()})
    return state


def build(edit=None, call=cand_call, activation="gelu", **changes):
    from transformers import T5Config, T5Model

    reference = make_reference()
    config = T5Config(
        vocab_size=VOCABULARY,
        d_model=WIDTH,
        d_kv=WIDTH // HEADS,
        d_ff=INNER,
        num_layers=LAYERS,
        num_heads=HEADS,
        feed_forward_proj="gated-gelu",
        **changes,
    )
    if activation:
        config.dense_act_fn = activation
    state = converted(reference)
    if edit:
        edit(state)
    tensors = {f"{name}.weight": torch.tensor(value) for name, value in state.items()}
    real = np.arange(max(SOURCE_LENGTHS)) < np.array(SOURCE_LENGTHS)[:, None]
    source = tokens(*real.shape, VOCABULARY) * real
    target = tokens(len(real), TARGET_LENGTH, VOCABULARY, seed=2)
    inputs = (source, real.astype(np.int64), target)
    return Case(reference, loaded(T5Model(config), tensors), inputs, ref_call, call)


def in_attention(name):
    return [name, f"{name}.o"]


def clean_port():
    return build()


def clean_a_text_at_a_time():
    """Each source is cut to its own length, so the port has no pads and no mask."""
    return build(call=cand_call_by_text)


def one_table_for_both_stacks():
    """The decoder is given the encoder's biases for relative positions."""

    def edit(state):
        state[TABLE.format("decoder")] = state[TABLE.format("encoder")]

    # The reference's table is a weight of the attention, and no layer.
    places = [TABLE.format("decoder"), "decoder.block.0.layer.0.SelfAttention"]
    return build(edit).expect(places, ["weight-differs", "weight-permuted"])


def cross_values_not_transposed():
    places = each(LAYERS, "decoder.block.{}.layer.1.EncDecAttention.v")

    def edit(state):
        for place in places:
            state[place] = state[place].T

    return build(edit).expect(places, ["weight-transposed"])


def gated_gelu_taken_at_its_word():
    """transformers reads "gated-gelu" as the tanh form, and the reference has the exact one."""
    mlps = each(
        LAYERS, "encoder.block.{}.layer.1.DenseReluDense", "decoder.block.{}.layer.2.DenseReluDense"
    )
    # The reference's activation is no layer, so it counts as functional code.
    places = [f"{mlp}{end}" for mlp in mlps for end in ("", ".act", ".dropout", ".wo")]
    return build(activation=None).expect(places, ["activation"])


def buckets_for_a_shorter_distance():
    """Unlisted: the buckets reach to 64 and not 128, so far tokens get another bucket's bias."""
    places = [TABLE.format("encoder"), *in_attention("encoder.block.0.layer.0.SelfAttention")]
    return build(relative_attention_max_distance=64).expect(places, ["unknown", "shift"])


def source_mask_not_passed_on():
    """The encoder has it, and the decoder attends to the source's pads."""
    places = each(LAYERS, *in_attention("decoder.block.{}.layer.1.EncDecAttention"))
    return build(call=cand_call_without_source_mask).expect(places, ["mask", "padding"])


def bias_ignores_the_cache():
    """Each new token is taken to be at position 0."""
    case = build()
    name = "decoder.block.0.layer.0.SelfAttention"
    attention = case.candidate.get_submodule(name)

    class Attention(type(attention)):
        def compute_bias(self, query_length, key_length, device=None, past_seen_tokens=0):
            return super().compute_bias(query_length, key_length, device)

    rewrite(attention, Attention)
    return case.expect([TABLE.format("decoder"), *in_attention(name)], ["cache", "shift"])


BUILDERS = [
    clean_port,
    clean_a_text_at_a_time,
    one_table_for_both_stacks,
    cross_values_not_transposed,
    gated_gelu_taken_at_its_word,
    buckets_for_a_shorter_distance,
    source_mask_not_passed_on,
    bias_ignores_the_cache,
]
