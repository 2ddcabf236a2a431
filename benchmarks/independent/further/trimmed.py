"""Kokoro's text encoder: stock Keras layers against the kokoro package.

Keras scans over padded rows with a mask. The port cuts the batch to its longest row, packs the
real tokens for one fused LSTM, and holds each kernel as a direction and a magnitude.
"""

import numpy as np
import torch

from benchmarks.independent.calls import as_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, loaded, tokens

LAYERS, CHANNELS, KERNEL, SYMBOLS = 3, 24, 5, 60
LENGTHS, PADDED_LENGTH = (9, 13, 6), 16
EPSILON, SLOPE = 1e-3, 0.2


def ref_call(model, ids, real):
    return model([ids, real], training=False)


def cand_call(model, ids, real):
    ids, real = as_torch(ids, model), as_torch(real, model)
    lengths = real.sum(dim=1)
    longest = int(lengths.max())
    encoded = model(ids[:, :longest], lengths, ~real[:, :longest])
    padded = torch.nn.functional.pad(encoded, (0, ids.shape[1] - longest))
    return padded.transpose(1, 2)


def keras_encoder():
    import keras
    from keras import layers

    ids = keras.Input((None,), dtype="int32", name="ids")
    real = keras.Input((None,), dtype="bool", name="real")
    keep = keras.ops.cast(keras.ops.expand_dims(real, -1), "float32")
    x = layers.Embedding(SYMBOLS, CHANNELS, name="embedding")(ids)
    for index in range(LAYERS):
        x = layers.Multiply(name=f"zero_pads_{index}")([x, keep])
        x = layers.Conv1D(CHANNELS, KERNEL, padding="same", name=f"conv_{index}")(x)
        x = layers.LayerNormalization(epsilon=EPSILON, name=f"norm_{index}")(x)
        x = layers.LeakyReLU(SLOPE, name=f"activation_{index}")(x)
    one_way = layers.LSTM(CHANNELS // 2, return_sequences=True, name="lstm")
    x = layers.Bidirectional(one_way, name="both_ways")(x, mask=real)
    return keras.Model([ids, real], x, name="text_encoder")


def randomise_keras(model):
    random = np.random.default_rng(0)
    for weight in model.weights:
        values = random.standard_normal(tuple(weight.shape))
        if weight.ndim == 1:
            values = 0.2 * values + (1 if weight.name == "gamma" else 0)
        elif weight.name != "embeddings":
            values = values / np.prod(weight.shape[:-1]) ** 0.5
        weight.assign(values)
    return model


def tensors_of(layer):
    return [torch.tensor(weight) for weight in layer.get_weights()]


def magnitudes(weight):
    """One for each output channel, as `weight_norm` keeps them."""
    return torch.linalg.vector_norm(weight, dim=(1, 2), keepdim=True)


def converted(reference):
    state = {"embedding.weight": tensors_of(reference.get_layer("embedding"))[0]}
    for index in range(LAYERS):
        kernel, bias = tensors_of(reference.get_layer(f"conv_{index}"))
        weight = kernel.permute(2, 1, 0)
        state[f"cnn.{index}.0.weight_v"] = weight
        state[f"cnn.{index}.0.weight_g"] = magnitudes(weight)
        state[f"cnn.{index}.0.bias"] = bias
        gamma, beta = tensors_of(reference.get_layer(f"norm_{index}"))
        state[f"cnn.{index}.1.gamma"] = gamma
        state[f"cnn.{index}.1.beta"] = beta
    both_ways = reference.get_layer("both_ways")
    directions = {"l0": both_ways.forward_layer, "l0_reverse": both_ways.backward_layer}
    for suffix, layer in directions.items():
        kernel, recurrent_kernel, bias = tensors_of(layer)
        state[f"lstm.weight_ih_{suffix}"] = kernel.T
        state[f"lstm.weight_hh_{suffix}"] = recurrent_kernel.T
        state[f"lstm.bias_ih_{suffix}"] = bias
        state[f"lstm.bias_hh_{suffix}"] = torch.zeros_like(bias)  # torch adds two, and Keras one
    return state


def port(reference, skip=None, slope=SLOPE):
    modules = library("kokoro.modules", "loguru misaki")
    torch.manual_seed(0)  # a weight that is skipped keeps its initial values
    model = modules.TextEncoder(CHANNELS, KERNEL, LAYERS, SYMBOLS, torch.nn.LeakyReLU(slope))
    for block in model.cnn:
        block[1].eps = EPSILON
    return loaded(model, converted(reference), skip)


def build(**changes):
    reference = randomise_keras(keras_encoder())
    real = np.arange(PADDED_LENGTH) < np.array(LENGTHS)[:, None]
    ids = tokens(len(LENGTHS), PADDED_LENGTH, SYMBOLS)
    ids[~real] = 0
    return Case(reference, port(reference, **changes), (ids, real), ref_call, cand_call, real)


def clean_port():
    return build()


def clean_other_parameters():
    """Unit directions, and half of each LSTM bias in each of torch's two, are the same model."""
    case = build()
    for block in case.candidate.cnn:
        block[0].weight_v.data /= block[0].weight_g.data
    lstm = case.candidate.lstm
    for suffix in ("l0", "l0_reverse"):
        half = getattr(lstm, f"bias_ih_{suffix}").data / 2
        getattr(lstm, f"bias_ih_{suffix}").data.copy_(half)
        getattr(lstm, f"bias_hh_{suffix}").data.copy_(half)
    return case


def magnitudes_not_loaded():
    places = each(LAYERS, "cnn.{}.0", "cnn.{}.0.weight_g")
    return build(skip="weight_g").expect(places, ["weight-differs"])


def channels_in_for_out():
    """One kernel has its two channel axes exchanged. They are of one size, so it still loads."""
    case = build()
    conv = case.candidate.cnn[1][0]
    weight = conv.weight_v.data.transpose(0, 1).contiguous()
    conv.weight_v.data = weight
    conv.weight_g.data = magnitudes(weight)
    return case.expect(["cnn.1.0", "cnn.1.0.weight_v"], ["weight-transposed", "weight-permuted"])


def directions_exchanged():
    case = build()
    state = case.candidate.lstm.state_dict()
    exchanged = {}
    for name, weight in state.items():
        is_backward = name.endswith("_reverse")
        other = name.removesuffix("_reverse") if is_backward else f"{name}_reverse"
        exchanged[other] = weight.clone()
    case.candidate.lstm.load_state_dict(exchanged)
    return case.expect(["lstm", *(f"lstm.{name}" for name in state)], ["weight-permuted"])


def bias_copied_to_both():
    case = build()
    lstm = case.candidate.lstm
    lstm.bias_hh_l0.data.copy_(lstm.bias_ih_l0)
    lstm.bias_hh_l0_reverse.data.copy_(lstm.bias_ih_l0_reverse)
    places = ["lstm", "lstm.bias_hh_l0", "lstm.bias_hh_l0_reverse"]
    return case.expect(places, ["offset", "weight-differs"])


def default_slope():
    """torch's LeakyReLU has a slope of 0.01 unless it is told otherwise."""
    return build(slope=0.01).expect(each(LAYERS, "cnn.{}.2"), ["activation"])


def pads_packed_too():
    """Every row is packed at the longest row's length, so the backward LSTM starts in the pads."""
    case = build()

    class FullRows(type(case.candidate)):
        def forward(self, ids, lengths, is_pad):
            return super().forward(ids, torch.full_like(lengths, ids.shape[1]), is_pad)

    rewrite(case.candidate, FullRows)
    return case.expect(["", "lstm"], ["padding", "mask"])


BUILDERS = [
    clean_port,
    clean_other_parameters,
    magnitudes_not_loaded,
    channels_in_for_out,
    directions_exchanged,
    bias_copied_to_both,
    default_slope,
    pads_packed_too,
]
