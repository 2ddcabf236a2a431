"""A small random gpt-oss, a mixture of experts: transformers' against KerasHub's.

The reference gathers each expert's own tokens, so an inner length depends on the routing. The port
runs every expert on every token, and weights the results with a table that is mostly zeros. Its
projections keep an axis for the heads, and its rotation is a layer.
"""

import numpy as np
import torch

from benchmarks.independent.calls import as_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.support import randomise, tokens
from benchmarks.independent.wild.gemma import keras_hub

VOCABULARY, WIDTH, INNER, LAYERS = 90, 32, 24, 2
HEADS, KEY_HEADS, HEAD_WIDTH, WINDOW = 4, 2, 16, 5
EXPERTS, CHOSEN = 6, 3
LENGTHS = (11, 7)
MIXTURE = "sparse_moe_block"


def ref_call(model, ids, real):
    return model(as_torch(ids, model), as_torch(real, model), use_cache=False).last_hidden_state


def cand_call(model, ids, real):
    return model({"token_ids": ids, "padding_mask": real})


def make_reference(experts):
    from transformers import GptOssConfig, GptOssModel

    config = GptOssConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KEY_HEADS,
        head_dim=HEAD_WIDTH,
        num_local_experts=EXPERTS,
        num_experts_per_tok=CHOSEN,
        sliding_window=WINDOW,
        layer_types=["full_attention", "sliding_attention"],  # the port's order is fixed
        attn_implementation="eager",
        experts_implementation=experts,
    )
    model = randomise(GptOssModel(config))
    with torch.no_grad():
        model.embed_tokens.weight *= WIDTH**0.5
        for layer in model.layers:
            layer.self_attn.sinks *= 5
    return model


def make_candidate(**changes):
    import keras

    keras.utils.set_random_seed(0)
    settings = {
        "vocabulary_size": VOCABULARY,
        "hidden_dim": WIDTH,
        "intermediate_dim": INNER,
        "num_layers": LAYERS,
        "num_query_heads": HEADS,
        "num_key_value_heads": KEY_HEADS,
        "head_dim": HEAD_WIDTH,
        "num_experts": EXPERTS,
        "top_k": CHOSEN,
        "sliding_window": WINDOW - 1,  # it does not count the query's own token
        "rope_max_wavelength": 150000.0,
        "rope_scaling_factor": 32.0,
        "layer_norm_epsilon": 1e-5,
    }
    return keras_hub().models.GptOssBackbone(**{**settings, **changes})


def layer_weights(ours, theirs):
    attention, mixture = ours.self_attention_layer, ours.sparse_moe_block
    yield ours.input_layernorm.scale, theirs.input_layernorm.weight
    yield ours.post_attention_layernorm.scale, theirs.post_attention_layernorm.weight
    yield attention.sinks, theirs.self_attn.sinks
    for dense, linear in [
        (attention.query_dense, theirs.self_attn.q_proj),
        (attention.key_dense, theirs.self_attn.k_proj),
        (attention.value_dense, theirs.self_attn.v_proj),
        (attention.output_dense, theirs.self_attn.o_proj),
        (mixture.router.router_dense, theirs.mlp.router),
    ]:
        yield dense.kernel, linear.weight.T
        yield dense.bias, linear.bias
    for name, weight in theirs.mlp.experts.named_parameters():
        yield getattr(mixture.experts, name), weight


def weights(candidate, reference):
    """Each of the port's variables, with the reference's values for it."""
    yield candidate.token_embedding.embeddings, reference.embed_tokens.weight
    yield candidate.layer_norm.scale, reference.norm.weight
    for ours, theirs in zip(candidate.transformer_layers, reference.layers):
        yield from layer_weights(ours, theirs)


def build(experts="eager", skip=None, **changes):
    reference, candidate = make_reference(experts), make_candidate(**changes)
    for variable, values in weights(candidate, reference):
        if variable.name != skip:
            variable.assign(values.detach().numpy().reshape(variable.shape))
    real = np.arange(max(LENGTHS)) < np.array(LENGTHS)[:, None]
    inputs = (tokens(*real.shape, VOCABULARY) * real, real.astype(np.int32))
    return Case(reference, candidate, inputs, ref_call, cand_call, real)


def mixtures(case):
    return [layer.sparse_moe_block for layer in case.candidate.transformer_layers]


def clean_port():
    return build()


def clean_tokens_sorted_by_expert():
    """The reference sorts the tokens, and multiplies all the groups in one call."""
    return build(experts="grouped_mm")


def sinks_not_loaded():
    return build(skip="sinks").expect(["self_attention", "sinks"], ["weight-differs"])


def gate_and_up_in_halves():
    """The converter puts all of the gate's columns first, and the layer takes every other one."""
    case = build()
    for mixture in mixtures(case):
        for variable in (mixture.experts.gate_up_proj, mixture.experts.gate_up_proj_bias):
            values = variable.numpy()
            variable.assign(np.concatenate([values[..., 0::2], values[..., 1::2]], axis=-1))
    # The reference has no result for each expert and token, only their weighted sum.
    places = ["experts", "gate_up_proj", "gate_up_proj_bias", MIXTURE]
    return case.expect(places, ["weight-permuted"])


def rotation_not_stretched():
    """YaRN's factor is left at its default of 1."""
    case = build(rope_scaling_factor=1.0)
    attentions = [layer.self_attention_layer for layer in case.candidate.transformer_layers]
    # The reference's rotation is functional code. Keras numbers these layers by itself.
    places = ["self_attention", "attention_output"]
    places += [attention.rotary_embedding_layer.name for attention in attentions]
    places += [attention.dropout_layer.name for attention in attentions]
    return case.expect(places, ["rope"])


def two_experts_for_three():
    """Unlisted: `top_k` is left at its default."""
    return build(top_k=2).expect(["router", "experts", MIXTURE], ["unknown", "shape", "wrong-op"])


def softmax_before_the_choice():
    """It is taken over all the experts, so the weights of the chosen ones sum to less than 1."""
    from keras import ops

    case = build()

    class Router(type(mixtures(case)[0].router)):
        def call(self, hidden_states):
            shares = ops.softmax(self.router_dense(hidden_states))
            least = ops.top_k(shares, self.top_k)[0][:, -1:]
            return ops.where(shares >= least, shares, 0.0)

    for mixture in mixtures(case):
        rewrite(mixture.router, Router)
    return case.expect(["router", "experts", MIXTURE], ["op-order", "missing-op", "scale"])


def one_not_added_to_up():
    """The experts multiply the gate by `up`, as other gated MLPs do, and not by `up + 1`."""
    from keras import ops

    case = build()

    class Experts(type(mixtures(case)[0].experts)):
        def call(self, hidden_states):
            both = ops.matmul(hidden_states[None], self.gate_up_proj)
            both += ops.expand_dims(self.gate_up_proj_bias, 1)
            gate = ops.minimum(both[..., 0::2], self.limit)
            up = ops.clip(both[..., 1::2], -self.limit, self.limit)
            inner = up * gate * ops.sigmoid(self.alpha * gate)
            return ops.matmul(inner, self.down_proj) + ops.expand_dims(self.down_proj_bias, 1)

    for mixture in mixtures(case):
        rewrite(mixture.experts, Experts)
    return case.expect(["experts", MIXTURE], ["missing-op", "offset"])


BUILDERS = [
    clean_port,
    clean_tokens_sorted_by_expert,
    sinks_not_loaded,
    gate_and_up_in_halves,
    rotation_not_stretched,
    two_experts_for_three,
    softmax_before_the_choice,
    one_not_added_to_up,
]
