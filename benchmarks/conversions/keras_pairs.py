"""Pairs with Keras on one side."""

import numpy as np

from ._tools import (
    VOCAB,
    arrays,
    batch_norm,
    hidden,
    load,
    normal,
    plain,
    random_keras,
    random_torch,
    tokens,
)
from .pair import Pair, register


@register
def mobilenet_keras_to_transformers():
    """Plain and depthwise kernels in another layout, and 27 batch norms."""
    import keras
    from transformers import MobileNetV1Config, MobileNetV1Model

    source = keras.applications.MobileNet(
        (None, None, 3), alpha=0.25, include_top=False, weights=None
    )
    config = MobileNetV1Config(depth_multiplier=0.25)
    target = MobileNetV1Model(config, add_pooling_layer=False)

    def by_hand(source, target):
        layers = [layer for layer in source.layers if layer.weights]
        names = ["conv_stem", *(f"layer.{i}" for i in range(26))]
        state = {}
        for name, conv, norm in zip(names, layers[::2], layers[1::2]):
            axes = (2, 3, 0, 1) if isinstance(conv, keras.layers.DepthwiseConv2D) else (3, 2, 0, 1)
            state[f"{name}.convolution.weight"] = conv.kernel.numpy().transpose(axes)
            state |= batch_norm(f"{name}.normalization", norm.get_weights())
        load(target, state)

    def channels_last(model, images):
        return hidden(model, images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    # At a lower gain the biases drown the image before the last layer.
    source, target = random_keras(source, conv_gain=1.5), random_torch(target, conv_gain=1.5)
    inputs = normal(2, 64, 64, 3), normal(1, 96, 96, 3)
    return Pair(source, target, *inputs, plain, channels_last, by_hand)


@register
def distilbert_transformers_to_keras_hub_bert():
    """Square matrices become kernels with a head axis, and the segment table must be zero."""
    import keras
    from keras_hub.models import BertBackbone
    from transformers import DistilBertConfig, DistilBertModel

    # keras-hub's BERT uses the tanh approximation of GELU.
    config = DistilBertConfig(
        vocab_size=VOCAB,
        dim=32,
        n_layers=2,
        n_heads=4,
        hidden_dim=64,
        max_position_embeddings=32,
        activation="gelu_new",
    )
    target = BertBackbone(VOCAB, 2, 4, hidden_dim=32, intermediate_dim=64, max_sequence_length=32)

    def by_hand(source, target):
        old = arrays(source)

        def fill(layer, name):
            for x, value in zip(layer.weights, (old[f"{name}.weight"].T, old[f"{name}.bias"])):
                x.assign(value.reshape(x.shape))

        target.token_embedding.set_weights([old["embeddings.word_embeddings.weight"]])
        target.position_embedding.set_weights([old["embeddings.position_embeddings.weight"]])
        target.segment_embedding.set_weights([np.zeros((2, 32))])
        fill(target.embeddings_layer_norm, "embeddings.LayerNorm")
        for i, block in enumerate(target.transformer_layers):
            attention = block._self_attention_layer
            for name, layer in {
                "attention.q_lin": attention.query_dense,
                "attention.k_lin": attention.key_dense,
                "attention.v_lin": attention.value_dense,
                "attention.out_lin": attention.output_dense,
                "sa_layer_norm": block._self_attention_layer_norm,
                "ffn.lin1": block._feedforward_intermediate_dense,
                "ffn.lin2": block._feedforward_output_dense,
                "output_layer_norm": block._feedforward_layer_norm,
            }.items():
                fill(layer, f"transformer.layer.{i}.{name}")

    def sequence(model, ids):
        ones = keras.ops.ones_like(ids)
        inputs = {"token_ids": ids, "segment_ids": 0 * ones, "padding_mask": ones}
        return model(inputs)["sequence_output"]

    source, target = random_torch(DistilBertModel(config)), random_keras(target)
    return Pair(source, target, tokens(2, 12), tokens(3, 17), hidden, sequence, by_hand)


@register
def bloom_keras_hub_to_transformers():
    """Separate Q, K and V kernels and biases are fused, grouped by head."""
    import keras
    from keras_hub.models import BloomBackbone
    from transformers import BloomConfig, BloomModel

    source = BloomBackbone(VOCAB, 2, 4, hidden_dim=32, intermediate_dim=128)
    target = BloomModel(BloomConfig(vocab_size=VOCAB, hidden_size=32, n_layer=2, n_head=4))

    def by_hand(source, target):
        state = {"word_embeddings.weight": source.token_embedding.embeddings.numpy()}
        layers = {
            "word_embeddings_layernorm": source.embeddings_layer_norm.get_weights(),
            "ln_f": source.layer_norm.get_weights(),
        }
        for i, block in enumerate(source.transformer_layers):
            attention = block._self_attention_layer
            parts = attention._query_dense, attention._key_dense, attention._value_dense
            kernel, bias = (np.stack(x, axis=-2) for x in zip(*(p.get_weights() for p in parts)))
            layers[f"h.{i}.self_attention.query_key_value"] = kernel.reshape(32, 96), bias.ravel()
            for name, layer in {
                "self_attention.dense": attention._output_dense,
                "input_layernorm": block._pre_attention_layernorm,
                "post_attention_layernorm": block._post_attention_layernorm,
                "mlp.dense_h_to_4h": block._mlp_intermediate_dense,
                "mlp.dense_4h_to_h": block._mlp_output_dense,
            }.items():
                layers[f"h.{i}.{name}"] = layer.get_weights()
        for name, (weight, bias) in layers.items():
            state |= {f"{name}.weight": weight.T, f"{name}.bias": bias}
        load(target, state)

    def sequence(model, ids):
        return model({"token_ids": ids, "padding_mask": keras.ops.ones_like(ids)})

    source, target = random_keras(source), random_torch(target)
    return Pair(source, target, tokens(2, 12), tokens(3, 17), sequence, hidden, by_hand)
